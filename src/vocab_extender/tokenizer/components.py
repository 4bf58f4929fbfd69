"""Finding a tokenizer's parts, whatever wraps them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.implementations import BaseTokenizer

from .._utils.compat import backend_of, set_state, state_of
from ..errors import VocabExtenderError
from ..options import AnyTokenizer

PYTHON = "Python"
"""The `type` of a step that is written in Python."""

PARTS = ("normalizer", "pre_tokenizer", "decoder")
ADDED_FLAGS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"

Step = dict[str, Any]
Pipeline = dict[str, list[Step]]
"""The steps of each of the `PARTS`."""


def splitting(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def replacing(pattern: str, content: str) -> Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def replacing_literal(text: str, content: str) -> Step:
    return {"type": "Replace", "pattern": {"String": text}, "content": content}


def regex_of(step: Step) -> str:
    return step.get("pattern", {}).get("Regex", "")


PREFIX_SPACE: Step = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
COMPOSING: list[Step] = [  # `tokenizers` crashes after an empty match at the very start, hence the `(?<=.)`.
    replacing("(?<=.)(?=[\u1161-\u11c2\\p{Mc}])", "\u034f"),
    {"type": "NFC"},
    replacing("\u034f", ""),
]
"""Puts accents back onto their letters. A joiner keeps Hangul and spacing marks apart, as the old tokens have them."""


def unwrap(tokenizer: AnyTokenizer) -> tuple[Any, Tokenizer | None]:
    """The `transformers` tokenizer, or None for a bare one, and the `tokenizers` backend if it has one."""
    if isinstance(tokenizer, Tokenizer):
        return None, tokenizer
    if isinstance(tokenizer, BaseTokenizer):
        return None, backend_of(tokenizer)
    is_tokenizer = hasattr(type(tokenizer), "get_vocab")
    wrapper = tokenizer if is_tokenizer else getattr(tokenizer, "tokenizer", None)  # A processor holds one.
    if not hasattr(wrapper, "convert_tokens_to_ids"):
        raise VocabExtenderError(
            f"The tokenizer is a {type(tokenizer).__name__}. Pass what AutoTokenizer.from_pretrained(name) returns, "
            "a whole processor, or a tokenizers.Tokenizer."
        )
    backend = getattr(wrapper, "backend_tokenizer", None)
    return wrapper, backend if isinstance(backend, Tokenizer) else None


@contextmanager
def keeping_settings(backend: Tokenizer) -> Iterator[None]:
    """Calling a `transformers` tokenizer leaves its truncation and padding on. This puts them back."""
    truncation, padding = backend.truncation, backend.padding
    try:
        yield
    finally:
        if truncation:
            backend.enable_truncation(**truncation)
        else:
            backend.no_truncation()
        if padding:
            backend.enable_padding(**padding)
        else:
            backend.no_padding()


def as_json(name: str, steps: list[Step]) -> str:
    """These steps as a `normalizer`, a `pre_tokenizer` or a `decoder`."""
    return json.dumps({"type": "Sequence", f"{name.replace('_', '')}s": steps})


def from_json(name: str, state: str) -> Any:
    component = {"normalizer": normalizers, "pre_tokenizer": pre_tokenizers, "decoder": decoders}[name].Sequence([])
    set_state(component, state.encode())
    return component


def normalizer_of(steps: list[Step]) -> Callable[[str], str]:
    return from_json("normalizer", as_json("normalizer", steps)).normalize_str


def steps_of(component: Any) -> list[Step]:
    """A normalizer, pre-tokenizer or decoder as a flat list of its steps' settings."""
    if component is None:
        return []
    try:
        return _flatten(json.loads(state_of(component)))
    except Exception:  # `tokenizers` raises a bare Exception for a Python component.
        if hasattr(component, "__getitem__"):
            return [step for part in component for step in steps_of(part)]
        return [{"type": PYTHON}]


def has_python(steps: list[Step]) -> bool:
    return any(step["type"] == PYTHON for step in steps)


def _flatten(step: Step) -> list[Step]:
    if step["type"] != "Sequence":
        return [step]
    (parts,) = (value for value in step.values() if isinstance(value, list))
    return [inner for part in parts for inner in _flatten(part)]
