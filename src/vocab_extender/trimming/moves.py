"""Where a trim moved the data's commonest tokens. Ids that hold them in their old places are from before it."""

import json
from collections.abc import Sequence

import numpy as np

from ..tokenizer.view import TokenizerView
from ..undo import Undo

MOVES = "vocab_extender_moves"
NOTED_TOKENS = 200


def note_moves(view: TokenizerView, old_ids: Sequence[int], uses: np.ndarray, undo: Undo) -> None:
    """The tokenizer object carries the note. It says what the data holds, so it is never saved."""
    moved = [(old, new) for new, old in enumerate(old_ids) if old != new and old < len(uses) and uses[old]]
    commonest = sorted(moved, key=lambda pair: -uses[pair[0]])[:NOTED_TOKENS]
    share = sum(uses[old] for old, _ in commonest) / max(uses.sum(), 1)
    undo.remember(view.wrapper)
    vars(view.wrapper)[MOVES] = json.dumps([commonest, share])


def has_old_places(view: TokenizerView, uses: np.ndarray) -> bool:
    """Whether the old ids of those tokens are about as common in `uses` as they were, and their new ids are not."""
    commonest, share = json.loads(vars(view.wrapper).get(MOVES, "[[], 0]"))
    uses = np.where(np.isin(np.arange(len(uses)), list(view.added_ids.values())), 0, uses)  # Padding would drown all.
    old, new = (sum(uses[pair[side]] for pair in commonest if pair[side] < len(uses)) for side in (0, 1))
    return old > 2 * new and old >= share / 2 * uses.sum()
