"""Where new rows start: the mean of their pieces' rows."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from ..results import NewToken

OFFSET = 0.05  # Of a row's own size. Less would not survive rounding to bfloat16.
SPREAD = 2.0  # Of the stand-ins' standard deviation. docs/quality.md has the trials.


def starting_rows(table: torch.Tensor, tokens: Sequence[NewToken], feeds_output: bool) -> torch.Tensor:
    """Rows for `tokens`, from the rows below them in `table`. All the arithmetic runs on its device."""
    device = table.device
    old = table[: tokens[0].id]
    pieces = torch.tensor([piece for token in tokens for piece in token.pieces], device=device)
    starts = torch.tensor(np.cumsum([0] + [len(token.pieces) for token in tokens[:-1]]), device=device)
    used, bags = pieces.unique(return_inverse=True)
    known = old[used].float()
    rows = functional.embedding_bag(bags, known, starts, mode="mean")
    halfway = (rows + old.mean(dim=0, dtype=torch.float32)) / 2
    if feeds_output:
        # A plain mean makes a new token as likely as its stand-ins, and together they would crowd out old ones.
        rows = halfway
    elif drawn := [index for index, token in enumerate(tokens) if _has_drawn_pieces(token)]:
        # Means of many stand-ins are nearly all the same, and the model is slow to tell them apart.
        variance = functional.embedding_bag(bags, known.square(), starts, mode="mean") - rows.square()
        rows[drawn] = halfway[drawn] + SPREAD * variance[drawn].clamp(min=0).sqrt() * _noise(tokens, drawn, rows)
    first: dict[tuple[int, ...], int] = {}
    twins = [i for i, token in enumerate(tokens) if first.setdefault(tuple(sorted(token.pieces)), i) != i]
    if twins and table.shape[1] > 1:  # Such as `x` and `##x`. A bias need not differ.
        rows[twins] += OFFSET * rows[twins].square().mean(dim=1, keepdim=True).sqrt() * _noise(tokens, twins, rows)
    return rows.to(table.dtype)


def _has_drawn_pieces(token: NewToken) -> bool:
    """A token's own spelling never takes more pieces than it has bytes, and a name seldom takes this many."""
    return len(token.pieces) >= 12 > len(token.text.encode())


def _noise(tokens: Sequence[NewToken], indices: list[int], like: torch.Tensor) -> torch.Tensor:
    """Seeded by each token's text, so it is the same on any device and leaves the global random state alone."""
    generators = (np.random.default_rng(zlib.crc32(tokens[index].text.encode())) for index in indices)
    noise = np.stack([generator.standard_normal(like.shape[1], np.float32) for generator in generators])
    return torch.from_numpy(noise).to(like.device)
