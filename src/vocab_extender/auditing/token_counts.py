"""Counting the tokens of the sampled examples, which would otherwise be most of an audit's cost."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.cells import bytes_of, offsets_of
from ..tokenizer.view import TokenizerView
from .character_flags import flags_for

JOINED_WORDS = 200  # A call has a cost of its own, so words are tokenized many at a time.
ESTIMATE_BYTES = 60_000


def count_tokens(view: TokenizerView, texts: "Sequence[str] | pa.LargeStringArray", *, exact: bool = True) -> int:
    """The total. Where a word's tokens do not depend on its neighbours, each is tokenized once.

    Most of the work is then in the rare words. If an estimate will do, a sample of those gives their tokens per byte.
    """
    if not len(texts):
        return 0
    cut = word_cutter(view)
    words = cut(texts if isinstance(texts, pa.Array) else pa.array(texts, pa.large_string())) if cut else None
    encoded = (pa.array(texts, pa.large_string()) if words is None else words).dictionary_encode()
    pieces, counts = encoded.dictionary, np.bincount(encoded.indices.to_numpy())
    sizes, common = np.diff(offsets_of(pieces)), 1
    by_count = np.bincount(np.minimum(counts, 1000), sizes)
    while (
        not exact
        and common < 1000
        and (by_count * np.minimum(np.arange(len(by_count)) / common, 1)).sum() > ESTIMATE_BYTES
    ):
        common += common // 4 + 1
    rare = np.flatnonzero(counts < common)
    # Every so many occurrences pick a word, so each is picked as often as it is used.
    picked = rare[np.diff((np.cumsum(counts[rare]) + common - 1) // common, prepend=0) > 0]
    sure = np.flatnonzero(counts >= common)
    weights = np.concatenate(
        [counts[sure], np.full(len(picked), (sizes * counts)[rare].sum() / max(sizes[picked].sum(), 1))]
    )
    groups, weights = in_groups(pieces.take(np.concatenate([sure, picked])), weights, can_join=words is not None)
    return round(float(np.fromiter(map(len, view.encode(view.encoder, groups, ids_only=True)), np.int64) @ weights))


def word_cutter(view: TokenizerView) -> Callable[[pa.LargeStringArray], pa.LargeStringArray] | None:
    """What cuts texts before spaces, if that leaves their tokens the same."""
    if _cuts_before_words(view):
        return partial(_words, keeps_runs=True)
    flags = flags_for(view)
    return partial(_words, keeps_runs=False) if flags and flags.parts_at_spaces else None


def _words(texts: pa.LargeStringArray, *, keeps_runs: bool) -> pa.LargeStringArray:
    data, offsets = np.frombuffer(bytes_of(texts), np.uint8), offsets_of(texts) - offsets_of(texts)[0]
    cuts = np.append(data == ord(" "), True)
    if keeps_runs:  # No cut within a run of white space, of which some is beyond ASCII.
        cuts[1:-1] &= data[:-1] > ord(" ")
        unsure = np.flatnonzero(cuts[1:-1] & (data[:-1] > 127)) + 1
        cuts[unsure] = [not data[max(i - 3, 0) : i].tobytes().decode(errors="ignore")[-1:].isspace() for i in unsure]
    cuts[offsets] = True
    bounds = np.flatnonzero(cuts)
    return pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, [None, pa.py_buffer(bounds), bytes_of(texts)])


def in_groups(pieces: pa.LargeStringArray, weights: np.ndarray, *, can_join: bool) -> tuple[np.ndarray, np.ndarray]:
    """Words of equal weight joined into longer texts with the same tokens, and those texts' weights."""
    inner = pc.and_(pc.starts_with(pieces, " "), pc.equal(pc.utf8_rtrim_whitespace(pieces), pieces))
    joins = inner.to_numpy(zero_copy_only=False) & can_join
    order = np.lexsort([weights, joins])
    pieces, weights, joins = pieces.take(order), weights[order], joins[order]
    opens = ~joins | np.r_[True, ~joins[:-1] | (np.diff(weights) != 0)] | (np.arange(len(order)) % JOINED_WORDS == 0)
    bounds = offsets_of(pieces)[np.append(np.flatnonzero(opens), len(order))]
    groups = pa.Array.from_buffers(
        pa.large_string(), len(bounds) - 1, [None, pa.py_buffer(bounds), pieces.buffers()[2]]
    )
    return groups.to_numpy(zero_copy_only=False), weights[opens]


def _cuts_before_words(view: TokenizerView) -> bool:
    """GPT-2's pattern always cuts before a space that follows a word, and nothing else looks across that cut."""
    return view.splits_like_gpt2 and not any(" " in token.content or token.rstrip for token in view.added)
