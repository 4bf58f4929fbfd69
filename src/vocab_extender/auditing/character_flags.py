"""Which characters can fail, and which shortcuts a tokenizer's settings allow.

Text is lost only where a symbol lacks a piece. If the normalizer treats each character on its own, a
character whose normalized form has a piece in every position is safe beside any other.
"""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import regex

from .._utils.characters import UNSPACED
from ..tokenizer.components import COMPOSING, Step, normalizer_of
from ..tokenizer.view import TokenizerView

# A stretch is the text from one boundary to the next: usually a word.
MAY_FAIL = 1  # It may be lost, or make a neighbour be lost, so its stretch must be tokenized.
BOUNDARY = 2  # The text on its two sides is tokenized independently.
LOST_ALONE = 4  # Always lost, and always a pre-token of its own, so only its count is needed.
LOST_IN_WORD = 8  # Always lost, and leaves its neighbours as they are. The lost word is its stretch.
LOST_UNSPACED = 16  # Always lost, in a script without spaces. The lost word is the run of such characters.
ALTERS_WORD = 32  # A stretch that holds it may not be one pre-token, spelt as in the text.
SPLITS_WORD = 64  # It may even put a space or an added token between its neighbours.
UNPROBED = 128

_LOCAL = {"BertNormalizer", "Lowercase", "NFD", "NFKD", "StripAccents", "Nmt"}
_COMPOSING = {"NFC", "NFKC", "Precompiled"}
_SPACE_PATTERNS = [{"Regex": pattern} for pattern in (" {2,}", " +", r"\s+", r"\s{2,}")]
_DROPS_SPACE = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_SPLITS_LOCALLY = _DROPS_SPACE | {"Metaspace", "Punctuation", "Digits"}
_WHITE_SPACE = regex.compile(r"\p{White_Space}")
# What can compose with a neighbour, or share a grapheme with it, which is the unit of a precompiled map.
_JOINS = regex.compile(r"[\p{M}\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}\p{GCB=Prepend}\p{GCB=V}\p{GCB=T}]")


def flags_for(view: TokenizerView) -> "CharacterFlags | None":
    """Flags for the tokenizer, or None where looking at single characters cannot be shown sound."""
    if view.has_python or (view.byte_level and view.space_marker):
        return None
    edits = [
        step
        for step in view.steps["normalizer"]
        if step["type"] not in _LOCAL | _COMPOSING and not _is_keep_marks_step(step)
    ]
    if edits and view.family.max_word_length:
        return None  # They could change the length of a word.
    if not all(map(_is_simple_edit, edits)):
        return None
    characters = CharacterFlags(view, edits)
    # What the tokenizer itself puts into the text must be safe, too.
    for character in "".join(step.get("content", "") + step.get("prepend", "") for step in edits) + view.space_marker:
        kept = characters.normalize(character) == character or character == view.space_marker
        if character != " " and not (kept and all(map(view.family.never_loses, view.spell(character)))):
            return None
    characters.probe([ord(" ")])
    return None if characters.flags[ord(" ")] & MAY_FAIL else characters


def _is_keep_marks_step(step: Step) -> bool:
    """The steps that `keep_marks` leaves, which look at one character each."""
    erases = step.get("content") == "" and regex.fullmatch(r"\[\p{M}+\]", step["pattern"].get("Regex", ""))
    return bool(erases) or step in COMPOSING


def _is_simple_edit(step: Step) -> bool:
    if step["type"] != "Replace":
        return step["type"] in ("Strip", "Prepend")
    if "Regex" in step["pattern"]:
        return step["pattern"] in _SPACE_PATTERNS and step["content"] in (" ", "▁")
    return len(step["pattern"]["String"]) == 1 or (step["pattern"]["String"] != "" != step["content"])


class CharacterFlags:
    """Flags for each code point, worked out when it is first met."""

    def __init__(self, view: TokenizerView, edits: list[Step]) -> None:
        self.view = view
        self.flags = np.full(0x110000, UNPROBED, np.uint8)
        self.expansion = 1
        """The most symbols that one character has become, which bounds the length of a word."""

        # Edits of several characters only swap text for constants, so the probe leaves them out.
        steps = [
            s for s in view.steps["normalizer"] if s not in edits or len(s.get("pattern", {}).get("String", "")) == 1
        ]
        self.normalize = normalizer_of(steps) if steps else str
        self._composes = any(step["type"] in _COMPOSING for step in steps)
        self._edited = set("".join(step.get("pattern", {}).get("String", "") for step in edits))

        spellings = [token.content for token in view.added]
        spellings += [self.normalize(token.content) for token in view.added if token.normalized]
        self._in_added = set("".join(spellings))
        self.added_pattern = re.compile("|".join(map(re.escape, filter(None, spellings))))
        self.hides_added = False
        """Whether a character of an added token has been flagged as lost, so that those tokens must be searched for."""
        # One character of each added token is enough to notice it.
        self._sentinels = {min(text, key=str.isalnum) for text in spellings if text}

        kinds = [step["type"] for step in view.word_steps]
        self._drops_space = bool(kinds) and kinds[0] in _DROPS_SPACE
        self._isolates = (
            kinds == ["BertPreTokenizer"]
            and not (edits or self._composes or any(token.single_word for token in view.added))
            and view.family.greedy
        )
        # Padding that a normalizer puts around a Han character cannot match a space in the text.
        phrases = [token.content for token in view.added] if self._isolates else spellings
        self._space_is_boundary = (
            (self._drops_space or kinds[:1] == ["Metaspace"])
            and all(map(_splits_locally, view.word_steps))
            and not any(step["type"] == "Prepend" or step.get("content") == "▁" for step in edits)
            and " " not in self._edited.union(*phrases)
        )
        self._isolates &= self._space_is_boundary
        self._keeps_words = set(kinds) <= {"WhitespaceSplit", "Metaspace"}
        self.splits_at_spaces = self._space_is_boundary and self._drops_space
        """Whether a text's tokens are just those of its stretches between spaces."""

    def probe_new(self, histogram: np.ndarray) -> None:
        self.probe(np.flatnonzero((self.flags[: len(histogram)] == UNPROBED) & (histogram > 0)).tolist())

    def probe(self, code_points: Iterable[int]) -> None:
        unprobed = list(code_points)
        self.flags[unprobed] = [self._classify(chr(point)) for point in unprobed]

    def _classify(self, character: str) -> int:
        family = self.view.family
        normalized = self.normalize(character)
        if character == " " and self._space_is_boundary:
            return BOUNDARY
        if self._isolates and (flags := self._classify_isolated(character, normalized)):
            return flags
        if not normalized:
            return MAY_FAIL  # Its neighbours may meet.
        if self._composes and _JOINS.search(character + normalized[0] + unicodedata.normalize("NFKD", character)[0]):
            return MAY_FAIL
        kept = _WHITE_SPACE.sub("", normalized) if self._drops_space and not normalized.isalpha() else normalized
        symbols = self.view.spell(kept)
        self.expansion = max(self.expansion, len(symbols))
        unspaced = UNSPACED.match(character) is not None
        plain = (
            normalized == character != self.view.space_marker
            and not character.isspace()
            and character not in self._edited
        )
        if all(map(family.never_loses, symbols)):
            spaced = any(part.isspace() or part == self.view.space_marker for part in character + normalized)
            if spaced or character in self._sentinels or not self._edited.isdisjoint(character + normalized):
                return ALTERS_WORD | SPLITS_WORD
            return 0 if plain and not unspaced else ALTERS_WORD
        rare = character.isascii() and not character.isprintable()  # Not worth reading the whole vocabulary for.
        if plain and self._space_is_boundary and not rare and family.always_loses(character, self.view.added_ids):
            self.hides_added |= character in self._in_added
            if unspaced and unicodedata.category(character) == "Lo":
                return LOST_UNSPACED | ALTERS_WORD
            if self._keeps_words and not unspaced:
                return LOST_IN_WORD
        return MAY_FAIL

    def _classify_isolated(self, character: str, normalized: str) -> int:
        """Flags for a character that BERT's pre-tokenizer separates from both its neighbours, else 0."""
        if character in self._in_added or not self._in_added.isdisjoint(normalized.strip(" ")):
            return 0
        if normalized == f" {character} ":
            words = [character]
        else:
            split = self.view.pre_tokenizer.pre_tokenize_str
            first, *words = (word for word, _ in split(f"a{normalized}a"))
            if first != "a" or words[-1:] != ["a"]:
                return 0
            words.pop()
        if all(map(self.view.family.has, words)):
            return BOUNDARY
        return BOUNDARY | LOST_ALONE if words == [character] else MAY_FAIL


def _splits_locally(step: Step) -> bool:
    if step["type"] == "Metaspace":
        return step["split"] and step["prepend_scheme"] == "always"
    return step["type"] in _SPLITS_LOCALLY
