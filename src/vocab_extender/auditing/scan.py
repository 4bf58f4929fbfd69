"""Driving a scanner over a corpus: through `datasets.map`, a stream or a Python iterable."""

import pickle
import uuid
from collections.abc import Sequence
from functools import partial

import multiprocess
import pyarrow as pa
from datasets import Dataset
from datasets.utils import tqdm

from .._compat import shard_ends
from ..config import Options
from ..corpus.batches import TEXT, table_batches
from ..corpus.corpus import TABLE_EXAMPLES, Corpus
from ..errors import warn
from ..ranks import Ranks
from ..tokenizer.view import TokenizerView
from .counts import ColumnCounts, Counts
from .sample import Sample
from .scanner import Scanner

# Forked workers find their scanner here. Pickling one would be slow, or impossible with Python components.
_SCANNERS: dict[str, Scanner] = {}


def scan(
    corpus: Corpus | None, view: TokenizerView, options: Options, ranks: Ranks, repaired: Counts | None = None
) -> Counts:
    """Count a corpus. `repaired` is its counts from before a change that cannot affect examples without loss."""
    if corpus is None:
        return Counts(Sample(None), columns={TEXT: ColumnCounts()})
    split, columns = corpus.split, corpus.columns
    sized = isinstance(split.dataset, Dataset)
    only = repaired.lossy_examples() if repaired and sized else None
    scanner = Scanner(view, options, len(split.dataset) if sized else None, only)
    num_proc = _usable_processes(options.num_proc, sized)
    if sized:
        mine = _map(split.dataset.select_columns(columns), scanner, num_proc, ranks)
    else:
        total = split.max_rows or (len(split.dataset) if isinstance(split.dataset, Sequence) else None)
        with tqdm(total=total, desc="Auditing", unit=" examples", disable=ranks.rank > 0) as bar:
            for index, batch in enumerate(corpus.batches()):
                if index % ranks.size == ranks.rank:
                    scanner.add(batch)
                bar.update(batch.num_examples)
        mine = [scanner.finish()]
    result, *others = [part for parts in ranks.gather(mine) for part in parts]
    for other in others:
        result.merge(other)

    for name in columns or ():
        if name not in result.columns and split.schema is None:
            raise split.not_text(name)
    if not result.columns and split.schema is None:
        raise split.no_text()
    result.unread |= corpus.unread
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
    warn(f"num_proc is ignored: {reason}.")
    return 1


def _map(dataset: Dataset, scanner: Scanner, num_proc: int, ranks: Ranks) -> list[Counts]:
    offset, stop = (len(dataset) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    if offset == stop:
        return []
    share = dataset.select(range(offset, stop)) if ranks.size > 1 else dataset
    num_proc = min(num_proc, len(share))
    key = uuid.uuid4().hex
    _SCANNERS[key] = scanner
    try:
        results = share.map(
            partial(_scan_table, key, offset, shard_ends(len(share), num_proc) if num_proc > 1 else set()),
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
