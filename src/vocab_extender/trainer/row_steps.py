"""Optimizer steps that treat the new rows apart: only they train, or they train at a rate of their own.

Both work on what a step did to the parameters. So they need no state, and suit any optimizer and any checkpoint.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer

from .._utils.compat import has_flat_parameters, is_sharded
from .._utils.peft_internals import TRAINED_ROWS
from ..errors import VocabExtenderError
from ..model.layers import text_model
from ..model.rows import tensors_by_role


def check_row_steps(trainer: Trainer, option: str) -> None:
    if has_flat_parameters(trainer):
        raise VocabExtenderError(
            f"{option} cannot reach single rows in the flat parameters of DeepSpeed or FSDP1. Use FSDP2, or "
            "init='fitted' in its place."
        )


class RowsOnlyStep:
    """Made just before an optimizer step, and released after it. Then only the rows of `ids` have moved."""

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer, ids: list[int]) -> None:
        self.saved = []
        is_adam = isinstance(getattr(optimizer, "optimizer", optimizer), torch.optim.Adam | torch.optim.AdamW)
        for _, parameter, places in _parameters(model, optimizer, ids):
            if places is None:
                parameter.grad = None  # The optimizer then leaves it alone.
                continue
            matrix = _local(parameter)
            is_old = torch.ones(len(matrix), dtype=torch.bool, device=matrix.device).index_fill(0, places, False)
            # Adam keeps the real gradients, since after zeros its first steps on the old rows would be far too long.
            # Another optimizer may update a copy of the weights, which `release` cannot restore.
            if not is_adam:
                _local(parameter.grad)[is_old] = 0
            self.saved.append((parameter, is_old, matrix[is_old]))  # Even with zeros, weight decay moves all rows.

    def release(self) -> None:
        for parameter, is_old, before in self.saved:
            _local(parameter)[is_old] = before


class ScaledStep:
    """Used in the same way. Then the rows of `ids` have moved as they would have at `rate`, on the same schedule."""

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer, ids: list[int], rate: float) -> None:
        self.saved = []
        for group, parameter, places in _parameters(model, optimizer, ids):
            if places is None:
                continue
            if not (usual_rate := group.setdefault("initial_lr", group.get("lr"))):  # Not every scheduler sets it.
                raise VocabExtenderError(
                    "rows_learning_rate scales the optimizer's own rate, and it has none. Set learning_rate above 0. "
                    "To train the rows alone, pass rows_only_steps."
                )
            matrix = _local(parameter)
            before = matrix[places].float()
            if matrix.element_size() == 2:  # In half precision, a small step survives rounding only beside zero.
                matrix[places] = 0
            self.saved.append((parameter, places, before, matrix[places].float(), rate / usual_rate))

    def release(self) -> None:
        for parameter, places, before, origin, factor in self.saved:
            matrix = _local(parameter)
            matrix[places] = (before + factor * (matrix[places] - origin)).to(matrix.dtype)


def _parameters(
    model: Any, optimizer: torch.optim.Optimizer, ids: list[int]
) -> Iterator[tuple[dict[str, Any], Any, torch.Tensor | None]]:
    """Each one that has a gradient, with its group, and with the places of the rows of `ids` if it holds such rows."""
    model = text_model(model)
    matrices = {id(tensor) for tensors in tensors_by_role(model).values() for tensor in tensors}
    only_rows = {id(parameter) for name, parameter in model.named_parameters() if TRAINED_ROWS in name}
    for group in optimizer.param_groups:
        for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
            places = None
            if id(parameter) in matrices | only_rows:
                first, count = _first_row(parameter), len(_local(parameter))
                wanted = range(len(parameter)) if id(parameter) in only_rows else ids
                here = [index - first for index in wanted if first <= index < first + count]
                places = torch.tensor(here, dtype=torch.long, device=parameter.device)
            yield group, parameter, places


def _local(tensor: Any) -> torch.Tensor:
    """The rows that this rank holds, outside autograd."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def _first_row(parameter: Any) -> int:
    """FSDP2 gives each rank the next equal share of the rows."""
    if not is_sharded(parameter):
        return 0
    mesh, axis = parameter.device_mesh, next(i for i, place in enumerate(parameter.placements) if place.is_shard(0))
    return math.ceil(len(parameter) / mesh.size(axis)) * mesh.get_local_rank(axis)
