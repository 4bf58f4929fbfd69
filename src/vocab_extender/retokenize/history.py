"""The states that a tokenizer has been in. Stored ids were made by one of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from ..planning.plan import PlanData
from ..results import NewToken
from ..tokenizer.byte_level import symbols_to_bytes
from ..tokenizer.components import PARTS, has_python
from ..tokenizer.edit import state_before
from ..tokenizer.family import BYTE_TOKEN
from ..tokenizer.record import SPELLED_BASES, Round, read_kept, tokens_of
from ..tokenizer.view import TokenizerView

REMOVED = -2
"""In place of an id whose token a trim removed."""


@dataclass(frozen=True)
class Change:
    """One extension. `held` is the user's tokenizer, and `number` the extension's place among its rounds."""

    entry: Round
    number: int
    held: TokenizerView

    @property
    def is_planned(self) -> bool:
        """Whether it is not yet applied to `held`."""
        return self.number == len(self.held.rounds)

    @property
    def first_id(self) -> int:
        return [*self.held.first_ids, self.held.size][self.number]

    @cached_property
    def revived(self) -> list[NewToken]:
        ids = ((text, self.held.backend.token_to_id(text)) for text in self.entry.revived)
        return [NewToken(text, index, 0, (), "meaning") for text, index in ids if index is not None]

    @property
    def old_ids_in_use(self) -> list[int]:
        """The ids below `first_id` that text has had only since."""
        return [token.id for token in (*self.entry.tokens, *self.revived) if token.id < self.first_id]

    @cached_property
    def before(self) -> TokenizerView:
        if self.is_planned or self.held.is_mirror:  # A tokenizer that is written in Python cannot be turned back.
            return self.held
        backend = Tokenizer.from_str(state_before(self.held, self.number))
        backend.encode_special_tokens = self.held.backend.encode_special_tokens
        for name in PARTS:
            if has_python(self.held.steps[name]):
                setattr(backend, name, getattr(self.held, name))
        return TokenizerView(backend)

    @property
    def spelt(self) -> list[NewToken]:
        """The tokens whose text the old ids can spell in pieces."""
        return [token for token in self.entry.tokens if token.basis in SPELLED_BASES] + self.revived

    @cached_property
    def repairs(self) -> bool:
        """Whether some text that was lost is kept since."""
        if self.entry.pipeline or any(token.basis not in SPELLED_BASES for token in self.entry.tokens):
            return True
        named = "".join(self.held.surface(token.text) or "" for token in self.spelt if token.basis != "spelling")
        return bool(named) and any(map(self.before.family.find_loss, self.before.words(" ".join(set(named)))))

    @property
    def only_keeps_white_space(self) -> bool:
        return "normalizer" in self.entry.pipeline and all(token.basis != "copy" for token in self.entry.tokens)

    @property
    def only_repairs(self) -> bool:
        """Whether only text with loss got other ids."""
        return not self.entry.pipeline and not self.spelt


class History:
    """`changes` are the extensions of `held`, oldest first. `newest` is the tokenizer that will train."""

    def __init__(self, held: TokenizerView) -> None:
        self.held = self.newest = held
        self.rounds = held.rounds
        """With the ids of `newest`."""
        self.changes = [Change(entry, number, held) for number, entry in enumerate(held.rounds)]

    def including(self, plan: PlanData) -> "History":
        history = History(self.held)
        history.changes, history.newest = list(self.changes), plan.preview(self.held)
        history.rounds = plan.rounds_after(self.held)
        if plan.edit or plan.replacement:
            history.changes.append(Change(plan.as_round(self.held), len(self.changes), self.held))
        return history

    def versions(self) -> Iterator[TokenizerView]:
        """The tokenizer as it is held, and then as it was. A large one is slow to build, so each is built on demand."""
        yield self.held
        yield from (change.before for change in reversed(self.changes) if change.before is not self.held)

    @cached_property
    def template_ids(self) -> set[int]:
        """The special tokens that a call or a template puts around text. They are all older than any extension."""
        view, first_id = self.held, min([self.held.size, *self.held.first_ids])
        special = {view.added_ids[t.content] for t in view.added if t.special and t.content != view.family.unk_token}
        special -= {token.id for token in tokens_of(view.rounds)}
        return {index for index in special if index < first_id} | {view.wrapper.pad_token_id}

    @cached_property
    def token_bytes(self) -> pa.LargeBinaryArray:
        """The text of each id, and one empty entry more."""
        tokens = (self.held.backend.id_to_token(index) or "" for index in range(self.held.size + 1))
        return pa.array(token_bytes(self.held, tokens), pa.large_binary())

    @cached_property
    def renumberings(self) -> list[np.ndarray]:
        """For each trim, today's id of each id from before it."""
        maps: list[np.ndarray] = []
        for is_kept in reversed(read_kept(self.held.wrapper.init_kwargs)):
            new_ids = np.where(is_kept, np.cumsum(is_kept) - 1, REMOVED)
            maps.append(np.array(_renumbered_ids(new_ids.tolist(), maps[-1])) if maps else new_ids)
        return maps

    def readings(self, rows: list[list[int]]) -> list[list[list[int]]]:
        """The rows as they are, and then in today's ids as if they were from before each trim."""
        return [rows, *([_renumbered_ids(row, new_ids) for row in rows] for new_ids in self.renumberings)]


def _renumbered_ids(ids: Sequence[int], new_ids: np.ndarray) -> list[int]:
    def renumbered(index: int) -> int:
        return int(new_ids[index]) if index < len(new_ids) else REMOVED

    return [renumbered(index) if index >= 0 else index for index in ids]


def token_bytes(view: TokenizerView, tokens: Iterable[str]) -> Iterator[bytes]:
    """Each token as the UTF-8 of normalized text. It has spaces only if the vocabulary spells them."""
    added, family = {token.content for token in view.added}, view.family
    spells_spaces = " " in view.readable("".join(view.words("a a")))
    for token in tokens:
        if byte := BYTE_TOKEN.fullmatch(token):
            data = bytes.fromhex(byte[1])
        elif token in added:
            data = view.readable(view.spell(view.normalize(token))).strip(" ").encode()
        else:
            symbols = token.removeprefix(family.prefix).removesuffix(family.suffix)
            data = symbols_to_bytes(symbols) if view.byte_level else view.readable(symbols).encode()
        yield data if spells_spaces else data.replace(b" ", b"")
