"""Support for runtimes that build their own steps, and read only the vocabulary and a few flags from the files."""

from .components import COMPOSING, Pipeline, Step, from_json, steps_of
from .view import TokenizerView


def bert_flags(view: TokenizerView) -> dict[str, bool]:
    """If an extension made BERT's normalizer keep marks, the settings with which the stock one keeps them too."""
    steps = view.steps["normalizer"]
    if not (block := steps[_keeping_marks(steps)]):
        return {}
    return {
        "do_lower_case": {"type": "Lowercase"} in block,
        "strip_accents": False,
        "tokenize_chinese_chars": block[0]["handle_chinese_chars"],
    }


def has_plain_steps(view: TokenizerView) -> bool:
    """Whether the steps from before any extension still cut text as ours do, given `bert_flags` and the character map.

    This ignores marks that the train text lacked, text that is not composed, and words over WordPiece's limit.
    """
    first, now = _original_steps(view), list(view.steps["normalizer"])
    if bert_flags(view):
        now[_keeping_marks(now)] = [step for step in first["normalizer"] if step["type"] == "BertNormalizer"]
    if _maps(now) != _maps(first["normalizer"]):  # Ignore the Replace steps that only repeat a changed map.
        now = [step for step in now if step in first["normalizer"] or "String" not in step.get("pattern", ())]
    same_cuts = first["pre_tokenizer"] in (view.word_steps, view.steps["pre_tokenizer"])
    return same_cuts and _without_map(now) == _without_map(first["normalizer"])


def _original_steps(view: TokenizerView) -> Pipeline:
    replaced = (item for entry in reversed(view.rounds) for item in entry.pipeline.items())
    return view.steps | {name: steps_of(from_json(name, state)) for name, state in replaced}


def _keeping_marks(steps: list[Step]) -> slice:
    """The steps that stand in for BERT's normalizer once marks are kept."""
    kinds = [step["type"] for step in steps]
    if "BertNormalizer" not in kinds or COMPOSING[-1] not in steps:
        return slice(0)
    return slice(kinds.index("BertNormalizer"), steps.index(COMPOSING[-1]) + 1)


def _maps(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step["type"] == "Precompiled"]


def _without_map(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step["type"] not in ("Precompiled", "NFC")]
