"""New rows that cannot train."""

import torch
from torch import nn

from ..config import AnyModel
from ..errors import VocabExtenderError
from .adapter import has_adapter
from .layers import input_layer, plain_layers

FROZEN = (
    "The model's embeddings are frozen, so the rows of the new tokens cannot train. Call "
    "model.get_input_embeddings().requires_grad_(True), and the same for an untied output layer."
)


def is_frozen(model: AnyModel) -> bool:
    return not has_adapter(model) and not plain_layers(input_layer(model))[0].weight.requires_grad


class AdapterWatch:
    """Stops the first training step if an adapter was put on after `extend`, and froze the new rows."""

    def __init__(self, model: AnyModel) -> None:
        self.model = model
        self.hook = input_layer(model).register_forward_pre_hook(self)

    def __call__(self, layer: nn.Module, _: object) -> None:
        if not (layer.training and torch.is_grad_enabled()):
            return
        if has_adapter(self.model) and input_layer(self.model) is layer and not layer.weight.requires_grad:
            raise VocabExtenderError(
                "An adapter was put on after extend, and it freezes the rows of the new tokens. Pass "
                "callbacks=[VocabExtender()] to the Trainer, or call extend(None, tokenizer, model) on the PEFT model."
            )
        self.hook.remove()
