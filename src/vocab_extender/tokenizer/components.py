"""Finding a tokenizer's parts, whatever wraps them."""

import json
from typing import Any

from tokenizers import Tokenizer
from tokenizers.implementations import BaseTokenizer

from .._compat import backend_of, state_of
from ..config import AnyTokenizer
from ..errors import VocabExtenderError

PYTHON = "Python"
"""The `type` of a step that is written in Python."""

Step = dict[str, Any]


def unwrap(tokenizer: AnyTokenizer) -> tuple[Any, Tokenizer]:
    """The `transformers` tokenizer, or None for a bare one, and the `tokenizers` backend."""
    if isinstance(tokenizer, Tokenizer):
        return None, tokenizer
    if isinstance(tokenizer, BaseTokenizer):
        return None, backend_of(tokenizer)
    wrapper = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    backend = getattr(wrapper, "backend_tokenizer", None)
    if not isinstance(backend, Tokenizer):
        raise VocabExtenderError(
            f"The tokenizer is a {type(tokenizer).__name__}, which has no `tokenizers` backend. Pass what "
            "AutoTokenizer.from_pretrained(name) returns for a model that ships a tokenizer.json, or a "
            "tokenizers.Tokenizer."
        )
    return wrapper, backend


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
