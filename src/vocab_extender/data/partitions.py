"""A Dask DataFrame, read on Dask's workers. Scheduling and retries are Dask's."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ..errors import VocabExtenderError
from .batches import Batch, table_batches
from .cells import holds_text

FAN_IN = 8
Result = TypeVar("Result")


def is_dask(dataset: object) -> bool:
    return type(dataset).__name__ == "DataFrame" and hasattr(dataset, "to_delayed")


def first_examples(frame: Any, count: int) -> list[dict[str, Any]]:
    parts = frame.to_delayed()
    for index, part in enumerate(parts):
        (head,) = _compute([part.head(count)], parts[index : index + 1], index)
        if len(head):
            return _table(head, 0).to_pylist()
    return []


class Partitions:
    """Their lengths are counted first, so that examples have the numbers that they would have in one process."""

    def __init__(self, frame: Any, columns: Sequence[str] | None, max_rows: int | None) -> None:
        from dask import delayed

        self.parts = (frame if columns is None else frame[list(columns)]).to_delayed()
        self.starts = np.cumsum([0, *_compute([delayed(len)(part) for part in self.parts], self.parts)]).tolist()
        self.end = min(self.starts[-1], max_rows or self.starts[-1])

    def reduce(
        self, function: Callable[[Iterable[Batch]], Result], merge: Callable[[Result, Result], Result]
    ) -> Result:
        """`function` of each partition's batches, merged in a tree. `merge` must leave its arguments as they are."""
        from dask import delayed

        shared = delayed([function], traverse=False, pure=False)  # It holds the tokenizer, which is sent once.
        spans = zip(self.parts, self.starts, self.starts[1:], strict=False)
        tasks = [delayed(_read)(shared, part, start, stop, self.end) for part, start, stop in spans if start < self.end]
        while len(tasks) > 1:
            tasks = [delayed(reduce)(merge, tasks[index : index + FAN_IN]) for index in range(0, len(tasks), FAN_IN)]
        return _compute(tasks, self.parts)[0]


def _read(shared: list[Callable[[Iterable[Batch]], Result]], frame: Any, start: int, stop: int, end: int) -> Result:
    if len(frame) != stop - start:
        raise VocabExtenderError(
            f"The partition from row {start:,} changed its length between two reads. Call persist() on the DataFrame."
        )
    table = _table(frame.iloc[: end - start], start)
    names = [field.name for field in table.schema if holds_text(field.type)]
    return shared[0](table_batches(table.select(names), np.arange(start, start + len(table))))


def _table(frame: Any, start: int) -> pa.Table:
    try:
        return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    except (pa.ArrowException, UnicodeError) as error:
        raise VocabExtenderError(
            f"The partition from row {start:,} holds a column of mixed or broken values. Give it one type. ({error})"
        ) from None


def _compute(tasks: list[Any], parts: list[Any], first: int = 0) -> Sequence[Any]:
    import dask

    try:
        return dask.compute(*tasks)
    except VocabExtenderError:
        raise
    except Exception as error:  # Dask does not say where it failed, so the partitions are read again by halves.
        while len(parts) > 1:
            half = len(parts) // 2
            if _failure(parts[:half]) is None:
                first, parts = first + half, parts[half:]
            else:
                parts = parts[:half]
        if (cause := _failure(parts)) is None:
            raise
        raise VocabExtenderError(
            f"Partition {first} of the DataFrame cannot be read: {cause!r:.400}. Mend its file, or leave it out."
        ) from error


def _failure(parts: list[Any]) -> Exception | None:
    import dask

    try:
        dask.compute(*map(dask.delayed(len), parts))
    except Exception as error:
        return error
    return None
