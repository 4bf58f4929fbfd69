"""How well a causal model predicts text, in bits per byte. Unlike the loss, that compares across tokenizers."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import regex
import torch

from ..tokenizer.view import TokenizerView
from .frozen_model import FrozenModel
from .tasks import padded

HELD_OUT_SHARE = 10  # At most one example in this many.
HELD_OUT_TOKENS = 2500  # Enough to compare two starts on the same text to about 1%.
MEASURED_TOKENS = 512  # In one pass.
_PASSAGE = regex.compile(r".{1,160}(?=\s|$)|.{1,160}", regex.DOTALL)


def hold_out(texts: Sequence[str], view: TokenizerView, repairs: set[int]) -> tuple[list[str], list[str]]:
    """The texts to fit on, and passages of others to measure on.

    A passage with one of the `repairs` is no fair test, since the old tokenizer leaves that text unsaid.
    """
    distinct = list(dict.fromkeys(texts))
    order = np.random.default_rng(0).permutation(len(distinct))[: max(len(distinct) // HELD_OUT_SHARE, 1)]
    order = order[:HELD_OUT_TOKENS]
    each = HELD_OUT_TOKENS // 50 // len(order) + 1
    uses = Counter(passage for text in distinct for passage in set(_PASSAGE.findall(text)))
    own = {distinct[i]: _after_template(distinct[i], uses)[: 160 * each] for i in order}
    passages = [(text, passage) for text, start in own.items() for passage in _PASSAGE.findall(start)[:each]]
    ids = ids_of(view, [passage for _, passage in passages])
    places = [place for place, row in enumerate(ids) if repairs.isdisjoint(row)] or range(len(ids))
    totals = accumulate((len(ids[place]) for place in places), initial=0)
    held = [passages[place] for place, before in zip(places, totals, strict=False) if before < HELD_OUT_TOKENS]
    gone = {text for text, _ in held}
    return [text for text in texts if text not in gone], [passage for _, passage in held]


def _after_template(text: str, uses: Counter[str]) -> str:
    """The text from its first passage that no other holds. The fit sees a shared one, such as a system prompt."""
    return text[next((match.start() for match in _PASSAGE.finditer(text) if uses[match[0]] == 1), 0) :]


def ids_of(view: TokenizerView, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in view.encode(view.encoder, texts, ids_only=True)]


@torch.no_grad()
def bits_per_byte(
    model: FrozenModel, first: int, view: TokenizerView, texts: Sequence[str], rows: dict[str, torch.Tensor] | None
) -> float:
    """Each text follows the id `first`. Without `rows`, the model has only its old tokens."""
    encoded, nats = sorted(filter(None, ids_of(view, texts)), key=len), 0.0
    if rows is not None:
        model.rows = rows["input"]
    while encoded:
        count = max(MEASURED_TOKENS // len(encoded[-1]), 1)
        labels, encoded = torch.from_numpy(padded(encoded[-count:])), encoded[:-count]
        inputs = torch.cat([torch.full((len(labels), 1), first), labels[:, :-1].clamp(min=0)], dim=1)
        scores = model.all_scores(model.states({"input_ids": inputs})[labels >= 0], rows["output"] if rows else None)
        nats += float(torch.nn.functional.cross_entropy(scores, labels[labels >= 0].to(scores.device), reduction="sum"))
    return nats / math.log(2) / max(sum(len(text.encode()) for text in texts), 1)
