"""Steps in which only the new rows train."""

from typing import Any

import torch
from transformers import Trainer

from .._compat import is_sharded
from .._peft import TRAINED_ROWS
from ..embeddings.layers import text_model
from ..embeddings.rows import tensors_by_role
from ..errors import VocabExtenderError


def check_rows_only(trainer: Trainer) -> None:
    accelerator = trainer.accelerator
    if trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not accelerator.is_fsdp2):
        raise VocabExtenderError(
            "rows_only_steps cannot reach single rows in the flat parameters of DeepSpeed or FSDP1. Use FSDP2, or "
            "init='fitted' in its place."
        )


class HeldStep:
    """Made just before an optimizer step, and released after it. A parameter without a gradient is left alone."""

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer, ids: list[int]) -> None:
        model, self.saved = text_model(model), []
        matrices = {id(tensor) for tensors in tensors_by_role(model).values() for tensor in tensors}
        rows = {id(parameter) for name, parameter in model.named_parameters() if TRAINED_ROWS in name}
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if id(parameter) in matrices and parameter.grad is not None:
                is_new = _mask(parameter, ids)
                parameter.grad.mul_(is_new)
                self.saved.append((parameter, is_new, parameter.detach().clone()))  # Weight decay moves all rows.
            elif id(parameter) not in rows:
                parameter.grad = None

    @torch.no_grad()
    def release(self) -> None:
        for parameter, is_new, before in self.saved:
            parameter.copy_(torch.where(is_new, parameter, before))


def _mask(parameter: Any, ids: list[int]) -> torch.Tensor:
    mask = torch.zeros(len(parameter), *[1] * (parameter.dim() - 1), dtype=torch.bool, device=parameter.device)
    mask[[index for index in ids if index < len(mask)]] = True
    if not is_sharded(parameter):
        return mask
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(mask, parameter.device_mesh, parameter.placements)
