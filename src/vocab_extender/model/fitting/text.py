"""The user's text as ids, and what counting says about it. Counting a million tokens costs less than one step."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch

from ...results import NewToken
from ...tokenizer.byte_level import symbols_to_bytes
from ...tokenizer.family import BYTE_TOKEN
from ...tokenizer.view import TokenizerView

NONE = -1
WINDOW = 64  # In tokens. Attention costs little at this length, and a batch still holds several texts.
POOL_BATCHES = 32  # Windows are drawn for this many batches at once and sorted by length, so that little is padding.
NEIGHBOURS = 300  # Places with a like context on each side, which lend a place their next token as a label.
CONTEXT_WEIGHTS = 1, 40, 80  # What such a place counts for its first, second and third id of shared context.
TRUE_LABEL_SHARE = 0.02  # What the place's own next token gets on top, so that the longer context still counts.
CONTEXTS = 2048  # The commonest tokens, by which the new ones' neighbours are compared. Rarer ones add only noise.
FEATURES = 64  # What is kept of that comparison: few enough that many tokens share each feature.
CUT_SHARE = 0.02  # Of a new token's uses. More would teach the model to write its text in parts.


def with_some_cut(encoded: list[list[int]], tokens: Sequence[NewToken], view: TokenizerView) -> Iterator[list[int]]:
    """A prompt can stop inside a new token. So a few uses are cut in two, and the model learns how those go on."""
    generator, cuts = np.random.default_rng(0), {}
    for token in tokens if not (view.family.prefix or view.family.suffix) else ():
        if token.basis == "spelling" and token.text not in view.added_ids and "\ufffd" not in view.readable(token.text):
            text = view.readable(token.text)
            halves = [(text[:cut], text[cut:]) for cut in range(1, len(text)) if text[:cut].strip()]
            cuts[token.id] = [
                [t.id for half in pair for t in view.family.vocabulary.tokenize(view.spell(half))] for pair in halves
            ]
    for ids in encoded:
        for place in np.flatnonzero(generator.random(len(ids)) < CUT_SHARE)[::-1]:
            if ways := cuts.get(ids[place]):
                ids[place : place + 1] = ways[generator.integers(len(ways))]
        yield ids


def _continues_a_character(view: TokenizerView, token: str) -> bool:
    if byte := BYTE_TOKEN.fullmatch(token):
        return 0x80 <= int(byte[1], 16) < 0xC0
    return view.byte_level and token not in view.added_ids and b"\x80" <= symbols_to_bytes(token[:1]) < b"\xc0"


class Text:
    """Windows of ids, end to end, with `NONE` before each. `size` is above every id."""

    def __init__(
        self, encoded: Iterable[Sequence[int]], new_ids: Sequence[int], size: int, view: TokenizerView
    ) -> None:
        windows = [ids[start : start + WINDOW] for ids in encoded for start in range(0, len(ids), WINDOW)]
        self.ids = np.fromiter(chain(chain.from_iterable((NONE, *window) for window in windows), [NONE]), np.int64)
        bounds = np.flatnonzero(self.ids == NONE)
        self.starts, self.lengths = bounds[:-1] + 1, np.diff(bounds) - 1
        self.new_ids, self.size = np.array(new_ids), size
        self.counts = np.bincount(self.ids[self.ids != NONE], minlength=size)
        self.continues = np.zeros(size + 1, bool)
        """A mask of the text's ids that begin inside a character."""
        for index in np.union1d(np.flatnonzero(self.counts), new_ids).tolist():
            self.continues[index] = _continues_a_character(view, view.encoder.id_to_token(index) or "")

    def batches(self, tokens: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Endless batches of about `tokens` ids: each window's places, padded with 0, and its weight.

        At least half the windows hold a new token. The weights undo that, so that it is not made more likely.
        """
        generator = np.random.default_rng(seed)
        holds_new = np.add.reduceat(np.isin(self.ids, self.new_ids), self.starts) > 0
        share = holds_new.mean()
        weights = np.where(holds_new, 2 * share, 2 - 2 * share) if 0 < share < 0.5 else np.ones(len(holds_new))
        while True:
            count = int(POOL_BATCHES * tokens / self.lengths.mean()) + 1
            pool = generator.choice(len(weights), count, p=1 / weights / (1 / weights).sum())
            pool = pool[np.argsort(self.lengths[pool], kind="stable")]
            groups = np.split(pool, np.flatnonzero(np.diff(np.cumsum(self.lengths[pool]) // tokens)) + 1)
            for index in generator.permutation(len(groups)):
                group = groups[index]
                steps = np.arange(self.lengths[group].max())
                yield np.where(steps < self.lengths[group, None], self.starts[group, None] + steps, 0), weights[group]

    def followers(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids that stand after a like context anywhere in the text, as a distribution for each place.

        One step then sees hundreds of labels for each position in place of one.
        """
        order, ranks = self._by_context
        others = order[(ranks[places, None] + np.arange(-NEIGHBOURS, NEIGHBOURS + 1)) % len(order)]
        is_same = [self.ids[others - back] == self.ids[places - back, None] for back in (1, 2, 3)]
        weights = np.tensordot(CONTEXT_WEIGHTS, np.logical_and.accumulate(is_same), 1).astype(float)
        weights *= (1 - TRUE_LABEL_SHARE) / weights.sum(axis=1, keepdims=True)
        weights[:, NEIGHBOURS] += TRUE_LABEL_SHARE
        return self.ids[others], weights

    def features(self) -> torch.Tensor:
        """A vector for each new token, alike for those with like neighbours. What one learns, the others share."""
        common = np.argsort(-self.counts, kind="stable")[:CONTEXTS]
        rows, columns = np.full((2, self.size + 1), NONE)
        rows[self.new_ids], columns[common] = np.arange(len(self.new_ids)), np.arange(len(common))
        expected = np.outer(self.counts[self.new_ids], self.counts[common] / self.counts.sum()).astype(np.float32)
        sides = []
        for token, other in (self.ids[1:], self.ids[:-1]), (self.ids[:-1], self.ids[1:]):
            cells = (rows[token] * len(common) + columns[other])[(rows[token] != NONE) & (columns[other] != NONE)]
            seen = np.bincount(cells, minlength=expected.size).reshape(expected.shape).astype(np.float32)
            sides.append(np.log1p(seen) - np.log1p(expected))
        surprise = torch.from_numpy(np.hstack(sides))
        left, values, _ = torch.svd_lowrank(surprise, min(FEATURES, *surprise.shape), niter=3)
        vectors = left * values.sqrt()
        return torch.cat([vectors / vectors.norm(dim=1).mean().clamp(min=1e-9), torch.ones(len(vectors), 1) / 2], dim=1)

    @cached_property
    def _by_context(self) -> tuple[np.ndarray, np.ndarray]:
        """The places in the order of the three ids before them, nearest first, and each place's rank in it."""
        places = np.random.default_rng(0).permutation(np.flatnonzero(self.ids != NONE))
        keys = np.zeros(len(places), np.int64)
        for back in 1, 2, 3:
            keys = keys * (self.size + 1) + self.ids[np.maximum(places - back, 0)] + 1
        order = places[np.argsort(keys, kind="stable")]
        ranks = np.zeros(len(self.ids), np.int64)
        ranks[order] = np.arange(len(order))
        return order, ranks
