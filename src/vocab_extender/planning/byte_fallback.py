"""Tokens for single bytes, in which any character without a token is then spelt.

Unigram and BPE have a setting for that. WordPiece has none, so its whole vocabulary is written in bytes, as GPT-2's is.
"""

from collections.abc import Mapping

from ..errors import VocabExtenderError
from ..tokenizer.byte_level import BYTE_SYMBOLS, UTF8_BYTES, bytes_to_symbols
from ..tokenizer.components import Pipeline, replacing
from ..tokenizer.family import Editor, byte_token
from ..tokenizer.view import TokenizerView
from ..tokenizer.wordpiece import cutting_step
from ..tokenizer.wordpiece_bytes import BYTE_LEVEL
from .repair import add_characters

RAREST_SHARE = 0.01


def rarest_lost(lost: Mapping[str, int], min_count: int) -> set[str]:
    """The lost characters that get no token. Byte rows learn only if some train text is spelt in them."""
    counts = {character: count for character, count in lost.items() if not character.isascii()}
    limit = max(min_count - 1, 1)
    lowest = min(counts.values(), default=0)
    if lowest <= RAREST_SHARE * sum(counts.values()):
        limit = max(limit, lowest)
    return {character for character, count in counts.items() if count <= limit}


def add_bytes(view: TokenizerView, editor: Editor, pipeline: Pipeline) -> Pipeline:
    """Add the tokens, and return the steps that go with them. Nothing can be added after this."""
    if view.byte_level:
        for symbol in bytes_to_symbols(bytes(UTF8_BYTES)):
            for form in view.family.forms(symbol):
                editor.add(form, 0)
        return pipeline
    editor.byte_fallback = True
    if view.family.greedy:
        return _in_bytes(view, editor, pipeline)
    if editor.chooses_best_split:  # Or the text `<0x41>` would be taken for that byte.
        add_characters(view, editor, dict.fromkeys("<x>0123456789ABCDEF", 0))
    for byte in range(256):
        editor.add(byte_token(byte), 0)
    others = [step for step in pipeline["decoder"] if step["type"] != "ByteFallback"]
    return pipeline | {"decoder": [{"type": "ByteFallback"}, *others]}


def _in_bytes(view: TokenizerView, editor: Editor, pipeline: Pipeline) -> Pipeline:
    for text in (*view.added_ids, *(token.text for token in editor.added)):
        if not text.isascii() and set(text) <= set(BYTE_SYMBOLS):
            raise VocabExtenderError(
                f"With byte_fallback, the added token {text!r} would be decoded as bytes. Load the tokenizer without "
                "it. A single word can be named in tokens= instead."
            )
    for byte in UTF8_BYTES:
        name = chr(byte) if 0x20 < byte < 0x7F else byte_token(byte)
        for form in view.family.forms(name):
            old = form.replace(name, chr(byte))
            if byte > 0x7F or old not in editor.old or old in view.added_ids:
                editor.add(form, 0)
    # The space that WordPiece puts before a word must be in bytes too, unless the word is an added token that is not.
    decoding = [replacing(r"\A (?=[!-Ń]*\z)", "Ġ"), BYTE_LEVEL]
    decoder = pipeline["decoder"] or [{"type": "WordPiece", "prefix": view.family.prefix, "cleanup": False}]
    fusing = decoder.index({"type": "Fuse"}) if {"type": "Fuse"} in decoder else len(decoder)
    cut = cutting_step(view.family.max_word_length)
    return pipeline | {
        "pre_tokenizer": [*(step for step in pipeline["pre_tokenizer"] if step != cut), cut, BYTE_LEVEL],
        "decoder": [*decoder[:fusing], *decoding, *decoder[fusing:]],
    }
