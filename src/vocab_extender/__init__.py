"""Find the text that a tokenizer destroys, and give it tokens."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import VocabExtenderError
from .report.results import Example, Extension, Finding, Fragmentation, NewToken, Report, Skipped

if TYPE_CHECKING:
    from .api import audit, extend, extend_and_tokenize
    from .integrations.callback import VocabExtender

__all__ = [
    "Example",
    "Extension",
    "Finding",
    "Fragmentation",
    "NewToken",
    "Report",
    "Skipped",
    "VocabExtender",
    "VocabExtenderError",
    "audit",
    "extend",
    "extend_and_tokenize",
]


def __getattr__(name: str) -> Any:
    # torch and datasets take seconds to import, so what needs them loads on first use.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".integrations.callback" if name == "VocabExtender" else ".api"
    return getattr(import_module(module, __name__), name)


def __dir__() -> list[str]:
    return __all__
