"""A head that is no longer the input matrix, in a model whose config says that it is."""

import copy
from typing import Any

import torch

from ..model.layers import input_layer, is_tied, plain_layers

T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "pop2piano", "udop")
"""These share the encoder's and the decoder's embeddings whatever the config says. Others then share nothing."""


def scales_output(model: Any) -> bool:
    """T5 and its relatives scale what enters the head if their saved config says that it is tied. mT5 never is."""
    config = model.config
    if not hasattr(model, "model_dim") or config.model_type == "mt5":
        return False
    return getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)


def untie(model: Any, missing: set[str], *, may_rescale: bool) -> bool:
    """Whether the config must stop saying "tied". The head takes over any scale that this would switch off."""
    head = model.get_output_embeddings()
    if head is None or not plain_layers(head):
        return False
    output, embeddings = plain_layers(head)[0].weight, plain_layers(input_layer(model))[0].weight
    is_missing = any(value is output and name in missing for name, value in model.named_parameters())
    if is_missing or output.shape != embeddings.shape:
        return False
    if torch.equal(output, embeddings) and getattr(model.config, "tie_word_embeddings", True):
        return False
    if not _config_ties_head(model):
        return False
    if scales_output(model):
        if not may_rescale:
            return False
        output.data = output.data * model.model_dim**-0.5
    return True


def _config_ties_head(model: Any) -> bool:
    """In some classes, such as LUKE's, `tie_word_embeddings` ties only other tensors."""
    config = copy.deepcopy(model.config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    with torch.device("meta"):
        return is_tied(type(model)(config))
