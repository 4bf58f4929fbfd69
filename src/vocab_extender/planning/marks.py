"""Keeping accents and vowel signs, so that the text is hardly longer and the model starts as it was.

A word is split where the old tokenizer split it without its marks. Each part that holds a mark becomes a token, and
starts as a copy of the old piece. A long one could be a name, so it must be common, like any other word.
"""

import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import regex

from .._utils.characters import marks_of
from .._utils.exclusions import BLANK, Exclusions
from ..auditing.counts import ColumnCounts
from ..auditing.erasure import AFTER_A_MARK
from ..auditing.words import Words
from ..tokenizer.components import COMPOSING, PREFIX_SPACE, Pipeline, Step, normalizer_of, replacing, splitting
from ..tokenizer.family import Editor
from ..tokenizer.view import TokenizerView
from .commonness import Commonness
from .learning_sample import BYTE_LEVEL_SPLIT, LearningSample, count_pre_tokens
from .repair import add_characters, can_continue

MAX_SYLLABLE_LENGTH = 3  # A spelling of up to this many characters is a syllable, which need not be common.
_LETTERS = regex.compile(r"(?<=\[)\\p\{L\}(?=\P{ASCII}+\]\+)|\\p\{L\}\+")
_ANY_MARK = r"\p{M}"
_ANY_COMPOSED = r"[\p{Decomposition_Type=Canonical}--\p{Hangul}--\p{Han}]"


def marks_in(seen: str, excluded: Exclusions) -> list[str]:
    """The accents and vowel signs in these characters, also where they are part of a letter."""
    return sorted({mark for mark in set(marks_of(seen)) if mark not in excluded})


def keeping_marks(pipeline: Pipeline, marks: Sequence[str], seen: str) -> Pipeline:
    apart = [mark for mark in marks if mark in seen]
    normalizer = [new for step in pipeline["normalizer"] for new in _step_keeping_marks(step, marks)]
    if apart and any(step["type"] == "Precompiled" for step in normalizer):
        normalize = normalizer_of(normalizer)
        texts = [AFTER_A_MARK + mark for mark in apart]
        if any(normalize(text) != normalize(unicodedata.normalize("NFC", text)) for text in texts):
            normalizer.insert(0, {"type": "NFC"})
    return pipeline | {
        "normalizer": normalizer,
        "pre_tokenizer": [new for step in pipeline["pre_tokenizer"] for new in _step_joining_marks(step, apart)],
    }


def add_marks(
    old: TokenizerView, new: TokenizerView, editor: Editor, marks: Sequence[str], excluded: Exclusions
) -> None:
    """Tokens for the marks, and for the letters that bear them. `new` cuts text with the marks in it."""
    if not new.byte_level:
        alphabet = set("".join(t.removeprefix(new.family.prefix) for t in editor.old if t not in new.added_ids))
        # A mark can now stand on any letter, and cut an old piece in two. So each character needs all its forms.
        for character in sorted(alphabet):
            has_all = all(form in editor for form in new.family.forms(character))
            if not has_all and new.words(character) and can_continue(new, character):
                add_characters(new, editor, {character: 0})
        for letter in _every(_ANY_COMPOSED):
            base = unicodedata.normalize("NFD", letter)[0]
            if (base in alphabet or base in marks) and new.normalize(letter) == letter:
                for form, bare in zip(*map(new.family.forms, (letter, _without_marks(old, letter))), strict=True):
                    _add_spelling(editor, form, bare, 0, excluded)
    add_characters(new, editor, dict.fromkeys(marks, 0), every_form=True)


def add_spellings(old: TokenizerView, editor: Editor, sample: LearningSample, commonness: Commonness) -> None:
    """Tokens for the parts of the text's words that hold a mark."""
    new, excluded, texts = commonness.view, commonness.excluded, sample.texts
    if new.byte_level:
        return
    if excluded:  # What the normalizer still finds after blanking is excluded text in another case or spelling.
        blanked = (excluded.blanked(text).replace(BLANK, " ") for text in texts)
        texts = [text for text in blanked if new.normalize(text) not in excluded]
    uses: Counter[tuple[str, str]] = Counter()
    without_marks = cache(partial(_without_marks, old))
    for word, count in count_pre_tokens(new, texts).items():
        if not word.isascii():
            for spelling in _spellings(editor, word, list(map(without_marks, word))):
                uses[spelling] += count
    missing = {token for token, _ in uses if token not in editor}
    long = sorted(token for token in missing if len(new.surface(token) or "") > MAX_SYLLABLE_LENGTH)
    rare = set(long).difference(commonness.keep_common(long, lambda token: new.utf8([token]), len(long)))
    for (token, piece), count in sorted(uses.items()):
        if token not in rare:
            _add_spelling(editor, token, piece, round(count / sample.share), excluded)


def respelt_with_marks(lost: ColumnCounts, old: TokenizerView, scan_again: Callable[[], ColumnCounts]) -> ColumnCounts:
    """The words that `old` loses, as they are spelt with their marks. A word that only has a mark is not among them."""
    if not lost.lost:
        return lost
    counts, words = scan_again().words.by_count(), Words()
    words.update(
        (word, count) for word, count in counts.items() if not lost.lost.keys().isdisjoint(old.normalize(word))
    )
    return replace(lost, words=words)


def _without_marks(old: TokenizerView, character: str) -> str:
    return old.normalize(character) if marks_of(character) else character


def _add_spelling(editor: Editor, token: str, piece: str, count: int, excluded: Exclusions) -> None:
    if token in editor.new:
        editor.new[token].count = count or editor.new[token].count
    elif piece in editor.old and token not in editor and token not in excluded:
        editor.add_like(token, piece, count)
        if token in editor.new:
            editor.new[token].parts, editor.new[token].is_copy = (piece,), True
    elif count == 0 and token not in excluded:  # Its bare letter is new too.
        editor.add(token, 0)


def _spellings(editor: Editor, word: str, bare: list[str]) -> Iterator[tuple[str, str]]:
    """Each part of the word that holds a mark, and the piece that it was. `bare` has each character without marks."""
    if not any(bare) or "".join(bare) == word:
        return
    family, start = editor.family, 0
    for piece in editor.split("".join(bare)):
        letters = piece.removeprefix(family.prefix if start else "").removesuffix(family.suffix) or piece
        end = start
        while end < len(word) and len("".join(bare[start : end + 1])) <= len(letters):
            end += 1
        if word[start:end] != letters and "".join(bare[start:end]) == letters:
            lead = family.prefix if start else ""
            yield lead + word[start:end] + piece[len(lead + letters) :], piece
        start = end


def _step_keeping_marks(step: Step, marks: Sequence[str]) -> list[Step]:
    """The step, changed to erase all marks but these. To keep all would change `naïve`, and turn Korean into UNK."""
    if not marks or step["type"] not in ("BertNormalizer", "StripAccents", "Replace"):
        return [step]
    normalize = normalizer_of([step])
    if all(map(normalize, marks)):
        return [step]
    erased = "".join(mark for mark in _every(_ANY_MARK) if mark not in marks and not normalize(mark))
    erase = replacing(f"[{erased}]", "")
    if step["type"] == "Replace":
        return [erase]
    if step["type"] == "StripAccents":
        return [erase, *COMPOSING]
    lower = [{"type": "Lowercase"}] if step["lowercase"] else []
    return [step | {"strip_accents": False, "lowercase": False}, {"type": "NFD"}, erase, *lower, *_composing(marks)]


def _composing(marks: Sequence[str]) -> list[Step]:
    """Runtimes that read only BERT's flags never take a vowel sign of two parts apart, such as Bengali's `ো`."""
    later = {part for letter in _every(_ANY_COMPOSED) for part in unicodedata.normalize("NFD", letter)[1:]}
    if not (halves := "".join(mark for mark in marks if mark in later and unicodedata.category(mark) == "Mc")):
        return COMPOSING
    apart, *others = COMPOSING
    return [replacing(f"{apart['pattern']['Regex']}(?![{halves}])", apart["content"]), *others]


def _step_joining_marks(step: Step, marks: Sequence[str]) -> list[Step]:
    """The step, changed to keep these marks inside words. Patterns like GPT-2's end a word at each mark."""
    if marks and step["type"] == "ByteLevel" and step["use_regex"]:
        prefix = [PREFIX_SPACE] if step["add_prefix_space"] else []
        words = _step_joining_marks(splitting(BYTE_LEVEL_SPLIT.pattern), marks)
        return [*prefix, *words, step | {"use_regex": False, "add_prefix_space": False}]
    pattern = step["pattern"].get("Regex", "") if step["type"] == "Split" else ""
    more = "".join(mark for mark in marks if mark not in pattern)
    if not pattern or r"\p{M}" in pattern or not more:
        return [step]
    joined = _LETTERS.sub(lambda match: rf"[\p{{L}}{more}]+" if match[0].endswith("+") else match[0] + more, pattern)
    return [step | {"pattern": {"Regex": joined}}]


@cache
def _every(pattern: str) -> list[str]:
    return regex.findall(pattern, "".join(map(chr, range(sys.maxunicode + 1))), regex.V1)
