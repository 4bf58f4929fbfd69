"""The second models of TRL's trainers, which must mean the same by each id as the one that trains."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .._compat import copy_trainable_rows, given_reference, on_reference
from ..embeddings.edit import ModelEdit
from ..embeddings.matching import check_match, ids_without_record
from ..embeddings.rows import Rows
from ..errors import VocabExtenderError
from ..options import AnyModel
from ..plan import RowPlan
from ..tokenizer.view import TokenizerView
from ..undo import Undo, all_or_nothing

WITH_REFERENCE = {"DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer"}


def reference_change(trainer: Any, edit: ModelEdit, view: TokenizerView) -> Callable[[Undo], None]:
    """What gives the reference model the rows that the policy starts with, once `edit` is committed."""
    policy, plan = edit.model, edit.plan
    has_reference = not WITH_REFERENCE.isdisjoint(kind.__name__ for kind in type(trainer).__mro__)
    if not has_reference or not (plan.tokens or plan.num_dropped):
        return lambda undo: None
    is_built = "ref_model" in vars(trainer)
    if plan.start:
        _check_can_follow(trainer, is_built)
    if (given := given_reference(trainer)) is not None:
        return partial(_grow, given, _plan_for(given, plan, view), policy)
    if "ref" in getattr(policy, "peft_config", ()):
        return partial(copy_trainable_rows, policy, "default", "ref")

    def grow_once_loaded(reference: AnyModel) -> None:
        with all_or_nothing() as undo:
            _grow(reference, _plan_for(reference, plan, view), policy, undo)

    return (lambda undo: None) if is_built else partial(on_reference, trainer, grow_once_loaded)


def _check_can_follow(trainer: Any, is_built: bool) -> None:
    if getattr(trainer.args, "use_vllm", False):
        raise VocabExtenderError(
            "vLLM loads the model from disk, where it has no rows for the new tokens. Extend and save it first, with "
            "`vocab-extender extend DATA --model NAME --output DIR`, then train from DIR."
        )
    if is_built and getattr(trainer.args, "precompute_ref_log_probs", False):
        raise VocabExtenderError(
            "The reference log-probabilities were computed before the extension. Pass the callback in "
            "callbacks=[...], in place of attach."
        )
    if any(other is trainer.processing_class for other in getattr(trainer, "reward_processing_classes", ())):
        raise VocabExtenderError(
            "A reward model shares the tokenizer that would be extended, and has no rows for new tokens. Load a "
            "tokenizer of its own for reward_processing_classes."
        )


def _plan_for(reference: AnyModel, policys: RowPlan, view: TokenizerView) -> RowPlan:
    """A reference is never saved, so each row that it has no record of can safely become the policy's."""
    if policys.replaced_from is not None:
        return policys
    check_match(reference, view, policys.rounds, policys.size, final=True)
    return replace(policys, start=ids_without_record(reference, policys.rounds))


def _grow(reference: AnyModel, plan: RowPlan, policy: AnyModel, undo: Undo) -> None:
    ModelEdit(reference, plan, Rows.of(policy, sorted(plan.start)), trains=False).commit(undo)
