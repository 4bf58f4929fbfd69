"""Under PEFT the embeddings are frozen. This makes the rows that must train, and only those, part of the adapter."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from transformers import AutoTokenizer

from .._utils import peft_internals
from .._utils.compat import unwrapped_path
from .._utils.undo import Undo
from ..errors import VocabExtenderError, warn
from ..options import AnyModel
from ..planning.plan import RowPlan
from ..tokenizer.record import Trim, inserted_ids
from .adapter_files import SaveExtras, finish_each_save, frozen_biases
from .layers import embedding_paths, input_height, input_layer, is_tied, plain_layers
from .record import read_model_trim
from .rows import tensors_by_role
from .tensors import TokenTensor, layout_for


def has_adapter(model: AnyModel) -> bool:
    """Older versions of peft leave their config on a model after merging, so the layers decide."""
    if not getattr(model, "peft_config", None):
        return False
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    return any(isinstance(module, PeftModel | BaseTunerLayer) for module in model.modules())


def check_adapter(model: AnyModel, *, growing: bool) -> None:
    """Refuse an adapter that could not hold rows."""
    if _targets_embeddings(model):
        if growing:
            raise VocabExtenderError(
                "The adapter targets the embeddings or the output layer, so their size is fixed. Take them out of "
                "target_modules, or call extend(dataset, tokenizer, model) before get_peft_model."
            )
        return
    _, config = peft_internals.active_adapter(model)
    if not all(map(_is_saved_whole, _token_layers(model))) and not hasattr(config, "trainable_token_indices"):
        paths = [
            path for path, module in peft_internals.base_of(model).named_modules() if module in _token_layers(model)
        ]
        raise VocabExtenderError(
            f"A {type(config).__name__} adapter cannot train single rows, which new or untrained tokens need. Use "
            f"LoraConfig, or add modules_to_save={paths} to its config."
        )


def check_base_is_trimmed(model: Any, trim: Trim) -> None:
    """An adapter is loaded onto the base model that it names, so that must be the trimmed one."""
    name = peft_internals.active_adapter(model)[1].base_model_name_or_path
    base_trim = None
    with suppress(OSError, ValueError):
        base_trim = read_model_trim(type(model.config).from_pretrained(name)) if name else None
    if base_trim != trim:
        raise VocabExtenderError(
            "The adapter's base model is not the trimmed one, so its ids would mean other tokens once it is loaded. "
            "Save the trimmed model, load it from there, and put a new adapter on that. Merge an old one first."
        )


def adapter_edit(model: Any, plan: RowPlan, ids: set[int], growing: list[TokenTensor]) -> "AdapterEdit | None":
    """What makes the rows of `ids` train, with the untrained ones and those of tokens that the user added by hand."""
    if not ids and not plan.untrained_markers:  # A stray untrained piece is no reason to stop a run.
        try:
            check_adapter(model, growing=True)
        except VocabExtenderError:
            return None
    base_height, base_tokens = _base_sizes(model)
    if inserted_ids(plan.rounds):
        is_on_old_base = base_height is None or base_height < plan.size
        _check_rows_stay(model, plan, is_on_old_base=is_on_old_base)
        # An adapter must not load onto the base model that has none of these rows. An id past its last sees to that.
        others = frozenset([plan.size - 1] if is_on_old_base else [])
    elif base_height is None:
        others = plan.late_ids
    else:
        base_size = min(base_height, base_tokens or base_height)
        others = frozenset(index for index in plan.added_ids if index >= base_size)
    ids = ids | plan.untrained | {index for index in others if index < input_height(model) + len(plan.inserted)}
    holds_rows = getattr(peft_internals.active_adapter(model)[1], "trainable_token_indices", None)
    if not ids and plan.replaced_from is None and not holds_rows:
        return None
    return AdapterEdit(model, plan, sorted(ids), growing, base_height)


def _check_rows_stay(model: Any, plan: RowPlan, *, is_on_old_base: bool) -> None:
    """Refuse an adapter that holds rows by ids which Whisper's new tokens move.

    One that was made after the move holds the rows of all the new tokens, or only rows whose ids stayed.
    """
    held = {index for layer in _token_layers(model) for ids, _ in peft_internals.active_rows(layer) for index in ids}
    inserted = inserted_ids(plan.rounds)
    may_be_older = is_on_old_base and not held.issuperset(inserted) and max(held, default=0) >= inserted[0]
    if may_be_older or (plan.inserted and max(held, default=0) >= plan.inserted[0]):
        raise VocabExtenderError(
            "The adapter holds rows by ids that new tokens move. If it is trained, merge it into the model that it was "
            "trained on, with `vocab-extender export --format merged`. Give a new one no trainable_token_indices."
        )


def _base_sizes(model: Any) -> tuple[int | None, int | None]:
    """The rows and the tokens of the base model that the adapter names, as far as it can be found."""
    if not (name := next(iter(model.peft_config.values())).base_model_name_or_path):
        return None, None
    rows = None
    with suppress(Exception):  # The Hub, the file system and each parser have errors of their own.
        rows = type(model.config).from_pretrained(name).get_text_config().vocab_size
        tokens = len(AutoTokenizer.from_pretrained(name))
        if rows and tokens > rows // 2:  # For a folder without one, transformers makes up an empty tokenizer.
            return rows, tokens
    return rows, None


class AdapterEdit:
    """Makes the rows of `ids` train, and be saved, with the active adapter. Its base model has `base_height` rows."""

    def __init__(
        self, model: Any, plan: RowPlan, ids: list[int], growing: list[TokenTensor], base_height: int | None
    ) -> None:
        check_adapter(model, growing=bool(growing))
        self.model, self.plan, self.ids, self.base_height = model, plan, ids, base_height
        self.holds_rows = not _targets_embeddings(model)
        if not self.holds_rows:
            warn(
                "The adapter targets the embeddings or the output layer, so the new rows move only through its "
                "low-rank update, and whole matrices are saved. Take them out of target_modules to train the rows."
            )
            return
        self.tensors = growing
        with suppress(VocabExtenderError):  # A model that is sharded by now was grown and saved earlier.
            self.tensors = growing or layout_for(model, 0).tensors
        self.extra = _extra_embeddings(model, self.tensors)
        inputs, *heads = _token_layers(model)
        if "bias" in tensors_by_role(model) and peft_internals.drops_bias():
            warn(
                "This version of PEFT leaves out the output layer's bias once it loads the adapter. Upgrade peft "
                "before you load it, or merge it with `vocab-extender export`."
            )
        says_tied = getattr(model.config, "tie_word_embeddings", False)
        if ids and heads and says_tied and _is_saved_whole(heads[0]) and len(_lookup_paths(model)) > 1:
            raise VocabExtenderError(
                "The adapter trains a whole copy of the output layer, and on an encoder-decoder model PEFT cannot "
                "train and load single input rows beside that. Empty modules_to_save to train only the rows."
            )
        input_is_plain = not peft_internals.is_wrapped(inputs) and not _is_saved_whole(inputs)
        self.saves_input_whole = bool(ids) and input_is_plain and is_tied(model) and _is_saved_whole(heads[0])
        if self.saves_input_whole:
            warn(
                "The adapter trains a whole copy of the tied output layer, and PEFT cannot load single input rows "
                "beside that. So the embeddings train whole too. Empty modules_to_save to train only the rows."
            )

    def commit(self, undo: Undo) -> None:
        if not self.holds_rows:
            return
        model, config = self.model, peft_internals.active_adapter(self.model)[1]
        undo.remember(config)
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        peft_internals.drop_unused_head_copy(model)
        if self.saves_input_whole:
            peft_internals.save_whole(model, _paths_of(model, input_layer(model)))
        hold_rows(model, self._rows_by_path(), undo)
        size = max(self.plan.size, self.base_height or 0)
        ids_moved = bool(inserted_ids(self.plan.rounds))
        rows_past_base = range(self.base_height or size, min(input_height(model), size))
        biases = [item.tensor for item in self.tensors if item.tensor.numel() == item.tensor.shape[item.axis]]
        extras = SaveExtras(
            biases=frozen_biases(model, biases, size),
            outgrew_base=self.base_height is None or size > self.base_height,
            resize_is_wrong=ids_moved or _claims_false_tie(model),
            saves_base=False,
        )
        finish_each_save(model, extras, undo, saves_only_rows=ids_moved or set(self.ids).issuperset(rows_past_base))

    def _rows_by_path(self) -> dict[str, list[int]]:
        """The rows to train in each layer, by its path. Those that it trains already keep their order."""
        model, name = self.model, peft_internals.active_adapter(self.model)[0]
        inputs, *heads = _token_layers(model)
        paths = [*_paths_of(model, inputs)[:1], *self.extra]
        if _is_saved_whole(inputs) or not is_tied(model):  # Else PEFT carries the tied layers along.
            paths += [path for head in heads for path in _paths_of(model, head)[:1]] + _lookup_paths(model)
        wanted = {}
        for path in dict.fromkeys(paths):
            if not _is_saved_whole(layer := peft_internals.base_of(model).get_submodule(path)):
                held = peft_internals.trainable_rows(layer, name) or []
                kept = [i for i in held if self.plan.replaced_from is None or i < self.plan.replaced_from]
                wanted[path] = kept + sorted(set(self.ids) - set(kept))
        if _claims_false_tie(model):
            # PEFT believes the config unless the head's list of ids differs from the input's. So we make it differ.
            path, pad_id = _paths_of(model, heads[0])[0], model.config.pad_token_id or 0
            if wanted.get(path) and wanted[path] == wanted.get(paths[0]):
                wanted[path] = [*wanted[path], pad_id] if pad_id not in wanted[path] else wanted[path][::-1]
        return {path: ids for path, ids in wanted.items() if ids}


def hold_rows(model: Any, wanted: Mapping[str, list[int]], undo: Undo) -> None:
    """Make the active adapter train just these rows of the layers at these paths. It keeps what it has learned."""
    base, (name, config) = peft_internals.base_of(model), peft_internals.active_adapter(model)
    layers = {path: base.get_submodule(path) for path in wanted}
    fresh = {path: ids for path, ids in wanted.items() if peft_internals.trainable_rows(layers[path], name) is None}
    with peft_internals.whole_matrices(layers.values()):
        for path in wanted.keys() - fresh.keys():
            peft_internals.set_trainable_rows(layers[path], name, wanted[path])
        if fresh:
            peft_internals.wrap_trainable_rows(model, fresh, undo, tied=is_tied(model))
    if wanted:
        config.trainable_token_indices = dict(wanted)
    elif getattr(config, "trainable_token_indices", None):  # A checkpoint without such rows has none to load.
        peft_internals.unwrap_trainable_rows(model)
    peft_internals.share_trainable_rows(
        [base.get_submodule(path) for path in _lookup_paths(model) if path in wanted], name
    )
    for layer in filter(peft_internals.is_wrapped, model.modules()):
        peft_internals.complete_row_wrapper(layer, undo)


def _token_layers(model: AnyModel) -> list[nn.Module]:
    return [layer for layer in (input_layer(model), model.get_output_embeddings()) if layer is not None]


def _paths_of(model: AnyModel, layer: nn.Module) -> list[str]:
    return [path for path, part in peft_internals.base_of(model).named_modules(remove_duplicate=False) if part is layer]


def _lookup_paths(model: AnyModel) -> list[str]:
    """The paths of the embeddings that need trainable rows because they hold the input matrix."""
    return [] if _is_saved_whole(input_layer(model)) else embedding_paths(model, within=peft_internals.base_of(model))


def _extra_embeddings(model: AnyModel, tensors: list[TokenTensor]) -> list[str]:
    """The paths of the token embeddings other than the input layer, such as Gemma's for each block."""
    main = [layer.weight for part in _token_layers(model) for layer in plain_layers(part)]
    extra = [item for item in tensors if not any(item.tensor is weight for weight in main)]
    if any(not item.tensor.is_floating_point() for item in extra) and any(i.length > len(i.tensor) for i in extra):
        raise VocabExtenderError(
            "This model has a table for each token that an adapter cannot save. Extend and save it without the "
            "adapter first, and then put the adapter on that copy."
        )
    owners = [item.owner for item in extra if not item.feeds_output]
    return sorted({unwrapped_path(path) for owner in owners for path in _paths_of(model, owner)[:1]})


def _claims_false_tie(model: AnyModel) -> bool:
    """Whether the config says "tied" of an output layer with its own matrix, as Flan-T5's does."""
    has_own_head = model.get_output_embeddings() is not None and not is_tied(model)
    return has_own_head and getattr(model.config, "tie_word_embeddings", False)


def _targets_embeddings(model: AnyModel) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return any(isinstance(layer, BaseTunerLayer) for layer in _token_layers(model))


def _is_saved_whole(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "modules_to_save", None), nn.ModuleDict)
