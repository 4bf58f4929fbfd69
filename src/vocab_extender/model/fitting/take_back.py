"""Taking back the tokens of `compress=` that leave a causal model worse than it was."""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ..._utils.compat import agree_across_ranks
from ...planning.plan import PlanData
from ...tokenizer.view import TokenizerView
from .frozen_model import FrozenModel, TrialRows
from .measure import HeldOut, bits_of, encode_ids

LEVEL = 1.005  # The validation bits that the tokens that stay may take, as a share of those without any.
CONFIRMED = 1.015  # The same on the test passages. It is looser, since the choice was made on other text.
CANDIDATES = 32  # The sets of tokens that the search chooses from.
OWN_SPREAD = 0.1  # The variance of a token's own cost, against that of the bits of one of its uses.
SHARED_SPREAD = 1.0  # The same for the cost that tokens of like count and length share.


@dataclass(frozen=True)
class Trial:
    """A fitted model, to be measured with some of its new tokens left out. `view` is the tokenizer before the plan."""

    model: FrozenModel
    first: int
    rows: TrialRows
    plan: PlanData
    view: TokenizerView
    still_working: Callable[[], object]
    _measured: dict[str, list[np.ndarray]] = field(default_factory=dict)

    def encoded(self, texts: Sequence[str], gone: Sequence[str] = ()) -> list[list[int]]:
        """In the ids of the whole plan, which the model has rows for."""
        fewer = self.view.extended(self.plan.edit_without(gone, self.view)) if gone else self.plan.preview(self.view)
        ids = {fewer.encoder.token_to_id(token.text): token.id for token in self.plan.new_tokens if gone}
        return [[ids.get(index, index) for index in row] for row in encode_ids(fewer, texts)]

    def bits(self, texts: Sequence[str], gone: Sequence[str] = ()) -> list[np.ndarray]:
        ids = {token.text: token.id for token in self.plan.new_tokens}
        return self.bits_of_ids(self.encoded(texts, gone), [ids[text] for text in gone])

    def bits_of_ids(self, encoded: list[list[int]], left_out: Sequence[int]) -> list[np.ndarray]:
        if (key := repr([encoded, sorted(left_out)])) not in self._measured:
            self.still_working()
            self._measured[key] = bits_of(self.model, self.first, encoded, replace(self.rows, left_out=left_out))
        return self._measured[key]


def tokens_to_take_back(trial: Trial, held_out: HeldOut, counts: np.ndarray) -> tuple[str, ...]:
    """The fewest without which the model is level. `counts` says how often the fit's text holds each id."""
    optional = trial.plan.optional.tokens
    if not optional or processes_cannot_agree():
        return ()

    def bits(part: str, gone: tuple[str, ...]) -> np.ndarray:
        return np.array([each.sum() for each in trial.bits(getattr(held_out, part), gone)])

    def is_within(limit: float, part: str, gone: tuple[str, ...]) -> bool:
        # Tokens that must stay may cost something too, which taking back others cannot mend.
        return gone == optional or bits(part, gone).sum() <= limit * bits(part, optional).sum()

    extra_bits = bits("validation", ()) - bits("validation", optional)
    order = _costliest_first(trial, trial.encoded(held_out.validation), extra_bits, counts)
    sizes = np.unique(np.linspace(0, len(order), CANDIDATES + 1).round().astype(int))
    candidates = [*(order[:size] for size in sizes[:-1]), optional]
    place = 0
    if not is_within(LEVEL, "validation", ()):
        place = bisect_left(candidates, True, key=lambda gone: is_within(LEVEL, "validation", gone))
    while not is_within(CONFIRMED, "test", candidates[place]):  # The test passages can only say no.
        place = (place + len(candidates)) // 2
    return _as_the_first_process_chose(candidates[place], optional)


def processes_cannot_agree() -> bool:
    """Whether others fit the same tokens, with no way yet to talk to them. Two GPUs need not round alike."""
    return int(os.environ.get("WORLD_SIZE") or 1) > 1 and not torch.distributed.is_initialized()


def _as_the_first_process_chose(gone: tuple[str, ...], optional: tuple[str, ...]) -> tuple[str, ...]:
    if not torch.distributed.is_initialized():
        return gone
    question, chosen = hashlib.sha256(repr(optional).encode()).hexdigest(), set(gone)
    answer = agree_across_ranks(question, "".join("x" if text in chosen else "-" for text in optional))
    return tuple(text for text, sign in zip(optional, answer, strict=True) if sign == "x")


def _costliest_first(
    trial: Trial, passages: list[list[int]], extra_bits: np.ndarray, counts: np.ndarray
) -> tuple[str, ...]:
    """The optional tokens, by the bits that each costs for one token that it saves. A token comes before its parts.

    Ridge regression shares each passage's extra bits among its tokens. Most are too rare to be judged alone, so
    tokens of like count and length share most of their cost.
    """
    optional = set(trial.plan.optional.tokens)
    tokens = [token for token in trial.plan.new_tokens if token.text in optional]
    ids, saved = [token.id for token in tokens], np.array([max(len(token.pieces) - 1, 1) for token in tokens])
    uses = np.array([np.bincount(row, minlength=len(counts))[ids] for row in passages], float)
    traits = np.log([counts[ids] + 1, saved]).T
    traits = np.column_stack([np.ones(len(ids)), traits - traits.mean(axis=0)])
    with_each = OWN_SPREAD * uses + SHARED_SPREAD * uses @ traits @ traits.T
    costs = np.linalg.solve(with_each @ uses.T + np.diag(uses.sum(axis=1) + 1), extra_bits) @ with_each
    price = dict(zip((token.text for token in tokens), costs / saved, strict=True))
    prefix = trial.view.family.prefix
    for left, right in reversed(trial.plan.optional.merges):
        for part in price.keys() & {left, right}:
            price[part] = min(price[part], price.get(left + right.removeprefix(prefix), np.inf))
    return tuple(sorted(price, key=lambda text: (-price[text], -len(text))))
