"""What WordPiece, Unigram and BPE each provide: a way to find loss, and a way to add tokens."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers.models import Model


class Loss(NamedTuple):
    """What the model destroys in one pre-token. `positions` are those of the symbols that lack a piece."""

    cause: str
    unk_tokens: int
    positions: Sequence[int]


class Family(ABC):
    """Reads a tokenizer's model. It avoids parsing the vocabulary, which can take longer than a scan."""

    model: Model
    """The model, or a copy if the original encodes at random or raises on unknown text."""
    unk_token: str | None = None
    prefix = ""
    suffix = ""
    max_word_length: int | None = None
    byte_fallback = False
    fuses_unk = False

    def __init__(self, model: Model) -> None:
        self.model = self.original = model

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

    def always_loses(self, symbol: str) -> bool:
        """Whether this symbol is lost in any company, and takes no neighbour with it."""
        return False

    def spec(self) -> dict[str, Any]:
        """The model's part of tokenizer.json."""
        return json.loads(self.original.__getstate__())

    @abstractmethod
    def find_loss(self, word: str) -> Loss | None: ...

    @abstractmethod
    def edit(self, added: Mapping[str, int]) -> "Editor": ...


@dataclass(slots=True)
class Draft:
    """A token to add. `parts` are the tokens that spelt it before, and a lost symbol has none."""

    count: int
    parts: tuple[str, ...]


class Editor(ABC):
    """Collects new tokens beside a copy of the vocabulary, and builds a model that holds both.

    Added tokens sit above a model's vocabulary, where new ids would collide with them. So they are
    folded into the vocabulary, at their own ids.
    """

    def __init__(self, family: Family, vocab: Mapping[str, int], added: Mapping[str, int]) -> None:
        self.family = family
        self.old = {**vocab, **added}
        self.first_id = max(self.old.values(), default=-1) + 1
        self.new: dict[str, Draft] = {}

    def __contains__(self, token: str) -> bool:
        return token in self.old or token in self.new

    @property
    def changed(self) -> bool:
        return bool(self.new)

    def vocab(self) -> dict[str, int]:
        return self.old | {token: self.first_id + index for index, token in enumerate(self.new)}

    def add(self, token: str, count: int, parts: Sequence[str] = ()) -> None:
        if token not in self:
            self.new[token] = Draft(count, tuple(parts))

    def join(self, parts: Sequence[str]) -> str:
        """The spelling of neighbouring tokens as one."""
        return parts[0] + "".join(part.removeprefix(self.family.prefix) for part in parts[1:])

    @abstractmethod
    def split(self, word: str, *, initial: bool = True) -> list[str]:
        """The word's tokens as things stand. A symbol that lacks a piece comes back alone."""

    @abstractmethod
    def spares_clean_text(self, parts: Sequence[str]) -> bool:
        """Whether joining these tokens is certain to leave the ids of all text without loss alone."""

    def add_word(self, parts: Sequence[str], count: int, *, eager: bool) -> None:
        """Make one token of `parts`. An `eager` one should win against its neighbours, too."""
        self.add(self.join(parts), count, parts)

    @abstractmethod
    def build(self) -> Model: ...


def byte_tokens(text: str) -> list[str]:
    return [f"<0x{byte:02X}>" for byte in text.encode()]
