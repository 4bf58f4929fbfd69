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
    repaired = any(token.basis != "spelling" for token in tokens_of(view.rounds_from(first_new)))
    return repaired and (view.family.unk_token is None or bool(stored.has_unk.any()))


def was_erased(view: TokenizerView, first_new: int) -> bool:
    """Whether marks or white space have been kept since. Ids from before show no trace of those."""
    return any("normalizer" in entry.pipeline and entry.tokens for entry in view.rounds_from(first_new))


def has_marked_tokens(view: TokenizerView, first_new: int) -> bool:
    return any(token.basis == "copy" for token in tokens_of(view.rounds_from(first_new)))


def may_hide_phrases(stored: StoredIds, view: TokenizerView, first_new: int) -> bool:
    """Whether an UNK in these ids could be a long phrase that is now cut. Cutting may need no new id at all."""
    was_cut = view.cuts_long_words and any("pre_tokenizer" in entry.pipeline for entry in view.rounds_from(first_new))
    return was_cut and bool(stored.has_unk.any())
