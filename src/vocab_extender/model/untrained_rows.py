"""Rows that pretraining never learned: zeros, or near copies. docs/reference/models.md has the measurements."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.nn import functional

from .._utils.compat import is_sharded
from ..options import AnyModel
from .layers import plain_input_layer
from .rows import tensors_by_role
from .starting_rows import blocks_of, mean_row

# A row's gap is one minus its cosine with the most similar other row.
WIDEST_GAP = 0.02  # Untrained rows were seen up to 0.014, and trained ones from 0.047.
SURE_GAP = 0.003
# A row with this many times the usual gap of the copies has been trained since, as a chat model's markers have.
MOVED_FACTOR = 5
CHANCE = 1e-3  # In a narrow matrix, rows are near by chance. This is how often that may flag one.
EMPTY_LENGTH = 1e-3  # Of the median row's.
SKETCH_WIDTH, SORTINGS, SORTING_BITS = 64, 16, 24


class Untrained(NamedTuple):
    """The ids of the untrained rows in each matrix. `empty` has those whose row is about zero in either."""

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()
    empty: frozenset[int] = frozenset()


@torch.no_grad()
def untrained_rows(model: AnyModel, size: int, ignored: Collection[int]) -> Untrained:
    """Find them among the first `size` rows. We made the rows of `ignored`, which may be copies on purpose."""
    matrices = {role: held[-1] for role, held in tensors_by_role(model).items() if role != "bias"}
    if not all(map(is_readable, matrices.values())):
        return Untrained()
    inputs, outputs = matrices["input"], matrices.get("output")
    ids = torch.tensor(sorted(set(range(min(size, len(inputs)))) - set(ignored)), dtype=torch.long)
    empty = empty_rows(inputs) - {getattr(plain_input_layer(model), "padding_idx", None)}
    found = frozenset(empty | _near_copies(inputs, ids))
    if outputs is None or outputs is inputs or len(outputs) != len(inputs):
        return Untrained(found, frozenset(), frozenset(empty))
    empty_outputs = empty_rows(outputs)
    return Untrained(found, frozenset(empty_outputs | _near_copies(outputs, ids)), frozenset(empty | empty_outputs))


def is_readable(matrix: torch.Tensor) -> bool:
    is_plain = matrix.dim() == 2 and matrix.is_floating_point() and matrix.element_size() > 1
    return is_plain and not matrix.is_meta and not is_sharded(matrix)


def empty_rows(matrix: torch.Tensor) -> set[int]:
    lengths = torch.cat([block.norm(dim=1) for block in blocks_of(matrix.detach())])
    return set((lengths < EMPTY_LENGTH * lengths.median()).nonzero().flatten().tolist())


def _near_copies(matrix: torch.Tensor, ids: torch.Tensor) -> set[int]:
    gaps = _gaps(matrix, ids).clamp(min=1e-6)  # Smaller ones are rounding.
    by_chance = (CHANCE / len(matrix) ** 2) ** (2 / max(matrix.shape[1] - 1, 1)) / 2
    is_near = gaps <= min(WIDEST_GAP, by_chance)
    if not is_near.any():
        return set()
    is_near &= gaps <= max(SURE_GAP, MOVED_FACTOR * float(gaps[is_near].median()))
    return set(ids[is_near].tolist())


def _gaps(matrix: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The gap of each of these rows, exact if it is small. The mean row counts as a row, since a resize copies it.

    Comparing all pairs would take hours. So rows are sorted by the signs of random projections, which near copies
    share, and each is compared with its neighbour in several such orders.
    """
    generator, centre = torch.Generator().manual_seed(0), functional.normalize(mean_row(matrix[: len(ids)]), dim=0)
    axes = torch.cat([torch.randn(len(centre), SKETCH_WIDTH, generator=generator).to(centre), centre[:, None]], dim=1)
    projected = torch.cat([block @ axes / block.norm(dim=1, keepdim=True) for block in blocks_of(matrix)])
    projected = projected.nan_to_num().cpu()[ids]
    sketches, gaps = functional.normalize(projected[:, :-1]), 1 - projected[:, -1]
    places, closeness = torch.arange(len(ids)), torch.zeros(len(ids))
    nearest = places.clone()
    for _ in range(SORTINGS):
        signs = sketches @ torch.randn(SKETCH_WIDTH, SORTING_BITS, generator=generator) > 0
        order = (signs.float() @ 2.0 ** torch.arange(SORTING_BITS)).argsort(stable=True)
        in_order = sketches[order]
        cosines = (in_order[1:] * in_order[:-1]).sum(dim=1)
        for one, other in (order[1:], order[:-1]), (order[:-1], order[1:]):
            closer = cosines > closeness[one]
            nearest[one[closer]], closeness[one[closer]] = other[closer], cosines[closer]
    for part in places[closeness > 1 - 2 * WIDEST_GAP].split(1024):
        cosines = functional.cosine_similarity(matrix[ids[part]].float(), matrix[ids[nearest[part]]].float())
        gaps[part] = gaps[part].minimum(1 - cosines.cpu())
    return gaps
