"""WordPiece: greedy longest match, and one UNK for a whole word that fails."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from tokenizers.models import WordPiece

from .byte_level import bytes_to_symbols
from .components import Step, splitting
from .family import BYTE_TOKEN, Editor, Family, Loss, VocabularyEdit

MAX_UTF8_BYTES = 4  # Of one character.


class WordPieceFamily(Family):
    unk_token: str
    greedy = True

    def __init__(self, vocabulary: WordPiece) -> None:
        super().__init__(vocabulary)
        self.unk_token = vocabulary.unk_token
        self.prefix = vocabulary.continuing_subword_prefix
        self.max_word_length = vocabulary.max_input_chars_per_word
        if not self.has(vocabulary.unk_token):
            vocab = self.spec["vocab"]
            self.vocabulary = self._build(vocab | {vocabulary.unk_token: len(vocab)})

    def _build(self, vocab: dict[str, int], bytes_each: int = 1) -> WordPiece:
        return WordPiece(
            vocab,
            unk_token=self.unk_token,
            continuing_subword_prefix=self.prefix,
            max_input_chars_per_word=self.max_word_length * bytes_each,
        )

    def find_loss(self, word: str) -> Loss | None:
        if len(word) > self.max_word_length:
            return Loss("too_long", 1, ())
        if self.has(word) or self.vocabulary.tokenize(word)[0].value != self.unk_token:
            return None
        positions = [start for start, token in _match(word, self.prefix, self.has, True) if not self.has(token)]
        return Loss("unknown", 1, positions) if positions else None

    def editor(self, added: Mapping[str, int]) -> "WordPieceEditor":
        return WordPieceEditor(self, added)

    def restricted(self, tokens: Sequence[str]) -> WordPiece:
        return self._build({token: index for index, token in enumerate(tokens)})

    def extended(self, added: Mapping[str, int], edit: VocabularyEdit) -> WordPiece:
        if not edit.byte_fallback:
            return self._build(self.ids(added, edit.tokens))
        old = {token if token in added else _in_bytes(token): index for token, index in self.ids(added).items()}
        new = {token: index for index, token in enumerate(edit.tokens, max(old.values()) + 1)}
        return self._build(old | new, MAX_UTF8_BYTES)


class WordPieceEditor(Editor):
    def edit(self) -> VocabularyEdit:
        if not self.byte_fallback:
            return super().edit()
        added = {token.text for token in self.added}
        tokens = tuple(token if token in added else _in_bytes(token) for token in self.new)
        return replace(super().edit(), tokens=tokens)

    def split(self, word: str, *, initial: bool = True) -> list[str]:
        return [token for _, token in _match(word, self.family.prefix, self.__contains__, initial)]

    def is_safe_to_join(self, parts: Sequence[str]) -> bool:
        # The new piece also matches the start of longer words. Those were lost at the same character, unless an
        # old piece covered that character and went on past the new piece's end.
        for index, part in enumerate(parts):
            if index and self._is_start_of_old_piece(self.join(parts[index:])):
                return False
            if part not in self.old:
                return True
        return False

    def _is_start_of_old_piece(self, text: str) -> bool:
        index = bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self.old)


def cutting_step(length: int) -> Step:
    """The pre-tokenizer's step that cuts a word into parts that are not too long."""
    return splitting(f"[\\s\\S]{{1,{length}}}")


def _in_bytes(token: str) -> str:
    if byte := BYTE_TOKEN.search(token):
        return token.replace(byte[0], bytes_to_symbols(bytes.fromhex(byte[1])))
    return bytes_to_symbols(token.encode())


def _match(word: str, prefix: str, has: Callable[[str], bool], initial: bool) -> list[tuple[int, str]]:
    """WordPiece's own matching, except that it steps over a character that it cannot match."""
    tokens = []
    start = 0
    while start < len(word):
        lead = "" if initial and start == 0 else prefix
        end = len(word)
        while end > start + 1 and not has(lead + word[start:end]):
            end -= 1
        tokens.append((start, lead + word[start:end]))
        start = end
    return tokens
