"""New rows that cannot train."""

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._compat import Hook
from ..errors import VocabExtenderError
from ..options import AnyModel
from .adapter import has_adapter
from .layers import input_layer, plain_layers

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
    watch.handle = input_layer(model).register_forward_pre_hook(Hook(watch, unpickled=leave_inputs))


class _Watch:
    handle: RemovableHandle

    def __init__(self, model: AnyModel) -> None:
        self.model = model

    def __call__(self, layer: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not (layer.training and torch.is_grad_enabled()):
            return
        if has_adapter(self.model) and input_layer(self.model) is layer and not layer.weight.requires_grad:
            raise VocabExtenderError(
                "An adapter was put on after extend, and it freezes the rows of new or untrained tokens. Pass "
                "callbacks=[VocabExtender()] to the Trainer, or call extend(None, tokenizer, model) on the PEFT model."
            )
        self.handle.remove()
