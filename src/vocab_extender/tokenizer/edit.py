"""Changing the user's own tokenizer: for good, or for the length of a block."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from .._compat import add_special_tokens, set_state, state_of, wrap_method
from ..errors import warn
from ..record import KEY, Round, tokenizer_record, tokens_of
from ..undo import Undo
from .components import has_python, steps_of
from .family import RESERVED
from .saving import keep_files_in_step, needs_generic_class
from .view import TokenizerView


@dataclass(frozen=True)
class TokenizerEdit:
    """Makes the tokenizer behind `old` what `new` previews. `rounds` is then its whole record."""

    old: TokenizerView
    new: TokenizerView
    rounds: tuple[Round, ...]
    generic: bool = False
    """Whether its own class would load it with other ids."""

    def __bool__(self) -> bool:
        return self.new is not self.old

    def commit(self, undo: Undo) -> None:
        backend, wrapper = self.old.backend, self.old.wrapper
        if wrapper is not None and self.rounds and not self.old.is_mirror:
            keep_files_in_step(wrapper, undo, generic=self.generic)
        if not self:
            return
        if self.old.is_mirror:
            undo.remember(wrapper)
            vars(wrapper).update(vars(self.new.wrapper))
        else:
            self._change_backend(backend, undo)
        if wrapper is not None:
            if special := [
                token.content for token in self.new.extra if token.special and not token.content.startswith(RESERVED)
            ]:
                add_special_tokens(wrapper, special, undo)
            undo.set(wrapper, "init_kwargs", wrapper.init_kwargs | {KEY: tokenizer_record(self.rounds)})

    def _change_backend(self, backend: Tokenizer, undo: Undo) -> None:
        undo.callback(setattr, backend, "model", backend.model)
        if self.new.extra:  # Added tokens cannot be removed, so the way back is the whole saved state.
            undo.callback(_restore, backend, _saved(backend))
        backend.model = self.new.family.original
        for name, component in self.new.pipeline.items():
            undo.set(backend, name, component)
        backend.add_tokens(list(self.new.extra))

    def checked(self, config: object) -> "TokenizerEdit":
        """This edit, once it is known that the tokenizer will load with the same ids beside a model with `config`."""
        reshaped = any(entry.pipeline for entry in self.rounds)
        if (
            self.old.wrapper is None
            or self.old.has_python
            or has_python(self.old.decoder_steps)
            or not (self or (reshaped and config))
        ):
            return self
        spelt = [self.new.surface(token.text) or "" for entry in self.rounds for token in entry.tokens[:200]]
        texts = [f"a {text} ({text}) a{text}" for text in spelt]
        with self.on_trial():
            only_vocabulary = not (reshaped or any(token.special for token in self.new.extra))
            return replace(
                self,
                generic=needs_generic_class(
                    self.new, config, texts, tokens_of(self.rounds), only_vocabulary=only_vocabulary
                ),
            )

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Extend the tokenizer for one block. The user's functions call their own object, so a copy would not do."""
        with Undo() as undo, keeping_settings(self.old.backend):
            self.commit(undo)
            yield


@contextmanager
def keeping_settings(backend: Tokenizer) -> Iterator[None]:
    """Calling a `transformers` tokenizer leaves its truncation and padding on. This puts them back."""
    truncation, padding = backend.truncation, backend.padding
    try:
        yield
    finally:
        backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
        backend.enable_padding(**padding) if padding else backend.no_padding()


@contextmanager
def rewound(view: TokenizerView, first_id: int) -> Iterator[None]:
    """Inside the block, the tokenizer is as it was before the extension that began at `first_id`."""
    backend = view.backend
    state = _saved(backend)
    spec = json.loads(state)
    for entry in reversed([entry for entry in view.rounds if entry.tokens and entry.tokens[0].id >= first_id]):
        spec |= {name: json.loads(component) for name, component in entry.pipeline.items()}
    vocabulary = spec["model"]
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < first_id]
    if isinstance(vocabulary["vocab"], list):
        vocabulary["vocab"] = vocabulary["vocab"][:first_id]
    else:
        vocabulary["vocab"] = vocab = {token: index for token, index in vocabulary["vocab"].items() if index < first_id}
        prefix = vocabulary["continuing_subword_prefix"] or ""
        pairs = vocabulary.get("merges", ())
        vocabulary["merges"] = [(a, b) for a, b in pairs if {a, b, a + b.removeprefix(prefix)} <= vocab.keys()]
    with Undo() as undo:
        undo.callback(setattr, backend, "model", backend.model)
        undo.callback(_restore, backend, state)
        _restore(backend, json.dumps(spec).encode())
        yield


def save_without_python(view: TokenizerView, undo: Undo) -> None:
    """Let the Trainer save checkpoints of a tokenizer with Python components, by leaving those out."""
    if (
        view.is_mirror
        or not (view.has_python or has_python(view.decoder_steps))
        or "save_pretrained" in vars(view.wrapper)
    ):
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
        for name in "normalizer", "pre_tokenizer", "decoder":
            if has_python(steps_of(getattr(backend, name))):
                undo.set(backend, name, None)
        yield
