"""The text that a plan learns from: a seeded sample and, for `compress=`, its pre-tokens in their old encoding."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import regex
from tokenizers import Tokenizer, models

from ..auditing.sample import NO_LIMIT, example_keys
from ..data.batches import Batch
from ..data.cells import Cells, cut_short
from ..data.corpus import Corpus
from ..results import Report
from ..tokenizer.bpe import BpeEditor
from ..tokenizer.byte_level import bytes_to_symbols, symbols_to_bytes
from ..tokenizer.view import TokenizerView

SAMPLE_CHARACTERS = 5_000_000
CELL_CHARACTERS = 50_000
BYTE_LEVEL_SPLIT = regex.compile(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")


class LearningSample(NamedTuple):
    texts: list[str]
    share: float
    """Of the corpus's characters."""


def learning_sample(corpus: Corpus | None, report: Report) -> LearningSample:
    """About `SAMPLE_CHARACTERS` of the text that `report` is about, picked by the hash of the example number."""
    if corpus is None:
        return LearningSample([], 1.0)
    wanted = SAMPLE_CHARACTERS / max(min(report.num_characters, report.num_rows * CELL_CHARACTERS), 1)
    limit = min(int(NO_LIMIT * wanted), NO_LIMIT)
    picked = [part for parts in corpus.collect(partial(_picked, limit)) for part in parts]
    texts: list[str] = []
    for name in report.columns:
        if parts := [cells for column, cells in picked if column == name]:
            order = np.argsort(np.concatenate([cells.examples for cells in parts]), kind="stable")
            column = pa.concat_arrays([cells.texts for cells in parts]).take(order)
            texts += column.to_numpy(zero_copy_only=False).tolist()
    return LearningSample(texts, max(sum(map(len, texts)), 1) / max(report.num_characters, 1))


def _picked(limit: int, batch: Batch) -> list[tuple[str, Cells]]:
    wanted = example_keys(batch.numbers) <= limit
    found = ((name, cells.where(wanted[cells.examples])) for name, cells in batch.columns.items())
    return [
        (name, Cells(cut_short(cells.texts, CELL_CHARACTERS), batch.numbers[cells.examples])) for name, cells in found
    ]


def count_pre_tokens(view: TokenizerView, texts: Sequence[str]) -> dict[str, int]:
    """The pre-tokens, as the vocabulary spells them."""
    if not view.splits_like_gpt2 or view.steps["pre_tokenizer"][0]["add_prefix_space"]:
        return Counter(chain.from_iterable(view.pre_tokens(texts)))
    # This pre-tokenizer is one fixed pattern. Run here, it does not have to track each byte's offsets.
    added = regex.compile("|".join(regex.escape(token.content) for token in view.added) or "(?!)")
    parts = chain.from_iterable(map(added.split, texts)) if added.search("\n".join(texts)) else texts
    words = Counter(chain.from_iterable(map(BYTE_LEVEL_SPLIT.findall, parts)))
    if not words:
        return {}
    spelt = bytes_to_symbols(b"\xff".join(map(str.encode, words))).split("ÿ")  # UTF-8 never holds that byte.
    return dict(zip(spelt, words.values(), strict=True))


def encode_words(vocabulary: models.Model, words: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """The words' ids end to end, and how many each word has."""
    tokenizer, listed = Tokenizer(vocabulary), list(words)
    ids: list[int] = []
    lengths: list[int] = []
    for start in range(0, len(listed), 10_000):
        for encoding in tokenizer.encode_batch_fast(listed[start : start + 10_000]):
            ids += encoding.ids
            lengths.append(len(encoding))
    return np.array(ids, np.int32), np.array(lengths, np.int64)


def encode_byte_level(
    vocabulary: models.Model, editor: BpeEditor, words: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """A faster `encode_words`. It cuts the words wherever no merge can join two bytes, and encodes each part once."""
    can_meet = np.zeros(1 << 16, bool)
    meetings = symbols_to_bytes("".join(left[-1] + right[0] for left, right in editor.ranks))
    can_meet[np.frombuffer(meetings, np.uint16)] = True
    text = b"".join(symbols_to_bytes("".join(words[i : i + 5000])) for i in range(0, len(words), 5000))
    neighbours = np.ndarray(len(text) - 1, np.uint16, text, strides=1)
    word_starts = np.cumsum([0, *map(len, words)])
    cuts = np.concatenate([[True], ~can_meet[neighbours], [True]])
    cuts[word_starts] = True
    bounds = np.flatnonzero(cuts).astype(np.int32)
    parts = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, *map(pa.py_buffer, (bounds, text))])
    parts = parts.dictionary_encode()
    ids, lengths = encode_words(vocabulary, map(bytes_to_symbols, parts.dictionary.to_pylist()))
    encoded = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), ids).take(parts.indices)
    offsets = encoded.offsets.to_numpy()[np.searchsorted(bounds, word_starts.astype(np.int32))]
    return encoded.values.to_numpy(), np.diff(offsets)
