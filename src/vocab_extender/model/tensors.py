"""Finding every tensor and size that follows the vocabulary.

No list of architectures could stay complete. So the model's class is built twice without weights, once with a larger
vocabulary, and whatever differs is what must grow. That is also just what loading the saved model will expect.
"""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._utils.compat import is_offloaded, is_sharded, unwrapped_path
from ..errors import VocabExtenderError
from ..options import AnyModel
from .configs import configs_of, size_after_trim, size_fields
from .layers import input_height, input_layer, is_embedding, plain_layers

TWO_STEPS = (
    "Change a plainly loaded copy and save it first, as with `vocab-extender extend DATA --model NAME --output DIR`, "
    "then load DIR in this way."
)
EXTRA_ROWS = 1024  # More than any padding that a class adds to its matrices.


@dataclass(frozen=True, slots=True)
class TokenTensor:
    """A tensor whose `axis` runs over the vocabulary, and must have `length` entries."""

    owner: nn.Module
    tensor: torch.Tensor
    axis: int
    length: int

    @property
    def feeds_output(self) -> bool:
        return not is_embedding(self.owner)


@dataclass(frozen=True, slots=True)
class Layout:
    """The model's token tensors, and the attributes of its modules and configs with their new values."""

    tensors: list[TokenTensor]
    sizes: list[tuple[object, str, object]]


def layout_for(model: AnyModel, size: int, num_dropped: int = 0, old_ids: Sequence[int] = ()) -> Layout:
    """What the model must be to hold `size` ids, or only `old_ids`. It is an error if it cannot become that here."""
    height, head = input_height(model), model.get_output_embeddings()
    inputs, outputs = plain_layers(input_layer(model)), [] if head is None else plain_layers(head)
    if head is not None and not outputs and getattr(head, "out_features", None) == height:
        raise VocabExtenderError(f"The model's output layer is a {type(head).__name__}, which cannot grow. {TWO_STEPS}")
    for layer in inputs + outputs:
        _check_can_change(layer, layer.weight)
    fields = {field: max(size_after_trim(field[1], old_ids, num_dropped), size) for field in size_fields(model)}
    new_height = max(height - num_dropped, size)
    sizes: list[tuple[object, str, object]] = [
        (config, name, fields[name, value])
        for config in configs_of(model)
        for name, value in vars(config).items()
        if type(value) is int and (name, value) in fields
    ]
    found = list(_by_comparison(model, fields, sizes))
    # A layer of the user's own is in no class that we can build. One of another height has another vocabulary.
    for layer in inputs + outputs:
        if any(item.tensor is layer.weight and item.owner is layer for item in found):
            continue
        if len(layer.weight) == height:
            held = (layer.weight, getattr(layer, "bias", None))
            found += (TokenTensor(layer, tensor, 0, new_height) for tensor in held if tensor is not None)
            sizes.append((layer, "num_embeddings" if layer in inputs else "out_features", new_height))
            holders = (part for part in model.modules() if layer in part.children() and "num_embeddings" in vars(part))
            sizes += ((holder, "num_embeddings", new_height) for holder in holders)
        elif layer in inputs or abs(len(layer.weight) - height) <= max(16, height // 25):
            raise VocabExtenderError(
                f"The model's token matrices differ in height ({height:,} and {len(layer.weight):,} rows), so an id "
                "would not mean the same in both. Use a model with one vocabulary for input and output."
            )
    # A tied matrix counts once, as the output matrix that it also is.
    tensors = {id(item.tensor): item for item in sorted(found, key=lambda item: item.feeds_output)}
    return Layout(list(tensors.values()), sizes)


def _by_comparison(
    module: nn.Module, fields: dict[tuple[str, int], int], sizes: list[tuple[object, str, object]]
) -> Iterator[TokenTensor]:
    """The token tensors of the outermost parts that can be built again. Their attributes go into `sizes`.

    `fields` has the new value for each config field, by its name and old value.
    """
    old = _weightless_modules(module, {})
    larger = old and _weightless_modules(module, {field: field[1] + EXTRA_ROWS for field in fields})
    new = larger and _weightless_modules(module, fields)
    if not (old and larger and new):
        for child in module.children():
            yield from _by_comparison(child, fields, sizes)
        return
    for path, live in module.named_modules(remove_duplicate=False):
        if (path := unwrapped_path(path)) not in old or path not in larger or path not in new:
            continue
        for name, value in vars(new[path]).items():
            old_value = vars(old[path]).get(name)
            if type(value) is int and value != old_value and vars(live).get(name) == old_value:
                sizes.append((live, name, value))
        was, probed, wanted = (_tensors_of(modules[path]) for modules in (old, larger, new))
        for name, tensor in _tensors_of(live).items():
            if name not in was or was[name].shape == probed[name].shape:
                continue
            growth = [after - before for before, after in zip(was[name].shape, probed[name].shape, strict=True)]
            axis = growth.index(max(growth))
            if sum(growth) >= 2 * EXTRA_ROWS:
                raise VocabExtenderError(
                    f"The model's {path}.{name} has several entries for each token, in an order that only its own "
                    "code knows, so it cannot be given new ones. Fine-tune this model with the tokens that it has."
                )
            _check_can_change(live, tensor)
            if tensor.shape == was[name].shape:
                yield TokenTensor(live, tensor, axis, wanted[name].shape[axis])


def _weightless_modules(module: nn.Module, sizes: dict[tuple[str, int], int]) -> dict[str, nn.Module]:
    """The modules of a copy without weights and with these config values. Empty if the class cannot be built."""
    if not isinstance(module, PreTrainedModel):
        return {}
    try:
        config = copy.deepcopy(module.config)
        for part in configs_of(config):
            vars(part).update({k: sizes[k, v] for k, v in vars(part).items() if type(v) is int and (k, v) in sizes})
        with torch.random.fork_rng(devices=[]), torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return dict(type(module)(config).named_modules(remove_duplicate=False))
    except Exception:
        return {}


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _check_can_change(layer: nn.Module, weight: Any) -> None:
    is_matrix = weight is getattr(layer, "weight", None)
    if is_sharded(weight) or (is_matrix and weight.dim() != 2):
        state = "already sharded across processes"
    elif weight.is_meta or is_offloaded(layer):
        state = "offloaded or on the meta device"
    elif is_matrix and (
        weight.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        or (type(weight), type(weight.data)) != (nn.Parameter, torch.Tensor)
    ):
        state = "quantized"
    else:
        return
    raise VocabExtenderError(f"The model's embeddings are {state}, so their rows cannot change. {TWO_STEPS}")
