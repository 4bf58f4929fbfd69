"""New rows that cannot train."""

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._compat import Hook
from ..errors import VocabExtenderError
from ..options import AnyModel
from .adapter import has_adapter
from .layers import input_layer, is_embedding, plain_layers

FROZEN = (
    "The model's embeddings are frozen, so the rows of new or untrained tokens cannot train. Call "
    "model.get_input_embeddings().requires_grad_(True), and the same for an untied output layer."
)


def is_frozen(model: AnyModel) -> bool:
    return not has_adapter(model) and not plain_layers(input_layer(model))[0].weight.requires_grad


def watch_for_adapter(model: AnyModel) -> None:
    """Stop the first training step if an adapter is put on after `extend`, and freezes the new rows."""
    watch = _Watch(model)
    leave_inputs = dict[object, object]().get  # Called with a layer and its inputs, it returns the inputs.
    hook, matrix = Hook(watch, unpickled=leave_inputs), plain_layers(input_layer(model))[0].weight
    # T5 never calls its input layer, but other embeddings that hold the same matrix.
    readers = (part for part in model.modules() if is_embedding(part) and part.weight is matrix)
    watch.handles = [reader.register_forward_pre_hook(hook) for reader in readers]


class _Watch:
    def __init__(self, model: AnyModel) -> None:
        self.model = model
        self.handles: list[RemovableHandle] = []

    def __call__(self, layer: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not (layer.training and torch.is_grad_enabled()):
            return
        if has_adapter(self.model) and is_embedding(input_layer(self.model)) and not layer.weight.requires_grad:
            raise VocabExtenderError(
                "An adapter was put on after extend, and it freezes the rows of new or untrained tokens. Pass "
                "callbacks=[VocabExtender()] to the Trainer, or call extend(None, tokenizer, model) on the PEFT model."
            )
        for handle in self.handles:
            handle.remove()
