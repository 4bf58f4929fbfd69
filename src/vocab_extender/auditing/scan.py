"""Driving scanners over a corpus: through `datasets.map`, a stream, a Python iterable or Dask."""

import math
import multiprocessing
import pickle
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.utils import tqdm

from .._utils.ranks import ONE_PROCESS, Ranks
from ..data.batches import Batch
from ..data.corpus import TABLE_EXAMPLES, Corpus, corpora_to_audit
from ..data.partitions import is_dask
from ..errors import VocabExtenderError, warn
from ..options import AnyTokenizer, Options, TextData
from ..tokenizer.view import TokenizerView
from .counts import ColumnCounts, Counts
from .sample import Sample
from .scanner import Scanner


def scan(
    corpus: Corpus | None,
    view: TokenizerView,
    options: Options,
    ranks: Ranks = ONE_PROCESS,
    repaired: Counts | None = None,
    *,
    count_ids: bool = False,
    title: str = "Auditing",
) -> Counts:
    """Count a corpus. `repaired` is its counts from before a change that cannot affect examples without loss."""
    if corpus is None:
        return Counts.of_nothing()
    split, columns = corpus.split, corpus.columns
    is_dataset = isinstance(split.dataset, Dataset)
    num_proc = _usable_processes(options["num_proc"], is_dataset)
    if is_dask(split.dataset):
        rank_counts = [] if ranks.rank else [_scan_partitions(corpus, view, options, count_ids)]
    elif is_dataset:
        scanner = Scanner(view, options, len(split.dataset), repaired.lossy if repaired else None, count_ids)
        rank_counts = _scan_dataset(corpus, scanner, num_proc, ranks, title)
    else:
        scanner = Scanner(view, options, None, None, count_ids)
        total = split.max_rows or (len(split.dataset) if isinstance(split.dataset, Sequence) else None)
        with tqdm(total=total, desc=title, unit=" examples", disable=ranks.rank > 0) as bar:
            for index, batch in enumerate(corpus.batches()):
                if index % ranks.size == ranks.rank:
                    scanner.add(batch)
                bar.update(len(batch.numbers))
        rank_counts = [scanner.finish()]
    result, *others = [part for parts in ranks.gather(rank_counts) for part in parts]
    for other in others:
        result.merge(other)

    for name in columns or ():
        if name not in result.columns and split.schema is None:
            raise split.not_text(name)
    if not result.columns and split.schema is None:
        raise split.no_text()
    result.unread |= corpus.unread
    result.left_out = corpus.unread.intersection(split.text_columns).difference(result.columns)
    result.columns = {name: result.columns.get(name, ColumnCounts()) for name in columns or result.columns}
    for name, counts in result.columns.items():
        counts.cap_words()
        if repaired and is_dataset:  # These describe the text, and only part of it was read.
            old = repaired.columns[name]
            counts.seen, counts.spelt_unks, counts.misdecoded = old.seen, old.spelt_unks, old.misdecoded
    return result


def scan_splits(
    dataset: TextData, view: TokenizerView, options: Options, *, count_ids: bool
) -> dict[str, tuple[Corpus, Counts]]:
    """All the text of each split that has any. A single dataset has the name ""."""
    corpora = corpora_to_audit(dataset, options["columns"], options["max_rows"])
    return {name: (corpus, scan(corpus, view, options, count_ids=count_ids)) for name, corpus in corpora}


def _usable_processes(num_proc: int | None, is_dataset: bool) -> int:
    if num_proc is None or num_proc == 1:
        return 1
    if not is_dataset:
        reason = "a stream or iterable is read in order by one process. Pass a Dataset to use several"
    elif (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) != "fork":
        reason = "workers inherit the tokenizer by forking, which is not this Python's start method"
    else:
        return num_proc
    warn(f"num_proc is ignored: {reason}.")
    return 1


def _scan_dataset(corpus: Corpus, scanner: Scanner, num_proc: int, ranks: Ranks, title: str) -> list[Counts]:
    """This rank's examples of a `Dataset`."""
    start, stop = (len(corpus.split.dataset) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    spans = list(pairwise(np.linspace(start, stop, min(num_proc, stop - start) + 1).astype(int).tolist()))
    work = partial(_scan_span, corpus, scanner, title)
    if len(spans) < 2:
        return [work(*span) for span in spans]
    # A forked worker inherits its work. Pickling a scanner would be slow, or impossible with Python components.
    with ProcessPoolExecutor(len(spans), multiprocessing.get_context("fork"), _hand_to_worker, (work,)) as pool:
        return list(pool.map(_work_on, spans))


def _hand_to_worker(work: object) -> None:
    vars(multiprocessing.current_process())["work"] = work


def _work_on(span: tuple[int, int]) -> Counts:
    return vars(multiprocessing.current_process())["work"](*span)


def _scan_span(corpus: Corpus, scanner: Scanner, title: str, start: int, stop: int) -> Counts:
    """Scan through `Dataset.map`. It gets a column of nulls, since it would read a shuffled dataset row by row."""
    position = start

    def scan_part(nulls: pa.Table) -> None:
        nonlocal position
        for batch in corpus.part(position, position + len(nulls)):
            scanner.add(batch)
        position += len(nulls)

    num_batches = max((stop - start) // TABLE_EXAMPLES, 1)
    size = math.ceil((stop - start) / num_batches)
    key = uuid.uuid4().hex  # With keys of its own, `map` hashes nothing.
    nulls = Dataset(pa.table({"example": pa.nulls(stop - start)}), fingerprint=key).with_format("arrow")
    nulls.map(scan_part, batched=True, batch_size=size, new_fingerprint=key[::-1], desc=title)
    return scanner.finish()


def _scan_partitions(corpus: Corpus, view: TokenizerView, options: Options, count_ids: bool) -> Counts:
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
        partial(_scan_batches, tokenizer, view.backend.encode_special_tokens, options, count_ids), _sum
    )


def _scan_batches(
    pickled: bytes, splits_special_tokens: bool, options: Options, count_ids: bool, batches: Iterable[Batch]
) -> Counts:
    tokenizer: AnyTokenizer = pickle.loads(pickled)
    view = TokenizerView(tokenizer)
    view.backend.encode_special_tokens = splits_special_tokens  # Pickling forgets it.
    scanner = Scanner(view, options, None, None, count_ids)
    for batch in batches:
        scanner.add(batch)
    return scanner.finish()


def _sum(first: Counts, second: Counts) -> Counts:
    total = Counts(Sample(first.sample.size))
    total.merge(first)
    total.merge(second)
    return total
