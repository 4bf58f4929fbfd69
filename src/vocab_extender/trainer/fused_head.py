"""Training single rows of the head under TRL's fused loss, without a copy of the head or a gradient of its size.

TRL reads the head's whole matrix. It is lent the frozen one with the trained rows written in, and so computes only the
gradient of the hidden states. That of the rows follows from its result, and is added here.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from .. import _peft
from .._compat import is_offloaded, is_sharded, with_other_kernel
from ..embeddings.layers import plain_layers
from ..undo import Undo


def spare_the_head(model: Any, undo: Undo) -> None:
    base, head = _peft.base_of(model), model.get_output_embeddings()
    if head is not None and _peft.is_wrapped(head):
        layer = plain_layers(head)[0]
        if not is_sharded(layer.weight) and not is_offloaded(layer):
            with_other_kernel(base, partial(_fused_forward, base), undo)


def _fused_forward(base: Any, run: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """`run` takes the kernel to use, and the arguments of the model's `forward`."""
    head = base.get_output_embeddings()
    rows = list(_peft.active_rows(head))
    is_plain = kwargs.get("support_ids") is None and kwargs.get("score_ids") is None
    if len(rows) != 1 or not kwargs.get("fused_lm_head") or not is_plain:
        return run(kernel, *args, **kwargs)
    with Undo() as undo:
        undo.remember(head)
        vars(head)["weight"] = plain_layers(head)[0].weight.detach()
        return run(SimpleNamespace(apply=partial(_log_probabilities, kernel, *rows[0])), *args, **kwargs)


def _log_probabilities(
    kernel: Any,
    ids: list[int],
    rows: torch.Tensor,
    hidden: torch.Tensor,
    matrix: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    chunk_size: int,
    cap: float | None,
    scale: float,
    *more: Any,
) -> tuple[torch.Tensor, ...]:
    index, rows = torch.tensor(ids, device=matrix.device), rows.to(matrix)
    frozen = matrix[index]

    def write(values: torch.Tensor, *_: object) -> None:
        matrix.data[index] = values.detach()

    def scores(products: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        scaled = (products if bias is None else products + bias[tokens]).float() * scale
        return (scaled if cap is None else cap * (scaled / cap).tanh()) / temperature

    with Undo() as undo:
        undo.callback(write, frozen)
        write(rows)
        chosen, entropy, *rest = kernel.apply(hidden, matrix, bias, targets, temperature, chunk_size, cap, scale, *more)
    if chosen.grad_fn is not None:  # The backward pass reads the matrix again.
        chosen.grad_fn.register_prehook(partial(write, rows))
        chosen.grad_fn.register_hook(partial(write, frozen))
    if not rows.requires_grad or not torch.is_grad_enabled():
        return chosen, entropy, *rest

    states, is_target = hidden.detach(), targets[:, None] == index
    of_rows = scores(functional.linear(states, rows.to(states.dtype)), index)
    with torch.no_grad():
        of_target = scores((states[:, None] @ matrix[targets, :, None].to(states.dtype)).flatten(), targets)
        of_target = torch.where(is_target.any(dim=1), (of_rows * is_target).sum(dim=1), of_target)
        log_chances = (of_rows + (chosen - of_target)[:, None]).clamp(max=0)
    change = of_rows - of_rows.detach()  # Zero, with the gradient of the rows' scores.
    chosen = chosen + (change * (is_target.float() - log_chances.exp())).sum(dim=1)
    if entropy is not None:
        entropy = entropy - (change * log_chances.exp() * (log_chances + entropy.detach()[:, None])).sum(dim=1)
    return chosen, entropy, *rest
