"""What happens to each batch."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.batches import Batch
from ..data.cells import Cells, bytes_of, cut_short, lengths_of, offsets_of
from ..options import Options
from ..tokenizer.view import TokenizerView
from .character_flags import flags_for
from .counts import SLACK, ColumnCounts, Counts
from .fast_path import CharacterCounts, CodePoints, FastPath
from .findings import count_misdecoded
from .fragmentation import WordCosts, measure
from .plain_path import PlainPath
from .sample import Excerpt, Keyed, Sample, example_keys
from .segmenters import count_words, load_segmenter
from .token_uses import TokenUses
from .words import Words

COUNTED_CHARACTERS = 10_000  # Of a sampled example, so that a sample of books stays small.
EXCERPT_CHARACTERS = 2_000


class Scanner:
    """Adds batches to a `Counts`. `only` is a mask of the examples in which to look for loss, or None for all."""

    def __init__(
        self,
        view: TokenizerView,
        options: Options,
        num_examples: int | None,
        only: np.ndarray | None,
        count_ids: bool,
    ) -> None:
        self.view = view
        self.only = only
        self.count_ids = count_ids
        self.sample_size = options["sample_size"]
        self.num_examples = num_examples
        self.segmenter = options["segmenter"] and load_segmenter(options["segmenter"])
        self.plain = PlainPath(view)
        flags = flags_for(view)
        self.fast = flags and FastPath(flags, self.plain)
        self._reset()

    def _reset(self) -> None:
        self.totals = Counts(Sample(self.sample_size))
        if self.num_examples is not None:
            self.totals.lossy = np.zeros(self.num_examples, bool)
            self.totals.sample.fix_limit(self.num_examples)
        self._uses = TokenUses(self.view) if self.count_ids else None
        self._trim_at = 0.0
        self._seen: dict[str, CharacterCounts] = defaultdict(CharacterCounts)

    def add(self, batch: Batch) -> None:
        totals, sample, numbers = self.totals, self.totals.sample, batch.numbers
        keys = example_keys(numbers)
        sample.picked.offer(keys)
        lossy_examples = np.zeros(len(numbers), bool)
        lossy_cells = {}
        for name, cells in batch.columns.items():
            counts = totals.columns.setdefault(name, ColumnCounts())
            lengths = lengths_of(cells.texts)
            counts.characters += int(lengths.sum())
            self._sample(name, cells, lengths, keys[cells.examples])
            if self._uses and len(lengths):
                self._uses.add(cells.texts)
            if self.only is not None:
                wanted = self.only[numbers[cells.examples]]
                cells, lengths = cells.where(wanted), lengths[wanted]
            if len(lengths):
                lossy = self._count(cells, lengths, numbers, counts, self._seen[name])
                counts.cap_words(SLACK)
                lossy_cells[name] = cells, np.flatnonzero(lossy)
                lossy_examples[cells.examples[lossy]] = True
                counts.num_lossy += int(np.count_nonzero(np.diff(cells.examples[lossy], prepend=-1)))
        totals.unread |= batch.unread
        totals.num_examples += len(numbers)
        totals.num_lossy += int(lossy_examples.sum())
        if totals.lossy is not None:
            totals.lossy[numbers] = lossy_examples
        sample.lossy.offer(keys[lossy_examples])
        for name, (cells, indices) in lossy_cells.items():
            picked = indices[keys[cells.examples[indices]] <= sample.lossy.limit]
            self._keep_lossy(name, Cells(cells.texts.take(picked), cells.examples[picked]), keys, numbers)
        if sample.num_strings() > self._trim_at:
            sample.trim()
            self._trim_at = 1.5 * max(sample.num_strings(), sample.picked.size)

    def finish(self) -> Counts:
        """The counts since the last call. A worker process can use one scanner for several spans of a dataset."""
        totals = self.totals
        totals.sample.trim()
        if self._uses:
            totals.uses = self._uses.total()
        for name, seen in self._seen.items():
            counts = totals.columns[name]
            counts.seen = Counter(seen.to_dict())
            if self.fast:
                with self._without_words_if_segmenting(counts):
                    self.fast.count_lost_alone(seen, counts)
        self._reset()
        return totals

    def _count(
        self, cells: Cells, lengths: np.ndarray, numbers: np.ndarray, counts: ColumnCounts, seen: CharacterCounts
    ) -> np.ndarray:
        """Count a column's part of a batch, and return a mask of the cells with loss."""
        texts = cells.texts
        if unk := self.view.family.unk_token:
            counts.spelt_unks += _occurrences(texts, unk)
        lossy = np.zeros(len(texts), bool)
        parts = [np.ones(len(texts), bool)]
        if self.fast and np.ptp(offsets_of(texts)) < 1.05 * lengths.sum():  # Nearly all ASCII.
            is_ascii = np.diff(offsets_of(texts)) == lengths
            parts = [self.fast.may_lose(texts) & is_ascii, ~is_ascii]  # Only the second need be decoded.
        for part in filter(np.any, parts):
            points = CodePoints(cells.where(part).texts, lengths[part])
            seen.add(points.histogram)
            counts.misdecoded += count_misdecoded(points.texts, points.histogram)
            with self._without_words_if_segmenting(counts):
                lossy[part] = self._find(points, counts)
        if self.segmenter:
            found = cells.where(lossy)
            examples = zip(numbers[found.examples].tolist(), found.texts.to_pylist(), strict=True)
            count_words(examples, self.segmenter, self.plain, counts)
        return lossy

    @contextmanager
    def _without_words_if_segmenting(self, counts: ColumnCounts) -> Iterator[None]:
        """With a segmenter, the words found in the block are thrown away, since its own replace them."""
        words = counts.words
        counts.words = Words() if self.segmenter else words
        yield
        counts.words = words

    def _find(self, points: CodePoints, counts: ColumnCounts) -> np.ndarray:
        if self.view.lossless:
            return np.zeros(len(points.texts), bool)
        if self.fast:
            return self.fast.count(points, counts)
        strings = points.texts.to_pylist()
        found = self.plain.count(Counter(strings), counts)
        return np.array([text in found for text in strings])

    def _sample(self, name: str, cells: Cells, lengths: np.ndarray, keys: np.ndarray) -> None:
        sample = self.totals.sample
        if sample.size is None:
            sample.word_costs.setdefault(name, WordCosts()).merge(measure(self.view, cells.texts.to_pylist()))
        picked = np.flatnonzero(keys <= sample.picked.limit)
        examples = cells.examples[picked]
        before = np.cumsum(lengths[picked]) - lengths[picked]
        picked = picked[before - before[np.searchsorted(examples, examples)] < COUNTED_CHARACTERS]
        kept = Keyed(keys[picked], cut_short(cells.texts.take(picked), COUNTED_CHARACTERS))
        sample.texts.setdefault(name, []).append(kept)

    def _keep_lossy(self, name: str, cells: Cells, keys: np.ndarray, numbers: np.ndarray) -> None:
        room: dict[int, int] = {}
        for example, text in zip(cells.examples.tolist(), cells.texts.to_pylist(), strict=True):
            if room.setdefault(example, EXCERPT_CHARACTERS) > 0:
                room[example] -= len(text)
                excerpt = self._lossy_part(text) if len(text) > EXCERPT_CHARACTERS else text
                self.totals.sample.lossy_excerpts.append(
                    Excerpt(int(keys[example]), int(numbers[example]), name, excerpt)
                )

    def _lossy_part(self, text: str) -> str:
        step = EXCERPT_CHARACTERS * 3 // 4  # The overlap keeps a word that is too long in one piece.
        for start in range(0, len(text), 20 * step):
            parts = [text[i : i + EXCERPT_CHARACTERS] for i in range(start, min(start + 20 * step, len(text)), step)]
            texts = pa.array(parts, pa.large_string())
            lossy = self._find(CodePoints(texts, lengths_of(texts)), ColumnCounts())
            if lossy.any():
                return parts[int(lossy.argmax())]
        return text[:EXCERPT_CHARACTERS]


def _occurrences(texts: pa.LargeStringArray, unk: str) -> int:
    data, (first, *rest) = np.frombuffer(bytes_of(texts), np.uint8), unk.encode()
    places = np.flatnonzero(data[: max(len(data) - len(rest), 0)] == first)
    for offset, byte in enumerate(rest, 1):  # Arrow's search is exact and slower, so it runs only on a hit.
        places = places[data[places + offset] == byte]
    if not len(places):
        return 0
    return pc.sum(pc.count_substring(texts, unk)).as_py()
