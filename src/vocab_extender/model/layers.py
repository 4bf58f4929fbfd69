"""A model's input and output layers, whatever wraps them."""

from contextlib import suppress
from typing import Any, cast

from torch import nn
from transformers import PreTrainedModel

from .._utils.compat import uncompiled, unwrapped_path
from ..errors import VocabExtenderError
from ..options import AnyModel
from .static_encoder import StaticModel, is_static


def text_model(model: Any) -> AnyModel:
    """The model itself, or the one transformers model inside a wrapper such as a `SentenceTransformer`."""
    model = unwrapped(model)
    if is_static(model):
        return cast("AnyModel", StaticModel(model))
    if hasattr(model, "get_input_embeddings") or not isinstance(model, nn.Module):
        return model
    inner = {found for child in model.children() if hasattr(found := text_model(child), "get_input_embeddings")}
    return inner.pop() if len(inner) == 1 else cast("AnyModel", model)


def unwrapped(model: Any) -> Any:
    """The model without a wrapper of `torch.compile` or of SetFit."""
    return uncompiled(getattr(model, "model_body", model))


def outer_modules(whole: Any, model: AnyModel) -> list[nn.Module]:
    """The modules of the user's object that are no part of `model`, which `text_model` found inside it."""
    if not isinstance(whole := unwrapped(whole), nn.Module):
        return []
    inner = set(model.modules())
    return [module for module in whole.modules() if module not in inner]


def is_tied(model: AnyModel) -> bool:
    """Whether the output layer shares its matrix with the input embeddings."""
    # The config is no guide: Flan-T5 claims tied weights and ships separate ones.
    head = model.get_output_embeddings()
    return head is not None and plain_layers(head)[0].weight is plain_input_layer(model).weight


def plain_layers(module: nn.Module) -> list[Any]:
    """The layer itself, or the layers that PEFT has wrapped."""
    return [inner for inner in module.modules() if is_embedding(inner) or isinstance(inner, nn.Linear)]


def is_embedding(module: nn.Module) -> bool:
    has_matrix = "weight" in dict(module.named_parameters(recurse=False))
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) or (
        has_matrix and type(module).__name__.endswith("Embedding")
    )


def input_layer(model: AnyModel) -> nn.Module:
    """The token embeddings. A model of text and images may name those of its images, so its parts are asked too."""
    is_one_model = isinstance(model, nn.Module) and hasattr(model, "config") and hasattr(model, "get_input_embeddings")
    for part in model.modules() if is_one_model else ():
        with suppress(AttributeError, NotImplementedError, ValueError):
            layer = cast("AnyModel", part).get_input_embeddings()
            if (inner := plain_layers(layer)) and is_embedding(inner[0]):
                return layer
    # Some classes do not say. Then it is the only embedding that is as high as the text's vocabulary.
    if isinstance(model, PreTrainedModel):
        size = getattr(model.config.get_text_config(), "vocab_size", None)
        found = [part for part in model.modules() if isinstance(part, nn.Embedding) and part.num_embeddings == size]
        if len(found) == 1:
            return found[0]
        if not found and size is not None and getattr(getattr(model, "lm_head", None), "out_features", None) == size:
            return model.lm_head  # A speech model with a CTC head has no other rows.
    raise VocabExtenderError(
        f"The model is a {type(model).__name__} without token embeddings that get_input_embeddings() returns. "
        "Pass the transformers model that reads this tokenizer's ids."
    )


def plain_input_layer(model: AnyModel) -> Any:
    """The token embeddings without any wrapper of PEFT's."""
    return plain_layers(input_layer(model))[0]


def embedding_paths(model: AnyModel, within: nn.Module | None = None) -> list[str]:
    """The paths of all embeddings that hold the input matrix, as T5's encoder and decoder each have one."""
    matrix = plain_input_layer(model).weight
    parts = (model if within is None else within).named_modules(remove_duplicate=False)
    paths = (unwrapped_path(path) for path, part in parts if is_embedding(part) and part.weight is matrix)
    return list(dict.fromkeys(paths))


def input_height(model: AnyModel) -> int:
    """The number of input rows, which a sharded or offloaded layer knows as well."""
    layer = plain_input_layer(model)
    return int(getattr(layer, "num_embeddings", None) or len(layer.weight))
