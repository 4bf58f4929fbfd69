"""Driving scanners over a corpus: through `datasets.map`, a stream, a Python iterable or Dask."""

import pickle
import uuid
from collections.abc import Iterable, Sequence
from functools import partial

import multiprocess
import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.utils import tqdm

from .._compat import shard_ends
from ..config import AnyTokenizer, Options
from ..corpus.batches import TEXT, Batch
from ..corpus.corpus import TABLE_EXAMPLES, Corpus
from ..corpus.partitions import is_dask
from ..errors import VocabExtenderError, warn
from ..ranks import Ranks
from ..tokenizer.view import TokenizerView
from .counts import ColumnCounts, Counts
from .sample import Sample
from .scanner import Scanner

# Forked workers find their work here. Pickling a scanner would be slow, or impossible with Python components.
_WORK: dict[str, tuple[Scanner, Corpus]] = {}


def scan(
    corpus: Corpus | None, view: TokenizerView, options: Options, ranks: Ranks, repaired: Counts | None = None
) -> Counts:
    """Count a corpus. `repaired` is its counts from before a change that cannot affect examples without loss."""
    if corpus is None:
        return Counts(Sample(None), columns={TEXT: ColumnCounts()})
    split, columns = corpus.split, corpus.columns
    sized = isinstance(split.dataset, Dataset)
    num_proc = _usable_processes(options.num_proc, sized)
    if is_dask(split.dataset):
        mine = [] if ranks.rank else [_scan_partitions(corpus, view, options)]
    elif sized:
        scanner = Scanner(view, options, len(split.dataset), repaired.lossy if repaired else None)
        mine = _map(corpus, scanner, num_proc, ranks)
    else:
        scanner = Scanner(view, options, None, None)
        total = split.max_rows or (len(split.dataset) if isinstance(split.dataset, Sequence) else None)
        with tqdm(total=total, desc="Auditing", unit=" examples", disable=ranks.rank > 0) as bar:
            for index, batch in enumerate(corpus.batches()):
                if index % ranks.size == ranks.rank:
                    scanner.add(batch)
                bar.update(len(batch.numbers))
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


def _map(corpus: Corpus, scanner: Scanner, num_proc: int, ranks: Ranks) -> list[Counts]:
    """`map` is given only the bounds of each part. Its own reading of a shuffled dataset goes example by example."""
    start, stop = (len(corpus.split.dataset) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    if start == stop:
        return []
    num_proc, key = min(num_proc, stop - start), uuid.uuid4().hex
    bounds = np.linspace(start, stop, max((stop - start) // TABLE_EXAMPLES, num_proc) + 1).astype(np.int64)
    parts = Dataset(pa.table({"start": bounds[:-1], "stop": bounds[1:]}), fingerprint=key).with_format("arrow")
    _WORK[key] = scanner, corpus
    try:
        results = parts.map(
            partial(_scan_part, key, shard_ends(len(parts), num_proc) if num_proc > 1 else set()),
            batched=True,
            batch_size=1,
            with_indices=True,
            num_proc=num_proc if num_proc > 1 else None,
            remove_columns=parts.column_names,
            keep_in_memory=True,
            load_from_cache_file=False,
            new_fingerprint=key[::-1],
            desc=f"Auditing {stop - start:,} examples in parts",
        )
    finally:
        del _WORK[key]
    if num_proc == 1:
        return [scanner.finish()]
    scans = [pickle.loads(value.as_buffer()) for value in results.data.column("scan")]
    assert sum(part.num_examples for part in scans) == stop - start, "datasets has changed how it cuts shards"
    return scans


def _scan_part(key: str, ends: set[int], bounds: pa.Table, indices: list[int]) -> pa.Table:
    """A worker keeps its counts, and hands them over as the one output example of its shard."""
    scanner, corpus = _WORK[key]
    for batch in corpus.part(**bounds.to_pylist()[0]):
        scanner.add(batch)
    examples = [pickle.dumps(scanner.finish())] if indices[-1] + 1 in ends else []
    return pa.table({"scan": pa.array(examples, pa.large_binary())})


def _scan_partitions(corpus: Corpus, view: TokenizerView, options: Options) -> Counts:
    try:
        tokenizer = pickle.dumps(view.tokenizer if view.is_mirror else view.encoder)
    except Exception as error:  # `tokenizers` raises a bare Exception.
        raise VocabExtenderError(
            "A tokenizer with Python components cannot be sent to Dask's workers. Pass a Dataset, with num_proc=."
        ) from error
    for name in corpus.columns or ():
        if name not in corpus.split.names:
            raise corpus.split.not_text(name)
    return corpus.partitions.reduce(
        partial(_scan_batches, tokenizer, view.backend.encode_special_tokens, options), _sum
    )


def _scan_batches(pickled: bytes, splits_special_tokens: bool, options: Options, batches: Iterable[Batch]) -> Counts:
    tokenizer: AnyTokenizer = pickle.loads(pickled)
    view = TokenizerView(tokenizer)
    view.backend.encode_special_tokens = splits_special_tokens  # Pickling forgets it.
    scanner = Scanner(view, options, None, None)
    for batch in batches:
        scanner.add(batch)
    return scanner.finish()


def _sum(first: Counts, second: Counts) -> Counts:
    total = Counts(Sample(first.sample.size))
    total.merge(first)
    total.merge(second)
    return total
