"""Under PEFT the embeddings are frozen. This makes the new rows, and only those, part of the adapter."""

from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn
from transformers import AutoTokenizer

from .. import _compat
from ..errors import VocabExtenderError, warn
from ..options import AnyModel
from ..plan import RowPlan
from ..undo import Undo
from .layers import input_height, input_layer, is_tied, plain_layers
from .tensors import TokenTensor, layout_for


def has_adapter(model: AnyModel) -> bool:
    """Older versions of peft leave their config on a model after merging, so the layers decide."""
    if not getattr(model, "peft_config", None):
        return False
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    return any(isinstance(module, PeftModel | BaseTunerLayer) for module in model.modules())


def check_adapter(model: AnyModel, *, growing: bool) -> None:
    """Refuse an adapter that could not hold the new rows."""
    from peft import PeftModel

    if not isinstance(model, PeftModel):
        raise VocabExtenderError(
            "The model's adapter was put in with add_adapter or load_adapter, which cannot train single rows. Wrap "
            "the model with peft.get_peft_model or PeftModel.from_pretrained instead."
        )
    layers = _layers(model)
    if _targets_embeddings(model):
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


def adapter_edit(model: Any, plan: RowPlan, ids: set[int], growing: list[TokenTensor]) -> "AdapterEdit | None":
    """What makes the rows of `ids` train, together with those of the tokens that the user added by hand."""
    replaces = plan.replaced_from is not None
    if not ids:  # With nothing of ours to hold, an adapter that cannot hold rows is no fault.
        try:
            check_adapter(model, growing=True)
        except VocabExtenderError:
            return None
    rows, tokens = _base_sizes(model)
    by_hand = plan.late_ids if rows is None else {i for i in plan.added_ids if i >= min(rows, tokens or rows)}
    ids = ids | {index for index in by_hand if index < input_height(model)}
    base_has_the_rest = rows is None or ids.issuperset(range(rows, min(input_height(model), plan.size)))
    if not ids and not replaces and not model.active_peft_config.to_dict().get("trainable_token_indices"):
        return None
    return AdapterEdit(model, sorted(ids), growing, base_has_the_rest, plan.replaced_from)


def _base_sizes(model: Any) -> tuple[int | None, int | None]:
    """The rows and the tokens of the base model that the adapter names, as far as it can be found."""
    rows, name = None, next(iter(model.peft_config.values())).base_model_name_or_path
    with suppress(Exception):  # The Hub, the file system and each parser have errors of their own.
        rows = type(model.config).from_pretrained(name).get_text_config().vocab_size if name else None
        tokens = len(AutoTokenizer.from_pretrained(name)) if name else 0
        if rows and tokens > rows // 2:  # For a folder without one, transformers makes up an empty tokenizer.
            return rows, tokens
    return rows, None


class AdapterEdit:
    """Makes the rows of `ids` train, and be saved, with the active adapter."""

    def __init__(
        self, model: Any, ids: list[int], growing: list[TokenTensor], base_has_the_rest: bool, replaced_from: int | None
    ) -> None:
        check_adapter(model, growing=bool(growing))
        self.model, self.ids, self.replaced_from = model, ids, replaced_from
        self.layers = [] if _targets_embeddings(model) else _layers(model)
        if not self.layers:
            warn(
                "The adapter targets the embeddings or the output layer, so the new rows move only through its "
                "low-rank update, and whole matrices are saved. Take them out of target_modules to train the rows."
            )
        elif any(not _is_saved_whole(head) and plain_layers(head)[0].bias is not None for head in self.layers[1:]):
            warn(
                "The output layer's bias for the new tokens neither trains nor is saved with the adapter. Save "
                "the result of merge_and_unload() to keep it."
            )
        if self.layers and is_tied(model) and not _is_saved_whole(self.layers[0]):
            self.layers = self.layers[:1]  # PEFT carries a tied head along.
        if self.layers:
            self.layers += _further_embeddings(model, growing)
        self.saves_only_rows = self.layers and "save_pretrained" not in vars(model) and base_has_the_rest

    def commit(self, undo: Undo) -> None:
        model, name = self.model, self.model.active_adapter
        undo.remember(model.active_peft_config)
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        paths = {module: path for path, module in model.get_base_model().named_modules()}
        indices, fresh = {}, {}
        for layer in self.layers:
            if _compat.trainable_rows(layer, name) is not None:
                indices[paths[layer]] = _compat.add_trainable_rows(layer, name, self.ids, self.replaced_from)
            elif self.ids and not _is_saved_whole(layer):
                indices[paths[layer]] = fresh[paths[layer]] = list(self.ids)
        if fresh:
            _compat.wrap_trainable_rows(model, fresh)
            for path, parameter in model.named_parameters():
                if _compat.TRAINED_ROWS in path:  # As PEFT does, since small steps vanish in half precision.
                    undo.set(parameter, "data", parameter.data.float())
        if any(indices.values()):
            model.active_peft_config.trainable_token_indices = indices
        elif indices:  # A checkpoint without new tokens has no such rows to load.
            _compat.unwrap_trainable_rows(model)
        for layer in model.modules():
            if _compat.trainable_rows(layer, name) is not None:
                _compat.complete_row_wrapper(layer, undo)
        if self.saves_only_rows:  # Seeing a changed vocab_size, PEFT would save both matrices whole.
            vars(model)["save_pretrained"] = partial(type(model).save_pretrained, model, save_embedding_layers=False)


def _layers(model: AnyModel) -> list[nn.Module]:
    return [layer for layer in (input_layer(model), model.get_output_embeddings()) if layer is not None]


def _further_embeddings(model: AnyModel, tensors: list[TokenTensor]) -> list[nn.Module]:
    """Those beside the input layer, such as Gemma's for each block, as PEFT may have wrapped them."""
    with suppress(VocabExtenderError):  # One that is sharded by now was grown and saved earlier.
        tensors = tensors or layout_for(model, 0).tensors
    main = [layer.weight for part in _layers(model) for layer in plain_layers(part)]
    further = [item for item in tensors if not any(item.tensor is weight for weight in main)]
    if any(not item.tensor.is_floating_point() for item in further) and any(i.length > len(i.tensor) for i in further):
        raise VocabExtenderError(
            "This model has a table for each token that an adapter cannot save. Extend and save it without the "
            "adapter first, and then put the adapter on that copy."
        )
    modules = dict(model.named_modules())
    paths = {
        _compat.unwrapped_path(p)
        for p, m in modules.items()
        if any(m is i.owner and not i.feeds_output for i in further)
    }
    return [modules[path] for path in sorted(paths)]


def _targets_embeddings(model: AnyModel) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return any(isinstance(layer, BaseTunerLayer) for layer in _layers(model))


def _is_saved_whole(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "modules_to_save", None), nn.ModuleDict)
