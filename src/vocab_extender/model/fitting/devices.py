"""Lending a model the best device there is, and the arithmetic that is quick on it."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.pytorch_utils import Conv1D

from ..._utils.compat import has_fast_bfloat16, is_offloaded, keep_4bit_layout, wrap_method
from ..._utils.undo import Undo

ROOM = 0.8  # The share of a device's free memory that the weights may take. The rest is for the steps.


def accelerator() -> tuple[torch.device, int] | None:
    """This process's GPU, and its free bytes."""
    if torch.cuda.is_available():
        # Until an Accelerator or the script picks a GPU, the current one is the first in every rank.
        index = (
            torch.cuda.current_device() or max(int(os.environ.get("LOCAL_RANK") or 0), 0) % torch.cuda.device_count()
        )
        return torch.device("cuda", index), torch.cuda.mem_get_info(index)[0]
    if torch.backends.mps.is_available():
        return torch.device("mps", 0), torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return None


def place_for(model: Any) -> tuple[torch.device, torch.dtype | None] | None:
    """The GPU to lend a model that waits on the CPU, with the type in which it fits there if not its own."""
    is_placed = getattr(model, "is_quantized", False) or len(getattr(model, "hf_device_map", None) or ()) > 1
    if is_placed or not is_on_cpu(model) or (found := accelerator()) is None:
        return None
    device, free = found
    if sum(parameter.nbytes for parameter in model.parameters()) <= ROOM * free:
        return device, None
    return (device, torch.bfloat16) if half_size(model) <= ROOM * free else None


def is_on_cpu(model: Any) -> bool:
    """A dry run's model has no weights, and the real one would be loaded there."""
    return all(parameter.device.type in ("cpu", "meta") for parameter in model.parameters())


def half_size(model: Any) -> int:
    return sum(parameter.numel() * min(parameter.element_size(), 2) for parameter in model.parameters())


def borrow(model: Any, undo: Undo) -> None:
    """Freeze the model and put it where it runs fastest. Its own tensors wait untouched until `undo` runs."""
    device, dtype = place_for(model) or (None, None)
    if device is None and is_on_cpu(model) and not has_fast_bfloat16(torch.device("cpu")):
        dtype = torch.float32  # Half precision is very slow there.
    for parameter in model.parameters():
        undo.set(parameter, "requires_grad", False)
        is_plain = type(parameter) is torch.nn.Parameter and parameter.is_floating_point()
        # Under autocast, a CPU's norms take no float16 weights.
        is_half_norm = parameter.dim() == 1 and parameter.dtype == torch.float16
        if is_plain and (device or dtype or is_half_norm):
            undo.set(parameter, "grad", None)
            undo.set(parameter, "data", parameter.data.to(device, torch.float32 if is_half_norm else dtype))
    for module in model.modules():
        undo.set(module, "training", module.training)
    if getattr(model, "use_kernels", False):  # Those for inference have no backward pass. `train` swaps them.
        undo.callback(model.train, model.training)
        model.train()
    for module in model.modules():
        module.training = False
        keep_4bit_layout(module, undo)
        if type(module) in (torch.nn.Linear, Conv1D) and not is_offloaded(module):
            wrap_method(module, "forward", partial(_without_keeping_the_cast, module), undo)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False) if device else ():
            undo.set(module, name, buffer.to(device))


def _without_keeping_the_cast(layer: Any, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """Autocast keeps a bfloat16 copy of each weight for the backward pass. This casts the weight again instead."""

    def pack(saved: torch.Tensor) -> Callable[[], torch.Tensor]:
        if saved.numel() != layer.weight.numel() or saved.dtype == layer.weight.dtype or saved.requires_grad:
            return saved.detach
        dtype, shape, strides = saved.dtype, saved.shape, saved.stride()
        return lambda: layer.weight.to(dtype).as_strided(shape, strides)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed()):
        return forward(*args, **kwargs)


def quick_arithmetic(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, torch.bfloat16) if has_fast_bfloat16(device) else nullcontext()


def quick_attention(device: torch.device) -> AbstractContextManager:
    """On a CPU and on short texts, the fused kernel's backward pass takes several times as long as the plain one."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" and torch.is_grad_enabled() else nullcontext()
