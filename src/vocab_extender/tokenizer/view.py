"""One view of any tokenizer, which never changes it."""

import hashlib
import json
from codecs import charmap_decode
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer, models

from ..errors import VocabExtenderError
from .bpe import BpeFamily
from .components import has_python, steps_of, unwrap
from .family import Family, byte_tokens
from .unigram import UnigramFamily
from .wordpiece import WordPieceFamily

FAMILIES = {models.WordPiece: WordPieceFamily, models.Unigram: UnigramFamily, models.BPE: BpeFamily}
CHUNK_CHARACTERS = 250_000  # An encoding takes about a hundred times the memory of its text.

# Byte-level models spell a printable byte as itself, and each other byte as a character from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_SYMBOLS = "".join(chr(byte if byte in _PRINTABLE else 0x100 + _OTHERS.index(byte)) for byte in range(256))
_BYTES = np.array([_SYMBOLS.index(c) if c in _SYMBOLS else ord("?") for c in map(chr, range(0x145))], np.uint8)
_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


def bytes_to_symbols(data: bytes) -> str:
    return charmap_decode(data, "strict", _SYMBOLS)[0]


def symbols_to_bytes(symbols: str) -> bytes:
    return _BYTES.take(np.frombuffer(symbols.encode("utf-32-le"), np.uint32), mode="clip").tobytes()


class TokenizerView:
    """A tokenizer with truncation, padding and dropout off. `model` and `extra` preview a change to it."""

    def __init__(self, tokenizer: Any, model: models.Model | None = None, extra: Sequence[AddedToken] = ()) -> None:
        self.tokenizer = tokenizer
        self.wrapper, self.backend = unwrap(tokenizer)
        model = self.backend.model if model is None else model
        if type(model) not in FAMILIES:
            raise VocabExtenderError(
                f"The tokenizer's model is {type(model).__name__}, which has no subword pieces to build on. "
                "Use a WordPiece, Unigram or BPE tokenizer."
            )
        self.family: Family = FAMILIES[type(model)](model)
        self.extra = tuple(extra)
        self.size: int = self.backend.get_vocab_size()
        """The size of the user's tokenizer when this view was made."""
        added = sorted(self.backend.get_added_tokens_decoder().items())
        self.added_ids = {token.content: index for index, token in added}
        self.added: list[AddedToken] = [*(token for _, token in added), *extra]
        self.normalizer_steps = steps_of(self.backend.normalizer)
        self.pre_tokenizer_steps = steps_of(self.backend.pre_tokenizer)
        steps = self.normalizer_steps + self.pre_tokenizer_steps
        self.has_python = has_python(steps)
        self.byte_level = any(step["type"] == "ByteLevel" for step in steps)
        kinds = [(step["type"], step.get("use_regex")) for step in self.pre_tokenizer_steps]
        self.splits_like_gpt2 = kinds == [("ByteLevel", True)] and not self.normalizer_steps
        """Whether GPT-2's fixed pattern is all that happens to the text before the model sees it."""
        spaces = [step["replacement"] for step in steps if step["type"] == "Metaspace"]
        spaces += [step["content"] for step in steps if step.get("pattern") == {"String": " "} and "content" in step]
        self.space_marker: str = spaces[0] if spaces and len(spaces[0]) == 1 else ""
        """The character that stands for a space, such as `▁`."""

    @cached_property
    def encoder(self) -> Tokenizer:
        return self._around(self.family.model)

    @cached_property
    def splitter(self) -> Tokenizer:
        """Encodes each pre-token as one token with id 0, and each added token with another id.

        Unigram fuses unknown characters and keeps their text, so one that knows nothing hands back
        exactly what the real model would be given.
        """
        return self._around(models.Unigram([("\U0010ffff", 0.0)], 0, False))

    @cached_property
    def lossless(self) -> bool:
        """Whether every byte has a token, so that no text can be lost."""
        family = self.family
        if family.max_word_length is not None:
            return False
        if family.byte_fallback:
            return all(family.has(f"<0x{byte:02X}>") for byte in _UTF8_BYTES)
        return (
            self.byte_level
            and not self.space_marker
            and not has_python(self.pre_tokenizer_steps)
            and all(family.never_loses(_SYMBOLS[byte]) for byte in _UTF8_BYTES)
        )

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.family.original.__getstate__())
        settings = [[token.content for token in self.added], self.normalizer_steps, self.pre_tokenizer_steps]
        digest.update(json.dumps(settings).encode())
        return digest.hexdigest()[:16]

    def pre_tokens(self, texts: Iterable[str]) -> Iterator[list[str]]:
        """For each text, what the model is given: its pre-tokens, without the added tokens."""
        for encoding in self.encode(self.splitter, texts):
            ids = encoding.ids
            yield ([t for t, i in zip(encoding.tokens, ids, strict=True) if not i] if any(ids) else encoding.tokens)

    def words(self, text: str) -> list[str]:
        return next(self.pre_tokens([text]))

    def encode(self, tokenizer: Tokenizer, texts: Iterable[str], *, ids_only: bool = False) -> Iterator[Encoding]:
        """Run `encoder` or `splitter` over any amount of text in bounded memory."""
        if self.has_python:
            # Threads would only queue for the interpreter, and the user's code may not expect them.
            yield from (self._encode_with_python(tokenizer, text) for text in texts)
            return
        encode = tokenizer.encode_batch_fast if ids_only else tokenizer.encode_batch
        chunk: list[str] = []
        size = 0
        for text in texts:
            chunk.append(text)
            size += len(text) + 8
            if size >= CHUNK_CHARACTERS:
                yield from encode(chunk, add_special_tokens=False)
                chunk, size = [], 0
        yield from encode(chunk, add_special_tokens=False)

    def readable(self, symbols: str) -> str:
        """The text that the vocabulary's spelling stands for, with real spaces."""
        if self.byte_level:
            symbols = symbols_to_bytes(symbols).decode(errors="replace")
        return symbols.replace(self.space_marker, " ") if self.space_marker else symbols

    def spell(self, text: str) -> str:
        """The reverse of `readable`."""
        text = text.replace(" ", self.space_marker) if self.space_marker else text
        return bytes_to_symbols(text.encode()) if self.byte_level else text

    def fallback_tokens(self, symbol: str) -> list[str]:
        """The byte tokens that spell a symbol without a piece, if the model has them."""
        return byte_tokens(symbol) if self.family.falls_back(symbol) else []

    def _around(self, model: models.Model) -> Tokenizer:
        # Sharing the components is the one way to copy a tokenizer that has Python ones.
        tokenizer = Tokenizer(model)
        for name in "normalizer", "pre_tokenizer", "decoder":
            setattr(tokenizer, name, getattr(self.backend, name))
        tokenizer.add_tokens(self.added)
        tokenizer.encode_special_tokens = self.backend.encode_special_tokens
        return tokenizer

    @staticmethod
    def _encode_with_python(tokenizer: Tokenizer, text: str) -> Encoding:
        try:
            return tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:
            raise VocabExtenderError(
                f"The tokenizer's Python normalizer or pre-tokenizer failed on {text[:60]!r}: {error}. "
                "Make it accept that text."
            ) from error
