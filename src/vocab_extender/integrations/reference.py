"""The second models of TRL's trainers, which must mean the same by each id as the one that trains."""

from functools import partial
from typing import Any

from .._compat import copy_trainable_rows, given_reference, on_reference
from ..config import AnyModel
from ..embeddings.edit import ModelEdit
from ..embeddings.matching import Vocabulary
from ..embeddings.rows import Rows
from ..errors import VocabExtenderError
from ..job import Change
from ..undo import Undo, all_or_nothing

WITH_REFERENCE = {"DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer"}


def reference_changes(trainer: Any, edit: ModelEdit, vocabulary: Vocabulary) -> list[Change]:
    """What gives the reference model the rows that the policy starts with, once `edit` is committed."""
    if WITH_REFERENCE.isdisjoint(kind.__name__ for kind in type(trainer).__mro__) or not edit.tokens:
        return []
    is_built = "ref_model" in vars(trainer)
    if edit.new_ids and getattr(trainer.args, "use_vllm", False):
        raise VocabExtenderError(
            "vLLM loads the model from disk, where it has no rows for the new tokens. Extend and save it first, with "
            "`vocab-extender extend DATA --model NAME --output DIR`, then train from DIR."
        )
    if edit.new_ids and is_built and getattr(trainer.args, "precompute_ref_log_probs", False):
        raise VocabExtenderError(
            "The reference log-probabilities were computed before the extension. Pass the callback in "
            "callbacks=[...], in place of attach."
        )
    if edit.new_ids and any(t is trainer.processing_class for t in getattr(trainer, "reward_processing_classes", ())):
        raise VocabExtenderError(
            "A reward model shares the tokenizer that would be extended, and has no rows for new tokens. Load a "
            "tokenizer of its own for reward_processing_classes."
        )
    ids = [token.id for token in edit.tokens]
    if (given := given_reference(trainer)) is not None:
        return [partial(_commit, ModelEdit(given, vocabulary, trains=False), edit.model, ids)]
    if "ref" in getattr(edit.model, "peft_config", ()):
        return [lambda undo: copy_trainable_rows(edit.model, "default", "ref", undo)]
    return [] if is_built else [partial(on_reference, trainer, partial(_grow, edit.model, vocabulary, ids))]


def _grow(policy: AnyModel, vocabulary: Vocabulary, ids: list[int], reference: AnyModel) -> None:
    with all_or_nothing() as undo:
        _commit(ModelEdit(reference, vocabulary, trains=False), policy, ids, undo)


def _commit(edit: ModelEdit, policy: AnyModel, ids: list[int], undo: Undo) -> None:
    edit.start_from(Rows.of(policy, ids))
    edit.commit(undo)
