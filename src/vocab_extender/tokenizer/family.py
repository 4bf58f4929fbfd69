"""What WordPiece, Unigram and BPE each provide: a way to find loss, and a way to add tokens."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers.models import Model

from .._utils.compat import state_of

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
RESERVED = "<|reserved_"
"""The prefix of placeholder tokens, which only reserve an id."""


class Loss(NamedTuple):
    """What the vocabulary destroys in one pre-token. `positions` are those of the symbols that lack a piece."""

    cause: str
    unk_tokens: int
    positions: Sequence[int]


class Added(NamedTuple):
    """A token that is matched in the text ahead of the vocabulary, with the settings of its `AddedToken`."""

    text: str
    normalized: bool = False
    single_word: bool = False
    special: bool = False


@dataclass(frozen=True, slots=True)
class VocabularyEdit:
    """What to append to a vocabulary, as plain data. Only Unigram has `scores`, and only BPE has `merges`."""

    tokens: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    merges: tuple[tuple[str, str], ...] = ()
    added: tuple[Added, ...] = ()
    pipeline: tuple[tuple[str, str], ...] = ()
    """A new `normalizer`, `pre_tokenizer` or `decoder`, by that name, as its part of tokenizer.json."""
    byte_fallback: bool = False
    revived: tuple[str, ...] = ()
    """The old tokens that no text reached, and that the new merges or added tokens now lead to."""
    reused_ids: tuple[int, ...] = ()
    """If the `tokens` replace placeholders and are not appended, the id of each."""
    inserted_ids: tuple[int, ...] = ()
    """If the `tokens` are inserted among the old ones, the id of each. Later ids move up."""

    def __setstate__(self, values: Sequence[Any]) -> None:
        """A pickle of an earlier release lacks the last fields, which get their defaults."""
        type(self).__init__(self, *values)

    @property
    def own_ids(self) -> tuple[int, ...]:
        return self.reused_ids or self.inserted_ids

    def __bool__(self) -> bool:
        return bool(self.tokens or self.merges or self.added or self.pipeline)


class Family(ABC):
    """Reads a vocabulary. Finding loss avoids parsing it, which can take longer than a scan."""

    vocabulary: Model
    """The original, or a copy if that encodes at random or raises on unknown text."""
    unk_token: str | None = None
    prefix = ""
    suffix = ""
    max_word_length = 0
    """A longer word is lost, whatever it holds. 0 is no limit."""
    greedy = False
    """Whether it takes the longest match first and never turns back, so one bad character loses the whole word."""
    matches_whole_pieces = True
    """Whether a piece is found even if its characters have no pieces of their own."""
    trainer_limits_alphabet = True
    byte_fallback = False
    fuses_unk = False

    def __init__(self, vocabulary: Model) -> None:
        self.vocabulary = self.original = vocabulary

    @property
    def cause(self) -> str:
        return "dropped" if self.unk_token is None else "unknown"

    def has(self, token: str) -> bool:
        return self.original.token_to_id(token) is not None

    def falls_back(self, symbol: str) -> bool:
        return self.byte_fallback and all(map(self.has, byte_tokens(symbol)))

    def forms(self, symbol: str, *, only_first: bool = False) -> list[str]:
        """The symbol's spellings at the start, middle and end of a word, and alone."""
        if not self.prefix and not self.suffix:
            return [symbol]
        leads = [""] if only_first else ["", self.prefix]
        return list(dict.fromkeys(lead + symbol + end for lead in leads for end in ("", self.suffix)))

    def never_loses(self, symbol: str) -> bool:
        return all(self.has(form) or self.falls_back(form) for form in self.forms(symbol))

    def always_loses(self, symbol: str, added: Collection[str]) -> bool:
        """Whether this symbol is lost wherever it stands outside the `added` tokens, while its neighbours are not."""
        return False

    @cached_property
    def spec(self) -> Mapping[str, Any]:
        """The vocabulary's part of tokenizer.json."""
        return json.loads(state_of(self.original))

    def ids(self, added: Mapping[str, int], new: Sequence[str] = ()) -> dict[str, int]:
        """Every token's id. Added tokens sit above the vocabulary, where `new` would collide, so they are folded in."""
        old = {**self._own_ids(), **added}
        return old | {token: index for index, token in enumerate(new, max(old.values(), default=-1) + 1)}

    def _own_ids(self) -> Mapping[str, int]:
        return self.spec["vocab"]

    @abstractmethod
    def find_loss(self, word: str) -> Loss | None: ...

    @abstractmethod
    def editor(self, added: Mapping[str, int]) -> "Editor": ...

    def restricted(self, tokens: Sequence[str]) -> Model:
        """A copy of the vocabulary with only these of its tokens, numbered in this order."""
        raise NotImplementedError

    @abstractmethod
    def extended(self, added: Mapping[str, int], edit: VocabularyEdit) -> Model:
        """A copy of the vocabulary with the edit's tokens."""


@dataclass(slots=True)
class Draft:
    """A token to add. `parts` are the tokens that spelt it before, and a lost symbol has none."""

    count: int
    parts: tuple[str, ...]
    is_copy: bool = False
    """Whether it is its one part with marks put back."""
    name: str = ""
    """What the user called it, if they asked for it."""


class Editor(ABC):
    """Collects new tokens beside a vocabulary, and knows how the family would split a word with them."""

    chooses_best_split = False
    """Whether a piece can win wherever it stands, so that it needs no second form for the place after a space."""

    def __init__(self, family: Family, added: Mapping[str, int]) -> None:
        self.family = family
        self.added_ids, self.old = added, family.ids(added)
        self.first_id = max(self.old.values(), default=-1) + 1
        self.new: dict[str, Draft] = {}
        self.added: list[Added] = []
        self.revived: dict[str, None] = {}
        self.pipeline: tuple[tuple[str, str], ...] = ()
        self.byte_fallback = False
        self.taken_back: Collection[str] = ()
        """The tokens that an earlier fit took back, and that are not to be learned again."""

    def __contains__(self, token: str) -> bool:
        return token in self.old or token in self.new

    def edit(self) -> VocabularyEdit:
        return VocabularyEdit(
            tuple(self.new),
            added=tuple(self.added),
            pipeline=self.pipeline,
            byte_fallback=self.byte_fallback,
            revived=tuple(self.revived),
        )

    def vocab(self) -> dict[str, int]:
        return self.old | {token: self.first_id + index for index, token in enumerate(self.new)}

    def trial_vocabulary(self, characters: set[str], kept: set[int] | None) -> tuple[Model, list[int] | None]:
        """A vocabulary that encodes these characters as the edit would and, if it is renumbered, its real ids."""
        return type(self.family)(self.family.extended(self.added_ids, self.edit())).vocabulary, None

    def add(self, token: str, count: int, parts: Sequence[str] = ()) -> None:
        if token not in self:
            self.new[token] = Draft(count, tuple(parts))

    def add_added_token(self, token: Added, name: str = "", parts: Sequence[str] = ()) -> None:
        """Add an added token. If the vocabulary holds its text already, it keeps that id."""
        if token.text in self.old and token.text not in self.added_ids:
            self.revived[token.text] = None
        self.add(token.text, 0, parts)
        self.added.append(token)
        self.set_name(token.text, name)

    def set_name(self, token: str, name: str) -> None:
        if token in self.new:
            self.new[token].name = name

    def reaches(self, word: str) -> bool:
        """Whether this pre-token is one token."""
        return word in self and self.split(word) == [word]

    def add_like(self, token: str, old: str, count: int) -> None:
        """Add a token that the tokenizer chooses in the same places as the token `old`."""
        self.add(token, count)

    def merge_ancestors(self, token: str) -> Sequence[str]:
        """The tokens that the family builds this one from, each after its own parts."""
        return ()

    def required_tokens(self) -> Sequence[str]:
        """The tokens that a trim must keep even if no text uses them, since they affect how other text is split."""
        return ()

    def commonness(self, tokens: Sequence[str]) -> list[float]:
        """How likely each of all the tokens was in pretraining, as a logarithm. Earlier ones are commoner (Zipf)."""
        return [-math.log(index + 1) for index in range(len(tokens))]

    def join(self, parts: Sequence[str]) -> str:
        """The spelling of neighbouring tokens as one."""
        return parts[0] + "".join(part.removeprefix(self.family.prefix) for part in parts[1:])

    @abstractmethod
    def split(self, word: str, *, initial: bool = True) -> list[str]:
        """The word's tokens as things stand. A symbol that lacks a piece comes back alone."""

    @abstractmethod
    def is_safe_to_join(self, parts: Sequence[str]) -> bool:
        """Whether joining these tokens is certain to leave the ids of all text without loss alone."""

    def add_word(self, parts: Sequence[str], count: int, *, eager: bool) -> None:
        """Make one token of `parts`. An `eager` one should also beat tokens that overlap it."""
        self.add(self.join(parts), count, parts)


def byte_token(byte: int) -> str:
    return f"<0x{byte:02X}>"


def byte_tokens(text: str) -> list[str]:
    return list(map(byte_token, text.encode()))
