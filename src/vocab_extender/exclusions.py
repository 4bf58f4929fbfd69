"""The characters and words that must get no token.

A saved tokenizer has to remember them, and they may be secrets. So each is known only by its length and 24 bits of a
hash. That is enough to spot it in a text, and too little to work a key out from.
"""

from collections.abc import Iterable

import numpy as np

HASH_BITS = 24  # No two characters share a hash. Longer texts can, and the cost of that is one token less.
BLANK = "\uffff"  # No text holds this: Unicode keeps it for such uses.
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64.


def fingerprint_of(text: str) -> str:
    return f"{len(text)}:{_hashes(_code_points(text), len(text))[0]:06x}"


class Exclusions:
    """`text in exclusions` says whether a token for `text` would hold one of them."""

    def __init__(self, fingerprints: Iterable[str]) -> None:
        self._hashes_by_length: dict[int, list[int]] = {}
        for fingerprint in fingerprints:
            length, value = fingerprint.split(":")
            self._hashes_by_length.setdefault(int(length), []).append(int(value, 16))

    def __contains__(self, text: str) -> bool:
        return self.blanked(text) != text

    def blanked(self, text: str) -> str:
        """The text with `BLANK` in place of each character of an excluded text."""
        if not self._hashes_by_length:
            return text
        points = _code_points(text)
        result = points.copy()
        for length, hashes in self._hashes_by_length.items():
            if length <= len(points):
                starts = np.flatnonzero(np.isin(_hashes(points, length), hashes))
                result[starts[:, None] + np.arange(length)] = ord(BLANK)
        return result.tobytes().decode("utf-32-le")


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _hashes(points: np.ndarray, length: int) -> np.ndarray:
    """The polynomial hash of each stretch of `length` characters. NumPy's integers wrap around at 2**64."""
    powers = np.full(len(points), _BASE, np.uint64).cumprod()
    inverses = np.full(len(points), pow(_BASE, -1, 2**64), np.uint64).cumprod()
    sums = np.concatenate([np.zeros(1, np.uint64), (points * powers).cumsum()])
    hashes = (sums[length:] - sums[:-length]) * inverses[: len(points) - length + 1] * np.uint64(_BASE)
    return (hashes >> np.uint64(64 - HASH_BITS)).astype(np.int64)
