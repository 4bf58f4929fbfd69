"""A `tokenizers` backend that stands in for a tokenizer written in Python, so that the plain path can audit it.

Its normalizer calls the real tokenizer. If that ends in WordPiece, the normalizer writes out the words and a real
WordPiece splits them, so that every kind of token can be planned. Otherwise it writes out the finished tokens, which
the vocabulary only looks up.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, NormalizedString, Regex, Tokenizer, models, normalizers, pre_tokenizers

from .._utils.characters import REPLACEMENT
from .family import Editor, Family, Loss, VocabularyEdit
from .python_tokenizers import pieces_of, shallow_copy

SEPARATOR = "\U0010fffe"
EVERYTHING = Regex(r"[\s\S]+")
UNKNOWN_LETTER = "\U00010480"  # Of Osmanya, which no vocabulary of characters has.
SUFFIXES = "</w>", "@@"


def mirror_of(wrapper: Any) -> Tokenizer:
    ids = {token: index for token, index in wrapper.get_vocab().items() if not "\ud800" <= token <= "\udfff"}  # CANINE
    unk = str(wrapper.unk_token) if wrapper.unk_token in ids else next(iter(ids))
    drops_text = _drops_text(wrapper, ids)
    writer: _WriteWords | _WriteTokens
    if name := _wordpiece_in(wrapper):
        limit = vars(wrapper)[name].max_input_chars_per_word
        mirror = Tokenizer(models.WordPiece(ids, unk_token=unk, max_input_chars_per_word=limit))
        writer = _WriteWords(wrapper, name)
    else:
        mirror = Tokenizer(models.BPE(ids, [], ignore_merges=True) if drops_text else models.WordLevel(ids, unk))
        writer = _WriteTokens(wrapper, ids, drops_text=drops_text)
    mirror.normalizer = normalizers.Normalizer.custom(writer)
    mirror.pre_tokenizer = pre_tokenizers.Split(SEPARATOR, "removed")
    if wrapper.unk_token in ids and not drops_text:  # Its own spelling in the text is no loss.
        mirror.add_special_tokens([AddedToken(unk, normalized=False)])
    return mirror


def added_tokens_of(wrapper: Any) -> dict[int, AddedToken]:
    tokens = getattr(wrapper, "added_tokens_decoder", {}) if hasattr(wrapper, "tokens_trie") else {}
    return {index: token for index, token in tokens.items() if isinstance(token, AddedToken)}


def _wordpiece_in(wrapper: Any) -> str | None:
    """The attribute that splits a word into pieces, if it does so as BERT does."""
    found = (name for name, part in vars(wrapper).items() if hasattr(part, "max_input_chars_per_word"))
    return next((name for name in found if any(t.startswith("##") for t in vars(wrapper)[name].vocab)), None)


def _drops_text(wrapper: Any, ids: Mapping[str, int]) -> bool:
    """Whether it is a vocabulary of characters that drops unknown ones, as VITS does, and writes no UNK."""
    added = {token.content for token in added_tokens_of(wrapper).values()}
    is_alphabet = all(len(token) == 1 or token in added for token in ids)
    return is_alphabet and not pieces_of(wrapper, UNKNOWN_LETTER)[1]


class _WholeWords:
    def tokenize(self, text: str) -> list[str]:
        return text.split()


class _WriteWords:
    def __init__(self, wrapper: Any, splitter: str) -> None:
        self.wrapper = shallow_copy(wrapper, **{splitter: _WholeWords()})

    def normalize(self, text: NormalizedString) -> None:
        text.replace(EVERYTHING, SEPARATOR.join(self.wrapper.tokenize(text.normalized)))


class _WriteTokens:
    def __init__(self, wrapper: Any, ids: dict[str, int], *, drops_text: bool) -> None:
        self.wrapper, self.ids, self.drops_text = wrapper, ids, drops_text
        self.any_known = next(token for token in ids if token and token != wrapper.unk_token)

    def normalize(self, text: NormalizedString) -> None:
        tokens, ids = pieces_of(self.wrapper, text.normalized)
        unk, unk_id = self.wrapper.unk_token, self.wrapper.unk_token_id
        hidden = self._lost_runs(text.normalized, tokens.count(unk)) if unk in tokens else []
        written = []
        for token, index in zip(tokens, ids, strict=True):
            if index != unk_id or self.drops_text:
                written.append(token if token and token in self.ids else self.any_known)
            else:
                lost = hidden.pop(0) if token == unk else token
                written.append(lost if lost and lost not in self.ids else REPLACEMENT * 2)
        if self.drops_text:  # A letter that the vocabulary lacks is tried in lower case.
            lowered = "".join(c if c in self.ids else c.lower() for c in text.normalized if not c.isspace())
            written += [character for character in lowered if character not in self.ids]
        text.replace(EVERYTHING, SEPARATOR.join(written))

    def _lost_runs(self, text: str, count: int) -> list[str]:
        """The text behind each of `count` UNK tokens, guessed from the characters that become UNK on their own."""
        lost = {c for c in set(text) if self.wrapper.unk_token_id in pieces_of(self.wrapper, c)[1]}
        runs = ["".join(run) for is_lost, run in groupby(text, lost.__contains__) if is_lost]
        if len(runs) < count:  # It writes one UNK for each character, not for each run.
            runs = list("".join(runs))
        return [*runs[: count - 1], "".join(runs[count - 1 :]), *[""] * count]


class ListFamily(Family):
    """Each pre-token is one token or is lost."""

    trainer_limits_alphabet = False

    def __init__(self, vocabulary: models.WordLevel) -> None:
        super().__init__(vocabulary)
        self.unk_token = vocabulary.unk_token
        self.suffix = next((end for end in SUFFIXES if any(self.has(letter + end) for letter in "aeot")), "")

    def find_loss(self, word: str) -> Loss | None:
        if self.has(word):
            return None
        word = word.removesuffix(self.suffix) or word
        every = [index for index, character in enumerate(word) if character != "▁" or len(word) == 1]
        return Loss("unknown", 1, [index for index in every if not self.never_loses(word[index])] or every)

    def editor(self, added: Mapping[str, int]) -> "ListEditor":
        return ListEditor(self, added)

    def extended(self, added: Mapping[str, int], edit: VocabularyEdit) -> models.WordLevel:
        return models.WordLevel(self.ids(added, edit.tokens), unk_token=self.unk_token)


class ListEditor(Editor):
    def split(self, word: str, *, initial: bool = True) -> list[str]:
        return [word] if word in self else list(word)

    def is_safe_to_join(self, parts: Sequence[str]) -> bool:
        return False
