"""What happens to each batch."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.batches import Batch
from ..data.cells import Cells, bytes_of, offsets_of
from ..options import Options
from ..vocab.view import View
from .fast import CodePoints, FastCounter, counts_by_character, lengths_of
from .findings import count_misdecoded
from .fragmentation import WordCosts, measure
from .plain import PlainCounter
from .sample import Excerpt, Sample, row_keys
from .screen import screen_for
from .segment import count_words, load_segmenter
from .tally import SLACK, Scan, Tally

COUNTED_CHARACTERS = 10_000  # Of a sampled row, so that a sample of books stays small.
EXCERPT_CHARACTERS = 2_000


class Scanner:
    """Adds batches to a `Scan`. Given the rows that had loss before a repair, it looks for loss only there."""

    def __init__(self, view: View, options: Options, num_rows: int | None, only: np.ndarray | None) -> None:
        self.view = view
        self.only = only
        self.sample_size = options.sample_size
        self.num_rows = num_rows
        self.segmenter = options.segmenter and load_segmenter(options.segmenter)
        self.plain = PlainCounter(view)
        screen = screen_for(view)
        self.fast = screen and FastCounter(screen, self.plain)
        self._start()

    def _start(self) -> None:
        self.scan = Scan(Sample(self.sample_size))
        if self.num_rows is not None:
            self.scan.sample.expect(self.num_rows)
        self._trim_at = 0.0
        self._histograms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(0x110000, np.int64))

    def add(self, batch: Batch) -> None:
        scan, sample = self.scan, self.scan.sample
        keys = row_keys(batch.start, batch.start + batch.num_rows)
        if sample.size is not None:
            sample.picked.offer(keys)
        lossy_rows = np.zeros(batch.num_rows, bool)
        lossy_cells = {}
        for name, cells in batch.columns.items():
            tally = scan.columns.setdefault(name, Tally())
            lengths = lengths_of(cells.texts)
            tally.characters += int(lengths.sum())
            self._sample(name, cells, lengths, keys[cells.rows], batch.start)
            if self.only is not None:
                wanted = self.only[batch.start + cells.rows]
                cells, lengths = cells.where(wanted), lengths[wanted]
            if len(lengths):
                lossy = self._count(cells, lengths, batch.start, tally, self._histograms[name])
                tally.cap_words(SLACK)
                lossy_cells[name] = cells, np.flatnonzero(lossy)
                lossy_rows[cells.rows[lossy]] = True
                tally.rows_with_loss += int(np.count_nonzero(np.diff(cells.rows[lossy], prepend=-1)))
        scan.num_rows += batch.num_rows
        scan.rows_with_loss += int(lossy_rows.sum())
        if self.num_rows is not None:
            scan.lossy_bits[batch.start] = np.packbits(lossy_rows).tobytes()
        sample.lossy.offer(keys[lossy_rows])
        for name, (cells, indices) in lossy_cells.items():
            picked = indices[keys[cells.rows[indices]] <= sample.lossy.limit]
            self._keep_lossy(name, Cells(cells.texts.take(picked), cells.rows[picked]), keys, batch.start)
        if len(sample.excerpts) + len(sample.lossy_excerpts) > self._trim_at:
            sample.trim()
            self._trim_at = 1.25 * (len(sample.excerpts) + len(sample.lossy_excerpts))

    def finish(self) -> Scan:
        """The counts since the last call."""
        scan = self.scan
        scan.sample.trim()
        for name, histogram in self._histograms.items():
            tally = scan.columns[name]
            tally.seen = Counter(counts_by_character(histogram))
            if self.fast:
                with self._finding_words(tally):
                    self.fast.count_solos(histogram, tally)
        self._start()
        return scan

    def _count(self, cells: Cells, lengths: np.ndarray, start: int, tally: Tally, seen: np.ndarray) -> np.ndarray:
        """Count a column's part of a batch, and return a mask of the cells with loss."""
        texts = cells.texts
        if marker := self.view.family.unk_token:
            tally.markers += _occurrences(texts, marker)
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
        tally.misdecoded += count_misdecoded(texts, histogram)

        with self._finding_words(tally):
            lossy[looked_at] = self._find(texts, lengths, points, histogram, tally)
        if self.segmenter:
            found = cells.where(lossy)
            rows = zip((start + found.rows).tolist(), found.texts.to_pylist(), strict=True)
            count_words(rows, self.segmenter, self.plain, tally)
        return lossy

    @contextmanager
    def _finding_words(self, tally: Tally) -> Iterator[None]:
        """With a segmenter, the words found in the block are thrown away, since its own replace them."""
        words = tally.words
        tally.words = Counter() if self.segmenter else words
        yield
        tally.words = words

    def _find(
        self,
        texts: pa.LargeStringArray,
        lengths: np.ndarray,
        points: np.ndarray,
        histogram: np.ndarray,
        tally: Tally,
    ) -> np.ndarray:
        if self.view.lossless:
            return np.zeros(len(texts), bool)
        if self.fast:
            return self.fast.count(texts, lengths, points, histogram, tally)
        strings = texts.to_pylist()
        found = self.plain.count(Counter(strings), tally)
        return np.array([text in found for text in strings])

    def _sample(self, name: str, cells: Cells, lengths: np.ndarray, keys: np.ndarray, start: int) -> None:
        sample = self.scan.sample
        if sample.size is None:
            sample.word_costs.setdefault(name, WordCosts()).merge(measure(self.view, cells.texts.to_pylist()))
            return
        picked = np.flatnonzero(keys <= sample.picked.limit)
        rows = cells.rows[picked]
        before = np.cumsum(lengths[picked]) - lengths[picked]
        room = COUNTED_CHARACTERS - (before - before[np.searchsorted(rows, rows)])  # Left in each cell's row.
        picked, room = picked[room > 0], room[room > 0]
        found = (
            keys[picked].tolist(),
            cells.rows[picked].tolist(),
            cells.texts.take(picked).to_pylist(),
            room.tolist(),
        )
        sample.excerpts += (
            Excerpt(key, start + row, name, text[:end]) for key, row, text, end in zip(*found, strict=True)
        )

    def _keep_lossy(self, name: str, cells: Cells, keys: np.ndarray, start: int) -> None:
        room: dict[int, int] = {}
        for row, text in zip(cells.rows.tolist(), cells.texts.to_pylist(), strict=True):
            if room.setdefault(row, EXCERPT_CHARACTERS) > 0:
                room[row] -= len(text)
                excerpt = self._lossy_part(text) if len(text) > EXCERPT_CHARACTERS else text
                self.scan.sample.lossy_excerpts.append(Excerpt(int(keys[row]), start + row, name, excerpt))

    def _lossy_part(self, text: str) -> str:
        step = EXCERPT_CHARACTERS * 3 // 4  # The overlap keeps a word that is too long in one piece.
        for start in range(0, len(text), 20 * step):
            parts = [text[i : i + EXCERPT_CHARACTERS] for i in range(start, min(start + 20 * step, len(text)), step)]
            texts = pa.array(parts, pa.large_string())
            points = CodePoints(texts).points
            lossy = self._find(texts, lengths_of(texts), points, np.bincount(points), Tally())
            if lossy.any():
                return parts[int(lossy.argmax())]
        return text[:EXCERPT_CHARACTERS]


def _occurrences(texts: pa.LargeStringArray, marker: str) -> int:
    data = bytes_of(texts).to_pybytes()
    # Each search is slower than the one before, and nearly all text stops at the first or second.
    if marker.encode()[:1] not in data or marker.encode() not in data:
        return 0
    return pc.sum(pc.count_substring(texts, marker)).as_py()
