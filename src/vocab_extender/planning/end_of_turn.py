"""The token that ends an answer in the chat template, and whether a model is taught to write it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from .._utils.characters import BRACKETED
from ..auditing.framing import id_counts
from ..data.batches import Batch
from ..tokenizer.record import read_end_of_turn
from ..tokenizer.view import TokenizerView
from .context import Context
from .plan import PlanData, stop_ids

QUESTION, ANSWER, NEXT_QUESTION = "First question", "First answer", "Second question"


class Token(NamedTuple):
    id: int
    text: str


def end_of_turn(view: TokenizerView, wrapper: Any) -> Token | None:
    """The marker that the template of `wrapper` writes after an answer, if that is one token of `view`."""
    short, long = _render(wrapper, QUESTION, ANSWER), _render(wrapper, QUESTION, ANSWER, NEXT_QUESTION)
    before, found, after = short.rpartition(ANSWER)
    if not found:
        return None
    after_last = _tokens(view, after)
    after_others = _tokens(view, long.rpartition(ANSWER)[2].rpartition(NEXT_QUESTION)[0])
    # Phi-3 closes a whole chat with one more token, and gpt-oss closes its last answer with another one.
    pairs = zip(after_last, after_others, strict=False)
    after_all = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    # Some templates always open the next answer. The first marker after a question may be the end of that turn.
    openers = [token for token in _tokens(view, before.rpartition(QUESTION)[2]) if _is_marker(view, token)][1:]
    closing = list(takewhile(lambda token: token not in openers, after_all or after_last))
    return closing[-1] if closing and _is_marker(view, closing[-1]) else None


def is_known_as_taught(view: TokenizerView, token: Token) -> bool:
    """Whether the tokenizer says so: an extension saw the token in its data, or it was made the end of text."""
    return token.text in (read_end_of_turn(view.wrapper.init_kwargs), view.wrapper.eos_token)


def plan_end_of_turn(plan: PlanData, context: Context) -> PlanData:
    """The plan with the end of turn that its data teaches, or that the user named."""
    view, model, corpus, stored_uses = context.view, context.model, context.corpus, context.stored_uses
    if not view.model_writes or not getattr(view.wrapper, "chat_template", None):
        return plan
    new = plan.preview(view)
    if (token := end_of_turn(new, view.wrapper)) is None:
        return plan
    settings = getattr(model, "generation_config", None)
    stops = token.id in stop_ids(settings)
    # TRL names the token in the generation config alone, and an adapter does not save that.
    if model is not None and stops and token.id in stop_ids(model.config.get_text_config()):
        return plan
    if not is_known_as_taught(view, token):
        is_taught = (
            token.text in (*plan.options["tokens"], *plan.options["special_tokens"])
            or (corpus and _is_used(token, id_counts(new, corpus, context.counts)))
            or (stored_uses and _is_used(token, stored_uses()))
            or (corpus and any(corpus.collect(partial(_holds, token.text))))
        )
        if not is_taught:
            return plan
        plan = replace(plan, end_of_turn=token.text)
    if plan.rows is None or settings is None:
        return plan
    plan = replace(plan, rows=replace(plan.rows, stop_id=token.id))
    if stops:
        return plan
    decision = f"The model now stops at {token.text}, which ends a turn in the chat template."
    return replace(plan, decisions=(*plan.decisions, decision))


def _render(wrapper: Any, *texts: str) -> str:
    chat = [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
    for form in chat, in_parts:
        with suppress(Exception):  # There may be no template, and one raises what it likes.
            if ANSWER in (text := wrapper.apply_chat_template(form, tokenize=False)):
                return str(text)
    return ""


def _tokens(view: TokenizerView, text: str) -> list[Token]:
    """The text's tokens, other than white space."""
    ids = next(view.encode(view.encoder, [text], ids_only=True)).ids
    texts = (view.surface(str(view.encoder.id_to_token(index))) or view.encoder.decode([index]) for index in ids)
    tokens = map(Token, ids, texts)
    return [token for token in tokens if token.text.strip()]


def _is_marker(view: TokenizerView, token: Token) -> bool:
    """Only a special or bracketed token can end a turn. Any other also occurs within answers."""
    is_special = any(added.special and added.content == token.text for added in view.added)
    return token.text != view.family.unk_token and (is_special or BRACKETED.fullmatch(token.text) is not None)


def _is_used(token: Token, uses: np.ndarray) -> bool:
    return bool(token.id < len(uses) and uses[token.id])


def _holds(text: str, batch: Batch) -> bool:
    return any(pc.any(pc.match_substring(cells.texts, text)).as_py() for cells in batch.columns.values())
