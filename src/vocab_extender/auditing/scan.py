"""Driving a scanner over a split: through `datasets.map`, a stream or a Python iterable."""

import pickle
import uuid
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import multiprocess
import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.utils import tqdm

from ..config import Options
from ..corpus.batches import table_batches
from ..corpus.split import TABLE_EXAMPLES, Split
from ..tokenizer.view import TokenizerView
from .counts import ColumnCounts, Counts
from .scanner import Scanner

# Forked workers find their scanner here. Pickling one would be slow, or impossible with Python components.
_SCANNERS: dict[str, Scanner] = {}


class Team:
    """The processes that share a scan. This one works alone."""

    rank = 0
    size = 1

    def gather(self, value: Any) -> list[Any]:
        return [value]


ALONE = Team()


def scan(
    source: Split,
    columns: Sequence[str] | None,
    view: TokenizerView,
    options: Options,
    team: Team = ALONE,
    repaired: Counts | None = None,
) -> Counts:
    """Count a split. `repaired` is its scan from before a change that cannot affect examples without loss."""
    sized = isinstance(source.dataset, Dataset)
    only = repaired.lossy_examples() if repaired and sized else None
    scanner = Scanner(view, options, len(source.dataset) if sized else None, only)
    num_proc = _usable_processes(options.num_proc, sized)
    if sized:
        mine = _map(source.dataset.select_columns(columns), scanner, num_proc, team)
    else:
        total = source.max_rows or (len(source.dataset) if isinstance(source.dataset, Sequence) else None)
        with tqdm(total=total, desc="Auditing", unit=" examples", disable=team.rank > 0) as bar:
            for index, batch in enumerate(source.batches(columns)):
                if index % team.size == team.rank:
                    scanner.add(batch)
                bar.update(batch.num_examples)
        mine = [scanner.finish()]
    result, *others = [part for parts in team.gather(mine) for part in parts]
    for other in others:
        result.merge(other)

    for name in columns or ():
        if name not in result.columns and source.schema is None:
            raise source.not_text(name)
    if not result.columns and source.schema is None:
        raise source.no_text()
    result.columns = {name: result.columns.get(name, ColumnCounts()) for name in columns or result.columns}
    for name, counts in result.columns.items():
        counts.cap_words()
        if repaired and sized:  # These describe the text, and only part of it was read.
            old = repaired.columns[name]
            counts.seen, counts.spelt_unks, counts.misdecoded = old.seen, old.spelt_unks, old.misdecoded
    return result


def _usable_processes(num_proc: int | None, sized: bool) -> int:
    if num_proc in (None, 1):
        return 1
    if not sized:
        reason = "a stream or iterable is read in order by one process. Pass a Dataset to use several"
    elif multiprocess.get_start_method() != "fork":
        reason = "workers inherit the tokenizer by forking, which is not this Python's start method"
    else:
        return num_proc or 1
    warnings.warn(f"num_proc is ignored: {reason}.", stacklevel=2)
    return 1


def _map(dataset: Dataset, scanner: Scanner, num_proc: int, team: Team) -> list[Counts]:
    offset, stop = (len(dataset) * rank // team.size for rank in (team.rank, team.rank + 1))
    if offset == stop:
        return []
    share = dataset.select(range(offset, stop)) if team.size > 1 else dataset
    num_proc = min(num_proc, len(share))
    ends = np.cumsum([len(share) // num_proc + (i < len(share) % num_proc) for i in range(num_proc)])
    key = uuid.uuid4().hex
    _SCANNERS[key] = scanner
    try:
        results = share.map(
            partial(_scan_table, key, offset, set(ends.tolist()) if num_proc > 1 else set()),
            batched=True,
            batch_size=TABLE_EXAMPLES,
            with_indices=True,
            num_proc=num_proc if num_proc > 1 else None,
            remove_columns=share.column_names,
            keep_in_memory=True,
            load_from_cache_file=False,
            new_fingerprint=key,
            desc="Auditing",
        )
    finally:
        del _SCANNERS[key]
    if num_proc == 1:
        return [scanner.finish()]
    scans = [pickle.loads(value.as_buffer()) for value in results.data.column("scan")]
    assert sum(part.num_examples for part in scans) == len(share), "datasets has changed how it cuts shards"
    return scans


def _scan_table(key: str, offset: int, ends: set[int], table: pa.Table, indices: list[int]) -> pa.Table:
    """A worker keeps its counts, and hands them over as the one output example of its shard."""
    scanner = _SCANNERS[key]
    for batch in table_batches(table, offset + indices[0]):
        scanner.add(batch)
    examples = [pickle.dumps(scanner.finish())] if indices[-1] + 1 in ends else []
    return pa.table({"scan": pa.array(examples, pa.large_binary())})
