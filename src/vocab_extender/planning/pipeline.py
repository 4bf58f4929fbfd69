"""Changes to the normalizer and the pre-tokenizer, for text that never reaches the vocabulary whole."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache

import regex

from ..characters import marks_of
from ..errors import VocabExtenderError
from ..exclusions import Exclusions
from ..tokenizer.components import COMPOSING, Step, as_json, from_json, replacing
from ..tokenizer.family import Editor
from ..tokenizer.view import TokenizerView
from .learning_sample import BYTE_LEVEL_SPLIT
from .repair import add_characters, can_continue

_LETTERS = regex.compile(r"(?<=\[)\\p\{L\}(?=\P{ASCII}+\]\+)|\\p\{L\}\+")
_WORDS_AND_PHRASES = r"\S)+"
_PREFIX_SPACE: Step = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
_SPACES: list[Step] = [  # The stock decoder drops every `▁` in a text's first token, and not just the one in front.
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


def marks_in(seen: Iterable[str], excluded: Exclusions) -> list[str]:
    """The accents and vowel signs in these characters, also where they are part of a letter."""
    return sorted({mark for mark in set(marks_of("".join(seen))) if mark not in excluded})


def pipeline_for(
    view: TokenizerView, marks: Sequence[str], seen: str, tokens: Sequence[str]
) -> tuple[tuple[str, str], ...]:
    """The parts that must change to keep `marks` in their words, and the phrases among `tokens` in one pre-token."""
    if marks and view.has_python:
        raise VocabExtenderError("keep_marks cannot change a Python component. Make that keep the marks itself.")
    normalizer = [new for step in view.steps["normalizer"] for new in _keeping(step, marks)]
    apart = [mark for mark in marks if mark in seen]
    pre_tokenizer = [new for step in view.steps["pre_tokenizer"] for new in _joining(step, apart)]
    pre_tokenizer = _with_phrases(view, pre_tokenizer, tokens)
    parts = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    if any(step.get("pattern", {}).get("Regex", "").endswith(_WORDS_AND_PHRASES) for step in pre_tokenizer):
        parts["decoder"] = _SPACES
    return tuple((name, as_json(name, steps)) for name, steps in parts.items() if steps != view.steps[name])


def add_marks(view: TokenizerView, editor: Editor, marks: Sequence[str]) -> None:
    """A mark can now stand on any letter and cut an old piece in two, so every character needs its own."""
    inside = set("".join(token.removeprefix(view.family.prefix) for token in editor.old if token not in view.added_ids))
    add_characters(view, editor, dict.fromkeys(marks, 0), every_form=True)
    inside |= {c for c in _all_composed() if unicodedata.normalize("NFD", c)[0] in inside and view.normalize(c) == c}
    for character in sorted(inside) if not view.byte_level else ():
        forms = view.family.forms(character)
        if not all(form in editor for form in forms) and view.words(character) and can_continue(view, character):
            add_characters(view, editor, {character: 0})


def _keeping(step: Step, marks: Sequence[str]) -> list[Step]:
    """Simply to stop stripping accents would change `naïve`, and turn Korean into UNK. So all other marks still go."""
    if not marks or step["type"] not in ("BertNormalizer", "StripAccents", "Replace"):
        return [step]
    normalize = from_json("normalizer", as_json("normalizer", [step])).normalize_str
    if all(map(normalize, marks)):
        return [step]
    erased = "".join(mark for mark in _all_marks() if mark not in marks and not normalize(mark))
    erase = replacing(f"[{erased}]", "")
    if step["type"] == "Replace":
        return [erase]
    if step["type"] == "StripAccents":
        return [erase, *COMPOSING]
    lower = [{"type": "Lowercase"}] if step["lowercase"] else []
    return [step | {"strip_accents": False, "lowercase": False}, {"type": "NFD"}, erase, *lower, *COMPOSING]


def _joining(step: Step, marks: Sequence[str]) -> list[Step]:
    """The patterns of GPT-2 and its heirs end a word at each mark."""
    if marks and step["type"] == "ByteLevel" and step["use_regex"]:
        words = _joining(_split(BYTE_LEVEL_SPLIT.pattern, "Isolated"), marks)
        return [
            *[_PREFIX_SPACE] * step["add_prefix_space"],
            *words,
            step | {"use_regex": False, "add_prefix_space": False},
        ]
    pattern = step["pattern"].get("Regex", "") if step["type"] == "Split" else ""
    if r"\p{M}" in pattern or not pattern or not (more := "".join(mark for mark in marks if mark not in pattern)):
        return [step]
    joined = _LETTERS.sub(lambda match: rf"[\p{{L}}{more}]+" if match[0].endswith("+") else match[0] + more, pattern)
    return [step | {"pattern": {"Regex": joined}}]


def _with_phrases(view: TokenizerView, steps: list[Step], tokens: Sequence[str]) -> list[Step]:
    """T5 and XLM-R drop the space before an added token. So for them a phrase is a piece, with `▁` inside."""
    first, *rest = steps or [{"type": ""}]
    pattern = (
        f"(?:{_WORDS_AND_PHRASES}" if first["type"] == "WhitespaceSplit" else first.get("pattern", {}).get("Regex", "")
    )
    if not pattern.endswith(_WORDS_AND_PHRASES) or [step["type"] for step in rest] != ["Metaspace"]:
        return steps
    phrases = [
        " ".join(view.normalize(text).split())
        for text in tokens
        if text not in view.added_ids and len(view.words(text)) > 1
    ]
    if not phrases or view.space_marker != "▁" or view.family.byte_fallback:
        return steps
    spelt = "".join(
        r"(?<!\w)" + regex.sub(r"[[:punct:]]", r"\\\g<0>", p, flags=regex.ASCII) + r"(?!\w)|"
        for p in sorted(phrases, key=len, reverse=True)
    )
    return [_split(f"(?:{spelt}{pattern[3:]}", "Removed") | {"invert": True}, rest[0] | {"split": False}]


def _split(pattern: str, behavior: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


@cache
def _all_marks() -> list[str]:
    return regex.findall(r"\p{M}", "".join(map(chr, range(sys.maxunicode + 1))))


@cache
def _all_composed() -> list[str]:
    """The letters that are written as one character with their marks."""
    return regex.findall(
        r"[\p{Decomposition_Type=Canonical}--\p{Hangul}--\p{Han}]", "".join(map(chr, range(0x20000))), regex.V1
    )
