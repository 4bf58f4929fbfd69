"""Tokenizing a dataset again, in a way that has been proven to give its stored ids."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from .._compat import fingerprint_of
from ..garbage import without_collecting
from ..options import Preprocess
from .datasets import derived_fingerprint
from .guesses import Examples
from .stored_ids import StoredIds

PROOF_EXAMPLES = 64  # Of each kind: the first, the shortest, the longest, those with UNK and those with loss.
ONE_BATCH_EXAMPLES = 100_000


@dataclass(frozen=True)
class Retokenizer(ABC):
    """A way from the `columns` of `text` to the `outputs` of `stored`."""

    stored: StoredIds
    text: Dataset
    columns: Sequence[str]
    outputs: Sequence[str]

    @abstractmethod
    def rebuild(self, changed: np.ndarray, vocabulary: str) -> Dataset:
        """The stored dataset with at least the `changed` examples encoded again. `vocabulary` is a cache key."""


@dataclass(frozen=True)
class FunctionRetokenizer(Retokenizer):
    """Calls a batched function. With `pads_to_longest`, examples affect each other."""

    function: Preprocess
    pads_to_longest: bool

    def encode(self, examples: Examples) -> dict[str, Any]:
        result = self.function(dict(examples))
        return {name: as_lists(result[name]) for name in self.outputs}

    def rebuild(self, changed: np.ndarray, vocabulary: str) -> Dataset:
        dataset = self.stored.dataset
        examples = np.arange(len(dataset)) if self.pads_to_longest else np.flatnonzero(changed)
        whole = len(examples) == len(dataset)
        part, text = (dataset, self.text) if whole else (_select(dataset, examples), _select(self.text, examples))
        one_batch = (
            self.pads_to_longest and self.stored.survey("input_ids").uniform and len(examples) <= ONE_BATCH_EXAMPLES
        )

        @without_collecting()
        def renewed(table: pa.Table, indices: list[int]) -> pa.Table:
            return _with_columns(table, self.encode(text[indices[0] : indices[-1] + 1]))

        patch = (
            part.with_format("arrow")
            .map(
                renewed,
                batched=True,
                batch_size=None if one_batch else 1000,
                with_indices=True,
                features=dataset.features,
                new_fingerprint=derived_fingerprint(
                    part, fingerprint_of(text), vocabulary, self.encode(text[:PROOF_EXAMPLES])
                ),
                desc="Re-encoding",
            )
            .with_format(None)
        )
        if whole:
            return patch
        order = np.arange(len(dataset))
        order[examples] = len(dataset) + np.arange(len(examples))
        return _select(concatenate_datasets([dataset, patch], split=dataset.split), order)


def _select(dataset: Dataset, examples: np.ndarray) -> Dataset:
    return dataset.select(examples, keep_in_memory=True)


def _with_columns(table: pa.Table, columns: Mapping[str, list[Any]]) -> pa.Table:
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))
    return table


def as_lists(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [as_lists(item) for item in value]
    return list(value) if isinstance(value, tuple) else value
