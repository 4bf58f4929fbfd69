"""Whether ids that hold none of the new ones were made before the extension, or only have no use for it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

from ..errors import VocabExtenderError, warn
from ..record import tokens_of
from ..report.results import NewToken
from ..tokenizer.view import TokenizerView
from ..trimming.moves import has_old_places
from .stored_ids import StoredIds

DECODED_EXAMPLES = 10_000
COMPARED_EXAMPLES = 200
LEAST_AGREEMENT = 0.75  # Fresh ids differ in a few places, as where two texts were joined.
MARKED_SHARE = 0.05  # Of the tokens, at least, in a language that needs its marks.
LEAST_LIKENESS = 0.55  # Twenty sentences in the train text's language reach 0.6, and English stays under 0.5.
TOKENIZE_AGAIN = (
    "Tokenize it after the extension, with load_from_cache_file=False, or keep its text columns and pass the function "
    "that you gave to dataset.map as VocabExtender(preprocess=...)."
)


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


def was_erased(view: TokenizerView, first_new: int) -> bool:
    """Whether marks or white space have been kept since. Ids from before show no trace of those."""
    return any("normalizer" in entry.pipeline and entry.tokens for entry in view.rounds_from(first_new))


def _likeness(stored: StoredIds, tokens: Sequence[NewToken]) -> float:
    """From 0 to 1: how far the ids hold, without their marks, the pieces that had marks in the train text."""
    marked, uses = Counter[int](), stored.uses()
    for token in tokens:
        if token.basis == "copy":
            marked[token.pieces[0]] += token.count
    total = max(sum(int(stored.survey(name).lengths.sum()) for name in stored.id_columns), 1)
    found = {piece: uses[piece] / total / MARKED_SHARE for piece in marked if piece < len(uses)}
    return sum(min(share, marked[piece] / max(marked.total(), 1)) for piece, share in found.items())


def check_unproven(
    name: str,
    stored: StoredIds,
    view: TokenizerView,
    first_new: int,
    texts: Iterable[str] | None,
    *,
    is_train: bool,
    is_whole: bool,
    unk_is_explained: bool,
) -> None:
    """Ids that cannot be made again are refused where they are likely to be old, and doubted where they may be.

    `texts` are those of the set's text columns, which need not be what its ids were made from. Unless `is_whole`,
    `stored` has only its first examples.
    """
    rounds = view.rounds_from(first_new)
    bases, erased = {token.basis for token in tokens_of(rounds)}, was_erased(view, first_new)
    # Without an UNK token, nothing shows where text was lost.
    may_hide_loss = not unk_is_explained and (view.family.unk_token is None or stored.has_unk.any())
    if "copy" in bases:  # A set in another language has no use for the marks.
        needs_new_ids = (is_train and is_whole) or _likeness(stored, tokens_of(rounds)) >= LEAST_LIKENESS
    else:  # Nor have the prompts for a model that writes code any use for white space.
        needs_new_ids = erased and is_whole and (is_train or "labels" in stored.types)
    if (may_hide_loss and bases - {"spelling"}) or needs_new_ids or spells_new_tokens(stored, view, first_new):
        raise VocabExtenderError(
            f"{name} holds none of the new ids, so it seems to have been tokenized before the extension, and it "
            f"cannot be rebuilt. {TOKENIZE_AGAIN}"
        )
    # Cutting long phrases may need no new id at all.
    was_cut = view.cuts_long_words and any("pre_tokenizer" in entry.pipeline for entry in rounds)
    if (may_hide_loss and was_cut) or (erased and (texts is None or gets_new_ids(view, texts, first_new))):
        warn(
            f"The ids of {name} do not show whether they were made after the extension. If they were, all is well. "
            f"If not, they lack the text that is now kept. {TOKENIZE_AGAIN}"
        )
