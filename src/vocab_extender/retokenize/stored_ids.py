"""The lists of integers in a dataset, and which of them are token ids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from .._utils.compat import stored_rows
from ..auditing.counts import sum_counts
from ..data.cells import is_list, strings_in
from ..tokenizer.view import TokenizerView
from ..tokenizer.whisper import is_whisper
from .history import REMOVED, Change, History

IGNORED = -100
"""The label that the loss skips."""
BATCH_EXAMPLES, SAMPLE_SIZE = 10_000, 64
LEAST_FRAMED = 0.9  # Of the examples, which then have special tokens such as [CLS] and [SEP] at their ends.
# Class labels are low numbers. Up to `FEW_IDS` ids of text reach `FEW_CLASSES`, and more reach `MANY_CLASSES`.
FEW_IDS, FEW_CLASSES, MANY_CLASSES = 12, 100, 2000
LEAST_FALLS = 0.2  # Text steps down to a lower id about half of the time. Positions and sorted lists never do.
MOST_MISMATCHES = 0.25  # Ids from text differ from its encoding in a few places, as where two texts were joined.


class IntegerColumn:
    """A column of lists of integers, at any depth. `path` is its name, and then the keys within its dicts."""

    def __init__(self, dataset: Dataset, path: tuple[str, ...]) -> None:
        self.dataset, self.path, self.name = dataset, path, ".".join(path)

    def flat(self, array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The integers end to end, and where each example's begin and the last one's end."""
        keys, bounds = list(self.path[1:]), np.arange(len(array) + 1)
        while not pa.types.is_integer(array.type):
            if is_list(array.type):
                bounds = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())[bounds]
                array = array.flatten()
            else:
                array = pc.struct_field(array, keys.pop(0))
        return array.fill_null(IGNORED if pa.types.is_signed_integer(array.type) else 0).to_numpy(), bounds

    def measure(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """A value for each example, which `function` works out from a batch in its `flat` form."""
        return per_example(self.dataset, self.path[0], lambda array: function(*self.flat(array)))

    def count(self, is_counted: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return self.measure(lambda ids, bounds: np.diff(np.searchsorted(np.flatnonzero(is_counted(ids)), bounds)))

    @cached_property
    def widths(self) -> np.ndarray:
        return self.measure(lambda _, bounds: np.diff(bounds))

    @cached_property
    def highest(self) -> np.ndarray:
        """Each example's highest integer, or 0."""
        found = self.measure(
            lambda ids, bounds: np.maximum.reduceat(np.append(ids, np.zeros(1, ids.dtype)), bounds)[:-1]
        )
        return np.where(self.widths > 0, found, 0)

    def has_new_ids(self, change: Change) -> np.ndarray:
        """A mask of the examples that hold an id which text has had only since the change."""
        found = self.highest >= change.first_id
        if old_ids := change.old_ids_in_use:
            found |= self.count(lambda ids: np.isin(ids, old_ids)) > 0
        return found

    def rows(self, examples: np.ndarray) -> list[list[int]]:
        table = self.dataset.select_columns(self.path[0]).with_format("arrow")[examples.tolist()]
        ids, bounds = self.flat(table.column(0).combine_chunks())
        return [ids[start:end].tolist() for start, end in pairwise(bounds)]

    def all_rows(self) -> list[list[int]]:
        return self.rows(np.arange(len(self.dataset)))


class StoredIds:
    """`columns` are those of the `integers` that hold token ids."""

    def __init__(self, dataset: Dataset, history: History, text: Dataset | None = None) -> None:
        wrapper, unk = history.held.wrapper, history.held.family.unk_token
        self.dataset = dataset.with_format(None)
        self.types: dict[str, pa.DataType] = {field.name: field.type for field in dataset.features.arrow_schema}
        self.integers = integer_columns(self.dataset)
        self.columns = [column for column in self.integers if _holds_ids(column, history, text)]
        self.pad_id = wrapper.pad_token_id
        unk_id = history.held.backend.token_to_id(unk) if unk else None
        self._unk_id = None if unk_id in (self.pad_id, wrapper.eos_token_id) else unk_id

    def holds_integers(self, name: str) -> bool:
        return any(_integer_lists((name,), self.types[name], in_list=True))

    def list_lengths(self, name: str) -> np.ndarray:
        """The length of each example's list in any column, or zeros if the column holds no lists."""
        if not is_list(self.types[name]):
            return np.zeros(len(self.dataset), int)
        return per_example(self.dataset, name, lambda array: pc.list_value_length(array).fill_null(0).to_numpy())

    def unpadded_lengths(self, column: IntegerColumn) -> np.ndarray:
        return column.count(lambda ids: (ids != IGNORED) & (ids != self.pad_id))

    @cached_property
    def unks(self) -> dict[str, np.ndarray]:
        """For each column, the UNK tokens in each example."""
        return {column.name: column.count(lambda ids: ids == self._unk_id) for column in self.columns}

    def lose_no_more(self, unk_tokens: int, unk_rate: float) -> bool:
        """Whether text with so many UNK tokens explains those in the ids. Overlapping windows repeat some."""
        expected = (max(unk_tokens, unk_rate * self.unpadded_lengths(column).sum()) for column in self.columns)
        return all(unks.sum() <= 3 * most for unks, most in zip(self.unks.values(), expected, strict=True))

    def uses(self) -> np.ndarray:
        """How often each id occurs. A column that has the lengths of an earlier one is taken for its copy."""
        uses = np.zeros(0, np.int64)
        for column in {column.widths.tobytes(): column for column in reversed(self.columns)}.values():
            for table in self.dataset.select_columns(column.path[0]).with_format("arrow").iter(BATCH_EXAMPLES):
                ids, _ = column.flat(table.column(0).combine_chunks())
                uses = sum_counts(uses, np.bincount(ids[ids >= 0]))
        return uses


def integer_columns(dataset: Dataset) -> list[IntegerColumn]:
    paths = (path for field in dataset.features.arrow_schema for path in _integer_lists((field.name,), field.type))
    return [IntegerColumn(dataset, path) for path in paths]


def per_example(dataset: Dataset, name: str, function: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """The column is read in the order in which it is stored, which for a shuffled dataset is many times faster."""
    column, rows = dataset.data.table.column(name), stored_rows(dataset)
    batches = (column.slice(start, BATCH_EXAMPLES).combine_chunks() for start in range(0, len(column), BATCH_EXAMPLES))
    values = np.concatenate(list(map(function, batches)))
    return values if rows is None else values[rows]


def evenly_spaced(examples: np.ndarray, count: int = SAMPLE_SIZE) -> np.ndarray:
    """Up to `count` of them, from the first to the last."""
    return examples if len(examples) <= count else examples[np.linspace(0, len(examples) - 1, count).astype(int)]


def mismatches(view: TokenizerView, rows: Sequence[Sequence[int]]) -> np.ndarray:
    """For each row, the neighbouring ids that `view` would not give for the text that they spell."""
    markers = set(view.added_ids.values())
    runs = [groupby(row, lambda index: 0 <= index < view.size and index not in markers) for row in rows]
    parts = [(place, list(run)) for place, row in enumerate(runs) for is_text, run in row if is_text]
    texts = view.backend.decode_batch([ids for _, ids in parts])
    # A run can begin inside a word. A character that no vocabulary has puts its text there too.
    encodings = (
        view.encode(view.encoder, [lead + text for text in texts], ids_only=True) for lead in ("", "\U0010fffd")
    )
    counts = np.array([list(row).count(REMOVED) for row in rows])
    for (place, ids), first, inner in zip(parts, *encodings, strict=True):
        counts[place] += len(set(pairwise(ids)).difference(pairwise(first.ids), pairwise(inner.ids)))
    return counts


def _integer_lists(path: tuple[str, ...], kind: pa.DataType, in_list: bool = False) -> Iterator[tuple[str, ...]]:
    if is_list(kind):
        yield from _integer_lists(path, kind.value_type, in_list=True)
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _integer_lists((*path, field.name), field.type, in_list)
    elif in_list and pa.types.is_integer(kind):
        yield path


def _holds_ids(column: IntegerColumn, history: History, text: Dataset | None) -> bool:
    """Models read ids from `input_ids`. Another column holds them if it shows a text's encoding, or spells text."""
    if column.path[-1] == "input_ids" or (column.name == "labels" and is_whisper(history.held)):
        return True
    if column.highest.max() < 2:  # A mask.
        return False
    examples, padding = evenly_spaced(np.flatnonzero(column.highest > 0)), (IGNORED, history.held.wrapper.pad_token_id)
    rows = [[index for index in row if index not in padding] for row in column.rows(examples)]
    if frame := [index for index in history.held.encode_with_special_tokens("") if index not in padding]:
        is_framed = (len(row) > len(frame) and {row[0], row[-1]} >= {frame[0], frame[-1]} for row in rows)
        if sum(is_framed) >= LEAST_FRAMED * len(rows):
            return True
    if text is not None and _begin_as_their_text(rows, text[examples.tolist()], history):
        return True
    return _spell_text(rows, column.highest.max(), history)


def _begin_as_their_text(rows: list[list[int]], text: Mapping[str, list[Any]], history: History) -> bool:
    """Whether at least half of the rows begin with the first ids of some text column."""
    for view in history.versions():
        for cells in text.values():
            encodings = view.encode(view.encoder, (" ".join(strings_in(cell))[:200] for cell in cells), ids_only=True)
            if 2 * sum(row[:8] == e.ids[:8] for row, e in zip(rows, encodings, strict=True) if row) >= len(rows):
                return True
    return False


def _spell_text(rows: list[list[int]], highest: int, history: History) -> bool:
    """Whether the integers look like the ids of some text, and not like classes or positions."""
    view, steps = history.held, [step for row in rows for step in pairwise(row)]
    largest = max([view.size, *map(len, history.renumberings), view.trim.original_size if view.trim else 0])
    is_short = len(rows) + len(steps) <= FEW_IDS
    if not min(view.size // 8, FEW_CLASSES if is_short else MANY_CLASSES) <= highest < largest:
        return False
    if not is_short and sum(first > second for first, second in steps) <= LEAST_FALLS * len(steps):
        return False
    if highest >= view.size or view.is_mirror or (view.trim and not history.renumberings):  # They cannot be read.
        return True
    readings = history.readings(rows)
    return any(mismatches(v, ids).sum() <= MOST_MISMATCHES * len(steps) for v in history.versions() for ids in readings)
