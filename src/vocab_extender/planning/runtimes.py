"""The sentences that name the runtimes that cannot serve a change."""

from collections.abc import Iterator

from .._utils.messages import message
from ..auditing.erasure import erases_layout
from ..tokenizer.view import TokenizerView
from ..tokenizer.wordpiece_bytes import stored_components
from .phrases import metaspace_and_pattern


def runtime_warnings(old: TokenizerView, new: TokenizerView) -> Iterator[str]:
    kind = type(old.wrapper)
    class_name = kind.__name__ if kind.__module__.startswith("transformers.models") else "a named tokenizer class"
    own_class = f"{class_name} in transformers 5"
    steps = new.steps["pre_tokenizer"]
    spells_first = bool(stored_components(new.steps, new.added))
    if (new.byte_level and not old.byte_level) or spells_first != old.spells_first:
        other = "transformers.js" if spells_first else "tokenizers 1.0"
        yield _sentence("byte_fallback=True", own_class, other, "llama.cpp")
    elif new.family.byte_fallback and not old.family.byte_fallback:
        yield _sentence("byte_fallback=True", own_class, "SentencePiece", "llama.cpp", "transformers.js")
    elif new.cuts_long_words and not old.cuts_long_words:
        yield _sentence("long phrases cut into parts", own_class, "llama.cpp")
    elif old.byte_level and steps != old.steps["pre_tokenizer"]:
        yield _sentence("keep_marks=True", own_class, "llama.cpp")
    if any(token.single_word for token in new.extra):
        yield _sentence("names that match only whole words", "slow tokenizer classes", "transformers.js", "llama.cpp")
    if steps != old.steps["pre_tokenizer"] and metaspace_and_pattern(steps):
        keeps_layout = erases_layout(old) and not erases_layout(new) and not new.symbols
        yield _sentence("kept white space" if keeps_layout else "its phrases", own_class, "SentencePiece", "llama.cpp")


def _sentence(change: str, *runtimes: str) -> str:
    text = f"With {change}, these cannot serve the tokenizer: {{runtimes}}. Load it with AutoTokenizer."
    return message(text, runtimes=", ".join(runtimes))
