"""Examples picked by a hash of their number, so that any way of sharing out a scan picks the same ones."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .fragmentation import WordCosts

NO_LIMIT = np.iinfo(np.int64).max
LOSSY_EXAMPLES = FEW_EXAMPLES = 300
KEPT_EXAMPLES = 10_000


def example_keys(start: int, stop: int) -> np.ndarray:
    """The SplitMix64 hash of each example number, as non-negative integers."""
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
    example: int
    column: str
    text: str


@dataclass
class Sample:
    """The examples that are measured after the scan. With a `size` of None, tokens are counted during it, on all."""

    size: int | None
    picked: Lowest = field(init=False)
    excerpts: list[Excerpt] = field(default_factory=list)
    word_costs: dict[str, WordCosts] = field(default_factory=dict)
    lossy: Lowest = field(default_factory=lambda: Lowest(LOSSY_EXAMPLES))
    lossy_excerpts: list[Excerpt] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.picked = Lowest(self.size or KEPT_EXAMPLES)

    def expect(self, num_examples: int) -> None:
        """Settle the examples ahead, so that none is copied only to be pushed out by a later one."""
        if self.size is not None:
            lowest = Lowest(self.size)
            for start in range(0, num_examples, 1 << 16):
                lowest.offer(example_keys(start, min(start + (1 << 16), num_examples)))
            self.picked.limit = lowest.limit

    def trim(self) -> None:
        self.excerpts = [item for item in self.excerpts if item.key <= self.picked.limit]
        self.lossy_excerpts = [item for item in self.lossy_excerpts if item.key <= self.lossy.limit]

    def first(self, num_examples: int) -> list[Excerpt]:
        """A smaller sample, for what costs more to measure."""
        keys = np.sort(self.picked.keys)[:num_examples]
        limit = int(keys[-1]) if len(keys) else -1
        return [item for item in self.excerpts if item.key <= limit]

    def merge(self, other: "Sample") -> None:
        self.picked.offer(other.picked.keys)
        self.lossy.offer(other.lossy.keys)
        for column, costs in other.word_costs.items():
            self.word_costs.setdefault(column, WordCosts()).merge(costs)
        self.excerpts += other.excerpts
        self.lossy_excerpts += other.lossy_excerpts
        self.trim()
