"""Tokenizing a dataset again, in a way that gives its stored ids for every example that is replaced.

Nothing is taken on trust: word tags or answer spans that slip by one token would poison training silently.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from .._utils.compat import fingerprint_of, lend_backend
from .._utils.garbage import without_collecting
from .._utils.undo import Undo
from ..options import Preprocess
from ..tokenizer.components import keeping_settings
from .datasets import derived_fingerprint
from .history import History
from .stored_ids import SAMPLE_SIZE, StoredIds

BATCH_EXAMPLES, ONE_BATCH_EXAMPLES = 1000, 100_000
NEVER = -1
Examples = Mapping[str, list[Any]]


class Unrepeatable(Exception):
    """Why the stored ids cannot be made again. It matters only if they are stale."""


@dataclass(frozen=True)
class Retokenizer(ABC):
    """A way from the `columns` of `text` to the `outputs` of `stored`."""

    stored: StoredIds
    text: Dataset
    history: History
    columns: Sequence[str]
    outputs: Sequence[str]

    @abstractmethod
    def prove(self, examples: np.ndarray) -> bool:
        """Raise unless this way made those examples. Returns whether an earlier state of the tokenizer made any."""

    @abstractmethod
    def rebuild(self, examples: np.ndarray, vocabulary: str) -> Dataset:
        """The stored dataset with at least those examples encoded again. `vocabulary` is a cache key."""


@dataclass(frozen=True)
class FunctionRetokenizer(Retokenizer):
    """Calls a batched function. With `pads_to_longest`, examples affect each other."""

    function: Preprocess
    pads_to_longest: bool

    def encode(self, examples: Examples) -> dict[str, Any]:
        result = self.function(dict(examples))
        return {name: as_lists(result[name]) for name in self.outputs}

    def prove(self, examples: np.ndarray) -> bool:
        examples = self._with_neighbours(examples)
        are_old = [self.prove_batch(batch) for batch in np.array_split(examples, len(examples) // BATCH_EXAMPLES + 1)]
        return any(are_old)

    def prove_batch(self, examples: np.ndarray) -> bool:
        """As `prove`, for just these examples in one call."""
        all_ages = self.ages(examples)
        for name, ages in all_ages.items():
            if NEVER in ages:
                raise Unrepeatable(f"row {examples[ages.argmin()]} has other {name!r}")
        return any(ages.any() for ages in all_ages.values())

    @without_collecting()
    def ages(self, examples: np.ndarray) -> dict[str, np.ndarray]:
        """For each output and example, how many versions back the tokenizer gives the stored value, or `NEVER`."""
        text, stored = self.text[examples.tolist()], self.stored.dataset.select_columns(self.outputs)[examples.tolist()]
        ages, held = {name: np.full(len(examples), NEVER) for name in self.outputs}, self.history.held
        for age, version in enumerate(self.history.versions()):
            with Undo() as undo, keeping_settings(version.backend):
                if version is not held:  # The user's function calls their own object, so no copy would do.
                    lend_backend(held.wrapper, version.backend, undo)
                result = self.encode(text)
            for name, values in result.items():
                if not self.stored.holds_integers(name):  # Floats are rounded as they are stored.
                    values = pa.array(values, self.stored.types[name]).to_pylist()
                is_same = [a == b or self._differ_in_padding(a, b) for a, b in zip(values, stored[name], strict=True)]
                ages[name][(ages[name] == NEVER) & is_same] = age
            if not any(NEVER in found for found in ages.values()):
                break
        return ages

    def _differ_in_padding(self, one: Any, other: Any) -> bool:
        if not (self.pads_to_longest and isinstance(one, list) and isinstance(other, list)):
            return False
        step = 1 if self.history.held.wrapper.padding_side == "right" else -1
        short, long = sorted((one[::step], other[::step]), key=len)
        return long == short + long[-1:] * (len(long) - len(short))

    def _with_neighbours(self, examples: np.ndarray) -> np.ndarray:
        """All the examples, if one's padding depends on the others in its batch."""
        return np.arange(len(self.text)) if self.pads_to_longest else examples

    def rebuild(self, examples: np.ndarray, vocabulary: str) -> Dataset:
        dataset, examples = self.stored.dataset, self._with_neighbours(examples)
        whole = len(examples) == len(dataset)
        part, text = (dataset, self.text) if whole else (_select(dataset, examples), _select(self.text, examples))
        is_uniform = all(np.ptp(column.widths) == 0 for column in self.stored.columns)
        one_batch = self.pads_to_longest and is_uniform and len(examples) <= ONE_BATCH_EXAMPLES

        @without_collecting()
        def renewed(table: pa.Table, indices: list[int]) -> pa.Table:
            for name, values in self.encode(text[indices[0] : indices[-1] + 1]).items():
                field = table.schema.field(name)
                table = table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))
            return table

        key = derived_fingerprint(part, fingerprint_of(text), vocabulary, self.encode(text[:SAMPLE_SIZE]))
        patch = part.with_format("arrow").map(
            renewed,
            batched=True,
            batch_size=None if one_batch else BATCH_EXAMPLES,
            with_indices=True,
            features=dataset.features,
            new_fingerprint=key,
            desc="Re-encoding",
        )
        if whole:
            return patch.with_format(None)
        order = np.arange(len(dataset))
        order[examples] = len(dataset) + np.arange(len(examples))
        return _select(concatenate_datasets([dataset, patch.with_format(None)], split=dataset.split), order)


def _select(dataset: Dataset, examples: np.ndarray) -> Dataset:
    return dataset.select(examples, keep_in_memory=True)


def as_lists(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: as_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [as_lists(item) for item in value]
    return list(value) if isinstance(value, tuple) else value
