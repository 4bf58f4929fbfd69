"""Every private name of PEFT: how it trains single rows. The tests in trainer/test_peft.py fail when upstream moves."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ._compat import wrap_method
from .undo import Undo

TRAINED_ROWS = "trainable_tokens_delta"
"""What PEFT calls the parameter that holds single trainable rows."""


def base_of(model: Any) -> Any:
    """The transformers model. After `add_adapter`, that holds the adapter itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def active_adapter(model: Any) -> tuple[str, Any]:
    """Its name and its config."""
    holders = (module for module in model.modules() if hasattr(type(module), "active_adapter"))
    active = vars(model).get("active_adapter") or next(m for m in holders if m is not model).active_adapter
    name = active if isinstance(active, str) else active[0]
    return name, model.peft_config[name]


def is_wrapped(layer: Any) -> bool:
    return "token_adapter" in layer._modules


def trainable_rows(layer: Any, adapter: str) -> list[int] | None:
    """The ids whose rows train, if PEFT has wrapped the layer for that."""
    return layer.token_adapter.token_indices.get(adapter) if is_wrapped(layer) else None


def active_rows(layer: Any) -> Iterator[tuple[list[int], torch.Tensor]]:
    """The ids and the values of the rows that now take the place of the base model's."""
    if layer is not None and is_wrapped(layer):
        yield from _active_rows(layer.token_adapter)


def _active_rows(inner: Any) -> list[tuple[list[int], torch.Tensor]]:
    names = [] if inner.disable_adapters or inner.merged else inner.active_adapters
    held = inner.trainable_tokens_delta
    return [(inner.token_indices[name], held[name]) for name in names if name in held]


def wrap_trainable_rows(model: Any, rows: dict[str, list[int]], undo: Undo, *, tied: bool) -> None:
    """Do what get_peft_model does for `trainable_token_indices`. PEFT has no public call for that later on."""
    from peft import LoraConfig
    from peft.utils.other import set_additional_trainable_modules

    (name, active), old = active_adapter(model), set(model.parameters())
    config = LoraConfig(trainable_token_indices=rows, inference_mode=active.inference_mode)
    set_additional_trainable_modules(base_of(model), config, {"tie_word_embeddings": tied}, name)
    # As PEFT does, since small steps vanish in half precision. ZeRO-3 needs one type, and has the adapter in half.
    in_float32 = any(parameter.requires_grad and parameter.dtype == torch.float32 for parameter in old)
    for parameter in set(model.parameters()) - old if in_float32 else ():
        undo.set(parameter, "data", parameter.data.float())


def set_trainable_rows(layer: Any, adapter: str, ids: list[int]) -> None:
    """Let a layer that trains some rows train just these. Those that it held keep their values."""
    inner = layer.token_adapter
    if ids == (held := inner.token_indices[adapter]):
        return
    delta, original = inner.trainable_tokens_delta[adapter], inner.base_layer.weight.detach()[ids]
    places = {index: place for place, index in enumerate(held)}
    values = original.to(delta, copy=True)
    values[[i in places for i in ids]] = delta.detach()[[places[i] for i in ids if i in places]]
    inner.trainable_tokens_delta[adapter] = nn.Parameter(values, delta.requires_grad)
    inner.trainable_tokens_original[adapter] = original
    inner.token_indices[adapter] = list(ids)


def share_trainable_rows(layers: list[Any], adapter: str) -> None:
    """Layers that read one matrix must train one set of rows, though PEFT would keep one for each."""
    for layer in layers[1:]:
        layer.token_adapter.trainable_tokens_delta[adapter] = layers[0].token_adapter.trainable_tokens_delta[adapter]


def unwrap_trainable_rows(model: Any) -> None:
    for parent, name, wrapper in _wrappers(model):
        setattr(parent, name, wrapper.original_module)
    active_adapter(model)[1].trainable_token_indices = None


@contextmanager
def without_row_wrappers(model: Any) -> Iterator[None]:
    with Undo() as undo:
        for parent, name, wrapper in _wrappers(model):
            undo.set(parent, name, wrapper.original_module)
        yield


def _wrappers(model: Any) -> list[tuple[nn.Module, str, Any]]:
    children = [(parent, name, child) for parent in model.modules() for name, child in parent._modules.items()]
    return [(parent, name, child) for parent, name, child in children if child is not None and is_wrapped(child)]


def save_whole(model: Any, paths: list[str]) -> None:
    from peft.utils.other import _set_trainable

    name, config = active_adapter(model)
    _set_trainable(base_of(model), name, paths, config.inference_mode)
    config.modules_to_save = [*config.modules_to_save, *paths]


def drop_unused_head_copy(model: Any) -> None:
    """Asked for single rows and a whole copy of a tied head, PEFT puts one wrapper around the other, and cannot run."""
    config = active_adapter(model)[1]
    for _, name, wrapper in _wrappers(model):
        if "modules_to_save" in wrapper.token_adapter.base_layer._modules:
            wrapper.token_adapter.base_layer = wrapper.token_adapter.base_layer.original_module
            config.modules_to_save = [path for path in config.modules_to_save if not path.endswith(name)] or None


def copy_trainable_rows(model: Any, source: str, target: str, undo: Undo) -> None:
    """TRL copies an adapter to make its reference, and misses the trained rows."""
    for name, parameter in model.named_parameters():
        if name.endswith(f"{TRAINED_ROWS}.{target}"):
            trained = model.get_parameter(name.removesuffix(target) + source)
            undo.set(parameter, "data", trained.data[: len(parameter)].clone())


def complete_row_wrapper(layer: Any, undo: Undo) -> None:
    """PEFT's wrapper copies the matrix in each pass, has no `bias`, and has a `weight` that cannot be switched off."""
    if "_getattr_wrapped" not in vars(layer):
        wrap_method(layer, "_getattr_wrapped", partial(_active_weight, layer.token_adapter), undo)
        wrap_method(layer.token_adapter, "forward_adapters", partial(_forward, layer.token_adapter), undo)
        vars(layer)["bias"] = getattr(layer.token_adapter.base_layer, "bias", None)


def _active_weight(inner: Any, *_: object) -> torch.Tensor:
    names = [] if inner.disable_adapters else inner.active_adapters
    return inner.get_merged_weights([name for name in names if name in inner.trainable_tokens_delta])


def _forward(
    inner: Any, stock: Callable[..., torch.Tensor], x: torch.Tensor, names: list[str], *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The base layer's own result, with the part that the trained rows give put in."""
    layer, rows = inner.base_layer, _active_rows(inner)
    if len(rows) != 1 or names != inner.active_adapters:
        return stock(x, names, *args, **kwargs)
    (ids, values), result = rows[0], layer(x, *args, **kwargs)
    x, index, values = x.to(result.device), torch.tensor(ids, device=result.device), values.to(result.device)
    if isinstance(layer, nn.Linear):
        bias = None if layer.bias is None else layer.bias[index].to(x.dtype)
        return result.index_copy(-1, index, functional.linear(x, values.to(x.dtype), bias).to(result.dtype))
    in_order, order = index.sort()
    places = torch.searchsorted(in_order, x.long().contiguous()).clamp(max=len(ids) - 1)
    trained = functional.embedding(order[places], values).to(result.dtype)
    if (scale := inner._get_embed_scale()) is not None:
        trained = trained * scale.to(trained)
    return torch.where((in_order[places] == x)[..., None], trained, result)


def drops_bias() -> bool:
    """PEFT 0.18 runs a head with trainable rows without its bias."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    return "bias" not in inspect.getsource(TrainableTokensLayer.forward_adapters)


def switch_rows_off(model: Any, undo: Undo) -> None:
    """Each wrapper's `weight` is then the base layer's own."""
    for _, _, wrapper in _wrappers(model):
        undo.set(wrapper.token_adapter, "_disable_adapters", True)
