"""Rows picked by a hash of their number, so that any way of sharing out a scan picks the same ones."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .fragmentation import WordCosts

NO_LIMIT = np.iinfo(np.int64).max
WORD_ROWS = 500
LOSSY_ROWS = 300


def row_keys(start: int, stop: int) -> np.ndarray:
    """The SplitMix64 hash of each row number, as non-negative integers."""
    keys = (np.arange(start, stop, dtype=np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((keys ^ (keys >> np.uint64(31))) >> np.uint64(1)).view(np.int64)


@dataclass
class Lowest:
    """The `size` lowest keys seen so far. A key above `limit` is known not to be among them."""

    size: int
    limit: int = NO_LIMIT
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def offer(self, keys: np.ndarray) -> None:
        self.keys = np.concatenate([self.keys, keys[keys <= self.limit]])
        if len(self.keys) > self.size:
            self.keys = np.partition(self.keys, self.size - 1)[: self.size]
            self.limit = int(self.keys[-1])


class Excerpt(NamedTuple):
    key: int
    row: int
    column: str
    text: str


@dataclass
class Sample:
    """What is measured on some rows only. With a `size` of None, tokens are counted on all of them."""

    size: int | None
    counted: Lowest = field(init=False)
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    """For each column, lines of a row's key, tokens and characters."""
    worded: Lowest = field(init=False)
    word_excerpts: list[Excerpt] = field(default_factory=list)
    word_costs: dict[str, WordCosts] = field(default_factory=dict)
    lossy: Lowest = field(default_factory=lambda: Lowest(LOSSY_ROWS))
    lossy_excerpts: list[Excerpt] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.counted = Lowest(self.size or 0)
        self.worded = Lowest(min(self.size or 0, WORD_ROWS))

    def expect(self, num_rows: int) -> None:
        """Settle the rows ahead, so that none is tokenized only to be pushed out by a later one."""
        if self.size is not None:
            lowest = Lowest(self.size)
            for start in range(0, num_rows, 1 << 16):
                lowest.offer(row_keys(start, min(start + (1 << 16), num_rows)))
            self.counted.limit = lowest.limit
            self.worded.offer(lowest.keys)
            self.worded = Lowest(self.worded.size, self.worded.limit)

    def add_counts(self, column: str, lines: np.ndarray) -> None:
        if column in self.counts:
            lines = np.concatenate([self.counts[column], lines])
        if self.size is None:
            lines = lines.sum(axis=0, keepdims=True) * [0, 1, 1]
        self.counts[column] = lines

    def trim(self) -> None:
        self.counts = {name: lines[lines[:, 0] <= self.counted.limit] for name, lines in self.counts.items()}
        self.word_excerpts = [item for item in self.word_excerpts if item.key <= self.worded.limit]
        self.lossy_excerpts = [item for item in self.lossy_excerpts if item.key <= self.lossy.limit]

    def merge(self, other: "Sample") -> None:
        self.counted.offer(other.counted.keys)
        self.worded.offer(other.worded.keys)
        self.lossy.offer(other.lossy.keys)
        for column, lines in other.counts.items():
            self.add_counts(column, lines)
        for column, costs in other.word_costs.items():
            self.word_costs.setdefault(column, WordCosts()).merge(costs)
        self.word_excerpts += other.word_excerpts
        self.lossy_excerpts += other.lossy_excerpts
        self.trim()
