"""One view of any tokenizer, which never changes it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, models

from .._utils.compat import state_of
from ..errors import VocabExtenderError
from ..options import AnyTokenizer
from ..results import NewToken
from .bpe import BpeFamily
from .byte_level import UTF8_BYTES, bytes_to_symbols, symbols_to_bytes
from .character_map import symbols_in
from .components import PARTS, from_json, has_python, keeping_settings, steps_of, unwrap
from .family import BYTE_TOKEN, Family, VocabularyEdit, byte_token, byte_tokens
from .python_mirror import ListFamily, added_tokens_of, mirror_of
from .python_tokenizers import Storage, extended_copy, storage_of
from .record import KEY, Round, Trim, first_ids, read_excluded, read_rounds, read_trim, shifted_ids, tokens_of
from .renumbering import renumbered_json
from .unigram import UnigramFamily
from .wordpiece import MAX_UTF8_BYTES, WordPieceFamily, cutting_step
from .wordpiece_bytes import planned_components

FAMILIES: dict[type, Callable[..., Family]] = {
    models.WordPiece: WordPieceFamily,
    models.Unigram: UnigramFamily,
    models.BPE: BpeFamily,
}
PROBE = "Aa Éé ﬁ½ 1234 我哋，a-b  \tc\n"  # Case, marks, digits, Han, punctuation and white space.
CHUNK_CHARACTERS = 250_000  # An encoding takes about a hundred times the memory of its text.


class TokenizerView:
    """A tokenizer with truncation, padding and dropout off. The other arguments preview a change to it."""

    def __init__(
        self,
        tokenizer: AnyTokenizer,
        vocabulary: models.Model | None = None,
        extra: Sequence[AddedToken] = (),
        pipeline: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.model_writes = True
        """False if it is known to serve a model that only reads text."""
        self.wrapper, backend = unwrap(tokenizer)
        self.is_mirror = backend is None
        """Whether `backend` only stands in for a tokenizer that is written in Python."""
        self.backend: Tokenizer = mirror_of(self.wrapper) if backend is None else backend
        self.pipeline = pipeline or {}
        components = {name: getattr(self.backend, name) for name in PARTS}
        planned = planned_components({name: steps_of(part) for name, part in components.items()})
        self.spells_first = bool(planned)
        """Whether the user's tokenizer has the stored form of `wordpiece_bytes.py`."""
        components |= {**planned, **self.pipeline}
        self.normalizer, self.pre_tokenizer, self.decoder = (components[name] for name in PARTS)
        vocabulary = self.backend.model if vocabulary is None else vocabulary
        if type(vocabulary) not in FAMILIES and not self.is_mirror:
            raise VocabExtenderError(
                f"The tokenizer's model is {type(vocabulary).__name__}, which has no subword pieces to build on. "
                "Use a WordPiece, Unigram or BPE tokenizer."
            )
        self.family: Family = FAMILIES.get(type(vocabulary), ListFamily)(vocabulary)
        self._last_preview: tuple[VocabularyEdit | str, TokenizerView] | None = None
        self.extra = tuple(extra)
        self.size: int = self.backend.get_vocab_size()
        """The size of the user's tokenizer when this view was made."""
        by_id = added_tokens_of(self.wrapper) if self.is_mirror else self.backend.get_added_tokens_decoder()
        added = sorted(by_id.items())
        self.added_ids = {token.content: index for index, token in added}
        self.added: list[AddedToken] = list({t.content: t for t in (*(token for _, token in added), *extra)}.values())
        self._added_texts = {token.content for token in self.added}
        self.steps = {name: steps_of(getattr(self, name)) for name in PARTS}
        steps = self.steps["normalizer"] + self.steps["pre_tokenizer"]
        self.has_python = has_python(steps)
        self.byte_level = any(step["type"] == "ByteLevel" for step in steps)
        kinds = [(step["type"], step.get("use_regex")) for step in self.steps["pre_tokenizer"]]
        self.splits_like_gpt2 = kinds == [("ByteLevel", True)] and not self.steps["normalizer"]
        """Whether GPT-2's fixed pattern is all that happens to the text before the model sees it."""
        spaces = [step["replacement"] for step in steps if step["type"] == "Metaspace" and step["replacement"] != " "]
        spaces += [step["content"] for step in steps if step.get("pattern") == {"String": " "} and "content" in step]
        if self.is_mirror and self.family.has("▁"):
            spaces.append("▁")
        self.space_marker: str = spaces[0] if spaces and len(spaces[0]) == 1 else ""
        """The character that stands for a space, such as `▁`."""
        self.symbols = symbols_in(self.steps["decoder"])
        """The other characters that the vocabulary spells in its own way, such as `␤` for a line break."""
        self._to_symbols = str.maketrans(self.symbols)
        self._from_symbols = str.maketrans({symbol: text for text, symbol in self.symbols.items()})
        cut = cutting_step(self.family.max_word_length)
        self.word_steps = [step for step in self.steps["pre_tokenizer"] if step != cut]
        """The pre-tokenizer's steps, without the one that cuts words over WordPiece's limit."""
        self.cuts_long_words = self.word_steps != self.steps["pre_tokenizer"]

    @cached_property
    def encoder(self) -> Tokenizer:
        return self._tokenizer_with(self.family.vocabulary)

    @cached_property
    def splitter(self) -> Tokenizer:
        """Encodes each pre-token as one token with id 0, and each added token with another id.

        Unigram fuses unknown characters and keeps their text, so one that knows nothing hands back
        exactly what the real vocabulary would be given.
        """
        return self._tokenizer_with(models.Unigram([("\U0010ffff", 0.0)], 0, False))

    @cached_property
    def lossless(self) -> bool:
        """Whether every byte has a token, so that no text can be lost."""
        family = self.family
        cut = cutting_step(family.max_word_length // MAX_UTF8_BYTES)
        if family.max_word_length and cut not in self.steps["pre_tokenizer"]:
            return False
        if family.byte_fallback:
            return all(family.has(byte_token(byte)) for byte in UTF8_BYTES)
        return (
            self.byte_level
            and not self.space_marker
            and not has_python(self.steps["pre_tokenizer"])
            and all(map(family.never_loses, bytes_to_symbols(bytes(UTF8_BYTES))))
        )

    @cached_property
    def storage(self) -> Storage:
        """How a tokenizer in Python can store new tokens. Finding that out takes saving and loading it."""
        return storage_of(self.wrapper)

    @cached_property
    def fingerprint(self) -> str:
        """A cache key, which changes with anything that could change the ids."""
        digest = hashlib.sha256(state_of(self.family.original))
        settings = [[token.content for token in self.added], self.steps["normalizer"], self.steps["pre_tokenizer"]]
        digest.update(json.dumps(settings).encode())
        return digest.hexdigest()[:16]

    @cached_property
    def rounds(self) -> tuple[Round, ...]:
        """The tokenizer's past extensions."""
        rounds = () if self.wrapper is None else read_rounds(self.wrapper.init_kwargs)
        # `train_new_from_iterator` hands the record on to a vocabulary that it does not describe.
        return rounds if all(self.id_of(token) == token.id for token in tokens_of(rounds)) else ()

    @property
    def first_ids(self) -> list[int]:
        return first_ids(self.rounds, self.size)

    def id_of(self, token: NewToken) -> int | None:
        """The token's id, even if `byte_fallback` has rewritten the vocabulary in bytes since it was added."""
        if self.byte_level and self.backend.id_to_token(token.id) == self.spell(token.text):
            return token.id
        return self.backend.token_to_id(token.text)

    @property
    def excluded(self) -> tuple[str, ...]:
        return () if self.wrapper is None else read_excluded(self.wrapper.init_kwargs)

    @property
    def trim(self) -> Trim | None:
        return None if self.wrapper is None else read_trim(self.wrapper.init_kwargs.get(KEY))

    @property
    def is_renumbered(self) -> bool:
        """Whether a trim or an extension has changed what an old id means."""
        return bool(self.trim) or any(entry.replaced or entry.inserted for entry in self.rounds)

    @cached_property
    def requested_words(self) -> set[str]:
        """The tokens of past extensions that begin a word and were asked for, not learned from the text."""
        return {
            t.text
            for t in tokens_of(self.rounds)
            if self.space_marker and t.text.startswith(self.space_marker) and not t.count and t.basis != "copy"
        }

    def digest(self, size: int) -> str:
        """Identifies the first `size` ids and how text is cut for them, across saving, loading and upgrades."""
        normalizer, pre_tokenizer = self.normalizer, self.pre_tokenizer
        text = PROBE if self.has_python or normalizer is None else normalizer.normalize_str(PROBE)
        words = [text] if self.has_python or pre_tokenizer is None else pre_tokenizer.pre_tokenize_str(text)
        tokens = list(map(self.backend.id_to_token, range(size)))
        return hashlib.sha256(json.dumps([tokens, words]).encode()).hexdigest()[:16]

    def extended(self, edit: VocabularyEdit) -> "TokenizerView":
        """A preview of the tokenizer after `edit`. The last one is kept, since a large one takes seconds to build."""
        if not edit:
            return self
        if self._last_preview is None or edit != self._last_preview[0]:
            if self.is_mirror:
                copy = extended_copy(self.wrapper, self.family.ids({}, edit.tokens), self.preview_steps(edit).extra)
                self._last_preview = edit, TokenizerView(copy)
            else:
                appended = self.preview_steps(edit, self.family.extended(self.added_ids, edit))
                self._last_preview = edit, self._in_own_ids(appended, edit) if edit.own_ids else appended
        return self._last_preview[1]

    def _in_own_ids(self, appended: "TokenizerView", edit: VocabularyEdit) -> "TokenizerView":
        """The preview with its last tokens moved to the ids that the edit gives them."""
        old_ids = {new: old for old, new in enumerate(shifted_ids(self.size, edit.inserted_ids))}
        old_ids |= {new: old for old, new in enumerate(edit.own_ids, self.size)}
        preview = self.preview_json(renumbered_json(appended, [old_ids[index] for index in range(len(old_ids))]))
        preview.model_writes = self.model_writes
        return preview

    def preview_steps(self, edit: VocabularyEdit, vocabulary: models.Model | None = None) -> "TokenizerView":
        """A preview of only how `edit` cuts text into pre-tokens, which needs no new vocabulary."""
        if vocabulary is None and not (edit.added or edit.pipeline):
            return self
        extra = [
            AddedToken(a.text, normalized=a.normalized, single_word=a.single_word, special=a.special)
            for a in edit.added
        ]
        pipeline = {name: from_json(name, state) for name, state in edit.pipeline}
        preview = TokenizerView(self.tokenizer, vocabulary, extra, pipeline)
        preview.model_writes = self.model_writes
        return preview

    def preview_json(self, tokenizer_json: str) -> "TokenizerView":
        """A preview of the tokenizer with all its state replaced."""
        if self._last_preview is None or tokenizer_json != self._last_preview[0]:
            backend = Tokenizer.from_str(tokenizer_json)
            backend.encode_special_tokens = self.backend.encode_special_tokens
            self._last_preview = tokenizer_json, TokenizerView(backend)
        return self._last_preview[1]

    def for_copy(self, old: "TokenizerView", twin: "TokenizerView") -> "TokenizerView":
        """This previews a change to `old`. Return a preview of the same change to `twin`, which is a copy of `old`."""
        if self.tokenizer is not old.tokenizer:
            return self
        return TokenizerView(twin.tokenizer, self.family.original, self.extra, self.pipeline)

    def pre_tokens(self, texts: Iterable[str]) -> Iterator[list[str]]:
        """For each text, what the vocabulary is given: its pre-tokens, without the added tokens."""
        for encoding in self.encode(self.splitter, texts):
            if any(ids := encoding.ids):
                yield [token for token, is_added in zip(encoding.tokens, ids, strict=True) if not is_added]
            else:
                yield encoding.tokens

    def as_tokenized(self, texts: Iterable[str]) -> list[str]:
        """Each text as the vocabulary and the added tokens get it, with real spaces."""
        tokens = (zip(encoding.tokens, encoding.ids, strict=True) for encoding in self.encode(self.splitter, texts))
        return ["".join(token if is_added else self.readable(token) for token, is_added in pairs) for pairs in tokens]

    def encode_with_special_tokens(self, *texts: str) -> list[int]:
        """The ids of a text or a pair, with the special tokens that the `transformers` tokenizer puts around it."""
        with keeping_settings(self.backend):
            return self.wrapper.encode(*texts)

    def normalize(self, text: str) -> str:
        return text if self.normalizer is None or self.is_mirror else self.normalizer.normalize_str(text)

    @property
    def can_hold_words(self) -> bool:
        """Whether a token of several characters can go into the vocabulary, and need not be an added token."""
        return not self.is_mirror or self.family.greedy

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
        if self.symbols:
            symbols = symbols.translate(self._from_symbols)
        return symbols.replace(self.space_marker, " ") if self.space_marker else symbols

    def surface(self, token: str) -> str | None:
        """A token as a person reads it, or None if it holds part of a character."""
        if token in self._added_texts:
            return token
        if self.family.byte_fallback and BYTE_TOKEN.fullmatch(token):
            return None
        symbols = token.removeprefix(self.family.prefix) or token
        symbols = symbols.removesuffix(self.family.suffix) or symbols
        text = self.readable(symbols)
        return None if self.byte_level and self.spell(text) != symbols else text.strip(" ") or text

    def utf8(self, tokens: Sequence[str]) -> bytes:
        """The text that neighbouring tokens stand for, without the spaces around it. It may end inside a character."""
        symbols = "".join(token.removeprefix(self.family.prefix).removesuffix(self.family.suffix) for token in tokens)
        text = symbols_to_bytes(symbols) if self.byte_level else self.readable(symbols).encode()
        return text.strip(b" ") or text

    def spell(self, text: str) -> str:
        """The reverse of `readable`."""
        if self.symbols:
            text = text.translate(self._to_symbols)
        text = text.replace(" ", self.space_marker) if self.space_marker else text
        return bytes_to_symbols(text.encode()) if self.byte_level else text

    def decodes(self, added_token: str) -> bool:
        """Whether the token decodes to its own text. A byte-level decoder reads some non-ASCII letters as bytes."""
        return not self.byte_level or added_token.isascii() or self.decoder.decode([added_token]) == added_token

    def fallback_tokens(self, symbol: str) -> list[str]:
        """The byte tokens that spell a symbol without a piece, if the vocabulary has them."""
        return byte_tokens(symbol) if self.family.falls_back(symbol) else []

    def _tokenizer_with(self, vocabulary: models.Model) -> Tokenizer:
        # Sharing the components is the one way to copy a tokenizer that has Python ones.
        tokenizer = Tokenizer(vocabulary)
        tokenizer.normalizer, tokenizer.pre_tokenizer = self.normalizer, self.pre_tokenizer
        tokenizer.decoder = self.decoder
        if self.is_mirror:  # The real tokenizer matches its added tokens itself.
            tokenizer.add_tokens([*self.backend.get_added_tokens_decoder().values(), *self.extra])
        else:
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
