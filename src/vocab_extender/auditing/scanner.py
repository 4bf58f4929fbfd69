"""What happens to each batch."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..config import Options
from ..corpus.batches import Batch
from ..corpus.cells import Cells, bytes_of, offsets_of
from ..tokenizer.view import TokenizerView
from .character_flags import flags_for
from .counts import SLACK, ColumnCounts, Counts
from .fast_path import CodePoints, FastPath, counts_by_character, lengths_of
from .findings import count_misdecoded
from .fragmentation import WordCosts, measure
from .plain_path import PlainPath
from .sample import Excerpt, Sample, example_keys
from .segmenters import count_words, load_segmenter

COUNTED_CHARACTERS = 10_000  # Of a sampled example, so that a sample of books stays small.
EXCERPT_CHARACTERS = 2_000


class Scanner:
    """Adds batches to a `Counts`. Given the examples that had loss before a repair, it looks for loss only there."""

    def __init__(
        self, view: TokenizerView, options: Options, num_examples: int | None, only: np.ndarray | None
    ) -> None:
        self.view = view
        self.only = only
        self.sample_size = options.sample_size
        self.num_examples = num_examples
        self.segmenter = options.segmenter and load_segmenter(options.segmenter)
        self.plain = PlainPath(view)
        flags = flags_for(view)
        self.fast = flags and FastPath(flags, self.plain)
        self._start()

    def _start(self) -> None:
        self.totals = Counts(Sample(self.sample_size))
        if self.num_examples is not None:
            self.totals.sample.expect(self.num_examples)
        self._trim_at = 0.0
        self._histograms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(0x110000, np.int64))

    def add(self, batch: Batch) -> None:
        totals, sample = self.totals, self.totals.sample
        keys = example_keys(batch.start, batch.start + batch.num_examples)
        sample.picked.offer(keys)
        lossy_examples = np.zeros(batch.num_examples, bool)
        lossy_cells = {}
        for name, cells in batch.columns.items():
            counts = totals.columns.setdefault(name, ColumnCounts())
            lengths = lengths_of(cells.texts)
            counts.characters += int(lengths.sum())
            self._sample(name, cells, lengths, keys[cells.examples], batch.start)
            if self.only is not None:
                wanted = self.only[batch.start + cells.examples]
                cells, lengths = cells.where(wanted), lengths[wanted]
            if len(lengths):
                lossy = self._count(cells, lengths, batch.start, counts, self._histograms[name])
                counts.cap_words(SLACK)
                lossy_cells[name] = cells, np.flatnonzero(lossy)
                lossy_examples[cells.examples[lossy]] = True
                counts.num_lossy += int(np.count_nonzero(np.diff(cells.examples[lossy], prepend=-1)))
        totals.unread |= batch.unread
        totals.num_examples += batch.num_examples
        totals.num_lossy += int(lossy_examples.sum())
        if self.num_examples is not None:
            totals.lossy_bits[batch.start] = np.packbits(lossy_examples).tobytes()
        sample.lossy.offer(keys[lossy_examples])
        for name, (cells, indices) in lossy_cells.items():
            picked = indices[keys[cells.examples[indices]] <= sample.lossy.limit]
            self._keep_lossy(name, Cells(cells.texts.take(picked), cells.examples[picked]), keys, batch.start)
        if len(sample.excerpts) + len(sample.lossy_excerpts) > self._trim_at:
            sample.trim()
            self._trim_at = 1.25 * (len(sample.excerpts) + len(sample.lossy_excerpts))

    def finish(self) -> Counts:
        """The counts since the last call."""
        totals = self.totals
        totals.sample.trim()
        for name, histogram in self._histograms.items():
            counts = totals.columns[name]
            counts.seen = Counter(counts_by_character(histogram))
            if self.fast:
                with self._finding_words(counts):
                    self.fast.count_solos(histogram, counts)
        self._start()
        return totals

    def _count(
        self, cells: Cells, lengths: np.ndarray, start: int, counts: ColumnCounts, seen: np.ndarray
    ) -> np.ndarray:
        """Count a column's part of a batch, and return a mask of the cells with loss."""
        texts = cells.texts
        if unk := self.view.family.unk_token:
            counts.spelt_unks += _occurrences(texts, unk)
        looked_at = np.ones(len(texts), bool)
        if self.fast and np.ptp(offsets_of(texts)) < 1.05 * lengths.sum():  # Nearly all ASCII.
            looked_at = self.fast.worth_a_look(texts)
            texts, lengths = cells.where(looked_at).texts, lengths[looked_at]
        lossy = np.zeros(len(looked_at), bool)
        if not len(texts):
            return lossy
        points = CodePoints(texts).points
        histogram = np.bincount(points)
        seen[: len(histogram)] += histogram
        counts.misdecoded += count_misdecoded(texts, histogram)

        with self._finding_words(counts):
            lossy[looked_at] = self._find(texts, lengths, points, histogram, counts)
        if self.segmenter:
            found = cells.where(lossy)
            examples = zip((start + found.examples).tolist(), found.texts.to_pylist(), strict=True)
            count_words(examples, self.segmenter, self.plain, counts)
        return lossy

    @contextmanager
    def _finding_words(self, counts: ColumnCounts) -> Iterator[None]:
        """With a segmenter, the words found in the block are thrown away, since its own replace them."""
        words = counts.words
        counts.words = Counter() if self.segmenter else words
        yield
        counts.words = words

    def _find(
        self,
        texts: pa.LargeStringArray,
        lengths: np.ndarray,
        points: np.ndarray,
        histogram: np.ndarray,
        counts: ColumnCounts,
    ) -> np.ndarray:
        if self.view.lossless:
            return np.zeros(len(texts), bool)
        if self.fast:
            return self.fast.count(texts, lengths, points, histogram, counts)
        strings = texts.to_pylist()
        found = self.plain.count(Counter(strings), counts)
        return np.array([text in found for text in strings])

    def _sample(self, name: str, cells: Cells, lengths: np.ndarray, keys: np.ndarray, start: int) -> None:
        sample = self.totals.sample
        if sample.size is None:
            sample.word_costs.setdefault(name, WordCosts()).merge(measure(self.view, cells.texts.to_pylist()))
        picked = np.flatnonzero(keys <= sample.picked.limit)
        examples = cells.examples[picked]
        before = np.cumsum(lengths[picked]) - lengths[picked]
        room = COUNTED_CHARACTERS - (
            before - before[np.searchsorted(examples, examples)]
        )  # Left in each cell's example.
        picked, room = picked[room > 0], room[room > 0]
        found = (
            keys[picked].tolist(),
            cells.examples[picked].tolist(),
            cells.texts.take(picked).to_pylist(),
            room.tolist(),
        )
        sample.excerpts += (
            Excerpt(key, start + example, name, text[:end]) for key, example, text, end in zip(*found, strict=True)
        )

    def _keep_lossy(self, name: str, cells: Cells, keys: np.ndarray, start: int) -> None:
        room: dict[int, int] = {}
        for example, text in zip(cells.examples.tolist(), cells.texts.to_pylist(), strict=True):
            if room.setdefault(example, EXCERPT_CHARACTERS) > 0:
                room[example] -= len(text)
                excerpt = self._lossy_part(text) if len(text) > EXCERPT_CHARACTERS else text
                self.totals.sample.lossy_excerpts.append(Excerpt(int(keys[example]), start + example, name, excerpt))

    def _lossy_part(self, text: str) -> str:
        step = EXCERPT_CHARACTERS * 3 // 4  # The overlap keeps a word that is too long in one piece.
        for start in range(0, len(text), 20 * step):
            parts = [text[i : i + EXCERPT_CHARACTERS] for i in range(start, min(start + 20 * step, len(text)), step)]
            texts = pa.array(parts, pa.large_string())
            points = CodePoints(texts).points
            lossy = self._find(texts, lengths_of(texts), points, np.bincount(points), ColumnCounts())
            if lossy.any():
                return parts[int(lossy.argmax())]
        return text[:EXCERPT_CHARACTERS]


def _occurrences(texts: pa.LargeStringArray, unk: str) -> int:
    data = bytes_of(texts).to_pybytes()
    # Each search is slower than the one before, and nearly all text stops at the first or second.
    if unk.encode()[:1] not in data or unk.encode() not in data:
        return 0
    return pc.sum(pc.count_substring(texts, unk)).as_py()
