"""A `tokenizers` backend that stands in for a tokenizer written in Python, so that the plain path can audit it.

Its normalizer calls the real tokenizer and writes out the tokens. Its vocabulary only looks them up.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, NormalizedString, Regex, Tokenizer, models, normalizers, pre_tokenizers

from ..characters import REPLACEMENT
from .family import Editor, Family, Loss, VocabularyEdit
from .python_tokenizers import pieces_of

BETWEEN = "\U0010fffe"
EVERYTHING = Regex(r"[\s\S]+")


def mirror_of(wrapper: Any) -> Tokenizer:
    ids = wrapper.get_vocab()
    unk = str(wrapper.unk_token) if wrapper.unk_token in ids else next(iter(ids))
    mirror = Tokenizer(models.WordLevel(ids, unk_token=unk))
    mirror.normalizer = normalizers.Normalizer.custom(_WriteTokens(wrapper, ids))
    mirror.pre_tokenizer = pre_tokenizers.Split(BETWEEN, "removed")
    if wrapper.unk_token in ids:  # Its own spelling in the text is no loss.
        mirror.add_special_tokens([AddedToken(unk, normalized=False)])
    return mirror


def added_ids_of(wrapper: Any) -> dict[str, int]:
    tokens = wrapper.added_tokens_decoder if hasattr(wrapper, "encoder") else {}
    return {str(token): index for index, token in tokens.items()}


class _WriteTokens:
    def __init__(self, wrapper: Any, ids: dict[str, int]) -> None:
        self.wrapper, self.ids = wrapper, ids
        self.any_known = next(token for token in ids if token and token != wrapper.unk_token)

    def normalize(self, text: NormalizedString) -> None:
        tokens, ids = pieces_of(self.wrapper, text.normalized)
        unk, unk_id = self.wrapper.unk_token, self.wrapper.unk_token_id
        hidden = self._lost_runs(text.normalized, tokens.count(unk)) if unk in tokens else []
        written = []
        for token, index in zip(tokens, ids, strict=True):
            if index != unk_id:
                written.append(token if token and token in self.ids else self.any_known)
            else:
                lost = hidden.pop(0) if token == unk else token
                written.append(lost if lost and lost not in self.ids else REPLACEMENT * 2)
        text.replace(EVERYTHING, BETWEEN.join(written))

    def _lost_runs(self, text: str, count: int) -> list[str]:
        """Some tokenizers write UNK in place of what they lose. That is then the characters that are lost alone."""
        lost = {c for c in set(text) if self.wrapper.unk_token_id in pieces_of(self.wrapper, c)[1]}
        runs = ["".join(run) for is_lost, run in groupby(text, lost.__contains__) if is_lost]
        runs = list("".join(runs)) if len(runs) < count else runs
        return [*runs[: count - 1], "".join(runs[count - 1 :]), *[""] * count]


class ListFamily(Family):
    """Each pre-token is one token or is lost."""

    trainer_limits_alphabet = False

    def __init__(self, vocabulary: models.WordLevel) -> None:
        super().__init__(vocabulary)
        self.unk_token = vocabulary.unk_token

    def find_loss(self, word: str) -> Loss | None:
        if self.has(word):
            return None
        every = [index for index, character in enumerate(word) if character != "▁" or len(word) == 1]
        return Loss("unknown", 1, [index for index in every if not self.has(word[index])] or every)

    def editor(self, added: Mapping[str, int]) -> "ListEditor":
        return ListEditor(self, added)

    def extended(self, added: Mapping[str, int], edit: VocabularyEdit) -> models.WordLevel:
        return models.WordLevel(self.ids(added, edit.tokens), unk_token=self.unk_token)


class ListEditor(Editor):
    def split(self, word: str, *, initial: bool = True) -> list[str]:
        return list(word)

    def spares_clean_text(self, parts: Sequence[str]) -> bool:
        return False
