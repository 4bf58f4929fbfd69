"""What a tokenizer changes without losing it to UNK, measured on the sampled examples."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import regex

from ..tokenizer.view import TokenizerView
from .counts import by_count

SHOWN_GROUPS = 20
_WORD = regex.compile(r"[[\p{L}\p{M}]--\p{Han}]+", regex.V1)
_ASCII_LETTERS = bytes(
    byte if byte > 127 else ord(chr(byte).lower()) if chr(byte).isalpha() else 32 for byte in range(256)
)
_MAY_CHANGE = regex.compile(r"[[\p{L}\p{M}]--\p{ASCII}--\p{Han}--\p{Hangul}]", regex.V1)
_HAN = re.compile("[\u4e00-\u9fff]+")
_CLEANED = re.compile(r" (?:[.?!,]|' |n't|'m|'s|'ve|'re)")
_MARKERS = re.compile(r"<\|?/?[A-Za-z][\w-]{1,30}\|?>"), re.compile(r"\[/?[A-Z][A-Z_]{2,30}\]")


@dataclass(frozen=True)
class Erasure:
    """The share of words that become the same as another, and the commonest such groups by what they become."""

    rate: float = 0.0
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def erasure_of(view: TokenizerView, text: str, seen: Iterable[str]) -> Erasure:
    """`seen` holds the text's characters. Words that differ only in case or in their Unicode form are one word."""
    if view.normalizer is None or view.is_mirror:
        return Erasure()

    def image(word: str) -> str:
        return _folded(view.normalizer.normalize_str(word).replace(view.space_marker or " ", " ").replace(" ", ""))

    changed = {c for c in _MAY_CHANGE.findall("".join(seen)) if image(f"a{c}") != _folded(f"a{c}")}
    if not any(character in text for character in changed):
        return Erasure()
    words: Counter[str] = Counter()
    stretches = Counter(text.encode().translate(_ASCII_LETTERS).split())
    for stretch in [stretch for stretch in stretches if not stretch.isascii()]:
        count, decoded = stretches.pop(stretch), stretch.decode()
        for word in _WORD.findall(decoded):
            words[word] += count
    han = sum(map(len, _HAN.findall(text))) // 2  # Two characters count as a word.
    total, groups = stretches.total() + words.total() + han, defaultdict[str, Counter[str]](Counter)
    for word, count in words.items():
        groups[_folded(word) if changed.isdisjoint(word) else image(word)][_folded(word)] += count
    for key, group in groups.items():
        group += Counter({key: stretches[key.encode()]})
    totals = by_count({key: group.total() for key, group in groups.items() if key and len(group) > 1})
    shown = {key: tuple(by_count(groups[key]))[:8] for key in list(totals)[:SHOWN_GROUPS]}
    return Erasure(sum(totals.values()) / max(total, 1), shown)


def other_alterations(view: TokenizerView, text: str, num_texts: int) -> Iterator[tuple[str, str]]:
    if view.wrapper is not None and (match := _CLEANED.search(text)):
        (encoding,) = view.encode(view.encoder, [f"a{match[0]}"])
        if not view.wrapper.decode(encoding.ids).lower().startswith("a "):
            helps = view.wrapper.decode(encoding.ids, clean_up_tokenization_spaces=False).lower().startswith("a ")
            fix = (
                "Decode with clean_up_tokenization_spaces=False."
                if helps
                else "It does so even with clean_up_tokenization_spaces=False, so quote text by its offsets."
            )
            yield "decoding", f"Decoding removes spaces that the text has before punctuation, as in {match[0]!r}. {fix}"
    markers = Counter(marker for pattern in _MARKERS for marker in pattern.findall(text))
    common = [marker for marker, count in by_count(markers).items() if 100 * count >= num_texts][:20]
    lengths = map(len, view.encode(view.encoder, common))
    if split := [marker for marker, length in zip(common, lengths, strict=True) if length > 1][:4]:
        yield (
            "split_markers",
            f"These look like markers, and are cut into pieces. Keep them whole with special_tokens={split}.",
        )


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", word.casefold())
