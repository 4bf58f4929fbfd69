"""What holds ids or the vocabulary's size around the transformers model, as the modules of a sentence encoder do."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from .._utils.compat import replace_data
from .._utils.undo import Undo
from ..errors import VocabExtenderError
from ..options import AnyModel
from ..planning.plan import RowPlan
from ..tokenizer.edit import tokenizer_edit
from ..tokenizer.record import tokens_of
from ..tokenizer.view import TokenizerView
from .configs import held_ids, id_attributes, renumbered, vocabulary_size
from .layers import input_height, outer_modules, plain_input_layer, unwrapped
from .outer_check import check_runs, check_same_outputs, outputs_of

CACHES = "_cache", "_prompt_length_mapping"
"""How the names end of the dicts in which sentence-transformers remembers what it has tokenized."""


def outer_ids(whole: Any, model: AnyModel, view: TokenizerView) -> set[int]:
    """The ids that a trim must keep for the sake of what is around `model`."""
    return held_ids(id_attributes(_holders(whole, model, view), view.size), view.size)


def prompts_of(whole: Any) -> list[str]:
    """The texts that a sentence encoder puts before its input. PyLate's ColBERT keeps them apart."""
    prefixes = (getattr(whole, name, None) for name in ("query_prefix", "document_prefix"))
    return [*(getattr(whole, "prompts", None) or {}).values(), *filter(None, prefixes)]


@contextmanager
def syncing_outer_modules(
    whole: Any, model: AnyModel | None, view: TokenizerView, plan: RowPlan | None, undo: Undo, texts: Sequence[str] = ()
) -> Iterator[None]:
    """The block commits `plan` to `view` and `model`. The rest of `whole`, the user's object, then follows.

    `whole` is run before and after, and refused if it did not follow. A trim must leave its results on `texts` alone.
    """
    holders = _holders(whole, model, view) if model is not None else []
    if model is None or plan is None or not holders or not (plan.old_ids or plan.tokens or plan.start):
        yield
        return
    modules, tokenizers = outer_modules(whole, model), _other_tokenizers(holders, view)
    for other in tokenizers:
        _check_same_vocabulary(other, view, plan)
    old_size, old_height = vocabulary_size(model), input_height(model)
    tables = _token_weights(modules, range(min([view.size, *plan.first_ids]), max(view.size, old_height) + 1))
    fields = id_attributes(holders, view.size) if plan.old_ids else []
    before = outputs_of(whole, model, view, texts or ["a"])

    yield

    new = TokenizerView(view.wrapper)
    undo.remember(*holders)
    for other in tokenizers:
        if other.fingerprint != new.fingerprint:
            tokenizer_edit(other, new, new.rounds, new.excluded, model.config, new.trim, plan.old_ids).commit(undo)
    for owner, name, value in renumbered(fields, plan.old_ids, old_size):
        setattr(owner, name, value)
    if old_height != plain_input_layer(model).weight.shape[-1]:  # Else we cannot tell the two sizes apart.
        for module in set(modules) - {module for module, _ in tables}:
            _set_size_attributes(module, old_height, input_height(model))
    for module, table in tables:
        kept = [index for index in plan.old_ids if index < len(table)]
        values = table.detach()[kept] if plan.old_ids else _grown_weights(table, new, plan.start)
        _set_size_attributes(module, len(table), len(values))
        replace_data(table, values, undo)
    _reset_caches(unwrapped(whole), modules)

    if plan.old_ids:
        check_same_outputs(whole, before, outputs_of(whole, model, new, texts or ["a"]), plan.old_ids)
    else:
        check_runs(whole, before, outputs_of(whole, model, new, [f"a {new.wrapper.decode([new.size - 1])}"]))


def _holders(whole: Any, model: AnyModel, view: TokenizerView) -> list[Any]:
    """The modules around the model, and the processors, which copy ids from their tokenizers."""
    modules = outer_modules(whole, model)
    held = [view.tokenizer, *(value for module in modules for value in vars(module).values())]
    return [*modules, *{id(value): value for value in held if isinstance(value, ProcessorMixin)}.values()]


def _other_tokenizers(holders: list[Any], view: TokenizerView) -> list[TokenizerView]:
    """The holders' tokenizers other than `view`'s. Each route of a `Router` loads its own."""
    values: list[object] = []
    for holder in holders:
        values += vars(holder).values() if isinstance(holder, nn.Module) else [vars(holder).get("tokenizer")]
    held = {id(value): value for value in values if isinstance(value, PreTrainedTokenizerBase)}
    return [TokenizerView(tokenizer) for tokenizer in held.values() if tokenizer is not view.wrapper]


def _check_same_vocabulary(other: TokenizerView, view: TokenizerView, plan: RowPlan) -> None:
    """`other` must be the same as `view`, except that it may lack an earlier extension, which it then gets too."""
    if other.fingerprint == view.fingerprint:
        return
    shared = range(min([other.size, *(token.id for token in plan.tokens)]))
    lacks_tokens = other.rounds != view.rounds and not plan.old_ids
    if not lacks_tokens or any(other.backend.id_to_token(i) != view.backend.id_to_token(i) for i in shared):
        raise VocabExtenderError(
            "The model holds a tokenizer that differs from the one that is to change, so it cannot follow. Give all "
            "its modules the same tokenizer, and pass that one."
        )


def _token_weights(modules: list[nn.Module], lengths: range) -> list[tuple[nn.Module, torch.Tensor]]:
    """One weight for each token, in a module that tokenizes by itself, as `SparseStaticEmbedding` does."""
    return [
        (module, tensor)
        for module in modules
        if any(isinstance(value, PreTrainedTokenizerBase) for value in vars(module).values())
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if tensor.dim() == 1 and tensor.is_floating_point() and len(tensor) in lengths
    ]


def _grown_weights(table: torch.Tensor, view: TokenizerView, start: Container[int]) -> torch.Tensor:
    """Such weights say how rare a token is. A new one is as rare as its rarest piece, or else as most tokens are."""
    old, markers = table.detach(), set(view.added_ids.values())
    usual = old[old != 0].median() if old.any() else 0
    new = torch.cat([old, old.new_zeros(max(view.size - len(old), 0)) + usual])
    for token in tokens_of(view.rounds):
        if token.id >= len(old) or token.id in start:
            pieces = [piece for piece in token.pieces if piece not in markers]
            new[token.id] = new[pieces].max() if pieces else usual
    return new


def _set_size_attributes(module: nn.Module, old: int, new: int) -> None:
    for name, value in list(vars(module).items()):
        if type(value) is int and value == old and ("dimension" in name or "vocab_size" in name):
            setattr(module, name, new)


def _reset_caches(whole: Any, modules: list[nn.Module]) -> None:
    """Forget what was tokenized, as loading would. A ColBERT skip list then finds words that have become tokens."""
    for module in modules:
        for name, value in list(vars(module).items()):
            if name.endswith(CACHES) and type(value) is dict:
                setattr(module, name, {})
        if hasattr(module, "resolve_with_tokenizer"):
            module.resolve_with_tokenizer(whole.tokenizer)  # type: ignore[operator]
