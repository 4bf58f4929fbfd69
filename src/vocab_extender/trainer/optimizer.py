"""Keeping an optimizer that the user built in step with the grown model."""

import torch
from torch import nn

from .._utils.peft_internals import TRAINED_ROWS
from .._utils.undo import Undo
from ..errors import VocabExtenderError
from ..model.layers import plain_input_layer
from ..options import AnyModel


def check_optimizer(optimizer: torch.optim.Optimizer, model: AnyModel) -> None:
    weight = plain_input_layer(model).weight
    if weight.requires_grad and not any(held is weight for group in optimizer.param_groups for held in group["params"]):
        raise VocabExtenderError(
            "Your optimizer does not hold the embeddings, so the rows of the new tokens cannot train. Add "
            "model.get_input_embeddings().parameters() to it."
        )


def update_optimizer(
    optimizer: torch.optim.Optimizer, model: AnyModel, old: dict[str, nn.Parameter], undo: Undo
) -> None:
    """Give it the parameters that extending made, and room for the new rows in its state."""
    undo.remember(optimizer.state, *optimizer.param_groups)
    held = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if id(parameter) not in held and (TRAINED_ROWS in name or (name not in old and "modules_to_save" in name)):
            replaced = old.get(name, parameter)
            group = held.get(id(replaced), optimizer.param_groups[0])
            group["params"] = [*(other for other in group["params"] if other is not replaced), parameter]
            optimizer.state.pop(replaced, None)
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if torch.is_tensor(value) and value.dim() == parameter.dim() > 0 and len(value) < len(parameter):
                state[key] = torch.cat([value, value.new_zeros(len(parameter) - len(value), *value.shape[1:])])
