"""What must follow a Trainer's model when it gets new rows: its optimizer, other models and other tokenizers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import number_of_arguments

from .._utils.compat import wrap_method
from .._utils.peft_internals import base_of, switch_rows_off, without_row_wrappers
from .._utils.undo import Undo, all_or_nothing
from ..errors import VocabExtenderError, warn
from ..extending.stage import Staged
from ..model.adapter import check_base_is_trimmed, has_adapter
from ..model.adapter_files import save_base_with_adapter
from ..model.edit import ModelEdit
from ..model.frozen_rows import FROZEN, is_frozen
from ..model.layers import text_model
from ..model.outer_modules import syncing_outer_modules
from ..tokenizer.edit import save_without_python, tokenizer_edit
from ..tokenizer.record import inserted_ids
from ..tokenizer.view import TokenizerView
from .attachment import Attachment
from .optimizer import check_optimizer, update_optimizer
from .reference import StartTeacher, changes_to_other_models, check_averaged_teacher
from .trainer_sets import tokenizer_of
from .vllm import check_vllm_follows
from .whisper_settings import move_settings


@contextmanager
def sync_dependents(
    trainer: Trainer, attachment: Attachment, staged: Staged, start_teacher: StartTeacher, undo: Undo
) -> Iterator[None]:
    """Check that they can follow, let the block commit `staged`, and then change them."""
    edit, view = staged.model, staged.tokenizer.old
    assert edit is not None
    if trainer.train_dataset is not None and (staged.plan.new_tokens or edit.plan.start or edit.plan.untrained_markers):
        if is_frozen(edit.model):
            raise VocabExtenderError(FROZEN)
        if trainer.optimizer is not None:
            check_optimizer(trainer.optimizer, edit.model)
    if edit.plan.trim and has_adapter(edit.model):
        check_base_is_trimmed(edit.model, edit.plan.trim)
    collators_tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    if staged.plan.changes_tokenizer and collators_tokenizer not in (None, view.wrapper, view.tokenizer):
        warn(
            "The data collator has a tokenizer object of its own, which lacks the new tokens. Give it the one that "
            "the Trainer has as processing_class."
        )
    other_changes = changes_to_other_models(trainer, edit, view, start_teacher)
    old_parameters = dict(edit.model.named_parameters())

    with syncing_outer_modules(trainer.model, edit.model, view, edit.plan, undo):
        yield

    check_vllm_follows(trainer, edit)  # Only now is it known whether the adapter holds rows.
    check_averaged_teacher(trainer, edit.model)
    if inserted_ids(edit.plan.rounds):
        move_settings(trainer, TokenizerView(view.wrapper), undo)
    for change in other_changes:
        change(undo)
    save_base_with_adapter(trainer.model, edit.model, undo)
    save_without_python(view, undo)
    _share_tokenizer(trainer, trainer.model, undo)
    if trainer.optimizer is not None:
        update_optimizer(trainer.optimizer, edit.model, old_parameters, undo)
    if trainer.is_fsdp_enabled and edit.adapter:
        wrap_method(trainer.accelerator, "prepare", partial(_prepare_for_fsdp, trainer), undo, pickles=True)
    if trainer.model_init is not None and not attachment.model_changes:
        undo.set(trainer, "model_init", partial(_grown_model, trainer.model_init, trainer, attachment))
    attachment.model_changes = [*attachment.model_changes, (edit.plan, staged.rows)]


def _prepare_for_fsdp(trainer: Trainer, prepare: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """accelerate shards tied layers together if their `weight` is one object, and ties them again after loading."""
    model = text_model(trainer.model)
    with Undo() as undo:
        switch_rows_off(model, undo)
        base = base_of(model)
        vars(base)["tie_weights"] = partial(_tie_plain_layers, base, base.tie_weights)
        undo.callback(vars(base).pop, "tie_weights")
        return prepare(*args, **kwargs)


def _tie_plain_layers(model: Any, tie_weights: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with without_row_wrappers(model):
        tie_weights(*args, **kwargs)


def _grown_model(make: Callable[..., Any], trainer: Trainer, attachment: Attachment, trial: object = None) -> Any:
    """`model_init` builds a fresh model for every `train()` and every trial of a search."""
    model = make(trial) if number_of_arguments(make) else make()
    with all_or_nothing() as undo:
        _share_tokenizer(trainer, model, undo)
        for plan, rows in attachment.model_changes:
            with syncing_outer_modules(model, text_model(model), TokenizerView(tokenizer_of(trainer)), plan, undo):
                ModelEdit(text_model(model), plan, rows).commit(undo)
        save_base_with_adapter(model, text_model(model), undo)
    return model


def _share_tokenizer(trainer: Trainer, model: Any, undo: Undo) -> None:
    """A `SentenceTransformer` holds a tokenizer, which need not be the Trainer's. It must get the same tokens."""
    if text_model(model) is model or not hasattr(model, "tokenizer"):
        return
    trainers, models = TokenizerView(tokenizer_of(trainer)), TokenizerView(model.tokenizer)
    if not trainers.rounds or models.fingerprint == trainers.fingerprint:
        return
    size = min([models.size, *(token.id for entry in trainers.rounds for token in entry.tokens)])
    if any(models.backend.id_to_token(index) != trainers.backend.id_to_token(index) for index in range(size)):
        raise VocabExtenderError("The model holds another tokenizer than the Trainer's. Give both the same one.")
    tokenizer_edit(models, trainers, trainers.rounds, trainers.excluded, text_model(model).config).commit(undo)
