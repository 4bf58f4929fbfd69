"""Tokens that shorten the text. For every family, the candidates are merges of the old tokens."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from string import digits
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import regex
from tokenizers import models

from .._utils.characters import BRACKETED
from ..tokenizer.bpe import BpeEditor
from ..tokenizer.byte_level import symbols_to_bytes
from ..tokenizer.family import Editor
from ..tokenizer.view import TokenizerView
from .commonness import Commonness
from .learning_sample import LearningSample, count_pre_tokens, encode_byte_level, encode_words
from .merges import MIN_COUNT, learn_merges

MAX_PARTS = 32  # In old tokens.
CHARACTERS_PER_TOKEN, MIN_CHARACTERS = 150, 500_000  # More text than this hardly changes what a budget saves.
CURVE_POINTS = 40
_SENTENCE_MARKS = regex.compile(r"[,.;:!?，。；：！？、]+")

Merge = tuple[tuple[str, ...], tuple[str, ...], int]
"""The old tokens of the left and right parts, and how often they meet."""


class _PreTokens(NamedTuple):
    """The pre-tokens to learn from, and the share of the corpus that they were counted in."""

    counts: dict[str, int]
    share: float


def add_compressing(
    old: TokenizerView, editor: Editor, sample: LearningSample, budget: int, commonness: Commonness
) -> tuple[tuple[int, float], ...]:
    """Add up to `budget` tokens, and return the share of tokens that each smaller budget saves."""
    texts, share = sample
    stride = max(sum(map(len, texts)) // max(CHARACTERS_PER_TOKEN * budget, MIN_CHARACTERS), 1)
    subset = texts[::stride]
    share *= max(sum(map(len, subset)), 1) / max(sum(map(len, texts)), 1)
    if not (words := count_pre_tokens(old.preview_steps(editor.edit()), subset)):
        return ()
    start = len(editor.new)
    if isinstance(editor, BpeEditor):
        tokens_before = _add_merges(old, editor, _PreTokens(words, share), budget, commonness)
    else:
        tokens_before = _add_pieces(old, editor, _PreTokens(words, share), budget, commonness)
    gains = [draft.count * share * (len(draft.parts) - 1) for draft in list(editor.new.values())[start:]]
    saved = np.cumsum(sorted(gains, reverse=True)) / tokens_before
    steps = np.linspace(0, len(gains), CURVE_POINTS + 1).astype(int).tolist()
    return tuple((step, round(float(saved[step - 1]), 4)) for step in dict.fromkeys(steps) if step)


def _add_merges(old: TokenizerView, editor: BpeEditor, sample: _PreTokens, budget: int, commonness: Commonness) -> int:
    """Add merges to BPE, and return how many tokens the sample took before."""
    words, share = sample
    view = old.extended(editor.edit())
    family, vocab = view.family, editor.vocab()
    # Byte tokens cannot be joined. So a character that is spelt in bytes needs a token before it can be merged.
    characters: Counter[str] = Counter()
    if family.byte_fallback:
        for word, count in words.items():
            for character in word:
                if character not in vocab and len(view.fallback_tokens(character)) > 1:
                    characters[character] += count
        for character in list(characters):
            if character in commonness.excluded or character in editor.taken_back:
                del characters[character]
        vocab |= {character: index for index, character in enumerate(characters, max(vocab.values()) + 1)}
        encoded = encode_words(models.BPE(vocab, list(editor.ranks), byte_fallback=True), words)
    elif view.byte_level and not (family.prefix or family.suffix or editor.family.ignores_merges):
        encoded = encode_byte_level(family.vocabulary, editor, list(words))
    else:
        encoded = encode_words(family.vocabulary, words)

    # A character saves at least as much as any merge that holds it, so it gets in first.
    savings = {c: count * (len(view.fallback_tokens(c)) - 1) for c, count in characters.items()}
    waiting = sorted((savings[c], c) for c, count in characters.items() if count >= MIN_COUNT)
    limit = len(editor.new) + budget
    merges = _common_merges(view, _merges(view, editor, vocab, words, encoded), budget, commonness)
    while len(editor.new) < limit:
        left, right, count = next(merges, ((), (), 0))
        while waiting and waiting[-1][0] >= count and len(editor.new) < limit:
            _, character = waiting.pop()
            editor.add(character, round(characters[character] / share), view.fallback_tokens(character))
        if not count or len(editor.new) == limit:
            break
        editor.add_merge(editor.join(left), editor.join(right), round(count / share))
    return int(encoded[1] @ list(words.values())) + sum(savings.values())


def _common_merges(
    view: TokenizerView, merges: Iterator[Merge], budget: int, commonness: Commonness
) -> Iterator[Merge]:
    """The merges that are common, and whose two parts are old tokens or were common too."""
    made: set[tuple[str, ...]] = set()
    for left, right, count in commonness.keep_common(merges, lambda merge: view.utf8(merge[0] + merge[1]), budget):
        if all(len(part) == 1 or part in made for part in (left, right)):
            made.add(left + right)
            yield left, right, count


def _add_pieces(view: TokenizerView, editor: Editor, sample: _PreTokens, budget: int, commonness: Commonness) -> int:
    """Add pieces to WordPiece or Unigram, and return how many tokens the sample took before.

    A piece needs no intermediate merges. So add more than the budget, and prune those that save least.
    """
    words, share = sample
    uses: Counter[tuple[str, ...]] = Counter()
    before = _encode_with(editor, words, None)
    used = set(np.unique(before[0]).tolist())
    merges = _merges(view, editor, editor.vocab(), words, before)
    for left, right, count in islice(merges, 3 * budget):
        uses[left] -= count
        uses[right] -= count
        uses[left + right] += count
    start = len(editor.new)
    useful = [parts for parts, count in uses.items() if count >= MIN_COUNT]
    useful.sort(key=lambda parts: -uses[parts] * (len(parts) - 1))
    for parts in islice(commonness.keep_common(useful, view.utf8, budget), 2 * budget):
        editor.add_word(parts, 0, eager=False)
    for keep in budget * 5 // 4, budget, budget:
        ids, lengths = _encode_with(editor, words, used)
        counts = np.bincount(ids, np.repeat(list(words.values()), lengths), editor.first_id + len(editor.new))
        learned = list(zip(editor.new, counts[editor.first_id :].tolist(), strict=True))[start:]
        learned.sort(key=lambda item: -item[1] * (len(editor.new[item[0]].parts) - 1))
        for rank, (token, count) in enumerate(learned):
            editor.new[token].count = round(count / share)
            if rank >= keep or not count:
                del editor.new[token]
    return int(before[1] @ list(words.values()))


def _encode_with(editor: Editor, words: dict[str, int], kept: set[int] | None) -> tuple[np.ndarray, np.ndarray]:
    """The words in the editor's tokens. A large vocabulary is slow to build, so it may hold only the `kept` old ids."""
    vocabulary, ids = editor.trial_vocabulary(set("".join(words)), kept)
    found, lengths = encode_words(vocabulary, words)
    return (found if ids is None else np.array(ids, np.int32)[found]), lengths


def _merges(
    view: TokenizerView,
    editor: Editor,
    vocab: dict[str, int],
    words: dict[str, int],
    encoded: tuple[np.ndarray, np.ndarray],
) -> Iterator[Merge]:
    ids, lengths = encoded
    first_id = max(vocab.values()) + 2  # One more, for an UNK token that only the view's vocabulary has.
    names = {index: token for token, index in vocab.items()}
    parts = {index: (names.get(index, ""),) for index in pc.unique(ids).to_pylist()}
    # A vocabulary with no token of two digits was built to split numbers.
    ordinary = (token for token in vocab if token[:1] not in "<[" and token not in view.added_ids)
    splits_digits = not regex.search(r"[0-9]{2}", " ".join(ordinary))
    alone, starts_word = np.zeros((2, first_id), bool)
    for index, (token,) in parts.items():
        starts_word[index] = bool(view.space_marker) and token.startswith(view.space_marker)
        alone[index] = bool(
            token in ("", view.family.unk_token)
            or token in view.added_ids
            or BRACKETED.fullmatch(token)  # A byte, or a marker.
            or (splits_digits and not set(digits).isdisjoint(token))
            or (not view.byte_level and _SENTENCE_MARKS.fullmatch(token))
        )
    joinable = (~alone)[ids] & np.roll((~alone & ~starts_word)[ids], -1)
    joinable[np.cumsum(lengths)[lengths > 0] - 1] = False
    tokens: dict[int, tuple[str, ...]] = dict(parts)

    def allowed(left: int, right: int) -> bool:
        joined = tokens[left] + tokens[right]
        if len(joined) > MAX_PARTS or editor.join(joined) in editor.taken_back:
            return False
        return not view.byte_level or _keeps_characters_whole("".join(tokens[left]), "".join(tokens[right]))

    weights = np.repeat(np.fromiter(words.values(), np.int32), lengths)
    for index, (left, right, count) in enumerate(learn_merges(ids, joinable, weights, first_id, allowed), first_id):
        tokens[index] = tokens[left] + tokens[right]
        yield tokens[left], tokens[right], count


def _keeps_characters_whole(left: str, right: str) -> bool:
    """Bytes join within a character, and whole characters join each other. A part of one and its neighbour do not."""
    if 0x80 <= symbols_to_bytes(right[0])[0] < 0xC0:
        return True
    return "\ufffd" not in symbols_to_bytes(left + right).decode(errors="replace")
