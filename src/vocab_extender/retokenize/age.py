"""Whether ids that hold none of the new ones were made before the extension, or only have no use for it."""

from collections.abc import Iterable
from itertools import chain

from ..record import tokens_of
from ..tokenizer.view import TokenizerView
from .stored_ids import StoredIds

DECODED_EXAMPLES = 10_000


def gets_new_ids(view: TokenizerView, texts: Iterable[str], first_new: int) -> bool:
    return any(max(e.ids, default=0) >= first_new for e in view.encode(view.encoder, texts, ids_only=True))


def spells_new_tokens(stored: StoredIds, view: TokenizerView, first_new: int) -> bool:
    """Whether the ids spell out in pieces what is now one token."""
    if view.is_mirror or not any(
        token.id >= first_new and token.basis == "spelling" for token in tokens_of(view.rounds)
    ):
        return False
    sample = stored.dataset.select_columns(stored.id_columns)[:: len(stored.dataset) // DECODED_EXAMPLES + 1]
    rows = list(chain(*sample.values()))
    while any(row and isinstance(row[0], list) for row in rows):  # As the choices of one question are.
        rows = [inner for row in rows for inner in (row if row and isinstance(row[0], list) else [row])]
    texts = view.backend.decode_batch([[index for index in row or () if index >= 0] for row in rows], False)
    return gets_new_ids(view, texts, first_new)


def may_hide_loss(stored: StoredIds, view: TokenizerView, first_new: int) -> bool:
    """Whether text that now has tokens could have been lost in these ids. Without an UNK token, nothing shows."""
    repaired = any(token.id >= first_new and token.basis != "spelling" for token in tokens_of(view.rounds))
    erased = any("normalizer" in r.pipeline for r in view.rounds if r.tokens and r.tokens[0].id >= first_new)
    return erased or (repaired and (view.family.unk_token is None or bool(stored.has_unk.any())))
