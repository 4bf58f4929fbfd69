"""The fast way to find loss: look up each character's flags, and tokenize only what can fail."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..data.cells import bytes_of, offsets_of, slices_of
from .character_flags import (
    ALTERS_WORD,
    BOUNDARY,
    LOST_ALONE,
    LOST_IN_WORD,
    LOST_UNSPACED,
    MAY_FAIL,
    SPLITS_WORD,
    CharacterFlags,
)
from .counts import ColumnCounts
from .plain_path import PlainPath
from .words import joined

_ASCII_SAFE, _UNSURE = 0, 2  # The classes of a byte. The third, 1, is a safe byte that is a boundary.


class CodePoints:
    """Strings end to end, as one array of code points."""

    def __init__(self, texts: pa.LargeStringArray, lengths: np.ndarray) -> None:
        self.texts, self.lengths, self.data = texts, lengths, bytes_of(texts)
        self.starts = np.cumsum(lengths) - lengths
        self.is_ascii = len(self.data) == lengths.sum()
        self.text = str(self.data, "utf-8")
        if self.is_ascii:
            self.points = np.frombuffer(self.data, np.uint8)
        else:
            self.points = np.frombuffer(self.text.encode("utf-32-le"), np.uint32).astype(np.intp)

    @cached_property
    def histogram(self) -> np.ndarray:
        if not self.is_ascii:
            return np.bincount(self.points)
        # Counting pairs of bytes halves the work.
        even = len(self.points) // 2 * 2
        pairs = np.bincount(self.points[:even].view(np.uint16), minlength=128 * 256).reshape(128, 256)
        return pairs.sum(axis=1) + pairs.sum(axis=0)[:128] + np.bincount(self.points[even:], minlength=128)

    def slices(self, starts: np.ndarray, ends: np.ndarray) -> pa.LargeStringArray:
        if not self.is_ascii and len(starts):
            starts, ends = self._byte_offsets[starts], self._byte_offsets[ends]
        return slices_of(self.data, starts, ends)

    @cached_property
    def _byte_offsets(self) -> np.ndarray:
        """Where each character starts. As signed numbers, UTF-8's continuation bytes are those under -64."""
        return np.append(np.flatnonzero(np.frombuffer(self.data, np.int8) >= -64), len(self.data))


class Stretches(NamedTuple):
    """The text from each boundary to the next, and the union of its characters' flags."""

    starts: np.ndarray
    ends: np.ndarray
    flags: np.ndarray


class CharacterCounts:
    """How often each character occurs. Only those that do take room, since a dataset can have thousands of columns."""

    def __init__(self) -> None:
        self.points = np.zeros(0, np.intp)
        self.counts = np.zeros(0, np.int64)

    def add(self, histogram: np.ndarray) -> None:
        total = np.zeros(max(len(histogram), self.points.max(initial=0) + 1), np.int64)
        total[: len(histogram)] = histogram
        total[self.points] += self.counts
        self.points = np.flatnonzero(total > 0)
        self.counts = total[self.points]

    def to_dict(self, mask: np.ndarray | slice = slice(None)) -> dict[str, int]:
        return dict(zip(map(chr, self.points[mask].tolist()), self.counts[mask].tolist(), strict=True))


class FastPath:
    def __init__(self, characters: CharacterFlags, plain: PlainPath) -> None:
        self.characters = characters
        self.plain = plain
        self.view = characters.view
        characters.probe(range(128))
        flags = characters.flags[:128]
        printable = np.array(
            [chr(point).isprintable() and len(characters.normalize(chr(point))) == 1 for point in range(128)]
        )
        is_safe = printable & (flags & ~np.uint8(BOUNDARY | ALTERS_WORD | SPLITS_WORD) == 0)
        classes = np.where(is_safe, flags & BOUNDARY > 0, _UNSURE)
        self._byte_classes = bytes(classes.tolist() + [_UNSURE] * 128)

    def may_lose(self, texts: pa.LargeStringArray) -> np.ndarray:
        """A mask of the strings that hold anything but short words of safe, printable ASCII."""
        starts = offsets_of(texts)[:-1] - offsets_of(texts)[0]
        if not self.view.family.max_word_length and _UNSURE not in self._byte_classes[32:127]:
            return np.maximum.reduceat(np.frombuffer(bytes_of(texts), np.uint8) - np.uint8(32), starts) >= 127 - 32
        classes = bytes_of(texts).to_pybytes().translate(self._byte_classes)
        mask = np.maximum.reduceat(np.frombuffer(classes, np.uint8), starts) == _UNSURE
        if self.view.family.max_word_length:
            run = bytes([_ASCII_SAFE]) * self._longest_safe_word()
            found = []
            position = classes.find(run)
            while position >= 0:
                found.append(position)
                position = classes.find(run, position + len(run))
            # The strings lie end to end, so a run can start in one and go on through the next.
            bounds = np.searchsorted(starts, np.add.outer(found, [0, 2 * len(run)]), "right")
            for first, last in bounds.tolist():
                mask[first - 1 : last] = True
        return mask

    def count(self, points: CodePoints, counts: ColumnCounts) -> np.ndarray:
        """Return a mask of the strings with loss, and add all losses except those that `count_lost_alone` adds."""
        self.characters.probe_new(points.histogram)
        flags, starts = self.characters.flags.take(points.points), points.starts
        summary = np.bitwise_or.reduceat(flags, starts)
        lossy = summary & LOST_ALONE > 0
        unsure = summary & (MAY_FAIL | LOST_IN_WORD | LOST_UNSPACED) > 0
        if self.view.family.max_word_length:
            # A word over the limit covers some block of half its length that holds no boundary.
            block = max(self._longest_safe_word() // 2, 1)
            blocks = (flags[: len(flags) // block * block] & BOUNDARY).reshape(-1, block)
            unbroken = np.flatnonzero(~blocks.any(axis=1))
            unsure[np.searchsorted(starts, unbroken * block, "right") - 1] = True
        if unsure.mean() > 0.9:
            lossy |= self._count_stretches(points, flags, counts)
        elif unsure.any():
            subset = CodePoints(points.texts.filter(pa.array(unsure)), points.lengths[unsure])
            lossy[unsure] |= self._count_stretches(subset, self.characters.flags.take(subset.points), counts)
        return lossy

    def count_lost_alone(self, seen: CharacterCounts, counts: ColumnCounts) -> None:
        """Add the losses of the characters that are always a lost word of their own."""
        if lost_alone := seen.to_dict(self.characters.flags[seen.points] & LOST_ALONE > 0):
            counts.lost.update(lost_alone)
            counts.unk_tokens += sum(lost_alone.values())
            counts.causes["unknown"] += sum(lost_alone.values())
            lead = " " if self.view.family.prefix else ""
            words = joined(lead, pa.array(list(lost_alone), pa.large_string()))
            counts.words.add(words, np.fromiter(lost_alone.values(), np.int64))

    def _longest_safe_word(self) -> int:
        return max((self.view.family.max_word_length - 1) // self.characters.expansion, 1)  # One may be a marker.

    def _count_stretches(self, points: CodePoints, flags: np.ndarray, counts: ColumnCounts) -> np.ndarray:
        cell_starts = points.starts
        if self.characters.hides_added:  # Such as the `<` of `</s>`, which is lost anywhere else.
            for match in self.characters.added_pattern.finditer(points.text):
                flags[match.start() : match.end()] |= MAY_FAIL
        opens = flags & BOUNDARY > 0
        opens[cell_starts] = True
        starts = np.flatnonzero(opens)
        ends = np.append(starts[1:], len(flags))
        summary = _stretch_flags(flags, starts)

        # Beside a script without spaces, any lost word is just the run.
        only_runs = summary & (LOST_UNSPACED | SPLITS_WORD) == LOST_UNSPACED
        lost_in_altered_word = summary & (LOST_IN_WORD | ALTERS_WORD) == LOST_IN_WORD | ALTERS_WORD
        may_fail = (summary & MAY_FAIL > 0) | (lost_in_altered_word & ~only_runs)
        if self.view.family.max_word_length:
            may_fail |= ends - starts >= self._longest_safe_word()
        lossy = ~may_fail & (summary & (LOST_IN_WORD | LOST_UNSPACED) > 0)
        if lossy.any():
            self._count_certain(points, flags, Stretches(starts, ends, summary), lossy, counts)

        # A space stays with its stretch, since a mark after it is normalized with it. Other boundaries are counted.
        first = starts[may_fail]
        first = first + ((flags[first] & BOUNDARY > 0) & (points.points[first] != ord(" ")))
        stretches = [points.text[a:b] for a, b in zip(first.tolist(), ends[may_fail].tolist(), strict=True)]
        found = self.plain.count(Counter(stretches), counts)
        lossy[may_fail] = [stretch in found for stretch in stretches]
        return np.logical_or.reduceat(lossy, np.searchsorted(starts, cell_starts))

    def _count_certain(
        self, points: CodePoints, flags: np.ndarray, stretches: Stretches, certain: np.ndarray, counts: ColumnCounts
    ) -> None:
        """Count the `certain` stretches, which lose only characters that are always lost. Nothing is tokenized."""
        family = self.view.family
        starts, ends, summary = stretches
        positions = np.flatnonzero(flags & (LOST_IN_WORD | LOST_UNSPACED) > 0)
        owners = np.searchsorted(starts, positions, "right") - 1
        positions, owners = positions[certain[owners]], owners[certain[owners]]
        new_run = np.r_[True, (np.diff(positions) != 1) | (np.diff(owners) != 0)]
        histogram = np.bincount(points.points[positions])
        lost = np.flatnonzero(histogram)
        counts.lost.update(dict(zip(map(chr, lost.tolist()), histogram[lost].tolist(), strict=True)))
        counts.causes[family.cause] += len(positions)
        if family.unk_token is not None:
            counts.unk_tokens += int(new_run.sum()) if family.fuses_unk else len(positions)

        unspaced = summary[owners] & LOST_UNSPACED > 0
        run_starts, run_ends = (positions[new_run & unspaced], positions[np.r_[new_run[1:], True] & unspaced] + 1)
        counts.words.add(points.slices(run_starts, run_ends))
        whole = np.flatnonzero(certain & (summary & (LOST_IN_WORD | LOST_UNSPACED) == LOST_IN_WORD))
        words = points.slices(starts[whole] + (flags[starts[whole]] & BOUNDARY > 0), ends[whole])
        counts.words.add(joined(" ", words) if self.view.space_marker else words)


def _stretch_flags(flags: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The union of each stretch's flags, perhaps without `BOUNDARY`. Most words have no other, and are skipped."""
    if 20 * len(starts) < len(flags):
        return np.bitwise_or.reduceat(flags, starts)
    places, summary = np.flatnonzero(flags & ~np.uint8(BOUNDARY) > 0), np.zeros(len(starts), np.uint8)
    owners = np.searchsorted(starts, places, "right") - 1
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    summary[owners[firsts]] = np.bitwise_or.reduceat(flags[places], firsts) if len(places) else 0
    return summary
