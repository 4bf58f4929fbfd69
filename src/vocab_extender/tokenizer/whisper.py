"""Whisper, which tells a token's kind by its place: text, the end, the start, languages, tasks, then timestamps."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import regex
from tokenizers import processors

from .._utils.compat import wrap_method
from .._utils.undo import Undo

if TYPE_CHECKING:
    from .view import TokenizerView

END, START, TRANSLATE, TRANSCRIBE = "<|endoftext|>", "<|startoftranscript|>", "<|translate|>", "<|transcribe|>"
NO_TIMES = "<|notimestamps|>"
LANGUAGE = regex.compile(r"<\|(?!(?:pad|sep|cls|bos|eos|eot|unk|end|sil|spk)\|)([a-z]{2,3}(?:[-_][a-z]{2,4})?)\|>")
"""An ISO code, with or without a region, that is no usual name of a marker."""


def is_whisper(view: "TokenizerView") -> bool:
    """Other speech models have the same tokens, but not in this order."""
    ids = view.added_ids
    return {END, START, TRANSLATE, TRANSCRIBE, NO_TIMES} <= ids.keys() and ids[START] == ids[END] + 1


def listed_languages() -> list[str]:
    """transformers finds a language's id by its place in this list."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES  # An audit need not wait for transformers.

    return list(LANGUAGES)


def follow_languages(wrapper: Any, undo: Undo) -> None:
    """Let `set_prefix_tokens` take the new languages that transformers does not list, and rebuild the prefix."""
    if not hasattr(wrapper, "set_prefix_tokens"):
        return
    if "set_prefix_tokens" not in vars(wrapper) and _unlisted_languages(wrapper):
        wrap_method(wrapper, "set_prefix_tokens", partial(_set_prefix_tokens, wrapper), undo)
        wrap_method(wrapper, "get_decoder_prompt_ids", partial(_prompt_ids, wrapper), undo)
    if wrapper.language:  # It may have been set before it had a token.
        undo.callback(setattr, wrapper.backend_tokenizer, "post_processor", wrapper.backend_tokenizer.post_processor)
        wrapper.set_prefix_tokens()


def _unlisted_languages(wrapper: Any) -> list[str]:
    start, translate = wrapper.convert_tokens_to_ids([START, TRANSLATE])
    listed = {f"<|{code}|>" for code in listed_languages()}
    return [token for token in wrapper.convert_ids_to_tokens(range(start + 1, translate)) if token not in listed]


def _prompt_ids(wrapper: Any, stock: Callable[..., object], *args: Any, **kwargs: Any) -> list[tuple[int, int]]:
    stock(*args, **kwargs)  # It sets the prefix.
    return list(enumerate(wrapper.encode("")[1:-1], 1))


def _set_prefix_tokens(
    wrapper: Any, stock: Callable[..., None], language: str | None = None, *args: Any, **kwargs: Any
) -> None:
    backend, unlisted = wrapper.backend_tokenizer, _unlisted_languages(wrapper)
    wanted = [f"<|{language.strip('<|>').lower()}|>"] if language else wrapper.convert_ids_to_tokens(wrapper.encode(""))
    if (token := next((token for token in wanted if token in unlisted), None)) is None:
        stock(language, *args, **kwargs)
        return
    wrapper.language = None  # Any code that transformers does not list is an error there, also while it loads.
    stock(None, *args, **kwargs)
    prefix = [START, token, *wrapper.convert_ids_to_tokens(wrapper.prefix_tokens[1:])]
    backend.post_processor = processors.TemplateProcessing(
        single=[*prefix, "$A", END],
        pair=[*prefix, "$A", "$B:1", f"{END}:1"],
        special_tokens=[(text, backend.token_to_id(text)) for text in (*prefix, END)],
    )
