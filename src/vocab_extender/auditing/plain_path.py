"""The plain way to find loss: give the text to the tokenizer. It defines what the fast way must count."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import regex

from .._utils.characters import UNSPACED
from ..tokenizer.components import has_python
from ..tokenizer.view import TokenizerView
from .counts import ColumnCounts

CACHED_WORDS = 100_000
_WORD = regex.compile(r" ?[^ ]+")


class WordLoss(NamedTuple):
    cause: str
    unk_tokens: int
    characters: Sequence[str]
    words: Sequence[str]


class PlainPath:
    def __init__(self, view: TokenizerView) -> None:
        self.view = view
        self._whole_words = has_python(view.steps["pre_tokenizer"])
        self._cache: dict[str, WordLoss | None] = {}

    def count(self, texts: Mapping[str, int], counts: ColumnCounts) -> set[str]:
        """Add the losses of `texts`, each as many times as it occurs, and return the texts that have any."""
        lossy = set()
        uses: Counter[str] = Counter()
        losses = {}
        for (text, times), words in zip(texts.items(), self.view.pre_tokens(texts), strict=True):
            for word in words:
                if loss := self.loss_of(word):
                    losses[word] = loss
                    uses[word] += times
                    lossy.add(text)
        for word, times in uses.items():
            loss = losses[word]
            counts.unk_tokens += loss.unk_tokens * times
            counts.causes[loss.cause] += (len(loss.characters) or 1) * times
            if loss.cause == "too_long" and UNSPACED.search(self.view.readable(word)):
                counts.long_phrases += times
            for character in loss.characters:
                counts.lost[character] += times
        counts.words.update((key, times) for word, times in uses.items() for key in losses[word].words)
        return lossy

    def loss_of(self, word: str) -> WordLoss | None:
        """What is lost in one pre-token, as readable text."""
        if word in self._cache:
            return self._cache[word]
        loss = self._find(word)
        if len(self._cache) >= CACHED_WORDS:
            self._cache.clear()
        if len(word) < 50:
            self._cache[word] = loss
        return loss

    def key_of(self, pre_tokens: list[str], initial: bool) -> str:
        """The key in `ColumnCounts.words` for a segmenter's word. Unspaced words get one token wherever they stand."""
        text = self.view.readable("".join(pre_tokens)).strip(" ")
        family = self.view.family
        marks_word_start = family.prefix or family.suffix or (self.view.space_marker and not UNSPACED.search(text))
        return " " + text if marks_word_start and (initial or len(pre_tokens) > 1) else text

    def _find(self, word: str) -> WordLoss | None:
        view = self.view
        loss = view.family.find_loss(word)
        if loss is None:
            return None
        text = view.readable(word)
        # Where the start of a word has its own spelling, a leading space records that.
        lead = " " if view.family.prefix or view.family.suffix else ""
        if loss.cause == "too_long":
            return WordLoss(loss.cause, loss.unk_tokens, (), [lead + text])
        if view.byte_level:
            owners = [index for index, character in enumerate(text) for _ in character.encode()]
            positions = sorted({owners[position] for position in loss.positions})
            characters = [text[position] for position in positions]
        else:
            positions = list(loss.positions)
            characters = [word[position] for position in positions]
        keys = [text[a:b] if a else lead + text[:b] for a, b in self._spans(text, positions)]
        return WordLoss(loss.cause, loss.unk_tokens, characters, keys)

    def _spans(self, text: str, positions: list[int]) -> Iterable[tuple[int, int]]:
        """The lost words of a pre-token, which may be a whole sentence."""
        lost = set(positions)
        for match in _WORD.finditer(text):
            start, end = match.span()
            if self._whole_words or not UNSPACED.search(text, start, end):
                if not lost.isdisjoint(range(start, end)):
                    yield start, end
                continue
            for is_lost, run in groupby(range(start, end), lost.__contains__):
                if is_lost:
                    indices = list(run)
                    yield indices[0], indices[-1] + 1
