"""How well a causal model predicts text, in bits per byte. Unlike the loss, that compares across tokenizers."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import regex
import torch

from ...tokenizer.view import TokenizerView
from .frozen_model import FrozenModel, TrialRows
from .tasks import padded

HELD_OUT_SHARE = 16  # Each of the two sets gets at most one example in this many.
HELD_OUT_TOKENS = 5000  # In each set. Enough to compare two vocabularies on the same text to well under 1%.
PASSAGE_CHARACTERS, PASSAGE_TOKENS = 160, 40  # At most, and about.
MEASURED_TOKENS = 512  # In one pass.
_PASSAGE = regex.compile(rf".{{1,{PASSAGE_CHARACTERS}}}(?=\s|$)|.{{1,{PASSAGE_CHARACTERS}}}", regex.DOTALL)


class HeldOut(NamedTuple):
    """Passages that the fit does not see. All choices are made on `validation`, and the result is judged on `test`."""

    validation: list[str]
    test: list[str]


def hold_out(texts: list[str], view: TokenizerView) -> tuple[list[str], HeldOut | None]:
    """The texts to fit on, and passages of others, if there are enough."""
    if len(set(texts)) < 3:
        return texts, None
    distinct = list(dict.fromkeys(texts))
    uses = Counter(passage for text in distinct for passage in set(_PASSAGE.findall(text)))
    count = min(max(len(distinct) // HELD_OUT_SHARE, 1), HELD_OUT_TOKENS)
    chosen = [distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))[: 2 * count]]
    validation, test = (_passages(half, uses, view) for half in (chosen[:count], chosen[count:]))
    if not (validation and test):
        return texts, None
    gone = {text for text, _ in validation + test}
    held_out = HeldOut([passage for _, passage in validation], [passage for _, passage in test])
    return [text for text in texts if text not in gone], held_out


def _passages(texts: list[str], uses: Counter[str], view: TokenizerView) -> list[tuple[str, str]]:
    """The first passages of these texts, each with its text."""
    each = HELD_OUT_TOKENS // PASSAGE_TOKENS // len(texts) + 1
    starts = {text: _after_template(text, uses)[: PASSAGE_CHARACTERS * each] for text in texts}
    passages = [(text, passage) for text, start in starts.items() for passage in _PASSAGE.findall(start)[:each]]
    totals = accumulate(map(len, encode_ids(view, [passage for _, passage in passages])), initial=0)
    return [pair for pair, before in zip(passages, totals, strict=False) if before < HELD_OUT_TOKENS]


def _after_template(text: str, uses: Counter[str]) -> str:
    """The text from its first passage that no other holds. The fit sees a shared one, such as a system prompt."""
    return text[next((match.start() for match in _PASSAGE.finditer(text) if uses[match[0]] == 1), 0) :]


def encode_ids(view: TokenizerView, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in view.encode(view.encoder, texts, ids_only=True)]


@torch.no_grad()
def bits_of(model: FrozenModel, first: int, encoded: list[list[int]], rows: TrialRows) -> list[np.ndarray]:
    """What each id of each text costs, after the id `first`."""
    bits = [np.zeros(0)] * len(encoded)
    waiting = sorted((index for index, ids in enumerate(encoded) if ids), key=lambda index: len(encoded[index]))
    model.rows = rows.inputs
    while waiting:
        count = max(MEASURED_TOKENS // len(encoded[waiting[-1]]), 1)
        batch, waiting = waiting[-count:], waiting[:-count]
        labels = torch.from_numpy(padded([encoded[index] for index in batch]))
        inputs = torch.cat([torch.full((len(labels), 1), first), labels[:, :-1].clamp(min=0)], dim=1)
        scores = model.all_scores(model.states({"input_ids": inputs})[labels >= 0], rows)
        nats = torch.nn.functional.cross_entropy(scores, labels[labels >= 0].to(scores.device), reduction="none")
        for index, part in zip(batch, nats.cpu().split([len(encoded[index]) for index in batch]), strict=True):
            bits[index] = part.double().numpy() / math.log(2)
    return bits


def per_byte(bits: float, texts: Sequence[str]) -> float:
    return round(float(bits) / max(sum(len(text.encode()) for text in texts), 1), 4)
