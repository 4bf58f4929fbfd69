"""Counting the tokens of the sampled examples, which would otherwise be most of an audit's cost."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.cells import bytes_of, cut_at, offsets_of
from ..tokenizer.view import TokenizerView
from .character_flags import flags_for

JOINED_WORDS = 200  # A call has a cost of its own, so words are tokenized many at a time.
ESTIMATE_BYTES = 60_000


def count_tokens(view: TokenizerView, texts: "Sequence[str] | pa.LargeStringArray", *, exact: bool = True) -> int:
    """The number of tokens. Where a word's tokens do not depend on its neighbours, it is tokenized once.

    Most of the work is then in the rare words. If an estimate will do, a sample of those gives their tokens per byte.
    """
    if not len(texts):
        return 0
    strings = texts if isinstance(texts, pa.Array) else pa.array(texts, pa.large_string())
    cut = word_cutter(view)
    encoded = (cut(strings) if cut else strings).dictionary_encode()
    pieces, counts = encoded.dictionary, np.bincount(encoded.indices.to_numpy())
    sizes = np.diff(offsets_of(pieces))
    common = 1 if exact else _least_common_count(counts, sizes)
    rare = np.flatnonzero(counts < common)
    # One in every `common` uses of the rare words picks its word, so a word is picked in proportion to its uses.
    picked = rare[np.diff((np.cumsum(counts[rare]) + common - 1) // common, prepend=0) > 0]
    sure = np.flatnonzero(counts >= common)
    weights = np.concatenate(
        [counts[sure], np.full(len(picked), (sizes * counts)[rare].sum() / max(sizes[picked].sum(), 1))]
    )
    groups, weights = in_groups(pieces.take(np.concatenate([sure, picked])), weights, can_join=cut is not None)
    return round(float(np.fromiter(map(len, view.encode(view.encoder, groups, ids_only=True)), np.int64) @ weights))


def _least_common_count(counts: np.ndarray, sizes: np.ndarray) -> int:
    """The count under which words are sampled, so that about `ESTIMATE_BYTES` are tokenized."""
    bytes_by_count, common = np.bincount(np.minimum(counts, 1000), sizes), 1
    while common < 1000:
        chance_of_pick = np.minimum(np.arange(len(bytes_by_count)) / common, 1)
        if (bytes_by_count * chance_of_pick).sum() <= ESTIMATE_BYTES:
            break
        common += common // 4 + 1
    return common


def word_cutter(view: TokenizerView) -> Callable[[pa.LargeStringArray], pa.LargeStringArray] | None:
    """A function that cuts texts before spaces, or None if that could change their tokens."""
    # GPT-2's pattern always cuts before a space that follows a word, and nothing else looks across that cut.
    if view.splits_like_gpt2 and not any(" " in token.content or token.rstrip for token in view.added):
        return partial(_words, keeps_runs=True)
    flags = flags_for(view)
    return partial(_words, keeps_runs=False) if flags and flags.splits_at_spaces else None


def _words(texts: pa.LargeStringArray, *, keeps_runs: bool) -> pa.LargeStringArray:
    data, offsets = np.frombuffer(bytes_of(texts), np.uint8), offsets_of(texts) - offsets_of(texts)[0]
    cuts = np.append(data == ord(" "), True)
    if keeps_runs:  # No cut within a run of white space, of which some is beyond ASCII.
        cuts[1:-1] &= data[:-1] > ord(" ")
        unsure = np.flatnonzero(cuts[1:-1] & (data[:-1] > 127)) + 1
        cuts[unsure] = [not data[max(i - 3, 0) : i].tobytes().decode(errors="ignore")[-1:].isspace() for i in unsure]
    cuts[offsets] = True
    return cut_at(bytes_of(texts), np.flatnonzero(cuts))


def in_groups(pieces: pa.LargeStringArray, weights: np.ndarray, *, can_join: bool) -> tuple[np.ndarray, np.ndarray]:
    """Words of equal weight joined into longer texts with the same tokens, and those texts' weights."""
    inner = pc.and_(pc.starts_with(pieces, " "), pc.equal(pc.utf8_rtrim_whitespace(pieces), pieces))
    joins = inner.to_numpy(zero_copy_only=False) & can_join
    order = np.lexsort([weights, joins])
    pieces, weights, joins = pieces.take(order), weights[order], joins[order]
    opens = ~joins | np.r_[True, ~joins[:-1] | (np.diff(weights) != 0)] | (np.arange(len(order)) % JOINED_WORDS == 0)
    bounds = offsets_of(pieces)[np.append(np.flatnonzero(opens), len(order))]
    return cut_at(pieces.buffers()[2], bounds).to_numpy(zero_copy_only=False), weights[opens]
