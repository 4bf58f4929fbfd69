"""BPE, on characters or bytes: one symbol each, then merges in the order of their rank."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers.models import BPE

from .family import Editor, Family, Loss, VocabularyEdit


class BpeFamily(Family):
    def __init__(self, vocabulary: BPE) -> None:
        super().__init__(vocabulary)
        self.unk_token = vocabulary.unk_token
        self.prefix = vocabulary.continuing_subword_prefix or ""
        self.suffix = vocabulary.end_of_word_suffix or ""
        self.byte_fallback = vocabulary.byte_fallback
        self.ignores_merges = self.matches_whole_pieces = vocabulary.ignore_merges
        self.fuses_unk = vocabulary.fuse_unk
        lacks_unk = self.unk_token is not None and not self.has(self.unk_token)
        if vocabulary.dropout or lacks_unk:
            vocab = self.spec["vocab"]
            if lacks_unk:
                vocab = vocab | {self.unk_token: len(vocab)}
            self.vocabulary = _build({**self.spec, "vocab": vocab, "dropout": None})

    def symbols(self, word: str, *, initial: bool = True) -> list[str]:
        symbols = [self.prefix + character for character in word]
        if initial:
            symbols[0] = word[0]
            symbols[-1] += self.suffix
        return symbols

    def find_loss(self, word: str) -> Loss | None:
        symbols = self.symbols(word)
        missing = {symbol for symbol in set(symbols) if not (self.has(symbol) or self.falls_back(symbol))}
        if not missing or (self.ignores_merges and self.has(word)):
            return None
        unk_tokens = sum(token.value == self.unk_token for token in self.vocabulary.tokenize(word))
        return Loss(self.cause, unk_tokens, [i for i, symbol in enumerate(symbols) if symbol in missing])

    def always_loses(self, symbol: str, added: Collection[str]) -> bool:
        depends_on_word = self.prefix or self.suffix or self.ignores_merges
        return not depends_on_word and not self.byte_fallback and not self.has(symbol)

    def editor(self, added: Mapping[str, int]) -> "BpeEditor":
        return BpeEditor(self, added)

    def restricted(self, tokens: Sequence[str]) -> BPE:
        vocab = {token: index for index, token in enumerate(tokens)}
        pairs = ((left, right) for left, right in self.spec["merges"] if left in vocab and right in vocab)
        merges = [(left, right) for left, right in pairs if left + right.removeprefix(self.prefix) in vocab]
        return _build({**self.spec, "vocab": vocab, "merges": merges})

    def extended(self, added: Mapping[str, int], edit: VocabularyEdit) -> BPE:
        merges = [*self.spec["merges"], *edit.merges]
        changes = {"vocab": self.ids(added, edit.tokens), "merges": merges}
        return _build({**self.spec, **changes, "byte_fallback": self.byte_fallback or edit.byte_fallback})


class BpeEditor(Editor):
    family: BpeFamily

    def __init__(self, family: BpeFamily, added: Mapping[str, int]) -> None:
        super().__init__(family, added)
        self.ranks = {(left, right): rank for rank, (left, right) in enumerate(family.spec["merges"])}
        self.new_merges: list[tuple[str, str]] = []

    def edit(self) -> VocabularyEdit:
        merges = self.new_merges
        if self.family.byte_fallback:
            # SentencePiece joins any two tokens that spell a piece. Its file can only agree with ours if we do too.
            words = dict.fromkeys(map(self.join, merges))
            splits = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
            merges = [(left, right) for left, right in splits if left in self and right in self]
        return replace(super().edit(), merges=tuple(merges))

    def split(self, word: str, *, initial: bool = True) -> list[str]:
        if self.family.ignores_merges and word in self:
            return [word]
        return self._apply_merges(self.family.symbols(word, initial=initial))

    def is_safe_to_join(self, parts: Sequence[str]) -> bool:
        return any(part in self.new for part in parts)

    def add_word(self, parts: Sequence[str], count: int, *, eager: bool) -> None:
        # Growing outward from a new token means that no merge joins two old ones.
        tokens = self._apply_merges(list(parts))
        while len(tokens) > 1:
            index = next((i for i, token in enumerate(tokens) if token in self.new), 0)
            index = min(index, len(tokens) - 2)
            self.add_merge(tokens[index], tokens[index + 1], count)
            tokens = self._apply_merges(tokens)

    def add_like(self, token: str, old: str, count: int) -> None:
        family = self.family
        letters = token.removeprefix(family.prefix).removesuffix(family.suffix)
        symbols = family.symbols(letters, initial=False)
        if not token.startswith(family.prefix):
            symbols[0] = letters[0]
        if token.endswith(family.suffix):
            symbols[-1] += family.suffix
        if len(symbols) == 1:
            self.add(token, count)
        elif all(symbol in self for symbol in symbols):
            self.add_word(symbols, count, eager=True)

    def merge_ancestors(self, token: str) -> list[str]:
        merges = self._merges_by_result.get(token, [])
        if len(merges) > 1 and not (self.family.prefix or self.family.suffix):  # Only one of them is ever taken.
            parts = self._apply_merges(list(token), until=2)
            merges = [merge for merge in merges if list(merge) == parts]
        return [step for merge in merges for part in merge for step in (*self.merge_ancestors(part), part)]

    @cached_property
    def _merges_by_result(self) -> dict[str, list[tuple[str, str]]]:
        merges: dict[str, list[tuple[str, str]]] = {}
        for left, right in self.ranks:
            merges.setdefault(self.join([left, right]), []).append((left, right))
        return merges

    def add_merge(self, left: str, right: str, count: int) -> None:
        if (left, right) not in self.ranks:
            self.ranks[left, right] = len(self.family.spec["merges"]) + len(self.new_merges)
            self.new_merges.append((left, right))
            self.add(self.join([left, right]), count, [left, right])

    def _apply_merges(self, tokens: list[str], until: int = 1) -> list[str]:
        """Merge in place, lowest rank first, until no merge applies or only `until` tokens are left."""
        while len(tokens) > until:
            ranked = [(self.ranks[pair], i) for i, pair in enumerate(pairwise(tokens)) if pair in self.ranks]
            if not ranked:
                break
            _, index = min(ranked)
            tokens[index : index + 2] = [self.join(tokens[index : index + 2])]
        return tokens


def _build(spec: dict[str, Any]) -> BPE:
    settings = {name: value for name, value in spec.items() if value is not None and name != "type"}
    settings["merges"] = [tuple(pair) for pair in spec["merges"]]
    return BPE(**settings)
