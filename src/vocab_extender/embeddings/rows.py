"""Some tokens' rows apart from any model, so that another copy of the model can start with the same ones."""

from dataclasses import dataclass

import torch

from ..options import AnyModel
from .layers import input_layer, plain_layers


@dataclass(frozen=True)
class Rows:
    """`values` holds the rows of `ids` in the input matrix, the output matrix and the output bias, where they exist."""

    ids: list[int]
    values: dict[str, torch.Tensor]
    description: str = ""
    """How the rows start, for the summary."""

    @classmethod
    def of(cls, model: AnyModel, ids: list[int]) -> "Rows":
        """The rows that the model computes with, which under an adapter are its trained ones."""
        layers = {"input": input_layer(model), "output": model.get_output_embeddings()}
        merged = {role: layer.weight for role, layer in layers.items() if hasattr(layer, "token_adapter")}
        tensors = {role: merged.get(role, held[-1]) for role, held in tensors_by_role(model).items()}
        return cls(ids, {role: t.detach()[ids].cpu() for role, t in tensors.items() if len(t) > max(ids, default=0)})


def tensors_by_role(model: AnyModel) -> dict[str, list[torch.Tensor]]:
    """A role has several where PEFT keeps a copy of a layer."""
    head = model.get_output_embeddings()
    outputs = [] if head is None else plain_layers(head)
    found = {
        "input": [layer.weight for layer in plain_layers(input_layer(model))],
        "output": [layer.weight for layer in outputs],
        "bias": [layer.bias for layer in outputs if getattr(layer, "bias", None) is not None],
    }
    return {role: tensors for role, tensors in found.items() if tensors}
