"""Under PEFT the embeddings are frozen. This makes the new rows, and only those, part of the adapter."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import VocabExtenderError
from .tensors import input_height, is_tied, plain_layers


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def check(model: Any, *, growing: bool) -> None:
    """Refuse an adapter that could not hold the new rows."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    if not isinstance(model, PeftModel):
        raise VocabExtenderError(
            "The model's adapter was put in with add_adapter or load_adapter, which cannot train single rows. Wrap "
            "the model with peft.get_peft_model or PeftModel.from_pretrained instead."
        )
    layers = _layers(model)
    if any(isinstance(layer, BaseTunerLayer) for layer in layers):
        if growing:
            raise VocabExtenderError(
                "The adapter targets the embeddings or the output layer, so their size is fixed. Take them out of "
                "target_modules, or call extend(dataset, tokenizer, model) before get_peft_model."
            )
        return
    if all(map(_is_saved_whole, layers)):
        return
    if not hasattr(model.active_peft_config, "trainable_token_indices"):
        raise VocabExtenderError(
            f"A {type(model.active_peft_config).__name__} adapter cannot train single embedding rows. Use LoraConfig, "
            "or list the embeddings and the output layer in modules_to_save."
        )
    if len(layers) == 2 and not is_tied(model) and getattr(model.config, "tie_word_embeddings", False):
        raise VocabExtenderError(
            "This model's config says that its output layer is tied, and its weights say otherwise, so PEFT would "
            "train the wrong rows. List the embeddings and 'lm_head' in modules_to_save, or train without an adapter."
        )


def train_rows(model: Any, ids: list[int]) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import TrainableTokensWrapper

    if any(isinstance(layer, BaseTunerLayer) for layer in _layers(model)):
        warnings.warn(
            "The adapter targets the embeddings or the output layer, so the new rows move only through its low-rank "
            "update, and whole matrices are saved. Take them out of target_modules to train the rows themselves.",
            stacklevel=2,
        )
        return
    base, config, name = model.get_base_model(), model.active_peft_config, model.active_adapter
    names = {module: path for path, module in base.named_modules()}
    layers = _layers(model)
    if is_tied(model) and not _is_saved_whole(layers[0]):
        layers = layers[:1]  # PEFT carries a tied head along.
    indices, fresh = {}, {}
    for layer in layers:
        if isinstance(layer, TrainableTokensWrapper) and name in layer.token_adapter.token_indices:
            indices[names[layer]] = _add_indices(layer.token_adapter, name, ids)
        elif not _is_saved_whole(layer):
            indices[names[layer]] = fresh[names[layer]] = list(ids)
    if fresh:
        _wrap(base, config, name, fresh)
    if indices:
        config.trainable_token_indices = indices
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        bias = plain_layers(head)[0].bias
        vars(head)["bias"] = bias  # TRL reads it, and the wrapper does not pass it on.
        if bias is not None:
            warnings.warn(
                "The output layer's bias for the new tokens neither trains nor is saved with the adapter. Save "
                "the result of merge_and_unload() to keep it.",
                stacklevel=2,
            )
    # Seeing a changed vocab_size, PEFT would save both matrices whole.
    if "save_pretrained" not in vars(model) and _only_these_are_new(model, ids):
        model.save_pretrained = partial(model.save_pretrained, save_embedding_layers=False)


def _only_these_are_new(model: Any, ids: list[int]) -> bool:
    """Whether the base model that the adapter names has every other row. The user may have added some, too."""
    try:
        config = type(model.config).from_pretrained(model.active_peft_config.base_model_name_or_path)
    except (OSError, TypeError, ValueError):  # PEFT assumes as much when it cannot find the base.
        return True
    return set(range(config.get_text_config().vocab_size, input_height(model))) <= set(ids)


def _layers(model: Any) -> list[Any]:
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def _is_saved_whole(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "modules_to_save", None), nn.ModuleDict)


def _wrap(base: Any, config: Any, name: str, indices: dict[str, list[int]]) -> None:
    """Do what get_peft_model does for `trainable_token_indices`. PEFT has no public call for that later on."""
    from peft import LoraConfig
    from peft.utils.other import set_additional_trainable_modules

    only_rows = LoraConfig(trainable_token_indices=indices, inference_mode=config.inference_mode)
    set_additional_trainable_modules(base, only_rows, base.config.to_dict(), name)
    for path, parameter in base.named_parameters():
        if "trainable_tokens_delta" in path:  # As PEFT does, since small steps vanish in half precision.
            parameter.data = parameter.data.float()


def _add_indices(layer: Any, name: str, ids: list[int]) -> list[int]:
    """Let a layer that trains some rows train these as well. What it has learned is kept."""
    known = set(layer.token_indices[name])
    if more := [index for index in ids if index not in known]:
        rows = layer.base_layer.weight.detach()[more]
        delta, original = layer.trainable_tokens_delta[name], layer.trainable_tokens_original[name]
        layer.trainable_tokens_delta[name] = nn.Parameter(
            torch.cat([delta.detach(), rows.to(delta)]), delta.requires_grad
        )
        layer.trainable_tokens_original[name] = torch.cat([original, rows.to(original)])
        layer.token_indices[name] = [*layer.token_indices[name], *more]
    return list(layer.token_indices[name])
