"""The characters and words that must get no token, and the little that saved files say of them.

Excluded text may be a secret, and whatever recognises it also confirms a guess at it. So a file says only that there
was some. The one exception is a character that stays lost, which the next extension would otherwise add.
"""

import sys
from collections.abc import Iterable

import numpy as np

WORDS = "words"
"""In a record: something was excluded that the record does not name."""
BLANK = "\uffff"  # No text holds this: Unicode keeps it for such uses.
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64.


def to_record(texts: Iterable[str], earlier: Iterable[str] = ()) -> tuple[str, ...]:
    """What may be saved of excluded texts, such as `("U+1F98A", "words")`, joined to an earlier record."""
    return tuple(sorted({*earlier, *(f"U+{ord(text):04X}" if len(text) == 1 else WORDS for text in texts)}))


def characters_in(record: Iterable[str]) -> list[str]:
    return [chr(int(entry.removeprefix("U+"), 16)) for entry in record if entry != WORDS]


def without_hashes(saved: Iterable[str]) -> tuple[str, ...]:
    """A saved record, brought up to date. Format 1 has lengths and 24-bit hashes, which no two characters share."""
    entries = [entry.partition(":") for entry in saved]
    record = {WORDS if value else head for head, _, value in entries if head != "1"}
    if not (hashes := [int(value, 16) for head, _, value in entries if head == "1"]):
        return tuple(sorted(record))
    of_each = _hashes(np.arange(sys.maxunicode + 1, dtype=np.uint32), 1) >> np.uint64(40)
    return to_record(map(chr, np.flatnonzero(np.isin(of_each, hashes))), record)


class Exclusions:
    """`text in exclusions` says whether a token for `text` would hold one of them."""

    def __init__(self, texts: Iterable[str]) -> None:
        by_length: dict[int, list[int]] = {}
        self.in_words: set[str] = set()
        """The characters of the excluded words."""
        for text in texts:
            by_length.setdefault(len(text), []).append(_hashes(_code_points(text), len(text))[0])
            if len(text) > 1:
                self.in_words.update(text)
        self._hashes_by_length = {length: np.unique(np.array(found, np.uint64)) for length, found in by_length.items()}

    def __bool__(self) -> bool:
        return bool(self._hashes_by_length)

    def __contains__(self, text: str) -> bool:
        return self.blanked(text) != text

    def blanked(self, text: str) -> str:
        """The text with `BLANK` in place of each character of an excluded text."""
        if not self:
            return text
        points = _code_points(text)
        result = points.copy()
        for length, excluded in self._hashes_by_length.items():
            if length <= len(points):
                hashes = _hashes(points, length)
                starts = np.flatnonzero(excluded.take(excluded.searchsorted(hashes), mode="clip") == hashes)
                result[starts[:, None] + np.arange(length)] = ord(BLANK)
        return result.tobytes().decode("utf-32-le")


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _hashes(points: np.ndarray, length: int) -> np.ndarray:
    """The polynomial hash of each stretch of `length` characters. NumPy's integers wrap around at 2**64."""
    powers = np.full(len(points), _BASE, np.uint64).cumprod()
    inverses = np.full(len(points), pow(_BASE, -1, 2**64), np.uint64).cumprod()
    sums = np.concatenate([np.zeros(1, np.uint64), (points * powers).cumsum()])
    return (sums[length:] - sums[:-length]) * inverses[: len(points) - length + 1] * np.uint64(_BASE)
