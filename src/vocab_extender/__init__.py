"""Find the text that a tokenizer destroys, and give it tokens."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from . import results
from ._utils import messages
from .errors import VocabExtenderError, VocabExtenderWarning
from .results import Example, Extension, Finding, Fragmentation, NewToken, Report, Skipped, Trimming

if TYPE_CHECKING:
    from .api import Plan, extend, extend_and_tokenize, propose, trim
    from .audit_api import audit
    from .trainer.callback import VocabExtender

__all__ = [
    "Example",
    "Extension",
    "Finding",
    "Fragmentation",
    "NewToken",
    "Plan",
    "Report",
    "Skipped",
    "Trimming",
    "VocabExtender",
    "VocabExtenderError",
    "VocabExtenderWarning",
    "audit",
    "extend",
    "extend_and_tokenize",
    "propose",
    "trim",
]
__version__: str

# Results that release 0.1.0 pickled name these modules.
sys.modules[f"{__name__}.report.results"] = results
sys.modules[f"{__name__}.messages"] = messages


def __getattr__(name: str) -> object:
    # torch and datasets take seconds to import, so what needs them loads on first use.
    if name == "__version__":
        return import_module("importlib.metadata").version("vocab-extender")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"VocabExtender": ".trainer.callback", "audit": ".audit_api"}.get(name, ".api")
    return getattr(import_module(module, __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
