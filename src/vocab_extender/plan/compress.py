"""Tokens that shorten the text.

The stock BPE trainer does the learning for every family. It is given words in which each old token is
one character, so its merges join old tokens, and they are mapped back afterwards.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import regex
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from ..data.source import Source
from ..scan.sample import NO_LIMIT, row_keys
from ..scan.tally import Scan
from ..vocab.bpe import BpeEditor
from ..vocab.family import Editor
from ..vocab.view import View

SAMPLE_CHARACTERS = 10_000_000
CELL_CHARACTERS = 50_000
MIN_COUNT = 2
LONGEST = 32  # In old tokens.
_BASE = 0x10000  # Above the surrogates and all white space.


def sample_texts(source: Source, scan: Scan) -> tuple[list[str], float]:
    """About `SAMPLE_CHARACTERS` of the text, by the hash of the row number, and the share that this is."""
    characters = sum(tally.characters for tally in scan.columns.values())
    wanted = SAMPLE_CHARACTERS / max(min(characters, scan.num_rows * CELL_CHARACTERS), 1)
    limit = min(int(NO_LIMIT * wanted), NO_LIMIT)
    texts: list[str] = []
    for batch in source.batches(list(scan.columns)):
        picked = row_keys(batch.start, batch.start + batch.num_rows) <= limit
        for cells in batch.columns.values():
            texts += (text[:CELL_CHARACTERS] for text in cells.where(picked[cells.rows]).texts.to_pylist())
    return texts, max(sum(map(len, texts)), 1) / max(characters, 1)


def add_compressing(view: View, editor: Editor, texts: Sequence[str], budget: int, share: float) -> None:
    """Add up to `budget` tokens. `view` previews the editor as it stands."""
    words = Counter(chain.from_iterable(view.pre_tokens(texts)))
    names = {index: token for token, index in editor.vocab().items()}
    runs, characters = _runs(view, editor, words, names)
    is_bpe = isinstance(editor, BpeEditor)
    # Only BPE needs the steps on the way to a token, so the others can choose from more.
    merges = _learn(runs, budget if is_bpe else 3 * budget)

    def spelt(symbols: str) -> list[str]:
        return [names[ord(symbol) - _BASE] for symbol in symbols]

    if not isinstance(editor, BpeEditor):
        _add_pieces(editor, [(spelt(a + b), uses) for a, b, uses, _ in merges], words, budget, share)
        return
    # A character is at least as common as any merge that holds it, so it comes first.
    ranked = [(count * (len(view.fallback_tokens(c)) - 1), count, c, "") for c, count in sorted(characters.items())]
    ceiling = sys.maxsize
    for left, right, _, count in merges:
        ceiling = min(ceiling, count)
        ranked.append((ceiling, count, editor.join(spelt(left)), editor.join(spelt(right))))
    limit = len(editor.new) + budget
    for saving, count, left, right in sorted(ranked, key=lambda item: -item[0]):
        if len(editor.new) >= limit or not saving:
            break
        if right:
            editor.add_merge(left, right, round(count / share))
        elif count >= MIN_COUNT:
            editor.add(left, round(count / share), view.fallback_tokens(left))


def _runs(view: View, editor: Editor, words: Counter[str], names: dict[int, str]) -> tuple[Counter[str], Counter[str]]:
    """Stretches of tokens that may be joined, one character a token, and the characters that fall back to bytes.

    Byte tokens cannot be joined, so each such character stands as a token to come, and is put in `names`.
    """
    model = view.family.model
    characters: Counter[str] = Counter()
    if view.family.byte_fallback and isinstance(editor, BpeEditor):
        for word, count in words.items():
            for character in word:
                if character not in editor and len(view.fallback_tokens(character)) > 1:
                    characters[character] += count
        names.update(enumerate(sorted(characters), max(names) + 1))
        merges = [tuple(pair) for pair in editor.spec["merges"] + editor.new_merges]
        model = models.BPE({token: i for i, token in names.items()}, merges, byte_fallback=True)
    sequences = [encoding.ids for encoding in _encode(model, words)]

    # A vocabulary with no token of two digits was built to split numbers.
    splits_digits = not any(
        regex.search(r"[0-9]{2}", t) for t in editor.old if t[0] not in "<[" and t not in view.added_ids
    )
    spelling = {}
    for index in set(chain.from_iterable(sequences)):
        token, symbol = names.get(index, ""), chr(_BASE + index)
        if (
            token in ("", view.family.unk_token)
            or token in view.added_ids
            or regex.fullmatch(r"<0x..>", token)
            or (splits_digits and regex.search(r"[0-9]", token))
            or (not view.byte_level and regex.fullmatch(r"[,.;:!?，。；：！？、]+", token))
        ):
            spelling[index] = " "
        else:
            spelling[index] = " " + symbol if view.marker and token.startswith(view.marker) else symbol
    runs: Counter[str] = Counter()
    for ids, count in zip(sequences, words.values(), strict=True):
        for run in "".join(map(spelling.__getitem__, ids)).split():
            if len(run) > 1:
                runs[run] += count
    return runs, characters


def _learn(runs: Counter[str], size: int) -> list[tuple[str, str, int, int]]:
    """Merges in order, each with how often its token is used in the end, and how often it is made."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    trainer = trainers.BpeTrainer(
        vocab_size=len(set("".join(runs))) + size,
        min_frequency=MIN_COUNT,
        max_token_length=LONGEST,
        show_progress=False,
    )
    learner.train_from_iterator((f"{run} " * count for run, count in runs.items()), trainer)
    spec = json.loads(learner.model.__getstate__())
    uses = dict(zip(spec["vocab"], _uses(learner.model, runs, len(spec["vocab"])), strict=True))
    made = dict(uses)
    for left, right in reversed(spec["merges"]):
        made[left] += made[left + right]
        made[right] += made[left + right]
    return [(left, right, uses[left + right], made[left + right]) for left, right in spec["merges"]]


def _add_pieces(
    editor: Editor, candidates: list[tuple[list[str], int]], words: Counter[str], budget: int, share: float
) -> None:
    """Add the WordPiece or Unigram pieces that save most, and keep those that the real model then uses."""
    useful = sorted((item for item in candidates if item[1] >= MIN_COUNT), key=lambda c: -c[1] * (len(c[0]) - 1))
    start = len(editor.new)
    for parts, _ in useful[: 2 * budget]:
        editor.add_word(parts, 0, eager=False)
    for keep in budget * 3 // 2, budget * 9 // 8, budget, budget:
        uses = _uses(editor.build(), words, editor.first_id + len(editor.new))[editor.first_id :]
        learned = list(zip(editor.new, uses, strict=True))[start:]
        learned.sort(key=lambda item: -item[1] * (len(editor.new[item[0]].parts) - 1))
        for rank, (token, count) in enumerate(learned):
            editor.new[token].count = round(count / share)
            if rank >= keep or not count:
                del editor.new[token]


def _uses(model: models.Model, words: Counter[str], size: int) -> list[int]:
    sequences = [encoding.ids for encoding in _encode(model, words)]
    ids = np.fromiter(chain.from_iterable(sequences), np.int64)
    weights = np.repeat(np.fromiter(words.values(), np.int64), list(map(len, sequences)) or 0)
    return np.bincount(ids, weights, size).astype(np.int64).tolist()


def _encode(model: models.Model, words: Counter[str]) -> Iterator:
    tokenizer, listed = Tokenizer(model), list(words)
    for start in range(0, len(listed), 10_000):
        yield from tokenizer.encode_batch_fast(listed[start : start + 10_000])
