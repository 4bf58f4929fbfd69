"""Counting the tokens of the sampled examples, which is most of an audit's cost."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..tokenizer.view import TokenizerView
from .character_flags import flags_for

JOINED_WORDS = 500  # A call has a cost of its own, so words are tokenized many at a time.
MANY_WORDS, STANDS_FOR = 20_000, 4
_HAN = re.compile("[\u4e00-\u9fff]+")


def count_tokens(view: TokenizerView, texts: Sequence[str], *, exact: bool = True) -> int:
    """The total. Where a word's tokens do not depend on its neighbours, each is tokenized once.

    Most of the work is then in the words that occur once. If an estimate will do, some stand for the rest.
    """
    flags = flags_for(view)
    drops_spaces = flags is not None and flags.parts_at_spaces
    if not drops_spaces and not _cuts_before_words(view):
        return _encode(view, Counter(texts))
    total = 0
    pieces: Counter[str] = Counter()
    words: Counter[str] = Counter()
    for text in texts:
        if flags and flags.isolates_han and not text.isascii():  # Each is one token, known or not.
            rest, runs = _HAN.subn(" ", text)
            total += len(text) - len(rest) + runs
            text = rest
        first, *others = text.split(" ")
        if drops_spaces or text.split() == [first, *others]:
            pieces[first] += 1
            words.update(others)
        else:
            pieces[text] += 1
    by_count: dict[int, list[str]] = defaultdict(list)
    for word, count in words.items():
        by_count[count].append(word)
    if not exact and len(by_count[1]) > MANY_WORDS:
        by_count[STANDS_FOR] += sorted(by_count.pop(1))[::STANDS_FOR]
    for count, group in by_count.items():
        for start in range(0, len(group), JOINED_WORDS):
            pieces[" " + " ".join(group[start : start + JOINED_WORDS])] += count
    return total + _encode(view, pieces)


def _encode(view: TokenizerView, texts: Counter[str]) -> int:
    encodings = view.encode(view.encoder, texts, ids_only=True)
    return sum(len(encoding) * count for encoding, count in zip(encodings, texts.values(), strict=True))


def _cuts_before_words(view: TokenizerView) -> bool:
    """GPT-2's pattern always cuts before a lone space, and nothing else looks across that cut."""
    return view.splits_like_gpt2 and not any(" " in token.content or token.rstrip for token in view.added)
