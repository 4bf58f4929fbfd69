"""The ids that a dataset already holds."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..auditing.counts import added_up
from ..corpus.cells import is_list
from ..tokenizer.view import TokenizerView

IGNORED = -100
"""The label that the loss skips."""
MOST_CLASSES = 20
_TOKEN_IDS = re.compile(r"(.*input|prompt|completion|chosen|rejected|token|target)_ids|ids")


def holds_integers(kind: pa.DataType) -> bool:
    return holds_integers(kind.value_type) if is_list(kind) else pa.types.is_integer(kind)


def holds_numbers(kind: pa.DataType) -> bool:
    if is_list(kind):
        return holds_numbers(kind.value_type)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


@dataclass(frozen=True, slots=True)
class Survey:
    """For each example of a column of ids: its length with and without padding, and whether it holds UNK."""

    widths: np.ndarray
    lengths: np.ndarray
    has_unk: np.ndarray
    highest: int

    @property
    def padded(self) -> bool:
        return bool((self.lengths < self.widths).any())

    @property
    def uniform(self) -> bool:
        return bool(self.widths.min() == self.widths.max())


class StoredIds:
    def __init__(self, dataset: Dataset, view: TokenizerView) -> None:
        self.dataset = dataset.with_format(None)
        self.types: dict[str, pa.DataType] = {field.name: field.type for field in dataset.features.arrow_schema}
        self.integer_lists = [name for name, kind in self.types.items() if is_list(kind) and holds_integers(kind)]
        self.id_columns = [name for name in self.integer_lists if _TOKEN_IDS.fullmatch(name)]
        self.pad_id = view.wrapper.pad_token_id
        unk_id = view.family.unk_token and view.backend.token_to_id(view.family.unk_token)
        self._unk_id = None if unk_id in (self.pad_id, view.wrapper.eos_token_id) else unk_id
        self._surveys: dict[str, Survey] = {}

    @cached_property
    def has_unk(self) -> np.ndarray:
        """A mask of the examples whose ids hold UNK. Labels count where they cannot be class numbers."""
        names = list(self.id_columns)
        if "labels" in self.integer_lists:
            labels = self.survey("labels")
            own_length = not labels.uniform and (labels.widths != self.survey(names[0]).widths).any()
            names += ["labels"] if labels.highest > 1000 or (own_length and labels.highest >= MOST_CLASSES) else []
        return np.any([self.survey(name).has_unk for name in names], axis=0)

    @cached_property
    def highest(self) -> int:
        return max(self.survey(name).highest for name in self.integer_lists if name in (*self.id_columns, "labels"))

    def uses(self) -> np.ndarray:
        """How often each id occurs, in the inputs and in labels that are a text of their own."""
        names = list(self.id_columns)
        if "labels" in self.integer_lists and (self.survey("labels").widths != self.survey(names[0]).widths).any():
            names += ["labels"] if self.survey("labels").highest >= MOST_CLASSES else []
        uses = np.zeros(0, np.int64)
        for table in self.dataset.select_columns(names).with_format("arrow").iter(10_000):
            for ids, _ in map(_flat, table.columns):
                uses = added_up(uses, np.bincount(ids[ids >= 0]))
        return uses

    def survey(self, name: str) -> Survey:
        if name not in self._surveys:
            masked = name == "input_ids" and "attention_mask" in self.integer_lists
            tables = self.dataset.select_columns([name, *["attention_mask"] * masked]).with_format("arrow")
            widths, lengths, has_unk, highest = zip(*map(self._survey, tables.iter(10_000)), strict=True)
            self._surveys[name] = Survey(np.hstack(widths), np.hstack(lengths), np.hstack(has_unk), max(highest))
        return self._surveys[name]

    def _survey(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        ids, examples = _flat(table.column(0))
        if table.num_columns > 1 and len(mask := _flat(table.column(1))[0]) == len(ids):
            real = mask != 0
        else:
            real = (ids != IGNORED) & (ids != self.pad_id)
        widths, lengths, unks = (
            np.bincount(r, minlength=len(table)) for r in (examples, examples[real], examples[ids == self._unk_id])
        )
        return widths, lengths, unks > 0, int(ids.max(initial=0))


def _flat(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    values, examples = column.combine_chunks(), np.arange(len(column))
    while is_list(values.type):
        values, examples = values.flatten(), np.repeat(examples, pc.list_value_length(values).fill_null(0).to_numpy())
    return values.fill_null(0).to_numpy(), examples
