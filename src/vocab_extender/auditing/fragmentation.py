"""How finely a tokenizer cuts text that it does not lose."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, groupby

import numpy as np

from .._utils.characters import quarter_words
from ..results import Fragmentation
from ..tokenizer.view import TokenizerView

SHOWN_WORDS = 50
HELD_WORDS = 200_000
COSTLY_TOKENS = 3
LONGEST_WORD = 40
WINDOW, CONTEXT = 100_000, 2_000  # In characters. Tokenizing takes about a hundred times the memory of its text.


@dataclass
class WordCosts:
    tokens: int = 0
    quarter_words: int = 0
    characters: int = 0
    split_characters: int = 0
    costs: Counter[str] = field(default_factory=Counter)

    def merge(self, other: "WordCosts", sign: int = 1) -> None:
        for name in "tokens", "quarter_words", "characters", "split_characters":
            setattr(self, name, getattr(self, name) + sign * getattr(other, name))
        if sign > 0:
            self.costs.update(other.costs)
        else:
            self.costs -= other.costs
        if len(self.costs) > 2 * HELD_WORDS:
            self.costs = Counter(dict(self.costs.most_common(HELD_WORDS)))

    def summary(self) -> Fragmentation:
        return Fragmentation(
            tokens_per_word=self.tokens / max(self.quarter_words / 4, 1),
            byte_split_rate=self.split_characters / max(self.characters, 1),
            costliest_words=dict(heapq.nsmallest(SHOWN_WORDS, self.costs.items(), lambda i: (-i[1], i[0]))),
        )


def measure(view: TokenizerView, texts: Sequence[str]) -> WordCosts:
    """Tokenize `texts` in bounded memory, and count tokens by word and the characters that several tokens share."""
    total = WordCosts()
    short = [text for text in texts if len(text) <= WINDOW]
    for _, group in groupby(zip(short, accumulate(map(len, short)), strict=True), lambda item: item[1] // WINDOW):
        total.merge(_costs(view, [text for text, _ in group])[0])
    for text in (text for text in texts if len(text) > WINDOW):
        # A window adds what it costs beyond the text before it. That also takes back the effect of the last cut.
        left = 0
        for start in range(0, len(text), WINDOW):
            costs, starts = _costs(view, [text[left : start + WINDOW]])
            total.merge(costs)
            total.merge(_costs(view, [text[left:start]])[0], sign=-1)
            # Going on from where a token starts keeps the rhythm of a long run, such as `aaaa…`.
            goal = start + WINDOW - CONTEXT - left
            left += int(starts[(starts <= goal) & (starts > goal - CONTEXT)].max(initial=0)) or goal
    return total


def expected_saving(view: TokenizerView, texts: Sequence[str], min_count: int) -> float:
    """About the least share of tokens that `compress=` saves. A pair's first use gains nothing, as in unseen text."""
    encodings = list(view.encode(view.encoder, dict.fromkeys(texts)))
    ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)
    words = np.fromiter(chain.from_iterable(encoding.word_ids for encoding in encodings), np.int64)
    words += np.repeat(np.arange(len(encodings)), list(map(len, encodings))) << 32
    total, saved = len(ids), 0
    for _ in range(12):
        pairs = np.where(words[:-1] == words[1:], ids[:-1] << 32 | ids[1:], -1 - np.arange(max(len(ids) - 1, 0)))
        kinds, counts = np.unique(pairs, return_inverse=True, return_counts=True)[1:]
        # Each pair that is commoner than its neighbours is merged at once.
        ranks = np.pad(counts[kinds] * len(counts) + kinds, 1)
        best = np.flatnonzero((counts[kinds] >= min_count) & (ranks[1:-1] > ranks[:-2]) & (ranks[1:-1] >= ranks[2:]))
        saved += len(best) - len(np.unique(kinds[best]))
        ids[best] = ids.max(initial=0) + 1 + kinds[best]
        ids, words = np.delete(ids, best + 1), np.delete(words, best + 1)
    return saved / max(total, 1)


def _costs(view: TokenizerView, texts: Sequence[str]) -> tuple[WordCosts, np.ndarray]:
    """Also where each token starts."""
    word_ids: list[int | None] = []
    offsets: list[int] = []
    lengths = []
    for encoding in view.encode(view.encoder, texts):
        word_ids += encoding.word_ids
        offsets += chain.from_iterable(encoding.offsets)
        lengths.append(len(encoding))
    joined = "".join(texts)
    if not any(lengths):
        return WordCosts(0, quarter_words(" ".join(texts)), len(joined)), np.zeros(0, int)
    text_of = np.repeat(np.arange(len(texts)), lengths)
    word_of, spans = np.array(word_ids), np.array(offsets)
    starts, ends = spans.reshape(-1, 2).T + np.cumsum([0, *map(len, texts)])[text_of]

    firsts = np.flatnonzero(np.r_[True, (np.diff(text_of) != 0) | (np.diff(word_of) != 0)])
    sizes = np.diff(firsts, append=len(word_of))
    left, right = starts[firsts], ends[firsts + sizes - 1]
    costly = (sizes >= COSTLY_TOKENS) & (right - left <= LONGEST_WORD)
    costs: Counter[str] = Counter()
    for start, end, size in np.stack([left, right, sizes], 1)[costly].tolist():
        costs[joined[start:end].strip()] += size
    del costs[""]

    split = 0
    if view.byte_level or view.family.byte_fallback:
        shared = np.unique(starts[1:][starts[1:] < ends[:-1]])
        split = sum(not joined[index].isascii() for index in shared.tolist())
    return WordCosts(len(word_of), quarter_words(" ".join(texts)), len(joined), split, costs), starts
