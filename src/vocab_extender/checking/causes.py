"""Why a runtime gives other ids, and what to do. A cause is named only if a test of it confirms it."""

import unicodedata
from collections.abc import Iterable, Sequence

from .._utils.characters import describe, marks_of
from ..tokenizer.view import TokenizerView
from .comparing import Difference, Runtime, ids_of

MOST_NAMED = 12
USE_TOKENIZER_JSON = "Serve with a runtime that reads all of tokenizer.json, such as AutoTokenizer"


def explain(view: TokenizerView, runtime: Runtime, differences: Sequence[Difference]) -> tuple[str, str]:
    """The cause of the first difference, and its fix."""
    first = differences[0]
    if found := _other_vocabulary(view, runtime, first) or other_marks(view, runtime, differences):
        return found
    if not runtime.file and type(view.wrapper).__name__ not in ("TokenizersBackend", "PreTrainedTokenizerFast"):
        return (
            f"AutoTokenizer loads a {type(view.wrapper).__name__}, which builds its own steps in place of those in "
            "tokenizer.json.",
            'If the file is right, set "tokenizer_class" to "PreTrainedTokenizerFast" in tokenizer_config.json. '
            "If the class is, load the tokenizer and save it again.",
        )
    if (collapsed := " ".join(first.text.split())) != first.text and _agree(view, runtime, collapsed):
        return "It does not keep white space as the tokenizer does.", f"{USE_TOKENIZER_JSON}."
    if first.text != first.text.lower() and _agree(view, runtime, first.text.lower()):
        return "Only one of the two lowercases text.", _flag_fix(runtime, 'correct "do_lower_case"')
    if runtime.file:
        return "Not known. Its merges, scores or steps may be older than the tokenizer's.", _stale_file_fix(runtime)
    return "It builds its own steps in place of those in tokenizer.json.", "Load the folder with AutoTokenizer."


def other_marks(view: TokenizerView, runtime: Runtime, differences: Sequence[Difference]) -> tuple[str, str] | None:
    text = differences[0].text
    if (bare := without_marks(text)) == text:
        return None
    marks = {mark for difference in differences for mark in marks_of(difference.text)}
    stripped = {mark for mark in marks if mark not in marks_of(view.normalize(f"a{mark}"))}
    if runtime.encode([view.normalize(text)]) == [differences[0].ours]:
        if stripped.isdisjoint(marks_of(text)):
            return (
                "It takes letters as they are typed, where the tokenizer composes accents and takes Hangul apart.",
                f"{USE_TOKENIZER_JSON}, or pass text through its normalizer first.",
            )
        return (
            f"It keeps marks that the tokenizer strips: {_named(stripped)}.",
            f"{USE_TOKENIZER_JSON}. Or strip those marks first, or extend the original on text that holds them.",
        )
    if marks - stripped and _agree(view, runtime, bare) and runtime.encode([text]) == ids_of(view, [bare]):
        return (
            f"It strips marks that the tokenizer keeps: {_named(marks - stripped)}.",
            _flag_fix(runtime, 'set "strip_accents" to false'),
        )
    return None


def mismatched_tokens(view: TokenizerView, runtime: Runtime) -> list[str]:
    """The tokens that only one of the two has, or that have another id there."""
    if runtime.vocab is None:
        return []
    ours = view.backend.get_vocab()
    mismatched = ours.items() ^ runtime.vocab.items()
    return list(dict.fromkeys(token for token, _ in sorted(mismatched, key=lambda item: (item[1], item[0]))))


def _other_vocabulary(view: TokenizerView, runtime: Runtime, difference: Difference) -> tuple[str, str] | None:
    if runtime.vocab is None or not (mismatched := set(mismatched_tokens(view, runtime))):
        return None
    tokens = {index: token for token, index in runtime.vocab.items()}
    used = [*map(view.backend.id_to_token, difference.ours), *map(tokens.get, difference.theirs)]
    if (token := next((token for token in used if token in mismatched), None)) is None:
        return None
    ours, theirs = view.backend.token_to_id(token), runtime.vocab.get(token)
    if theirs is None:
        detail = f"lacks {token!r}"
    elif ours is None:
        detail = f"has {token!r}, which the tokenizer lacks"
    else:
        detail = f"gives {token!r} the id {theirs}, and not {ours}"
    cause = f"The vocabulary in {runtime.file or 'tokenizer.json'} is stale or was edited: it {detail}."
    if not runtime.file:
        return cause, "Load the tokenizer and save it again, into an empty folder."
    fix = _stale_file_fix(runtime)
    if ours is None:
        fix = f"If you added the token there, add it with vocab-extender extend --token. Else: {fix}"
    return cause, fix


def _stale_file_fix(runtime: Runtime) -> str:
    if runtime.file.endswith(".gguf"):
        return "Make the file again with vocab-extender export --format gguf."
    return (
        f"Delete {runtime.file}, and serve from tokenizer.json. If your server cannot, add the tokens to the original "
        "with vocab-extender extend, which keeps such files in step."
    )


def _flag_fix(runtime: Runtime, change: str) -> str:
    if runtime.file.endswith(".gguf"):
        return f"llama.cpp reads that flag since June 2026. Upgrade it, {change} in tokenizer_config.json, and export."
    return f"In tokenizer_config.json, {change}."


def _agree(view: TokenizerView, runtime: Runtime, text: str) -> bool:
    return runtime.encode([text]) == ids_of(view, [text])


def without_marks(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFD", text) if unicodedata.category(c) != "Mn")


def _named(marks: Iterable[str]) -> str:
    names = [describe(mark) for mark in sorted(marks)]
    return ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else "")
