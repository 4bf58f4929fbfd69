"""Finding every tensor that has one row or entry for each token."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._compat import is_offloaded, is_sharded
from ..config import AnyModel
from ..errors import VocabExtenderError

TWO_STEPS = (
    "Extend a plainly loaded copy and save it first, with `vocab-extender extend DATA --model NAME --output DIR`, "
    "then load DIR in this way."
)
_TOKEN_MATRIX = re.compile(r"(embed_tokens\w*|word_embeddings|wte|shared)(\.|$)")


@dataclass(frozen=True, slots=True)
class TokenTensor:
    """A matrix or bias whose `axis` runs over the vocabulary."""

    tensor: torch.Tensor
    axis: int
    feeds_output: bool


@dataclass(frozen=True, slots=True)
class Layers:
    inputs: list[nn.Module]
    outputs: list[nn.Module]
    tensors: list[TokenTensor]
    height: int


def is_tied(model: AnyModel) -> bool:
    """Whether the output layer shares its matrix with the input embeddings."""
    # The config is no guide: Flan-T5 claims tied weights and ships separate ones.
    head = model.get_output_embeddings()
    return head is not None and plain_layers(head)[0].weight is plain_layers(model.get_input_embeddings())[0].weight


def plain_layers(module: nn.Module) -> list[Any]:
    """The layer itself, or the layers that PEFT has wrapped."""
    return [inner for inner in module.modules() if isinstance(inner, nn.Embedding | nn.Linear)]


def input_height(model: AnyModel) -> int:
    """The number of input rows, which a sharded or offloaded layer knows as well."""
    try:
        (layer, *_) = plain_layers(model.get_input_embeddings())
        return int(layer.num_embeddings)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise VocabExtenderError(
            f"The model is a {type(model).__name__} without token embeddings that get_input_embeddings() returns. "
            "Pass the transformers model that reads this tokenizer's ids."
        ) from error


def find_layers(model: AnyModel) -> Layers:
    """The model's token tensors, or an error if they cannot be grown where they are."""
    height = input_height(model)
    inputs = plain_layers(model.get_input_embeddings())
    inputs += [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and _TOKEN_MATRIX.search(name) and module not in inputs
    ]
    head = model.get_output_embeddings()
    outputs = [] if head is None else plain_layers(head)
    if head is not None and not outputs:
        raise VocabExtenderError(f"The model's output layer is a {type(head).__name__}, which cannot grow. {TWO_STEPS}")
    for layer in inputs + outputs:
        _check_plain(layer)
        if len(layer.weight) != height:
            raise VocabExtenderError(
                f"The model's token matrices differ in height ({height:,} and {len(layer.weight):,} rows), so an id "
                "would not mean the same in both. Use a model with one vocabulary for input and output."
            )

    tensors = {id(layer.weight): TokenTensor(layer.weight, 0, False) for layer in inputs}
    tensors |= {id(layer.weight): TokenTensor(layer.weight, 0, True) for layer in outputs}
    # BERT keeps its output bias beside the layer, and BART keeps one as a buffer of the model.
    owners = [m for m in model.modules() if m in outputs or any(child is head for child in m.children())]
    for owner in owners:
        for name, tensor in [*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)]:
            if name.endswith("bias") and tensor.shape[-1] == height:
                tensors[id(tensor)] = TokenTensor(tensor, tensor.dim() - 1, True)
    # MobileBERT keeps the rest of its output matrix, transposed, in a second layer beside the first.
    for layer in (child for owner in owners if owner is not model for child in owner.children()):
        if isinstance(layer, nn.Linear) and layer.in_features == height != layer.out_features and layer not in outputs:
            tensors[id(layer.weight)] = TokenTensor(layer.weight, 1, True)
    return Layers(inputs, outputs, list(tensors.values()), height)


def _check_plain(layer: nn.Module) -> None:
    weight: Any = layer.weight
    if is_sharded(weight) or weight.dim() != 2:
        state = "already sharded across processes"
    elif weight.is_meta or is_offloaded(layer):
        state = "offloaded or on the meta device"
    elif weight.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16) or (
        type(weight) is not nn.Parameter or type(weight.data) is not torch.Tensor
    ):
        state = "quantized"
    else:
        return
    raise VocabExtenderError(f"The model's embeddings are {state}, so they cannot be given new rows. {TWO_STEPS}")
