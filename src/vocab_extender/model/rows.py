"""Where new rows start: the mean of their pieces' rows."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from ..results import NewToken

OFFSET = 0.05  # Of a row's own size. Less would not survive rounding to bfloat16.


def starting_rows(table: torch.Tensor, tokens: Sequence[NewToken], feeds_output: bool) -> torch.Tensor:
    """Rows for `tokens`, from the rows below them in `table`. All the arithmetic runs on its device."""
    device = table.device
    old = table[: tokens[0].id]
    pieces = torch.tensor([piece for token in tokens for piece in token.pieces], device=device)
    starts = torch.tensor(np.cumsum([0] + [len(token.pieces) for token in tokens[:-1]]), device=device)
    used, bags = pieces.unique(return_inverse=True)
    rows = functional.embedding_bag(bags, old[used].float(), starts, mode="mean")
    if feeds_output:
        # A plain mean makes a new token as likely as its stand-ins, and together they would crowd out old ones.
        rows = (rows + old.mean(dim=0, dtype=torch.float32)) / 2
    if table.shape[1] > 1:
        _set_twins_apart(rows, tokens)
    return rows.to(table.dtype)


def _set_twins_apart(rows: torch.Tensor, tokens: Sequence[NewToken]) -> None:
    """Offset the rows that have the same pieces as an earlier one, such as those of `x` and `##x`."""
    first: dict[tuple[int, ...], int] = {}
    twins = [i for i, token in enumerate(tokens) if first.setdefault(tuple(sorted(token.pieces)), i) != i]
    if twins:
        seeds = [zlib.crc32(tokens[index].text.encode()) for index in twins]
        noise = np.stack([np.random.default_rng(seed).standard_normal(rows.shape[1], np.float32) for seed in seeds])
        size = rows[twins].square().mean(dim=1, keepdim=True).sqrt()
        rows[twins] += OFFSET * size * torch.from_numpy(noise).to(rows.device)
