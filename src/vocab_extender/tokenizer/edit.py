"""Putting a checked vocabulary into the user's tokenizer, and taking it out again after an error."""

import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tokenizers import Tokenizer

from ..record import KEY, Round, as_json
from .components import has_python, steps_of
from .view import TokenizerView


@contextmanager
def swapped(new: TokenizerView, rounds: tuple[Round, ...]) -> Iterator[None]:
    """Make the tokenizer behind `new` what `new` previews. The change stays unless the block raises."""
    backend = new.backend
    with ExitStack() as undo:
        undo.callback(setattr, backend, "model", backend.model)
        if new.extra:
            # Added tokens cannot be removed, so the way back is the whole saved state.
            with _without_python(backend):
                undo.callback(_restore, backend, backend.__getstate__())
        backend.model = new.family.original
        backend.add_tokens(list(new.extra))
        if new.wrapper is not None:
            undo.callback(setattr, new.wrapper, "init_kwargs", new.wrapper.init_kwargs)
            new.wrapper.init_kwargs = new.wrapper.init_kwargs | {KEY: as_json(rounds)}
        yield
        undo.pop_all()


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
def rewound(backend: Tokenizer, first_id: int) -> Iterator[None]:
    """Inside the block, the tokenizer is as it was before the extension that began at `first_id`."""
    with _without_python(backend):
        state = backend.__getstate__()
    spec = json.loads(state)
    model = spec["model"]
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < first_id]
    if isinstance(model["vocab"], list):
        model["vocab"] = model["vocab"][:first_id]
    else:
        model["vocab"] = vocab = {token: index for token, index in model["vocab"].items() if index < first_id}
        prefix = model["continuing_subword_prefix"] or ""
        pairs = model.get("merges", ())
        model["merges"] = [(a, b) for a, b in pairs if {a, b, a + b.removeprefix(prefix)} <= vocab.keys()]
    _restore(backend, json.dumps(spec).encode())
    try:
        yield
    finally:
        _restore(backend, state)


def save_without_python(view: TokenizerView) -> None:
    """Let the Trainer save checkpoints of a tokenizer with Python components, by leaving those out."""
    if not (view.has_python or has_python(steps_of(view.backend.decoder))) or "save_pretrained" in vars(view.wrapper):
        return
    warnings.warn(
        "This tokenizer's Python components cannot be saved, so checkpoints leave them out. Attach them to "
        "tokenizer.backend_tokenizer again after loading.",
        stacklevel=2,
    )
    view.wrapper.save_pretrained = _without_python(view.backend)(view.wrapper.save_pretrained)


def _restore(backend: Tokenizer, state: bytes) -> None:
    splits_special_tokens = backend.encode_special_tokens
    with _without_python(backend):
        backend.__setstate__(state)
    backend.encode_special_tokens = splits_special_tokens


@contextmanager
def _without_python(backend: Tokenizer) -> Iterator[None]:
    components = {name: getattr(backend, name) for name in ("normalizer", "pre_tokenizer", "decoder")}
    with ExitStack() as attach:
        for name, component in components.items():
            if has_python(steps_of(component)):
                setattr(backend, name, None)
                attach.callback(setattr, backend, name, component)
        yield
