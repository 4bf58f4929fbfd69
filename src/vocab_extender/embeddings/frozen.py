"""New rows that cannot train."""

from collections.abc import Collection

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._compat import Hook
from .._peft import active_rows
from ..errors import VocabExtenderError, warn
from ..options import AnyModel
from .adapter import has_adapter
from .layers import input_layer, is_embedding, plain_layers

FROZEN = (
    "The model's embeddings are frozen, so the rows of new or untrained tokens cannot train. Call "
    "model.get_input_embeddings().requires_grad_(True), and the same for an untied output layer."
)
_PUT_ON_LATER = "An adapter was put on after extend, and it freezes the"
_ADD_THE_ROWS = (
    "Pass callbacks=[VocabExtender()] to the Trainer, or call extend(None, tokenizer, model) on the PEFT model."
)


def is_frozen(model: AnyModel) -> bool:
    return not has_adapter(model) and not plain_layers(input_layer(model))[0].weight.requires_grad


def check_rows_train(model: AnyModel, ids: Collection[int]) -> None:
    """Before the first step, when any adapter has been given these rows."""
    if is_frozen(model):
        raise VocabExtenderError(FROZEN)
    if has_adapter(model) and not _trains(input_layer(model), ids):
        raise VocabExtenderError(
            "The adapter's rows for new or untrained tokens are frozen. Call requires_grad_(True) on the parameters "
            "that have trainable_tokens in their names, as on those with lora_."
        )


def _trains(layer: nn.Module, ids: Collection[int]) -> bool:
    """A sharded layer may show no parameters, and is then given the benefit of the doubt."""
    held = [index for rows, _ in active_rows(layer) for index in rows]
    parameters = list(layer.parameters())
    return set(ids) <= set(held or ids) and (not parameters or any(item.requires_grad for item in parameters))


def watch_for_adapter(model: AnyModel, ids: Collection[int]) -> None:
    """Stop the first training step if an adapter is put on after `extend`, and freezes the rows of `ids`."""
    watch = _Watch(model, ids)
    leave_inputs = dict[object, object]().get  # Called with a layer and its inputs, it returns the inputs.
    hook = Hook(watch, unpickled=leave_inputs)
    watch.handles = [part.register_forward_pre_hook(hook) for part in _called_with_ids(model)]


def _called_with_ids(model: AnyModel) -> list[nn.Module]:
    """The parts that hold the embeddings, since PEFT may copy or bypass those, and bypasses the model's own hooks."""
    matrix = plain_layers(input_layer(model))[0].weight
    # T5 never calls its input layer, but other embeddings that hold the same matrix.
    readers = [part for part in model.modules() if is_embedding(part) and part.weight is matrix]
    parts = (part for part in model.modules() if part is not model and type(part).forward is not nn.Module.forward)
    return [part for part in parts if any(child in readers for child in part.children())] or readers


class _Watch:
    def __init__(self, model: AnyModel, ids: Collection[int]) -> None:
        self.model, self.ids = model, ids
        self.handles: list[RemovableHandle] = []

    def __call__(self, part: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not (part.training and torch.is_grad_enabled()):
            return
        if has_adapter(self.model):
            if not _trains(input_layer(self.model), self.ids):
                raise VocabExtenderError(f"{_PUT_ON_LATER} rows of new or untrained tokens. {_ADD_THE_ROWS}")
            if (head := self.model.get_output_embeddings()) is not None and not _trains(head, self.ids):
                warn(f"{_PUT_ON_LATER} output layer's rows of new or untrained tokens. {_ADD_THE_ROWS}")
        for handle in self.handles:
            handle.remove()
