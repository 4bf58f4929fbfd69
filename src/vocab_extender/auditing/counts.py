"""The counts that a scan collects. Merging them is associative, so processes and ranks can share the work."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .sample import Sample

MAX_LOST_WORDS = 1_000_000
MAX_WORD_LENGTH = 200
SLACK = 1.25  # Each cut of the words sorts their counts, so some room is left between cuts.


@dataclass
class ColumnCounts:
    """One column's counts. A key of `words` starts with a space where the word's token would."""

    num_lossy: int = 0
    characters: int = 0
    unk_tokens: int = 0
    spelt_unks: int = 0
    misdecoded: int = 0
    seen: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)
    words: Counter[str] = field(default_factory=Counter)
    words_truncated: bool = False

    def add_words(self, counts: Iterable[tuple[str, int]]) -> None:
        for word, count in counts:
            self.words[_shortened(word)] += count

    def count_words(self, words: list[str]) -> None:
        self.words.update(map(_shortened, words) if max(map(len, words), default=0) > MAX_WORD_LENGTH else words)

    def cap_words(self, slack: float = 1) -> None:
        """Drop the rarest words. Which ones must not depend on the order in which they were found."""
        if len(self.words) > MAX_LOST_WORDS * slack:
            words = list(self.words)
            table = pa.table(
                [np.fromiter(self.words.values(), np.int64), pa.array(words, pa.large_string())], ["n", "word"]
            )
            for index in pc.sort_indices(table, [("n", "descending"), ("word", "ascending")])[
                MAX_LOST_WORDS:
            ].to_pylist():
                del self.words[words[index]]
            self.words_truncated = True

    def merge(self, other: "ColumnCounts") -> None:
        for name in (name for name, value in vars(self).items() if type(value) is int):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.seen.update(other.seen)
        self.lost.update(other.lost)
        self.causes.update(other.causes)
        self.words_truncated |= other.words_truncated
        self.words.update(other.words)
        self.cap_words(SLACK)


@dataclass
class Counts:
    """One split's counts."""

    sample: Sample
    num_examples: int = 0
    num_lossy: int = 0
    columns: dict[str, ColumnCounts] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)
    lossy_bits: dict[int, bytes] = field(default_factory=dict)
    """For a `Dataset`, one bit for each example, by the first example of its batch."""

    def merge(self, other: "Counts") -> None:
        self.num_examples += other.num_examples
        self.num_lossy += other.num_lossy
        self.unread |= other.unread
        self.lossy_bits |= other.lossy_bits
        self.sample.merge(other.sample)
        for name, counts in other.columns.items():
            self.columns.setdefault(name, ColumnCounts()).merge(counts)

    def total(self) -> ColumnCounts:
        return total_of(list(self.columns.values()))

    def lossy_examples(self) -> np.ndarray:
        """A mask of the examples with loss."""
        mask = np.zeros(self.num_examples, bool)
        for start, bits in self.lossy_bits.items():
            mask[start + np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))] = True
        return mask


def _shortened(word: str) -> str:
    return word if len(word) <= MAX_WORD_LENGTH else word[: MAX_WORD_LENGTH - 1] + "…"


def total_of(parts: list[ColumnCounts]) -> ColumnCounts:
    if len(parts) == 1:
        return parts[0]
    total = ColumnCounts()
    for counts in parts:
        total.merge(counts)
    total.cap_words()
    return total


def by_count(counts: Mapping[str, int]) -> dict[str, int]:
    """Most frequent first, and ties in code point order, whatever order they were found in."""
    return {key: counts[key] for key in sorted(sorted(counts), key=counts.__getitem__, reverse=True)}
