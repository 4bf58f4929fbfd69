"""Changing the user's own tokenizer."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from .._utils.compat import list_special_tokens, set_state, state_of, wrap_method
from .._utils.undo import Undo
from ..errors import VocabExtenderError, warn
from .components import PARTS, as_json, has_python, steps_of
from .family import RESERVED
from .record import KEY, Round, Trim, carried_over, inserted_ids, shifted_ids, tokenizer_record, with_trim
from .reloading import can_be_generic, class_builds_same_steps, loads_the_same, make_generic
from .renumbering import renumber_wrapper, renumbered_json
from .saved_files import update_files_on_save
from .view import TokenizerView
from .whisper import follow_languages, is_whisper
from .wordpiece import MAX_UTF8_BYTES
from .wordpiece_bytes import stored_components

MAX_LISTED = 10_000  # The time that transformers takes to load the list grows with the square of its length.


@dataclass(frozen=True)
class TokenizerEdit:
    """Changes the tokenizer of `old` to match the preview `new`. `rounds` and `excluded` replace its record."""

    old: TokenizerView
    new: TokenizerView
    rounds: tuple[Round, ...]
    excluded: Sequence[str]
    needs_generic_class: bool = False
    exact_decoding: bool = False
    trim: Trim | None = None
    old_ids: Sequence[int] = ()
    """The old id of each new one, if they are renumbered."""

    def commit(self, undo: Undo) -> None:
        if self.new is not self.old:
            self._change_vocabulary(undo)
        wrapper = self.old.wrapper
        if wrapper is not None and self.exact_decoding:
            undo.set(wrapper, "clean_up_tokenization_spaces", False)
            undo.set(wrapper, "init_kwargs", wrapper.init_kwargs | {"clean_up_tokenization_spaces": False})
        if self.old_ids:
            renumber_wrapper(wrapper, self.old_ids, undo)
        if wrapper is None or not (self.rounds or self.excluded or self.old.rounds or self.trim):
            return
        record = with_trim(tokenizer_record(self.rounds, self.excluded), self.trim)
        record |= carried_over(wrapper.init_kwargs, self.old_ids)
        if record != wrapper.init_kwargs.get(KEY):
            undo.set(wrapper, "init_kwargs", wrapper.init_kwargs | {KEY: record})
        if self.needs_generic_class:
            make_generic(wrapper, undo)
        if is_whisper(self.old):
            follow_languages(wrapper, undo)
        if not self.old.is_mirror:
            update_files_on_save(wrapper, undo)

    def _change_vocabulary(self, undo: Undo) -> None:
        backend, wrapper, new = self.old.backend, self.old.wrapper, self.new
        if self.old.is_mirror:
            undo.remember(wrapper)
            vars(wrapper).update(vars(new.wrapper))
            return
        undo.callback(setattr, backend, "model", backend.model)
        is_another = new.tokenizer is not self.old.tokenizer
        if new.extra or is_another:  # Added tokens cannot be removed, so the way back is the whole saved state.
            undo.callback(_restore, backend, _saved(backend))
        if is_another:
            _restore(backend, _saved(new.backend))
        else:
            backend.model = new.family.original
        planned = {name: getattr(new, name) for name in PARTS}
        for name, component in (planned | stored_components(new.steps, new.added)).items():
            if steps_of(component) != steps_of(getattr(backend, name)):
                undo.set(backend, name, component)
        backend.add_tokens(list(new.extra))
        listed = _specials_to_list(self.old, new)
        if wrapper is not None and (listed or is_another):
            # Whisper takes the last special token in the list as the place where its timestamps begin.
            list_special_tokens(wrapper, listed, undo, by_id=is_whisper(new))


def _specials_to_list(old: TokenizerView, new: TokenizerView) -> list[str]:
    """The new special tokens for `all_special_tokens`. Those that are not listed still act as special."""
    known = {token.content for token in old.added if token.special}
    special = (token.content for token in new.added if token.special)
    texts = [text for text in special if text not in known and not text.startswith(RESERVED)]
    return texts if len(texts) <= MAX_LISTED else []


def tokenizer_edit(
    old: TokenizerView,
    new: TokenizerView,
    rounds: tuple[Round, ...],
    excluded: Sequence[str],
    config: object,
    trim: Trim | None = None,
    old_ids: Sequence[int] = (),
) -> TokenizerEdit:
    """Build the edit, and check on a copy that the result reloads with the same ids beside a model with `config`."""
    edit = TokenizerEdit(old, new, rounds, excluded, trim=trim or old.trim, old_ids=old_ids)
    has_own_steps = any(entry.pipeline for entry in rounds)
    can_be_saved = old.wrapper is not None and not old.has_python and not has_python(old.steps["decoder"])
    if not can_be_saved or (new is old and not (has_own_steps and config)):
        return edit
    needs_same_cuts = has_own_steps or bool(_specials_to_list(old, new))
    only_appends = new.tokenizer is old.tokenizer or old.is_mirror
    if only_appends and not needs_same_cuts and class_builds_same_steps(old):
        return edit
    if not can_be_generic(old.wrapper):
        generic_choices = [False]
    elif has_own_steps:  # A named class builds its own normalizer and pre-tokenizer as it loads, and would drop ours.
        generic_choices = [True]
    else:
        generic_choices = [False, True]
    for generic in generic_choices:
        # A vocabulary that is replaced whole need not be copied, which for a large one takes seconds.
        shortcut = {id(old.backend): copy.deepcopy(new.backend)} if old_ids else {}
        twin = TokenizerView(copy.deepcopy(old.wrapper, shortcut))
        preview = twin if new is old else new.for_copy(old, twin)
        replace(edit, old=twin, new=preview, needs_generic_class=generic).commit(Undo())
        if loads_the_same(TokenizerView(twin.wrapper), config, same_cuts=needs_same_cuts and not old_ids):
            return replace(edit, needs_generic_class=generic)
    if old_ids and not loads_the_same(old, config, same_cuts=False):
        return edit  # It reloads with other ids even without the trim.
    raise ReloadMismatchError(
        f"Once saved, this {type(old.wrapper).__name__} would load with other ids, since AutoTokenizer rebuilds it "
        "for this kind of model. Leave out keep_marks, keep_whitespace, byte_fallback and any phrases in "
        "tokens, or use another model."
    )


class ReloadMismatchError(VocabExtenderError):
    """transformers cannot store this change to the tokenizer."""


def state_before(view: TokenizerView, number: int) -> str:
    """The tokenizer.json from before the extension that is `view.rounds[number]`."""
    if inserted := inserted_ids(view.rounds[number:]):
        return renumbered_json(view, shifted_ids(view.size - len(inserted), inserted))
    spec = json.loads(_saved(view.backend))
    first_id = [*view.first_ids, view.size][number]
    vocabulary, later = spec["model"], view.rounds[number:]
    if view.byte_level and view.family.greedy and not view.has_python:
        spec |= {name: json.loads(as_json(name, steps)) for name, steps in view.steps.items()}
    for entry in reversed(later):
        spec |= {name: json.loads(component) for name, component in entry.pipeline.items()}
    placeholders = {t.id: text for entry in later for t, text in zip(entry.tokens, entry.replaced, strict=False)}
    revived = {text for entry in later for text in entry.revived}
    added = (token for token in spec["added_tokens"] if token["id"] < first_id and token["content"] not in revived)
    spec["added_tokens"] = [token for token in added if token["id"] not in placeholders]
    if view.byte_level and vocabulary["type"] == "WordPiece" and "ByteLevel" not in json.dumps(spec["pre_tokenizer"]):
        old = ((token, index) for token, index in vocabulary["vocab"].items() if index < first_id)
        vocabulary["vocab"] = {t if t in view.added_ids else view.readable(t): index for t, index in old}
        vocabulary["max_input_chars_per_word"] //= MAX_UTF8_BYTES
    if isinstance(vocabulary["vocab"], list):
        pieces = enumerate(vocabulary["vocab"][:first_id])
        vocabulary["vocab"] = [(placeholders.get(index, piece), score) for index, (piece, score) in pieces]
    else:
        vocab = {placeholders.get(i, token): i for token, i in vocabulary["vocab"].items() if i < first_id}
        prefix, reached = vocabulary["continuing_subword_prefix"] or "", vocab.keys() - revived
        pairs = vocabulary.get("merges", ())
        vocabulary["vocab"] = vocab
        vocabulary["merges"] = [(a, b) for a, b in pairs if {a, b, a + b.removeprefix(prefix)} <= reached]
    return json.dumps(spec)


def save_without_python(view: TokenizerView, undo: Undo) -> None:
    """Let the Trainer save checkpoints of a tokenizer with Python components, by leaving those out."""
    if view.is_mirror or "save_pretrained" in vars(view.wrapper) or not any(map(has_python, view.steps.values())):
        return
    warn(
        "This tokenizer's Python components cannot be saved, so checkpoints leave them out. Attach them to "
        "tokenizer.backend_tokenizer again after loading."
    )
    wrap_method(view.wrapper, "save_pretrained", partial(_save, view.backend), undo)


def _save(backend: Tokenizer, save_pretrained: Callable[..., tuple[str, ...]], *args: Any, **kwargs: Any) -> object:
    with _without_python(backend):
        return save_pretrained(*args, **kwargs)


def _saved(backend: Tokenizer) -> bytes:
    with _without_python(backend):
        return state_of(backend)


def _restore(backend: Tokenizer, state: bytes) -> None:
    splits_special_tokens = backend.encode_special_tokens
    with _without_python(backend):
        set_state(backend, state)
    backend.encode_special_tokens = splits_special_tokens


@contextmanager
def _without_python(backend: Tokenizer) -> Iterator[None]:
    with Undo() as undo:
        for name in PARTS:
            if has_python(steps_of(getattr(backend, name))):
                undo.set(backend, name, None)
        yield
