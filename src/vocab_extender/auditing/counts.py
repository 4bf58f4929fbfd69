"""The counts that a scan collects. Merging them is associative, so processes and ranks can share the work."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..data.batches import TEXT
from .sample import Sample
from .words import Words

MAX_LOST_WORDS = 1_000_000
SLACK = 1.25  # Dropping the rarest words is slow, so a scan waits until they exceed the limit by this factor.


@dataclass
class ColumnCounts:
    """One column's counts. A key of `words` starts with a space where the word's token would."""

    num_lossy: int = 0
    characters: int = 0
    unk_tokens: int = 0
    spelt_unks: int = 0
    misdecoded: int = 0
    long_phrases: int = 0
    """The words over WordPiece's limit that are in a script without spaces, and so are whole phrases."""
    seen: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)
    words: Words = field(default_factory=Words)
    words_truncated: bool = False

    def cap_words(self, slack: float = 1) -> None:
        self.words_truncated |= self.words.keep_commonest(MAX_LOST_WORDS, slack)

    def merge(self, other: "ColumnCounts") -> None:
        for name in "num_lossy", "characters", "unk_tokens", "spelt_unks", "misdecoded", "long_phrases":
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.seen.update(other.seen)
        self.lost.update(other.lost)
        self.causes.update(other.causes)
        self.words_truncated |= other.words_truncated
        self.words.merge(other.words)
        self.cap_words(SLACK)


@dataclass
class Counts:
    """One split's counts."""

    sample: Sample
    num_examples: int = 0
    num_lossy: int = 0
    columns: dict[str, ColumnCounts] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)
    """Those of the `unread` columns that hold plain text, and were just not chosen."""
    labels: set[str] = field(default_factory=set)
    """The columns that were read and look like ids or labels. How finely those are cut does not matter."""
    lossy: np.ndarray | None = None
    """For a `Dataset`, a mask of the examples with loss."""
    uses: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """How often the text uses each id, if the scan counted that."""

    @classmethod
    def of_nothing(cls) -> "Counts":
        return cls(Sample(None), columns={TEXT: ColumnCounts()})

    def merge(self, other: "Counts") -> None:
        self.uses = sum_counts(self.uses, other.uses)
        self.num_examples += other.num_examples
        self.num_lossy += other.num_lossy
        self.unread |= other.unread
        if other.lossy is not None:
            self.lossy = other.lossy if self.lossy is None else self.lossy | other.lossy
        self.sample.merge(other.sample)
        for name, counts in other.columns.items():
            self.columns.setdefault(name, ColumnCounts()).merge(counts)

    def total(self) -> ColumnCounts:
        return total_of(list(self.columns.values()))


def sum_counts(*uses: np.ndarray) -> np.ndarray:
    """The sum of arrays of counts by id, which may differ in length."""
    total = np.zeros(max(map(len, uses)), np.int64)
    for counts in uses:
        total[: len(counts)] += counts
    return total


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
