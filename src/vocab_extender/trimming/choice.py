"""From the counts of a corpus to the ids that stay."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain

import numpy as np

from .._utils.messages import message
from ..auditing.counts import sum_counts
from ..errors import VocabExtenderError
from ..tokenizer.family import Editor
from ..tokenizer.view import TokenizerView
from .privacy import decoy_blocks, is_rare
from .ranking import likeliest_first
from .required import always_needed

MOST_GROWTH = 0.01
HELD_OUT_SHARE = 5  # One sampled example in this many.
LEAST_HELD_OUT_TOKENS = 1000  # With fewer, a growth of 1% cannot be told from none.
CURVE_POINTS = 60
DECOY_SHARE = 0.1  # Of the tokens that could go, the most that stay to hide rare ones.


@dataclass(frozen=True)
class TrimRequest:
    """The size to trim to, if one is given, and the texts and ids that must keep their tokens."""

    size: int | None = None
    texts: Sequence[str] = ()
    ids: Set[int] = frozenset()


@dataclass(frozen=True)
class Choice:
    old_ids: tuple[int, ...]
    growth: float
    """How much longer unseen text like the data will be, by estimate."""
    curve: tuple[tuple[int, float], ...]
    num_held_out_tokens: int
    num_exposed: int
    """The rare tokens of the data that there was no room to hide."""


def choose_kept(view: TokenizerView, uses: np.ndarray, sample: Sequence[str], request: TrimRequest) -> Choice:
    """`uses` counts each id in all the text. Part of `sample` is held out, to estimate the growth of unseen text."""
    size = request.size
    editor = view.family.editor(view.added_ids)
    tokens = [view.backend.id_to_token(index) or "" for index in range(editor.first_id)]
    uses = sum_counts(uses, np.zeros(len(tokens), np.int64))[: len(tokens)]
    held_out = list(dict.fromkeys(sample))[::HELD_OUT_SHARE]
    encoded = chain.from_iterable(encoding.ids for encoding in view.encode(view.encoder, held_out, ids_only=True))
    unseen_uses = np.bincount(np.fromiter(encoded, np.int64), minlength=len(tokens))[: len(tokens)]

    fixed = always_needed(view, editor, request.texts) | {index for index in request.ids if index < len(tokens)}
    needed = set(_with_parts(editor, tokens, [*sorted(fixed), *np.flatnonzero(uses).tolist()]))
    if size is not None and size < len(needed):
        problem = (
            f"size={size} is too small: the data's tokens, the single characters and the markers come to "
            f"{len(needed):,}. Pass size={len(needed)} or more."
        )
        raise VocabExtenderError(message(problem))
    is_seen = uses > unseen_uses
    base = list(_with_parts(editor, tokens, [*sorted(fixed), *np.flatnonzero(is_seen).tolist()]))
    spellings = [token.removeprefix(view.family.prefix) for token in tokens]
    ranked = likeliest_first(spellings, np.array(editor.commonness(tokens)), is_seen)
    order = np.array(list(_with_parts(editor, tokens, [*base, *ranked.tolist()]))[len(base) :], np.int64)

    # `growth[k]` and `sizes[k]` are for a vocabulary that also keeps the first k tokens of `order`.
    more = _more_tokens(view, tokens, base, order, unseen_uses)
    growth = (more.sum() - np.append(0, more.cumsum())) / max(unseen_uses.sum(), 1)
    sizes = _sizes(needed, order)
    if size is None:
        count = int(np.argmax(growth < MOST_GROWTH))
        room = int(DECOY_SHARE * (len(tokens) - sizes[count]))
    else:
        room = min(int(DECOY_SHARE * max(len(tokens) - size, 0)), (size - len(needed)) // 2)
        count = int(np.searchsorted(sizes, size - room, "right") - 1)

    kept = needed.union(order[:count].tolist())
    rare = is_rare(view, uses, sample)
    num_exposed = 0
    candidates = [index for index in ranked.tolist() if index not in fixed and (rare[index] or not uses[index])]
    for block in decoy_blocks(view, tokens, candidates, kept, rare):
        if len(added := set(_with_parts(editor, tokens, block)) - kept) <= room:
            room -= len(added)
            kept |= added
            needed |= added
        else:
            num_exposed += 1
    sizes = _sizes(needed, order)
    if size is not None:
        count = int(np.searchsorted(sizes, size, "right") - 1)

    places = np.unique([0, count, *np.geomspace(1, max(len(order), 1), CURVE_POINTS).astype(int).clip(max=len(order))])
    curve = {int(sizes[place]): round(float(growth[place]), 5) for place in places}
    old_ids = tuple(sorted(needed.union(order[:count].tolist())))
    return Choice(old_ids, float(growth[count]), tuple(curve.items()), int(unseen_uses.sum()), num_exposed)


def _sizes(needed: set[int], order: np.ndarray) -> np.ndarray:
    return len(needed) + np.append(0, np.cumsum(~np.isin(order, list(needed))))


def _with_parts(editor: Editor, tokens: Sequence[str], ids: Iterable[int]) -> Iterator[int]:
    """Each id once, after those of the tokens that must exist for it to be reached."""
    given = set()
    for index in ids:
        if index not in given and tokens[index]:
            for part in *map(editor.old.__getitem__, editor.merge_ancestors(tokens[index])), index:
                if part not in given:
                    given.add(part)
                    yield part


def _more_tokens(
    view: TokenizerView, tokens: Sequence[str], base: list[int], order: np.ndarray, uses: np.ndarray
) -> np.ndarray:
    """For each id of `order`, how many more tokens the held-out text takes without it.

    That is counted with `base` alone, so it errs on the high side: the earlier tokens of the order would help too.
    """
    smallest, prefix = view.family.restricted([tokens[index] for index in sorted(base)]), view.family.prefix
    splitter, more = type(view.family)(smallest).editor({}), np.zeros(len(order), np.int64)
    for place in np.flatnonzero(uses[order]):
        token = tokens[order[place]]
        is_inner = bool(prefix) and token.startswith(prefix)
        letters = (token.removeprefix(prefix) if is_inner else token).removesuffix(view.family.suffix) or token
        more[place] = uses[order[place]] * (len(splitter.split(letters, initial=not is_inner)) - 1)
    return more
