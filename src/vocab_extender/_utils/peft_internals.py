"""Every private name of PEFT: how it trains single rows. The tests in trainer/test_peft.py fail when upstream moves."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..errors import VocabExtenderError
from .compat import Hook, calling_trainer, has_flat_parameters, is_sharded, wrap_method
from .undo import Undo

KNOWN_VERSIONS = "Versions 0.18.1 to 0.22 work. Or list the embeddings and the output layer in modules_to_save."
NOT_FOR_VLLM = "TRL cannot send vLLM the single rows that an adapter trains for new or untrained tokens."
TRAINED_ROWS = "trainable_tokens_delta"
"""What PEFT calls the parameter that holds single trainable rows."""


def base_of(model: Any) -> Any:
    """The transformers model. After `add_adapter`, that holds the adapter itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def active_adapter(model: Any) -> tuple[str, Any]:
    """The active adapter's name and config."""
    holders = (module for module in model.modules() if hasattr(type(module), "active_adapter"))
    active = vars(model).get("active_adapter") or next(m for m in holders if m is not model).active_adapter
    name = active if isinstance(active, str) else active[0]
    return name, model.peft_config[name]


def is_wrapped(layer: Any) -> bool:
    """Whether PEFT has wrapped the layer to train single rows."""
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

    if not _has_signature(set_additional_trainable_modules, "model", "peft_config", "model_config", "adapter_name"):
        raise VocabExtenderError(f"PEFT {version('peft')} adds trainable rows in an unknown way. {KNOWN_VERSIONS}")
    (name, active), old = active_adapter(model), set(model.parameters())
    config = LoraConfig(trainable_token_indices=rows, inference_mode=active.inference_mode)
    set_additional_trainable_modules(base_of(model), config, {"tie_word_embeddings": tied}, name)
    # Small steps vanish in half precision. But shards need one type for all that trains, and keep a float32 copy.
    if not any(is_sharded(item) and item.requires_grad and item.dtype != torch.float32 for item in old):
        for parameter in set(model.parameters()) - old:
            undo.set(parameter, "data", parameter.data.float())


@contextmanager
def whole_matrices(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Under ZeRO-3, each rank has these layers whole in the block, and PEFT does not notice ZeRO-3.

    It would send the rows from the first rank, which fails over NCCL while they are still on the CPU.
    """
    from peft.utils.integrations import gather_params_ctx
    from transformers.integrations import deepspeed

    shards = {id(item): item for layer in layers for item in layer.parameters() if hasattr(item, "ds_id")}
    with gather_params_ctx(list(shards.values()), modifier_rank=None) if shards else nullcontext(), Undo() as undo:
        undo.set(deepspeed, "_hf_deepspeed_config_weak_ref", None)
        yield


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
    """Fix PEFT's wrapper, which copies the matrix in each pass, has no `bias`, and cannot switch its `weight` off."""
    inner = layer.token_adapter
    if "_getattr_wrapped" in vars(layer):
        return
    wrap_method(layer, "_getattr_wrapped", _active_weight, undo)
    wrap_method(layer, "train", partial(_train, inner), undo)
    vars(layer)["bias"] = getattr(inner.base_layer, "bias", None)
    if _has_signature(inner.forward_adapters, "x", "active_adapters") and hasattr(inner, "_get_embed_scale"):
        wrap_method(inner, "forward_adapters", partial(_forward, inner), undo)
    for module in layer, inner:
        wrap_method(module, "_replicate_for_data_parallel", _replica_without_hooks, undo)


def _has_signature(function: Callable[..., object], *names: str) -> bool:
    """Whether these are its first arguments, and it needs no others."""
    parameters = list(inspect.signature(function).parameters.values())
    needed = [
        item.name for item in parameters if item.default is item.empty and item.kind is item.POSITIONAL_OR_KEYWORD
    ]
    return [item.name for item in parameters[: len(names)]] == list(names) and len(needed) <= len(names)


def _replica_without_hooks(replicate: Callable[[], nn.Module]) -> nn.Module:
    """`DataParallel` copies a module's attributes to each GPU, and ours would go on using the first."""
    replica = replicate()
    for name in [name for name, value in vars(replica).items() if isinstance(value, Hook) or name == "bias"]:
        del vars(replica)[name]
    return replica


def _train(inner: Any, train: Callable[[bool], nn.Module], mode: bool = True) -> nn.Module:
    """`train()` of a layer with trainable rows. Without the callback, only this call lets us see the trainer.

    Under QLoRA, TRL's trainers cast all that trains to bfloat16, so the rows are cast back here.
    """
    trainer = calling_trainer()
    if mode and trainer and getattr(trainer.args, "use_vllm", False):
        raise VocabExtenderError(f"{NOT_FOR_VLLM} Put the embeddings and the output layer in modules_to_save instead.")
    if mode and (trainer or not torch.distributed.is_initialized()):
        rows_to_float32(inner, trainer, Undo())
    return train(mode)


def rows_to_float32(model: Any, trainer: Any, undo: Undo) -> None:
    """In half precision, most of a row's small steps are rounded away."""
    parameters = [item for name, item in model.named_parameters() if TRAINED_ROWS in name and item.requires_grad]
    if trainer is not None and parameters:
        # DeepSpeed keeps a float32 copy itself, and FSDP1 joins the rows with frozen weights of another type.
        if has_flat_parameters(trainer):
            return
        if trainer.is_fsdp_enabled:  # FSDP2 needs one type for all that trains.
            parameters = [item for item in trainer.model.parameters() if item.requires_grad]
    for parameter in parameters:
        if parameter.dtype != torch.float32 and not is_sharded(parameter):
            if isinstance(getattr(trainer, "model_wrapped", None), nn.parallel.DistributedDataParallel):
                raise VocabExtenderError(
                    f"The rows of the new tokens were cast to {parameter.dtype}, in which they hardly train, and DDP "
                    "holds them so by now. Pass callbacks=[VocabExtender()] to the Trainer."
                )
            undo.set(parameter, "grad", None)
            undo.set(parameter, "data", parameter.data.float())


def _active_weight(_: object, name: str, modules: Mapping[str, Any]) -> torch.Tensor:
    inner = modules["token_adapter"]
    matrix = inner.base_layer.weight
    for ids, rows in _active_rows(inner):
        matrix = _gathered(matrix)
        matrix = matrix.index_copy(0, torch.tensor(ids, device=matrix.device), _gathered(rows).to(matrix))
    return matrix


def _gathered(tensor: Any) -> torch.Tensor:
    """TRL's fused loss reads the head without calling it, so FSDP2 leaves it sharded and averages no gradient."""
    if not hasattr(tensor, "placements"):
        return tensor
    from torch.distributed.tensor import Partial

    return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim)


def _forward(
    inner: Any, original: Callable[..., torch.Tensor], x: torch.Tensor, names: list[str], *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The base layer's own result, with the part that the trained rows give put in."""
    layer, rows = inner.base_layer, _active_rows(inner)
    if len(rows) != 1 or names != inner.active_adapters:
        return original(x, names, *args, **kwargs)
    (ids, values), result = rows[0], layer(x, *args, **kwargs)
    x, index, values = x.to(result.device), torch.tensor(ids, device=result.device), values.to(result.device)
    if isinstance(layer, nn.Linear):
        bias = None if layer.bias is None else layer.bias[index].to(x.dtype)
        return result.index_copy_(-1, index, functional.linear(x, values.to(x.dtype), bias).to(result.dtype))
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
