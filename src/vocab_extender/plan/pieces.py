"""The old ids that a new token's row is made from.

A lost character's old piece is the UNK token, which is no start at all. So it gets stand-ins.
"""

import random
import unicodedata
from collections import defaultdict
from functools import cached_property
from itertools import chain

from ..characters import script_of
from ..results import NewToken
from ..vocab.family import Editor
from ..vocab.view import View

DRAWN = 16
IN_A_WORD = 4  # So that a lost character's stand-ins do not drown the known parts of its word.
_FILLER = {
    "letter",
    "small",
    "capital",
    "syllable",
    "sign",
    "with",
    "character",
    "vowel",
    "symbol",
    "of",
    "and",
}


def new_tokens(view: View, editor: Editor) -> tuple[NewToken, ...]:
    """The editor's new tokens, with their ids and pieces. `view` is of the old tokenizer."""
    finder = _Finder(view, editor)
    return tuple(
        NewToken(text, editor.first_id + index, draft.count, tuple(finder.pieces(text)))
        for index, (text, draft) in enumerate(editor.new.items())
    )


class _Finder:
    def __init__(self, view: View, editor: Editor) -> None:
        self.view = view
        self.editor = editor

    def pieces(self, token: str, limit: int = DRAWN) -> list[int]:
        if token in self.editor.old:
            return [self.editor.old[token]]
        draft = self.editor.new.get(token)
        if draft and draft.parts:
            return [piece for part in draft.parts for piece in self.pieces(part, IN_A_WORD)]
        return self._stand_ins(token)[:limit]

    def _stand_ins(self, token: str) -> list[int]:
        family = self.view.family
        continues = token != family.prefix and bool(family.prefix) and token.startswith(family.prefix)
        symbol = token.removeprefix(family.prefix if continues else "")
        symbol = symbol.removesuffix(family.suffix) or symbol
        character = (self.view.readable(symbol) if self.view.byte_level and len(symbol) == 1 else symbol)[0]
        decomposed = unicodedata.normalize("NFKD", character)
        base = "".join(part for part in decomposed if not unicodedata.combining(part))
        # The fourth is a Hangul syllable without its final consonant.
        for text in (
            character,
            base,
            character.swapcase(),
            unicodedata.normalize("NFC", base[:2]),
            base.swapcase(),
        ):
            for initial in not continues, continues:
                if pieces := self._spelt(text, initial):
                    return pieces
        return self._named(character) or self._drawn(character, token)

    def _spelt(self, text: str, initial: bool) -> list[int]:
        if not text.strip() or text == "\ufffd":
            return []
        parts = self.editor.split(self.view.spell(text), initial=initial)
        return [self.editor.old[part] for part in parts] if all(part in self.editor.old for part in parts) else []

    def _named(self, character: str) -> list[int]:
        name = "line break" if character in "\n\r" else unicodedata.name(character, "").lower()
        script = script_of(character)
        if character == "\ufffd" or script in ("Han", "Hangul") or (character.isalpha() and self._known[script]):
            return []
        words = [word for word in name.replace("-", " ").split() if word not in _FILLER | {script.lower()}]
        (encoding,) = self.view.encode(self.view.encoder, [" ".join(words)])
        useless = (self.view.family.unk_token, self.view.marker)
        return [self.editor.old[t] for t in encoding.tokens if t not in useless and t in self.editor.old]

    def _drawn(self, character: str, token: str) -> list[int]:
        """Known characters of the same script, or else of any."""
        known = self._known[script_of(character)] or sorted(chain(*self._known.values()))
        known = known or sorted(self.editor.old.values())
        return random.Random(token).sample(known, min(DRAWN, (len(known) + 1) // 2))

    @cached_property
    def _known(self) -> dict[str, list[int]]:
        known = defaultdict(list)
        for token, index in sorted(item for item in self.editor.old.items() if len(item[0]) == 1):
            if token not in self.view.added_ids:
                known[script_of(token)].append(index)
        return known
