"""Giving new tokens the ids of placeholders, such as `[unused0]`, so that the model keeps its shape."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import regex

from .._utils.messages import message
from ..errors import VocabExtenderError
from ..tokenizer.family import Added, VocabularyEdit
from ..tokenizer.record import KEY, tokens_of
from ..tokenizer.view import TokenizerView
from .markers import is_marker
from .plan import PlanData

_PLACEHOLDER = regex.compile(
    r"(?i)[<\[]\|?(?:unused|reserved(?:_special)?(?:_token)?|placeholder|dummy|special|control)_?[0-9]+\|?[>\]]"
    r"|madeupword[0-9]+"
)
_LISTS_OF_TOKENS = "added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "vocab", "merges"


def free_ids(
    view: TokenizerView, settings: Iterable[object], held: Collection[int], uses: Callable[[TokenizerView], np.ndarray]
) -> list[int]:
    """The placeholders that nothing uses: not the text of any `settings`, not as a `held` id, and not the data.

    `uses` counts the data's ids as a tokenizer would give them.
    """
    ids = {text: index for text, index in view.backend.get_vocab().items() if _PLACEHOLDER.fullmatch(text)}
    named = {*_PLACEHOLDER.findall(repr([*settings, *_settings_of(view)])), *(t.text for t in tokens_of(view.rounds))}
    named.update(text for entry in view.rounds for text in entry.revived)
    taken = {*held, *(view.encode_with_special_tokens("a", "a") if view.wrapper else ())}
    # BERT cuts `[unused0]` into pieces. Text that holds it still means that token.
    if ids:
        added = tuple(Added(text) for text in ids if text not in view.added_ids)
        matching = view.preview_steps(VocabularyEdit(added=added))
        taken.update(np.flatnonzero(uses(matching)).tolist())
    return sorted(index for text, index in ids.items() if text not in named and index not in taken)


def in_reserved_ids(plan: PlanData, free: Sequence[int]) -> PlanData:
    """The plan with each new token in the place of a placeholder."""
    tokens = plan.new_tokens
    if len(tokens) > len(free):
        problem = (
            f"There are {len(free):,} free reserved tokens, such as [unused0], and this extension needs "
            f"{len(tokens):,}. Those for lost text count too, and a word can take several. Name fewer tokens, or leave "
            "out reuse_reserved=True, so that the model grows."
        )
        raise VocabExtenderError(message(problem))
    special = {token.text for token in plan.edit.added if token.special}
    markers = [token.text for token in tokens if token.text in special or is_marker(token.text)]
    ids = dict(zip(markers, _consecutive(free, len(markers)), strict=True))
    others = iter(sorted(set(free) - set(ids.values())))
    tokens = tuple(replace(token, id=ids[token.text] if token.text in ids else next(others)) for token in tokens)
    decision = "The new tokens take the ids of reserved tokens, so the model keeps its shape."
    if markers and ids[markers[-1]] - ids[markers[0]] >= len(markers):
        decision += " The markers' ids have gaps, since too few reserved tokens stand in a row."
    edit = replace(plan.edit, reused_ids=tuple(token.id for token in tokens))
    return replace(plan, new_tokens=tokens, edit=edit, decisions=(*plan.decisions, decision))


def _consecutive(free: Sequence[int], count: int) -> Sequence[int]:
    """The first run of `count` consecutive ids or, if there is none, the first `count` ids."""
    runs = ([index for _, index in run] for _, run in groupby(enumerate(free), lambda pair: pair[1] - pair[0]))
    return next((run for run in runs if len(run) >= count), free)[:count]


def _settings_of(view: TokenizerView) -> list[object]:
    """The chat template, and the tokens that have a role, such as padding. A list of all tokens is no use of them."""
    if view.wrapper is None:
        return [view.backend.padding]
    settings = view.wrapper.init_kwargs | view.wrapper.special_tokens_map
    values = [value for name, value in settings.items() if name not in (*_LISTS_OF_TOKENS, KEY)]
    return [*values, view.wrapper.chat_template, getattr(view.tokenizer, "chat_template", None)]
