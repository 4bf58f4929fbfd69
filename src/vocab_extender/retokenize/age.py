"""Whether ids that hold none of the new ones were made before the extension, or only have no use for it."""

from collections.abc import Iterable
from itertools import chain, pairwise

from ..record import tokens_of
from ..tokenizer.view import TokenizerView
from ..trimming.moves import has_old_places
from .stored_ids import StoredIds

DECODED_EXAMPLES = 10_000
COMPARED_EXAMPLES = 200
LEAST_AGREEMENT = 0.75  # Fresh ids differ in a few places, as where two texts were joined.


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


def predates_trim(stored: StoredIds, view: TokenizerView) -> bool:
    """Such ids run past the vocabulary, are in their old places, or decode to a jumble that encodes in another way."""
    if stored.highest >= view.size or has_old_places(view, stored.uses()):
        return True
    rows = stored.dataset.select_columns(stored.id_columns[:1])[:COMPARED_EXAMPLES][stored.id_columns[0]]
    markers = set(view.added_ids.values())
    rows = [
        [index for index in row if index not in markers and index >= 0] for row in rows if row and type(row[0]) is int
    ]
    again = view.encode(view.encoder, view.backend.decode_batch(rows), ids_only=True)
    pairs = [(set(pairwise(row)), set(pairwise(encoding.ids))) for row, encoding in zip(rows, again, strict=True)]
    return sum(len(old & new) for old, new in pairs) < LEAST_AGREEMENT * sum(len(old) for old, _ in pairs)


def may_hide_loss(stored: StoredIds, view: TokenizerView, first_new: int) -> bool:
    """Whether text that now has tokens could have been lost in these ids. Without an UNK token, nothing shows."""
    repaired = any(token.id >= first_new and token.basis != "spelling" for token in tokens_of(view.rounds))
    erased = any("normalizer" in r.pipeline for r in view.rounds if r.tokens and r.tokens[0].id >= first_new)
    return erased or (repaired and (view.family.unk_token is None or bool(stored.has_unk.any())))
