"""How often the text uses each id."""

from itertools import chain

import numpy as np
import pyarrow as pa

from ..tokenizer.view import TokenizerView
from .counts import added_up
from .token_counts import word_cutter

HELD_BYTES = 32 << 20  # Of words that wait to be tokenized, so that memory does not grow with the corpus.
ENCODED_WORDS = 50_000


class TokenUses:
    """Exact. Where a word's tokens do not depend on its neighbours, each distinct word is tokenized once."""

    def __init__(self, view: TokenizerView) -> None:
        self.view, self.cut = view, word_cutter(view)
        self.uses = np.zeros(0, np.int64)
        self.waiting: list[pa.Table] = []

    def add(self, texts: pa.LargeStringArray) -> None:
        words = self.cut(texts) if self.cut else texts
        self.waiting.append(pa.Table.from_struct_array(words.value_counts()))
        if sum(table.nbytes for table in self.waiting) > HELD_BYTES:
            self._sum_waiting()
            if self.waiting[0].nbytes > HELD_BYTES // 2:
                self.total()

    def total(self) -> np.ndarray:
        self._sum_waiting()
        for part in self.waiting.pop().to_batches(ENCODED_WORDS) if self.waiting else ():
            encodings = self.view.encode(self.view.encoder, part["values"].to_pylist(), ids_only=True)
            ids = [encoding.ids for encoding in encodings]
            weights = np.repeat(part["counts"].to_numpy(), list(map(len, ids)))
            flat = np.fromiter(chain.from_iterable(ids), np.int64)
            self.uses = added_up(self.uses, np.bincount(flat, weights).astype(np.int64))
        return self.uses

    def _sum_waiting(self) -> None:
        if len(self.waiting) > 1:
            table = pa.concat_tables(self.waiting).group_by("values", use_threads=False).aggregate([("counts", "sum")])
            self.waiting = [table.select(["values", "counts_sum"]).rename_columns(["values", "counts"])]
