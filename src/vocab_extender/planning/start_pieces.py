"""The old ids that a new token's row is made from.

A lost character's old piece is the UNK token, which is no start at all. So it starts from similar known characters.
"""

import random
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import regex

from .._utils.characters import REPLACEMENT, script_of
from ..results import NewToken
from ..tokenizer.character_map import SYMBOLS
from ..tokenizer.family import BYTE_TOKEN, Editor
from ..tokenizer.view import TokenizerView
from .similar_characters import Usage

MAX_PIECES = 16
MAX_PIECES_IN_WORD = 4  # So that a lost character's stand-ins do not drown the known parts of its word.
_WHITE_SPACE_NAMES = {"\n": "line break", "\r": "return", "\t": "tab", "\f": "page break"}
_BREAKS = {SYMBOLS[text]: text for text in _WHITE_SPACE_NAMES}
_FILLER = regex.compile("letter|small|capital|syllable|sign|with|character|vowel|symbol|of|and|combining")


class Start(NamedTuple):
    pieces: list[int]
    basis: str


def new_tokens(
    view: TokenizerView, editor: Editor, given: Mapping[str, Start], texts: Callable[[], Sequence[str]]
) -> tuple[NewToken, ...]:
    """The editor's new tokens, some with a `given` start. `texts` reads a sample of the user's text."""
    finder = _StartFinder(view, editor, texts)
    tokens = []
    for index, (text, draft) in enumerate(editor.new.items(), editor.first_id):
        start = given.get(text) or finder.start(text)
        tokens.append(NewToken(text, index, draft.count, tuple(start.pieces), start.basis))
    return tuple(tokens)


class _StartFinder:
    def __init__(self, view: TokenizerView, editor: Editor, texts: Callable[[], Sequence[str]]) -> None:
        self.view = view
        self.editor = editor
        self.texts = texts

    def start(self, token: str, limit: int = MAX_PIECES) -> Start:
        if token in self.editor.old:
            return Start([self.editor.old[token]], "spelling")
        draft = self.editor.new.get(token)
        if draft and draft.is_copy:
            return Start([self.editor.old[draft.parts[0]]], "copy")
        if draft and draft.parts:
            parts = [
                self.start(part, 1 if unicodedata.category(part[-1]) == "Mn" else MAX_PIECES_IN_WORD)
                for part in draft.parts
            ]
            bases = {"spelling" if part.basis == "copy" else part.basis for part in parts}
            pieces = [piece for part in parts for piece in part.pieces]
            return Start(pieces, bases.pop() if len(bases) == 1 else "description")
        pieces, basis = self._stand_ins(token)
        return Start(pieces[:limit], basis)

    def _stand_ins(self, token: str) -> Start:
        family = self.view.family
        continues = token != family.prefix and bool(family.prefix) and token.startswith(family.prefix)
        symbol = token.removeprefix(family.prefix if continues else "")
        symbol = symbol.removesuffix(family.suffix) or symbol
        if BYTE_TOKEN.fullmatch(symbol):
            return self._used_alike(REPLACEMENT, token)
        if len(run := self.view.readable(symbol)) > 1 and run.isspace() and " " in run:
            names = [*(_WHITE_SPACE_NAMES.get(c, "") for c in run.strip(" ")), f"{run.count(' ')} spaces"]
            return Start(self._encoded(" ".join(names)) or [self.editor.old[self._any_known[0]]], "description")
        character = (self.view.readable(symbol) if self.view.byte_level and len(symbol) == 1 else symbol)[0]
        character = _BREAKS.get(symbol, character)
        decomposed = unicodedata.normalize("NFKD", character)
        base = "".join(part for part in decomposed if not unicodedata.combining(part))
        # The fourth is a Hangul syllable without its final consonant.
        for text in (character, base, character.swapcase(), unicodedata.normalize("NFC", base[:2]), base.swapcase()):
            for initial in not continues, continues:
                if pieces := self._spelt(text, initial):
                    return Start(pieces, "description")
        if pieces := self._named(character):
            return Start(pieces, "description")
        return self._used_alike(character, token)

    def _spelt(self, text: str, initial: bool) -> list[int]:
        if not text.strip() or text == REPLACEMENT:
            return []
        parts = self.editor.split(self.view.spell(text), initial=initial)
        return [self.editor.old[part] for part in parts] if all(part in self.editor.old for part in parts) else []

    def _named(self, character: str) -> list[int]:
        name = _WHITE_SPACE_NAMES.get(character) or unicodedata.name(character, "").lower()
        script = script_of(character)
        if character == REPLACEMENT or script in ("Han", "Hangul") or (character.isalpha() and script in self._known):
            return []
        words = name.replace("-", " ").split()
        return self._encoded(" ".join(w for w in words if w != script.lower() and not _FILLER.fullmatch(w)))

    def _encoded(self, words: str) -> list[int]:
        (encoding,) = self.view.encode(self.view.encoder, [words])
        useless = (self.view.family.unk_token, self.view.space_marker)
        return [self.editor.old[t] for t in encoding.tokens if t not in useless and t in self.editor.old]

    def _used_alike(self, character: str, token: str) -> Start:
        """Known characters of the same script, or else of any. Where the text shows too few, the rest are drawn."""
        known = self._known.get(script_of(character), self._any_known)
        count = min(MAX_PIECES, (len(known) + 1) // 2)
        alike = self._usage.closest(character, known, count)
        chosen = list(dict.fromkeys(alike + random.Random(token).sample(known, count)))[:count]
        return Start([self.editor.old[piece] for piece in chosen], "usage")

    @cached_property
    def _usage(self) -> Usage:
        return Usage(self.texts())

    @cached_property
    def _known(self) -> dict[str, tuple[str, ...]]:
        """The characters that are old tokens, by script."""
        known = defaultdict(list)
        for token in sorted(token for token in self.editor.old if len(token) == 1):
            if token not in self.view.added_ids:
                known[script_of(token)].append(token)
        return {script: tuple(tokens) for script, tokens in known.items()}

    @cached_property
    def _any_known(self) -> tuple[str, ...]:
        return tuple(sorted(chain(*self._known.values()) if self._known else self.editor.old))
