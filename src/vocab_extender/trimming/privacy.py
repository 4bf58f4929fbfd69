"""Hiding the data's rare tokens. One that stays while all those like it go would tell a reader what the data held."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from .._utils.characters import script_of
from ..options import resolve_options
from ..tokenizer.view import TokenizerView

BLOCK = 11  # One rare token, and ten others.
CROWD = 100  # Unused tokens of one kind, among which any number of used ones go unnoticed.


def is_rare(view: TokenizerView, uses: np.ndarray, sample: Sequence[str]) -> np.ndarray:
    """For each id, whether the data uses it, but in few distinct texts. `sample` shows how often a text repeats it."""
    copies, sampled_uses, sampled_texts = Counter(sample), np.zeros(len(uses)), np.zeros(len(uses))
    for encoding, count in zip(view.encode(view.encoder, copies, ids_only=True), copies.values(), strict=True):
        ids, times = np.unique(np.array(encoding.ids, np.int64).clip(max=len(uses) - 1), return_counts=True)
        sampled_uses[ids] += times * count
        sampled_texts[ids] += 1
    texts = uses * sampled_texts.clip(min=1) / sampled_uses.clip(min=1)
    return (uses > 0) & (texts < resolve_options({})["min_word_count"])


def decoy_blocks(
    view: TokenizerView, tokens: Sequence[str], candidates: Sequence[int], kept: set[int], rare: np.ndarray
) -> Iterator[list[int]]:
    """For each rare token that would stand out, the least likely first, a block of tokens like it.

    `candidates` are the rare and the unused tokens, the likeliest first. The blocks are cut by kind and id, not around
    the rare token, so its place in its block says nothing.
    """
    kind_of = {index: _kind_of(view, tokens[index]) for index in candidates}
    # Up to the first token that goes, they stay whether or not the data uses them.
    likely = list(takewhile(kept.__contains__, candidates))
    unused = Counter(kind_of[index] for index in likely if not rare[index])
    in_a_crowd = {index for index in likely if unused[kind_of[index]] >= CROWD}
    kinds: dict[tuple[str, bool, bool], list[int]] = defaultdict(list)
    for index in sorted(kind_of.keys() - in_a_crowd):
        kinds[kind_of[index]].append(index)
    taken = set()
    for index in (index for index in reversed(candidates) if rare[index] and index not in in_a_crowd):
        kind = kind_of[index]
        alike = kinds[kind]
        num_blocks = max(len(alike) // BLOCK, 1)
        own = min(bisect_left(alike, index) // BLOCK, num_blocks - 1)
        # Where a block holds two rare tokens, the second takes the next one that is free.
        free = (number % num_blocks for number in range(own, own + num_blocks))
        number = next((number for number in free if (kind, number) not in taken), own)
        taken.add((kind, number))
        yield alike[number * BLOCK : (number + 1) * BLOCK if number < num_blocks - 1 else None]


def _kind_of(view: TokenizerView, token: str) -> tuple[str, bool, bool]:
    """Its script, whether it has a capital, and whether it is marked as the start or the inside of a word."""
    symbols = token.removeprefix(view.family.prefix)
    text = view.readable(symbols)
    first = text.lstrip(" ")[:1] or " "
    return script_of(first), first.isupper(), symbols != token or text.startswith(" ")
