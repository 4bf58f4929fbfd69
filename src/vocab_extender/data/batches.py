"""Cutting examples into batches of about the same number of bytes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ..errors import VocabExtenderError
from .cells import Cells, cells_of, leaves_of, offsets_of, slices_of

BATCH_BYTES = 2 << 20
MAX_EXAMPLE_BYTES = 32 << 20
TEXT = "text"
"""The column name of plain strings."""


@dataclass(frozen=True, slots=True)
class Batch:
    numbers: np.ndarray
    """Each example's number as the user sees it. They need not be in order."""
    columns: dict[str, Cells]
    unread: frozenset[str]
    """The columns that hold something which could be text, and is not in `columns`."""


def table_batches(table: pa.Table, numbers: np.ndarray, rows: np.ndarray | None = None) -> Iterator[Batch]:
    """Cut a table until its parts are small. Until then it is only a view of the dataset's memory.

    The examples are its ascending `rows`, or all of them.
    """
    if not len(numbers):
        return
    size = table.nbytes
    if size > 1.5 * BATCH_BYTES and len(table) > 1:
        step = math.ceil(len(table) / (size // BATCH_BYTES + 1))
        for offset in range(0, len(table), step):
            part = table.slice(offset, step)
            if rows is None:
                yield from table_batches(part, numbers[offset : offset + step])
            else:
                first, last = np.searchsorted(rows, [offset, offset + step])
                yield from table_batches(part, numbers[first:last], rows[first:last] - offset)
    elif rows is not None and not np.array_equal(rows, np.arange(len(table))):
        step = max(len(table), len(table) * BATCH_BYTES // (size + 1))  # A row can be there many times.
        for offset in range(0, len(rows), step):
            yield from table_batches(table.take(rows[offset : offset + step]), numbers[offset : offset + step])
    else:
        found = {name: cells_of(table[name].combine_chunks()) for name in table.column_names}
        columns = {name: cells for name, (cells, _) in found.items()}
        if size > MAX_EXAMPLE_BYTES:
            _check_size(int(numbers[0]), sum(int(np.ptp(offsets_of(cells.texts))) for cells in columns.values()))
        yield Batch(numbers, columns, frozenset(name for name, (_, unread) in found.items() if unread))


def stream_batches(tables: Iterable[pa.Table]) -> Iterator[Batch]:
    start = size = 0
    held: list[pa.Table] = []
    for table in chain(tables, [None]):
        if held and (table is None or size >= BATCH_BYTES or table.schema != held[0].schema):
            stop = start + sum(map(len, held))
            yield from table_batches(pa.concat_tables(held), np.arange(start, stop))
            start, size, held = stop, 0, []
        if table is not None:
            held.append(table)
            size += table.nbytes


def lines_of(file: BinaryIO) -> Iterator[pa.Array]:
    """The lines of a UTF-8 file, as Python's text mode cuts them."""
    while block := file.read(BATCH_BYTES) + file.readline():
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        last_end = len(block) - 1 if block.endswith(b"\n") else len(block)
        ends = np.append(np.flatnonzero(np.frombuffer(block, np.uint8)[:-1] == ord("\n")), last_end)
        lines = slices_of(pa.py_buffer(block), np.append(0, ends[:-1] + 1), ends)
        yield lines.view(pa.large_binary()).cast(pa.string())  # The cast checks the bytes.


def python_batches(examples: Iterable[object], columns: Sequence[str] | None) -> Iterator[Batch]:
    """Batches of strings or example dicts. Without `columns`, every key that holds text is read."""
    found: dict[str, tuple[list[bytes], list[int]]] = defaultdict(lambda: ([], []))
    unread: set[str] = set()
    start = size = count = 0
    for example in _with_surrogate_error(examples):
        before = size
        for name, value in as_example(example, start + count).items():
            if columns is not None and name not in columns:
                if name not in unread and any(leaf != "" for leaf in leaves_of(value)):
                    unread.add(name)
                continue
            if columns is not None and isinstance(value, int | float | bytes):
                raise VocabExtenderError(
                    f"Column {name!r} holds {value!r:.40} in row {start + count}, which is not text. Name a "
                    "text column, and use None for a missing value."
                )
            for text in (value,) if isinstance(value, str) else leaves_of(value):
                if text is None:
                    unread.add(name)
                    continue
                encoded, indices = found[name]
                if text:
                    encoded.append(_utf8(text, start + count))
                    indices.append(count)
                    size += len(encoded[-1])
        _check_size(start + count, size - before)
        count += 1
        if size + 16 * count >= BATCH_BYTES:
            yield _batch(start, count, found, unread)
            start, size, count = start + count, 0, 0
            found.clear()
    if count:
        yield _batch(start, count, found, unread)


def _with_surrogate_error(examples: Iterable[object]) -> Iterator[object]:
    try:
        yield from examples
    except UnicodeEncodeError as error:  # Some releases of `datasets` pass a stream through Arrow.
        raise _surrogate_error("A row", error) from None


def as_example(example: object, number: int) -> Mapping[str, Any]:
    if example is None or isinstance(example, str):
        return {TEXT: example}
    if isinstance(example, Mapping):
        return example
    raise VocabExtenderError(
        f"Row {number} is a {type(example).__name__}, and rows must be strings or dicts. Wrap a list of words or "
        "messages as {'text': row}, decode bytes, and use None for a missing value."
    )


def _batch(start: int, count: int, found: Mapping[str, tuple[list[bytes], list[int]]], unread: set[str]) -> Batch:
    columns = {
        name: Cells(pa.array(encoded, pa.large_binary()).view(pa.large_string()), np.array(examples, np.int64))
        for name, (encoded, examples) in found.items()
    }
    return Batch(np.arange(start, start + count), columns, frozenset(unread))


def _utf8(text: str, example: int) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise _surrogate_error(f"Row {example}", error) from None


def _surrogate_error(row: str, error: UnicodeEncodeError) -> VocabExtenderError:
    return VocabExtenderError(
        f"{row} holds the lone surrogate U+{ord(error.object[error.start]):04X}, which is not valid text. Read the "
        "source again with its right encoding, or clean it with text.encode(errors='replace').decode()."
    )


def _check_size(example: int, size: int) -> None:
    if size > MAX_EXAMPLE_BYTES:
        raise VocabExtenderError(
            f"Row {example} holds {size:,} bytes of text, and the limit is {MAX_EXAMPLE_BYTES >> 20} MiB. "
            "Split it into shorter rows."
        )
