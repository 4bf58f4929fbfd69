"""Training single rows of the head under TRL's fused loss, without a copy of the head or a gradient of its size.

TRL reads the head's whole matrix. It is lent the frozen one with the trained rows written in, and so computes only the
gradient of the hidden states. That of the rows follows from its result, and is added here.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from .._utils import peft_internals
from .._utils.compat import is_offloaded, is_sharded, with_other_kernel
from .._utils.undo import Undo
from ..model.layers import plain_layers

NEEDED = {"hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale"}
"""The kernel's arguments that we know. If it is given any other, it gets PEFT's copy of the head."""
TILE_TOKENS, TILE_ROWS = 512, 2048  # Smaller than the kernel's own tiles.


def avoid_head_copies(model: Any, undo: Undo) -> None:
    base, head = peft_internals.base_of(model), model.get_output_embeddings()
    if head is not None and peft_internals.is_wrapped(head):
        layer = plain_layers(head)[0]
        if not is_sharded(layer.weight) and not is_offloaded(layer):
            with_other_kernel(base, partial(_fused_forward, base), undo)


def _fused_forward(base: Any, run: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """`run` takes the kernel to use, and the arguments of the model's `forward`."""
    head = base.get_output_embeddings()
    rows = list(peft_internals.active_rows(head))
    if len(rows) != 1 or not kwargs.get("fused_lm_head"):
        return run(kernel, *args, **kwargs)
    with Undo() as undo:
        undo.remember(head)
        vars(head)["weight"] = plain_layers(head)[0].weight.detach()
        return run(SimpleNamespace(apply=partial(_log_probabilities, kernel, *rows[0])), *args, **kwargs)


def _log_probabilities(kernel: Any, ids: list[int], rows: torch.Tensor, *arguments: Any) -> tuple[Any, ...]:
    given = dict(zip(list(inspect.signature(kernel.forward).parameters)[1:], arguments, strict=False))
    hidden, matrix, *others = arguments
    index = torch.tensor(ids, device=matrix.device)
    has_unknown = any(given[name] is not None for name in given.keys() - NEEDED - {"outputs"})
    if has_unknown or not given.keys() >= NEEDED:
        return kernel.apply(hidden, matrix.index_copy(0, index, rows.to(matrix)), *others)  # As PEFT does.
    frozen = matrix[index]

    def write(values: torch.Tensor, *_: object) -> None:
        matrix.data[index] = values.detach().to(matrix)

    with Undo() as undo:
        undo.callback(write, frozen)
        write(rows)
        chosen, entropy, *rest = kernel.apply(*arguments)
        head = _Head(given, index, chosen.detach()) if rows.requires_grad and torch.is_grad_enabled() else None
    if chosen.grad_fn is not None:  # The backward pass reads the matrix again.
        chosen.grad_fn.register_prehook(partial(write, rows))
        chosen.grad_fn.register_hook(partial(write, frozen))
    if head is None:
        return chosen, entropy, *rest
    return *_WithRowGradients.apply(head, rows, chosen, entropy), *rest


class _Head:
    """The scores of one call of the kernel. It is made while the matrix holds the trained rows."""

    def __init__(self, given: dict[str, Any], index: torch.Tensor, chosen: torch.Tensor) -> None:
        self.given, self.index, self.targets = given, index, given["targets"]
        hidden, device = given["hidden"].detach(), chosen.device.type
        self.hidden = hidden
        self.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        parts = zip(hidden.split(TILE_TOKENS), self.targets.split(TILE_TOKENS), strict=True)
        products = [h[:, None].to(self.dtype) @ given["weight"][t, :, None].to(self.dtype) for h, t in parts]
        self.logsumexp = self.scores(torch.cat(products).flatten(), self.targets) - chosen

    def scores(self, products: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        bias, cap = self.given["bias"], self.given["final_logit_softcapping"]
        if bias is not None:
            products = products + bias[tokens].to(products)
        scaled = products.float() * self.given["logit_scale"]
        return (scaled if cap is None else cap * (scaled / cap).tanh()) / self.given["temperature"]


class _WithRowGradients(torch.autograd.Function):
    """Hands on the log-probabilities and the entropy. Its backward pass scores the rows again, one tile at a time."""

    @staticmethod
    def forward(ctx: Any, head: _Head, rows: torch.Tensor, chosen: torch.Tensor, entropy: torch.Tensor | None) -> Any:
        ctx.head = head
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(rows, entropy)
        return chosen.clone(), None if entropy is None else entropy.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        head = ctx.head
        rows, entropy = ctx.saved_tensors
        chosen_grad, entropy_grad = gradients
        rows_grad = torch.zeros(rows.shape, device=head.hidden.device)
        for first, start in product(range(0, len(head.hidden), TILE_TOKENS), range(0, len(rows), TILE_ROWS)):
            tokens, some = slice(first, first + TILE_TOKENS), slice(start, start + TILE_ROWS)
            states = head.hidden[tokens].to(head.dtype)
            products = functional.linear(states, rows[some].detach().to(states)).requires_grad_()
            with torch.enable_grad():
                scores = head.scores(products, head.index[some])
            log_probs = (scores - head.logsumexp[tokens, None]).clamp(max=0)
            probs, scores_grad = log_probs.exp(), torch.zeros_like(scores)
            if chosen_grad is not None:
                is_target = head.targets[tokens, None] == head.index[some]
                scores_grad += chosen_grad[tokens, None] * (is_target.float() - probs)
            if entropy_grad is not None:
                scores_grad -= entropy_grad[tokens, None] * probs * (log_probs + entropy[tokens, None])
            rows_grad[some] += torch.autograd.grad(scores, products, scores_grad)[0].T @ states
        return None, rows_grad.to(rows), chosen_grad, entropy_grad
