"""How often the text uses each id."""

import re
import string
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.cells import bytes_of, cut_at, offsets_of
from ..tokenizer.view import TokenizerView
from .counts import sum_counts
from .token_counts import in_groups, word_cutter

HELD_BYTES = 128 << 20  # Of words that wait to be tokenized, so that memory does not grow with the corpus.
ENCODED_WORDS = 50_000
_LETTER, _PUNCTUATION = 1, 2
_KINDS = np.zeros(256, np.uint8)
_KINDS[list(string.ascii_letters.encode())] = _LETTER
_KINDS[list(string.punctuation.replace("'", "").encode())] = _PUNCTUATION  # GPT-2 keeps `'s` together.


class TokenUses:
    """Exact counts. Where a word's tokens do not depend on its neighbours, each distinct one is tokenized once."""

    def __init__(self, view: TokenizerView) -> None:
        self.view, self.cut = view, word_cutter(view)
        self.cuts_punctuation = _can_cut_at_punctuation(view)
        self.added = "|".join(re.escape(token.content) for token in view.added)
        self.uses = np.zeros(0, np.int64)
        self.waiting: list[pa.Table] = []

    def add(self, texts: pa.LargeStringArray) -> None:
        words = self.cut(texts) if self.cut else texts
        if self.cut and self.cuts_punctuation:  # That leaves far fewer distinct words. Added tokens must stay whole.
            if self.added and pc.any(pc.match_substring_regex(texts, self.added, ignore_case=True)).as_py():
                whole = pc.match_substring_regex(words, self.added, ignore_case=True)
                words = pa.concat_arrays([_cut_at_punctuation(words.filter(pc.invert(whole))), words.filter(whole)])
            else:
                words = _cut_at_punctuation(words)
        self.waiting.append(pa.Table.from_struct_array(words.value_counts()))
        if sum(table.nbytes for table in self.waiting) > HELD_BYTES:
            self._sum_waiting()
            if self.waiting[0].nbytes > HELD_BYTES // 2:
                self.total()

    def total(self) -> np.ndarray:
        self._sum_waiting()
        if not self.waiting:
            return self.uses
        for part in self.waiting.pop().to_batches(ENCODED_WORDS):
            groups, counts = in_groups(part["values"], part["counts"].to_numpy(), can_join=self.cut is not None)
            ids = [encoding.ids for encoding in self.view.encode(self.view.encoder, groups, ids_only=True)]
            weights = np.repeat(counts, list(map(len, ids)))
            flat = np.fromiter(chain.from_iterable(ids), np.int64)
            self.uses = sum_counts(self.uses, np.bincount(flat, weights).astype(np.int64))
        return self.uses

    def _sum_waiting(self) -> None:
        if len(self.waiting) > 1:
            table = pa.concat_tables(self.waiting).group_by("values", use_threads=False).aggregate([("counts", "sum")])
            self.waiting = [table.select(["values", "counts_sum"]).rename_columns(["values", "counts"])]


def _can_cut_at_punctuation(view: TokenizerView) -> bool:
    """Whether no token can cross from an ASCII letter to a punctuation mark, as with BERT's and GPT-2's rules."""
    if any(token.single_word or " " in token.content or not token.content.isascii() for token in view.added):
        return False
    if view.splits_like_gpt2:
        return not view.steps["pre_tokenizer"][0]["add_prefix_space"]
    steps = [step["type"] for step in view.steps["normalizer"] + view.word_steps]
    return steps == ["BertNormalizer", "BertPreTokenizer"] and not any(token.normalized for token in view.added)


def _cut_at_punctuation(words: pa.LargeStringArray) -> pa.LargeStringArray:
    data, offsets = bytes_of(words), offsets_of(words)
    kinds = _KINDS[np.frombuffer(data, np.uint8)]
    cuts = np.zeros(len(kinds) + 1, bool)
    cuts[1:-1] = kinds[1:] + kinds[:-1] == _LETTER + _PUNCTUATION
    cuts[offsets - offsets[0]] = True
    return cut_at(data, np.flatnonzero(cuts))
