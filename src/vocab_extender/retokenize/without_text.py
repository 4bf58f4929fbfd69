"""Weaker signs that a column of ids is stale, for when its text is gone: UNK ids, or too few new ones."""

from dataclasses import dataclass

import numpy as np

from ..errors import warn
from ..tokenizer.record import read_last_text
from .history import Change
from .staleness import Evidence
from .stored_ids import StoredIds

# The share of examples with new ids that is too low for truncation or other text to explain, if most should have some.
FEW_EXAMPLES = 0.1


@dataclass(frozen=True)
class KnownFacts:
    """What is known of a set beside its ids."""

    name: str
    loses_text: bool
    """Whether some of its text is known to be lost even now, which explains an UNK."""
    train_was_stale: bool


def sign_of_staleness(stored: StoredIds, evidence: Evidence, change: Change, known: KnownFacts) -> str:
    """Why the column is taken to be older than the change, if it is."""
    is_train = known.name == "train_dataset"
    has_new_ids = np.any([column.has_new_ids(change) for column in stored.columns], axis=0)
    is_unused = not has_new_ids.any()
    is_suspected = change.is_planned or is_train or known.train_was_stale
    is_proof = change.is_planned or (is_train and not known.loses_text)
    if change.repairs and (is_proof or (is_unused and (is_suspected or not known.loses_text))):
        row = evidence.first_unk_without_text()
        if row is not None and is_proof:
            return f"holds UNK ids, as in row {row}, so it was tokenized before the extension or from other text"
        if row is not None:
            return "holds none of the new ids, and UNK, so it seems to have been tokenized before the extension"
    if is_train and change is evidence.history.changes[-1]:
        expects_many = read_last_text(change.held.wrapper.init_kwargs).mostly_repaired
        is_unused |= expects_many and has_new_ids.mean() < FEW_EXAMPLES
    if not is_unused or evidence.has_text or not evidence.erased_text(change):
        return ""
    # Erased text leaves no trace. But the prompts for a model that writes code have no use for white space.
    is_prompt = len(stored.columns) == 1 and change.only_keeps_white_space and not (is_train or change.is_planned)
    if is_suspected and not is_prompt:
        return "holds none of the new ids, or too few, so it seems to have been tokenized before the extension"
    warn(
        f"The ids of {known.name} do not show whether they were made after the extension. If not, they lack the text "
        "that is now kept. Keep the text column, so that they can be checked."
    )
    return ""
