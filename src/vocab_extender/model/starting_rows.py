"""Where new rows start: the mean of their pieces' rows, or of all rows for a token without pieces."""

import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from ..results import NewToken

SIZE = 0.9  # Of an old row's distance from the mean row.
SPREAD = 1.25  # Of the distance of a token's pieces from their mean.
OFFSET = 0.05  # Of a row's own size. Less would not survive rounding to bfloat16.
MIXED_ROWS = 512
BLOCK_ROWS = 1024


def blocks_of(matrix: torch.Tensor) -> Iterator[torch.Tensor]:
    """The rows in float32, some at a time. All at once, they would take twice the memory of a half-precision matrix."""
    return (block.float() for block in matrix.split(BLOCK_ROWS))


def mean_row(matrix: torch.Tensor) -> torch.Tensor:
    return torch.stack([block.sum(dim=0) for block in blocks_of(matrix)]).sum(dim=0) / len(matrix)


def starting_rows(old: torch.Tensor, tokens: Sequence[NewToken], feeds_output: bool, first_new: int) -> torch.Tensor:
    """Rows for `tokens`, from the `old` ones. All the arithmetic runs on their device."""
    if not old.is_floating_point():  # A table, as from a token to its experts.
        return old[[token.pieces[0] if token.pieces else token.id % len(old) for token in tokens]]
    centre = mean_row(old)
    rows = centre.to(old.dtype).repeat(len(tokens), 1)
    if places := [place for place, token in enumerate(tokens) if token.pieces]:
        rows[places] = _from_pieces(old, [tokens[place] for place in places], centre, feeds_output, first_new)
    return rows


def _from_pieces(
    old: torch.Tensor, tokens: Sequence[NewToken], centre: torch.Tensor, feeds_output: bool, first_new: int
) -> torch.Tensor:
    rows, spreads = _means_and_spreads(old, tokens)
    is_bias = old.shape[1] == 1
    if feeds_output:
        # A plain mean makes a new token as likely as its pieces, and together they would crowd out old ones.
        rows = (rows + centre) / 2
        if not is_bias and (lost := [i for i, token in enumerate(tokens) if token.basis in ("description", "usage")]):
            rows[lost] = centre + _lengthened(rows[lost] - centre, old, centre, [tokens[i] for i in lost])
    elif alike := [i for i, token in enumerate(tokens) if token.basis == "usage"]:
        steps = _separating_steps(rows[alike], [tokens[i] for i in alike])
        rows[alike] = (rows[alike] + centre) / 2 + SPREAD * spreads[alike] * steps
    if not is_bias:
        # The model could not tell equal rows apart, such as those of `x` and `##x`.
        sizes = rows.square().mean(dim=1, keepdim=True).sqrt()
        offsets = OFFSET * sizes.where(sizes > 0, 1) * _noise([t.text for t in tokens], rows.shape[1], rows.device)
        rows = torch.where(_is_duplicate(old[first_new:], rows), rows + offsets, rows)
    if copies := [i for i, token in enumerate(tokens) if token.basis in ("copy", "alias")]:
        originals = torch.tensor([tokens[i].pieces[0] for i in copies], device=old.device)
        rows[copies] = old[originals].float()
        if is_bias:  # All the copies of a piece are then together as likely as it is.
            rows[copies] -= originals.bincount()[originals, None].log()
    return rows.to(old.dtype)


def neutral_rows(old: torch.Tensor, ids: Sequence[int]) -> torch.Tensor:
    """Rows for ids that we did not add, such as a pad token: the mean row, each with a small offset of its own."""
    if not old.is_floating_point():
        return old[[index % len(old) for index in ids]]
    centre, size = mean_row(old), old[-MIXED_ROWS:].float().square().mean().sqrt()
    return (centre + OFFSET * size * _noise(list(map(str, ids)), len(centre), old.device)).to(old.dtype)


def padding_row(old: torch.Tensor) -> torch.Tensor:
    """The mean row scores the mean of all scores, so it is never the best. A row of zeros could be."""
    return old.min() if old.shape[1] == 1 else mean_row(old).to(old.dtype)


def _is_duplicate(earlier: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A mask of the rows that are, or in half precision would be, the same as one before them."""
    # On the CPU, since MPS cannot compare whole rows.
    groups = torch.cat([earlier.float(), rows]).cpu().bfloat16().float().unique(dim=0, return_inverse=True)[1]
    places = torch.arange(len(groups))
    firsts = places.scatter_reduce(0, groups, places, "amin", include_self=False)
    return (firsts[groups] != places)[len(earlier) :, None].to(rows.device)


def _means_and_spreads(old: torch.Tensor, tokens: Sequence[NewToken]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean of each token's pieces, and their root mean square distance from it."""
    pieces = torch.tensor([piece for token in tokens for piece in token.pieces], device=old.device)
    starts = torch.tensor(np.cumsum([0] + [len(token.pieces) for token in tokens[:-1]]), device=old.device)
    used, bags = pieces.unique(return_inverse=True)
    known = old[used].float()
    means = functional.embedding_bag(bags, known, starts, mode="mean")
    variances = functional.embedding_bag(bags, known.square(), starts, mode="mean") - means.square()
    return means, variances.sum(dim=1, keepdim=True).clamp(min=0).sqrt()


def _lengthened(
    offsets: torch.Tensor, old: torch.Tensor, centre: torch.Tensor, tokens: Sequence[NewToken]
) -> torch.Tensor:
    """A short output row cannot outscore full ones, so the model would be slow to write its token.

    The missing length is a random mix of old rows. Plain noise would also point where no old row does, and the
    hidden states can be so large there that the new tokens would take most of the probability.
    """
    sample = old[:: math.ceil(len(old) / MIXED_ROWS)].float() - centre
    missing = (SIZE * sample.norm(dim=1).mean()).square() - offsets.square().sum(dim=1, keepdim=True)
    mixes = _noise([token.text for token in tokens], len(sample), old.device) @ sample
    return offsets + missing.clamp(min=0).sqrt() * functional.normalize(mixes)


def _separating_steps(means: torch.Tensor, tokens: Sequence[NewToken]) -> torch.Tensor:
    """Means of many pieces are nearly all the same, and the model would be slow to tell them apart.

    Each gets one step away from the others, which tokens that are used alike share, and one step at random.
    """
    away = functional.normalize(means - means.mean(dim=0), eps=1e-4)
    return away + functional.normalize(_noise([t.text for t in tokens], means.shape[1], means.device))


def _noise(texts: Sequence[str], width: int, device: torch.device) -> torch.Tensor:
    """Seeded by each token's text, so it is the same on any device and leaves the global random state alone."""
    generators = (np.random.default_rng(zlib.crc32(text.encode())) for text in texts)
    noise = np.stack([generator.standard_normal(width, np.float32) for generator in generators])
    return torch.from_numpy(noise).to(device)
