"""A split with its columns chosen, as batches of text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from operator import add
from typing import TypeVar

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from .._utils.compat import reads_tables, stored_rows
from ..options import TextData
from .batches import BATCH_BYTES, Batch, python_batches, stream_batches, table_batches
from .cells import holds_bytes, holds_text, strings_in
from .columns import columns_to_audit
from .partitions import Partitions, is_dask
from .split import Split, iterate, splits_of

TABLE_EXAMPLES = 50_000
STREAM_EXAMPLES = 32_768
Result = TypeVar("Result")


@dataclass(frozen=True)
class Corpus:
    """With `columns` of None, every column that turns out to hold text is read."""

    split: Split
    columns: Sequence[str] | None

    @property
    def unread(self) -> set[str]:
        """The columns that could hold text and are not read whole, as far as is known before reading."""
        schema, read = self.split.schema, self.columns or self.split.names
        in_bytes = {field.name for field in schema or () if holds_bytes(field.type)}
        return in_bytes | {name for name in self.split.text_columns if name not in read}

    def part(self, start: int, stop: int) -> Iterator[Batch]:
        """Some examples of a `Dataset`, counted in the order in which they are stored, which is the fastest to read."""
        table = self.split.dataset.data.table.select(self.columns)
        if self._stored_order is None:
            return table_batches(table.slice(start, stop - start), np.arange(start, stop))
        numbers, rows = (array[start:stop] for array in self._stored_order)
        return table_batches(table.slice(rows[0], rows[-1] + 1 - rows[0]), numbers, rows - rows[0])

    def collect(self, function: Callable[[Batch], Result]) -> Iterable[Result]:
        """`function` of each batch, which for Dask runs on the workers."""
        if is_dask(self.split.dataset):
            return self.partitions.reduce(partial(_each, function), add)
        return map(function, self.batches())

    @cached_property
    def partitions(self) -> Partitions:
        return Partitions(self.split.dataset, self.columns, self.split.max_rows)

    @cached_property
    def _stored_order(self) -> tuple[np.ndarray, np.ndarray] | None:
        if (rows := stored_rows(self.split.dataset)) is None:
            return None
        numbers = np.argsort(rows)
        return numbers, rows[numbers]

    def batches(self) -> Iterator[Batch]:
        split, columns = self.split, self.columns
        data = split.dataset if split.schema is None else split.dataset.select_columns(columns)
        if isinstance(data, Dataset):
            for start in range(0, len(data), TABLE_EXAMPLES):
                yield from self.part(start, min(start + TABLE_EXAMPLES, len(data)))
        elif isinstance(data, IterableDataset) and reads_tables(data):
            data = data if split.max_rows is None else data.take(split.max_rows)
            # A stream hands out a fixed number of examples at a time, so its first examples set that number.
            longest = max(sum(map(len, strings_in(list(example.values())))) for example in split.head)
            tables = data.with_format("arrow").iter(max(1, min(STREAM_EXAMPLES, BATCH_BYTES // (longest + 1))))
            yield from stream_batches(table.select(self._text_of(table.schema)) for table in tables)
        else:
            yield from python_batches(islice(iterate(data), split.max_rows), columns)

    def _text_of(self, schema: pa.Schema) -> list[str]:
        """The columns to read from one table of a stream, whose types may show only as it goes."""
        fields = [field for field in schema if self.columns is None or field.name in self.columns]
        for field in fields:
            if self.columns is not None and pa.types.is_primitive(field.type) and not pa.types.is_null(field.type):
                raise self.split.not_text(field.name)
        return [field.name for field in fields if holds_text(field.type)]


def corpora_to_audit(
    dataset: TextData, columns: Sequence[str] | None, max_rows: int | None
) -> Iterator[tuple[str, Corpus]]:
    """Each split that is not empty, with its name. A single dataset has the name ""."""
    parts = splits_of(dataset) or {"": dataset}
    filled = {name: part for name, part in parts.items() if not isinstance(part, Dataset) or len(part)}
    for name, part in (filled or parts).items():  # If all are empty, `Split` raises the error.
        split = Split(part, max_rows)
        yield name, Corpus(split, columns_to_audit(split, columns))


def _each(function: Callable[[Batch], Result], batches: Iterable[Batch]) -> list[Result]:
    return list(map(function, batches))
