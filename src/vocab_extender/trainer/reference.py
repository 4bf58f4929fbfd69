"""A Trainer's second models, references and teachers, which must mean the same by each id as the one that trains."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import Trainer

from .._utils.compat import held_or_given, on_assignment, trl_kinds
from .._utils.peft_internals import copy_trainable_rows, is_wrapped
from .._utils.undo import Undo, all_or_nothing
from ..errors import VocabExtenderError
from ..model.edit import ModelEdit
from ..model.layers import input_height, text_model
from ..model.row_plan import check_match, ids_without_record
from ..model.rows import Rows
from ..options import AnyModel
from ..planning.plan import RowPlan
from ..tokenizer.view import TokenizerView

COPY_ATTRIBUTES = {
    **dict.fromkeys(("dpo", "kto", "grpo", "rloo", "online-dpo"), "ref_model"),
    **dict.fromkeys(("sdft", "sdpo"), "teacher_model"),
}
"""By TRL's tag, where a trainer keeps a copy of the model as it starts. It may load that after our callback has run."""
TEACHERS = ("teacher", "teacher_model", "teacher_models")
Change = Callable[[Undo], None]
StartTeacher = Callable[[AnyModel, RowPlan], Rows | None]
"""Starts a teacher's rows in the way of the student's, which may be a fit."""


def changes_to_other_models(
    trainer: Trainer, edit: ModelEdit, view: TokenizerView, start_teacher: StartTeacher
) -> list[Change]:
    """What gives the other models their rows, once `edit` is committed."""
    plan = edit.plan
    if not (plan.tokens or plan.num_dropped or plan.empty):
        return _reference_changes(trainer, edit, view) if plan.untrained else []  # `extend` may have started those.
    if plan.start:
        _check_can_follow(trainer)
    return [*_reference_changes(trainer, edit, view), *_teacher_changes(trainer, edit, view, start_teacher)]


def check_averaged_teacher(trainer: Trainer, model: Any) -> None:
    """Once the rows are in the adapter, TRL raises an error, or else lets the student itself stand in as teacher."""
    if getattr(trainer.args, "teacher_model_kind", None) == "ema" and any(map(is_wrapped, model.modules())):
        raise VocabExtenderError(
            "TRL cannot keep a moving average of an adapter that trains the rows of new or untrained tokens. Set "
            "teacher_model_kind to 'base' or 'live', or train without an adapter."
        )


def _name_of_copy(trainer: Trainer) -> str | None:
    return next((COPY_ATTRIBUTES[kind] for kind in trl_kinds(trainer) if kind in COPY_ATTRIBUTES), None)


def _reference_changes(trainer: Trainer, edit: ModelEdit, view: TokenizerView) -> list[Change]:
    """A reference gets the rows that the policy starts with. So does the teacher of a model that teaches itself."""
    policy, name = edit.model, _name_of_copy(trainer)

    def grow(reference: AnyModel, its_plan: RowPlan, undo: Undo) -> None:
        ModelEdit(reference, its_plan, Rows.of(policy, sorted(its_plan.start)), trains=False).commit(undo)

    def grow_once_loaded(reference: AnyModel) -> None:
        if reference is not trainer.model:
            with all_or_nothing() as undo:
                grow(reference, _plan_for(reference, edit, view), undo)

    held = held_or_given(trainer, [name or "ref_model"])
    if given := [model for model in held if not isinstance(model, str) and model is not trainer.model]:
        return [partial(grow, given[0], _plan_for(given[0], edit, view))]
    if name is None:
        return []
    if "ref" in getattr(policy, "peft_config", ()):
        return [partial(copy_trainable_rows, policy, "default", "ref")]
    return [] if name in vars(trainer) else [partial(on_assignment, trainer, name, grow_once_loaded)]


def _teacher_changes(
    trainer: Trainer, edit: ModelEdit, view: TokenizerView, start_teacher: StartTeacher
) -> list[Change]:
    """A teacher's rows start from its own, and it keeps any that it has for the tokens of an earlier extension."""
    plan = edit.plan
    given = held_or_given(trainer, [name for name in TEACHERS if name != _name_of_copy(trainer)])
    teachers = [text_model(model) for model in given if not isinstance(model, str)]
    if any(held_or_given(trainer, ["teacher_tokenizer"])) or getattr(trainer.args, "use_uld_loss", False):
        return []  # It reads the ids of a tokenizer of its own.
    if given and not teachers and plan.start:
        raise VocabExtenderError(
            "This trainer loads its teacher by name, too late to give it rows for the new tokens. Pass a loaded "
            "model as teacher_model."
        )
    changes: list[Change] = []
    for teacher in (teacher for teacher in teachers if teacher is not edit.model):
        its_plan = _plan_for(teacher, edit, view)
        if not (its_plan.inserted and input_height(teacher) < plan.size):
            start = frozenset(i for i in its_plan.start if i in plan.start or i >= input_height(teacher))
            its_plan = replace(its_plan, start=start)
        changes.append(ModelEdit(teacher, its_plan, start_teacher(teacher, its_plan), trains=False).commit)
    return changes


def _check_can_follow(trainer: Any) -> None:
    columns = getattr(trainer.train_dataset, "column_names", None) or ()
    if any(name.startswith("ref") and name.endswith("_logps") for name in columns):
        raise VocabExtenderError(
            "train_dataset holds reference log-probabilities from before the extension. Let the trainer compute "
            "them, and pass the callback in callbacks=[...], in place of attach."
        )
    if any(other is trainer.processing_class for other in getattr(trainer, "reward_processing_classes", ())):
        raise VocabExtenderError(
            "A reward model shares the tokenizer that would be extended, and has no rows for new tokens. Load a "
            "tokenizer of its own for reward_processing_classes."
        )


def _plan_for(other: AnyModel, edit: ModelEdit, view: TokenizerView) -> RowPlan:
    """The trained model's plan, with what an earlier `extend` did to that model and not to the other."""
    if (plan := edit.plan).replaced_from is not None:
        return plan
    check_match(other, view, plan.rounds, plan.size, final=True)
    start, height = ids_without_record(other, plan.rounds), input_height(edit.model)
    if start and not plan.multiple and height > max(plan.size, input_height(other)):  # It was padded.
        plan = replace(plan, multiple=height)
    return replace(plan, start=start, empty=plan.untrained)
