"""Examples picked by a hash of their number, so that any way of sharing out a scan picks the same ones."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .fragmentation import WordCosts

NO_LIMIT = np.iinfo(np.int64).max
LOSSY_EXAMPLES = MEASURED_EXAMPLES = 300
KEPT_EXAMPLES = 10_000


def example_keys(numbers: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash of each example number, as non-negative integers."""
    keys = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((keys ^ (keys >> np.uint64(31))) >> np.uint64(1)).view(np.int64)


@dataclass
class LowestKeys:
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


class Keyed(NamedTuple):
    """Strings of one column, each with its example's key."""

    keys: np.ndarray
    texts: pa.LargeStringArray


@dataclass
class Sample:
    """The examples that are measured after the scan. With a `size` of None, tokens are counted during it, on all."""

    size: int | None
    picked: LowestKeys = field(init=False)
    texts: dict[str, list[Keyed]] = field(default_factory=dict)
    word_costs: dict[str, WordCosts] = field(default_factory=dict)
    lossy: LowestKeys = field(default_factory=lambda: LowestKeys(LOSSY_EXAMPLES))
    lossy_excerpts: list[Excerpt] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.picked = LowestKeys(self.size or KEPT_EXAMPLES)

    def fix_limit(self, num_examples: int) -> None:
        """Work out the highest key of the final sample ahead, so that no example is copied and later dropped."""
        lowest = LowestKeys(self.picked.size)
        for start in range(0, num_examples, 1 << 16):
            lowest.offer(example_keys(np.arange(start, min(start + (1 << 16), num_examples))))
        self.picked.limit = lowest.limit

    def trim(self) -> None:
        self.texts = {name: [self.up_to(name, self.picked.limit)] for name in self.texts}
        self.lossy_excerpts = [item for item in self.lossy_excerpts if item.key <= self.lossy.limit]

    def num_strings(self) -> int:
        return len(self.lossy_excerpts) + sum(len(part.keys) for parts in self.texts.values() for part in parts)

    def column(self, name: str, num_examples: int | None = None) -> pa.LargeStringArray:
        """A column's strings in the order of their keys. `num_examples` takes fewer, for what costs more to measure."""
        keys = np.sort(self.picked.keys)[:num_examples]
        return self.up_to(name, int(keys[-1]) if len(keys) else -1).texts

    def first(self, num_examples: int) -> list[str]:
        return [text for name in self.texts for text in self.column(name, num_examples).to_pylist()]

    def up_to(self, name: str, limit: int) -> Keyed:
        parts = self.texts.get(name) or [Keyed(np.zeros(0, np.int64), pa.array([], pa.large_string()))]
        keys = np.concatenate([part.keys for part in parts])
        order = np.argsort(keys, kind="stable")[: np.count_nonzero(keys <= limit)]
        return Keyed(keys[order], pa.concat_arrays([part.texts for part in parts]).take(order))

    def merge(self, other: "Sample") -> None:
        self.picked.offer(other.picked.keys)
        self.lossy.offer(other.lossy.keys)
        for column, costs in other.word_costs.items():
            self.word_costs.setdefault(column, WordCosts()).merge(costs)
        for name, parts in other.texts.items():
            self.texts[name] = [*self.texts.get(name, ()), *parts]
        self.lossy_excerpts += other.lossy_excerpts
        self.trim()
