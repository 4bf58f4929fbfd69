"""A tally of lost words. There can be a million, so they stay in Arrow."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_WORD_LENGTH = 200
CHUNK = 300_000
MANY, SHARES = 1_000_000, 8
_POOL = pa.system_memory_pool()  # Arrow's own keeps large blocks after they are freed.


class Words:
    """Added words are kept as they come. They are summed when the tally is read or grows large."""

    def __init__(self) -> None:
        self.parts: list[tuple[pa.LargeStringArray, np.ndarray]] = []
        self.counter: Counter[str] = Counter()
        self._is_summed = True

    def add(self, words: pa.LargeStringArray, counts: np.ndarray | None = None) -> None:
        if not len(words):
            return
        if pc.max(pc.binary_length(words)).as_py() > MAX_WORD_LENGTH:
            cut = joined(pc.utf8_slice_codeunits(words, 0, MAX_WORD_LENGTH - 1), "…")
            words = pc.if_else(pc.greater(pc.utf8_length(words), MAX_WORD_LENGTH), cut, words)
        self.parts.append((words, np.ones(len(words), np.int32) if counts is None else counts))
        self._is_summed = False

    def update(self, counts: Iterable[tuple[str, int]]) -> None:
        for word, count in counts:
            self.counter[word] += count

    def merge(self, other: "Words") -> None:
        if other.parts:
            self.parts = self.parts + other.parts
            self._is_summed = False
        self.counter.update(other.counter)

    def keep_commonest(self, limit: int, slack: float) -> bool:
        """Drop the rarest, if there are over `slack` times `limit`. Which ones does not depend on their order."""
        at_most = len(self.counter) + sum(len(words) for words, _ in self.parts)
        if at_most <= limit * slack or len(self._summed()[0]) <= limit * slack:
            return False
        words, counts = self._summed()
        least = np.partition(counts, -limit)[-limit]
        sure, tied = np.flatnonzero(counts > least), np.flatnonzero(counts == least)
        kept = np.concatenate([sure, tied[pc.array_sort_indices(words.take(tied)).to_numpy()[: limit - len(sure)]]])
        self.parts = [(pc.take(words, kept, memory_pool=_POOL), counts[kept])]
        return True

    def by_count(self, *, readable: bool = False) -> dict[str, int]:
        """Most frequent first, and ties in code point order. `readable` takes off the space that starts a word."""
        words, counts = self._summed()
        if readable and len(words):
            marked = pc.sum(pc.starts_with(words, " ")).as_py()
            if marked:
                words = pc.if_else(pc.equal(words, " "), words, pc.utf8_ltrim(words, " "))
            if 0 < marked < len(words):  # A word can now be there twice.
                words, counts = _sum(words, counts)
        order = pc.array_sort_indices(words).to_numpy()
        order = order[np.argsort(-counts[order], kind="stable")]
        if len(order) > CHUNK:
            pa.default_memory_pool().release_unused()
        result: dict[str, int] = {}
        for part in np.array_split(order, len(order) // CHUNK + 1):
            result.update(zip(words.take(part).to_numpy(zero_copy_only=False), counts[part].tolist(), strict=True))
        return result

    def _summed(self) -> tuple[pa.LargeStringArray, np.ndarray]:
        self.add(pa.array(list(self.counter), pa.large_string()), np.fromiter(self.counter.values(), np.int64))
        self.counter.clear()
        if not self._is_summed:
            words = pa.concat_arrays([part[0] for part in self.parts], _POOL)
            counts = np.concatenate([part[1] for part in self.parts])
            self.parts = []  # Their memory is free before the sum needs its own.
            self.parts, self._is_summed = [_sum(words, counts)], True
        return self.parts[0] if self.parts else (pa.array([], pa.large_string()), np.zeros(0, np.int64))


def joined(*parts: "pa.LargeStringArray | str") -> pa.LargeStringArray:
    scalars = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*scalars)


def _sum(words: pa.LargeStringArray, counts: np.ndarray) -> tuple[pa.LargeStringArray, np.ndarray]:
    """The hash table takes most of the memory, so many words are summed in shares, by their length."""
    if len(words) <= MANY:
        return _sum_at_once(words, counts)
    shares = pc.binary_length(words).to_numpy() % SHARES
    sums = [
        _sum_at_once(pc.filter(words, shares == share, memory_pool=_POOL), counts[shares == share])
        for share in range(SHARES)
    ]
    return pa.concat_arrays([part[0] for part in sums], _POOL), np.concatenate([part[1] for part in sums])


def _sum_at_once(words: pa.LargeStringArray, counts: np.ndarray) -> tuple[pa.LargeStringArray, np.ndarray]:
    encoded = pc.dictionary_encode(words, memory_pool=_POOL)
    return encoded.dictionary, np.bincount(encoded.indices.to_numpy(), counts).astype(np.int64)
