"""What a column of ids shows of its age when its text is gone, beyond the tokens that it spells."""

from dataclasses import dataclass

import numpy as np

from ..errors import warn
from ..tokenizer.record import read_last_text
from .history import Change
from .staleness import Evidence
from .stored_ids import StoredIds

FEW_EXAMPLES = 0.1  # With new ids, where most should have some. Truncation and other text do not explain so few.


@dataclass(frozen=True)
class Circumstances:
    """What is known of a set beside its ids."""

    name: str
    loses_text: bool
    """Whether its text is known to lose some still, which explains an UNK."""
    train_was_stale: bool


def sign_of_age(stored: StoredIds, evidence: Evidence, change: Change, known: Circumstances) -> str:
    """Why the column is taken to be older than the change, if it is."""
    is_train = known.name == "train_dataset"
    is_young = np.any([column.is_younger(change) for column in stored.columns], axis=0)
    is_unused = not is_young.any()
    is_suspected = change.is_planned or is_train or known.train_was_stale
    is_proof = change.is_planned or (is_train and not known.loses_text)
    if change.repairs and (is_proof or (is_unused and (is_suspected or not known.loses_text))):
        if (row := evidence.first_unk_without_text()) is not None and is_proof:
            return f"holds UNK ids, as in row {row}, so it was tokenized before the extension or from other text"
        if row is not None:
            return "holds none of the new ids, and UNK, so it seems to have been tokenized before the extension"
    if is_train and change is evidence.history.changes[-1]:
        expects_many = read_last_text(change.held.wrapper.init_kwargs).mostly_repaired
        is_unused |= expects_many and is_young.mean() < FEW_EXAMPLES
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
