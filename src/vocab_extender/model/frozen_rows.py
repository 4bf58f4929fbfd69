"""New rows that cannot train."""

from collections.abc import Collection

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._utils.compat import Hook
from .._utils.peft_internals import active_rows, is_wrapped
from ..errors import VocabExtenderError, warn
from ..options import AnyModel
from .adapter import has_adapter
from .layers import embedding_paths, input_layer, plain_input_layer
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
    return not has_adapter(model) and not plain_input_layer(model).weight.requires_grad


def check_rows_train(model: AnyModel, ids: Collection[int]) -> None:
    """Raise if the rows of `ids` are frozen. Call it once any adapter has been given those rows."""
    if is_frozen(model):
        raise VocabExtenderError(FROZEN)
    if has_adapter(model) and not any(_trains(layer, ids) for layer in _called_layers(model)):
        advice = "Take the embeddings and the output layer out of target_modules and modules_to_save."
        if is_wrapped(input_layer(model)):
            advice = "Call requires_grad_(True) on the parameters that have trainable_tokens in their names."
        raise VocabExtenderError(f"The adapter leaves the rows of new or untrained tokens frozen. {advice}")


def _trains(layer: nn.Module, ids: Collection[int]) -> bool:
    """Whether the layer trains the rows of `ids`. A sharded layer may show no parameters, and is assumed to."""
    held = {index for rows, _ in active_rows(layer) for index in rows}
    if held and not held.issuperset(ids):
        return False
    parameters = list(layer.parameters())
    return not parameters or any(item.requires_grad for item in parameters)


def watch_for_adapter(model: AnyModel, ids: Collection[int]) -> None:
    """Stop the first training step if an adapter is put on after `extend`, and freezes the rows of `ids`."""
    check = _AdapterCheck(model, ids)
    # A pickle needs a hook that does nothing and imports nothing: `{}.get(layer, inputs)` returns the inputs.
    hook = Hook(check, unpickled=dict[object, object]().get)
    check.handles = [part.register_forward_pre_hook(hook) for part in _called_parts(model)]


def _lookup_layers(model: AnyModel) -> list[tuple[nn.Module, nn.Module]]:
    """Each layer that looks ids up in the input matrix, with any wrapper of PEFT's, as `(its parent, the layer)`."""
    parts = dict(model.named_modules(remove_duplicate=False))
    # T5 and BART never call their `shared` layer, but two others that hold the same matrix.
    paths = [path for path in embedding_paths(model) if path in parts and path.rpartition(".")[2] != "shared"]
    return [(parts[path.rpartition(".")[0]], parts[path]) for path in paths]


def _called_layers(model: AnyModel) -> list[nn.Module]:
    return [layer for _, layer in _lookup_layers(model)] or [input_layer(model)]


def _called_parts(model: AnyModel) -> list[nn.Module]:
    """Where a hook sees every step. PEFT may copy or bypass the embeddings, and bypasses the model's own hooks."""
    holders = [
        part for part, _ in _lookup_layers(model) if part is not model and type(part).forward is not nn.Module.forward
    ]
    return holders or _called_layers(model)


class _AdapterCheck:
    """A forward hook that checks the first training step, and then removes itself."""

    def __init__(self, model: AnyModel, ids: Collection[int]) -> None:
        self.model, self.ids, self.trim = model, ids, read_model_trim(model.config)
        self.handles: list[RemovableHandle] = []

    def __call__(self, part: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not (part.training and torch.is_grad_enabled()):
            return
        if has_adapter(self.model):
            # After a trim, `self.ids` mean other tokens.
            ids = self.ids if read_model_trim(self.model.config) == self.trim else ()
            if not any(_trains(layer, ids) for layer in _called_layers(self.model)):
                raise VocabExtenderError(f"{_PUT_ON_LATER} rows of new or untrained tokens. {_ADD_THE_ROWS}")
            if (head := self.model.get_output_embeddings()) is not None and not _trains(head, ids):
                warn(f"{_PUT_ON_LATER} output layer's rows of new or untrained tokens. {_ADD_THE_ROWS}")
        for handle in self.handles:
            handle.remove()
