"""New rows that cannot train."""

from collections.abc import Collection

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._utils.compat import Hook, unwrapped_path
from .._utils.peft_internals import active_rows, is_wrapped
from ..errors import VocabExtenderError, warn
from ..options import AnyModel
from .adapter import has_adapter
from .layers import input_layer, is_embedding, plain_layers
from .record import read_model_trim

FROZEN = (
    "The model's embeddings are frozen, so the rows of new or untrained tokens cannot train. Call "
    "model.get_input_embeddings().requires_grad_(True), and the same for an untied output layer."
)
_PUT_ON_LATER = "An adapter was put on after extend, and it freezes the"
_ADD_THE_ROWS = (
    "Pass callbacks=[VocabExtender()] to the Trainer, or call extend(None, tokenizer, model) on the PEFT model."
)


def is_frozen(model: AnyModel) -> bool:
    return not has_adapter(model) and not plain_layers(input_layer(model))[0].weight.requires_grad


def check_rows_train(model: AnyModel, ids: Collection[int]) -> None:
    """Before the first step, when any adapter has been given these rows."""
    if is_frozen(model):
        raise VocabExtenderError(FROZEN)
    if has_adapter(model) and not any(_trains(layer, ids) for layer in _called_layers(model)):
        cure = "Take the embeddings and the output layer out of target_modules and modules_to_save."
        if is_wrapped(input_layer(model)):
            cure = "Call requires_grad_(True) on the parameters that have trainable_tokens in their names."
        raise VocabExtenderError(f"The adapter leaves the rows of new or untrained tokens frozen. {cure}")


def _trains(layer: nn.Module, ids: Collection[int]) -> bool:
    """A sharded layer may show no parameters, and is then given the benefit of the doubt."""
    held = [index for rows, _ in active_rows(layer) for index in rows]
    parameters = list(layer.parameters())
    return set(ids) <= set(held or ids) and (not parameters or any(item.requires_grad for item in parameters))


def watch_for_adapter(model: AnyModel, ids: Collection[int]) -> None:
    """Stop the first training step if an adapter is put on after `extend`, and freezes the rows of `ids`."""
    watch = _Watch(model, ids)
    leave_inputs = dict[object, object]().get  # Called with a layer and its inputs, it returns the inputs.
    hook = Hook(watch, unpickled=leave_inputs)
    watch.handles = [part.register_forward_pre_hook(hook) for part in _called_parts(model)]


def _readers(model: AnyModel) -> list[tuple[nn.Module, nn.Module]]:
    """Each layer that looks ids up in the input matrix, with any wrapper of PEFT's, and the part that holds it."""
    matrix, parts = plain_layers(input_layer(model))[0].weight, dict(model.named_modules(remove_duplicate=False))
    found = (path for path, part in parts.items() if is_embedding(part) and part.weight is matrix)
    # T5 and BART never call their `shared` layer, but two others that hold the same matrix.
    paths = [path for path in map(unwrapped_path, found) if path in parts and path.rpartition(".")[2] != "shared"]
    return [(parts[path.rpartition(".")[0]], parts[path]) for path in dict.fromkeys(paths)]


def _called_layers(model: AnyModel) -> list[nn.Module]:
    return [layer for _, layer in _readers(model)] or [input_layer(model)]


def _called_parts(model: AnyModel) -> list[nn.Module]:
    """Where a hook sees every step. PEFT may copy or bypass the embeddings, and bypasses the model's own hooks."""
    holders = [part for part, _ in _readers(model) if part is not model and type(part).forward is not nn.Module.forward]
    return holders or _called_layers(model)


class _Watch:
    def __init__(self, model: AnyModel, ids: Collection[int]) -> None:
        self.model, self.ids, self.trim = model, ids, read_model_trim(model.config)
        self.handles: list[RemovableHandle] = []

    def __call__(self, part: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not (part.training and torch.is_grad_enabled()):
            return
        if has_adapter(self.model):
            # A trim has given them other numbers.
            ids = self.ids if read_model_trim(self.model.config) == self.trim else ()
            if not any(_trains(layer, ids) for layer in _called_layers(self.model)):
                raise VocabExtenderError(f"{_PUT_ON_LATER} rows of new or untrained tokens. {_ADD_THE_ROWS}")
            if (head := self.model.get_output_embeddings()) is not None and not _trains(head, ids):
                warn(f"{_PUT_ON_LATER} output layer's rows of new or untrained tokens. {_ADD_THE_ROWS}")
        for handle in self.handles:
            handle.remove()
