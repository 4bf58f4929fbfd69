"""The fast way to find loss: look up each character's flags, and tokenize only what can fail."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..corpus.cells import bytes_of, offsets_of
from .character_flags import BREAK, LOST, ROUGH, RUN, SOLO, SUSPECT, CharacterFlags
from .counts import ColumnCounts
from .plain_path import PlainPath

_ASCII_SAFE, _LOOK = 0, 2  # And 1 for a safe byte that parts words.


class CodePoints:
    """Strings end to end, as one `str` and as an array."""

    def __init__(self, texts: pa.LargeStringArray) -> None:
        self.text = str(bytes_of(texts), "utf-8")
        self.points = np.frombuffer(self.text.encode("utf-32-le"), np.uint32).astype(np.intp)


def counts_by_character(histogram: np.ndarray) -> dict[str, int]:
    points = np.flatnonzero(histogram)
    return dict(zip(map(chr, points.tolist()), histogram[points].tolist(), strict=True))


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
        classes = np.where(printable & (flags & ~np.uint8(BREAK | ROUGH) == 0), flags & BREAK > 0, _LOOK)
        self._byte_classes = bytes(classes.tolist() + [_LOOK] * 128)

    def worth_a_look(self, texts: pa.LargeStringArray) -> np.ndarray:
        """A mask of the strings that hold anything but short words of safe, printable ASCII."""
        classes = bytes_of(texts).to_pybytes().translate(self._byte_classes)
        starts = offsets_of(texts)[:-1] - offsets_of(texts)[0]
        mask = np.maximum.reduceat(np.frombuffer(classes, np.uint8), starts) == _LOOK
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

    def count(
        self,
        texts: pa.LargeStringArray,
        lengths: np.ndarray,
        points: np.ndarray,
        histogram: np.ndarray,
        counts: ColumnCounts,
    ) -> np.ndarray:
        """Add the losses but those of `count_solos`, and return a mask of the strings that have any."""
        self.characters.probe_new(histogram)
        flags = self.characters.flags.take(points)
        starts = np.cumsum(lengths) - lengths
        summary = np.bitwise_or.reduceat(flags, starts)
        lossy = summary & SOLO > 0
        closer = summary & (SUSPECT | LOST | RUN) > 0
        if self.view.family.max_word_length:
            # A word over the limit covers some block of half its length that holds no break.
            block = max(self._longest_safe_word() // 2, 1)
            blocks = (flags[: len(flags) // block * block] & BREAK).reshape(-1, block)
            closer[np.searchsorted(starts, np.flatnonzero(~blocks.any(axis=1)) * block, "right") - 1] = True
        if closer.any():
            lossy[closer] |= self._count_stretches(texts.filter(pa.array(closer)), lengths[closer], counts)
        return lossy

    def count_solos(self, histogram: np.ndarray, counts: ColumnCounts) -> None:
        """Add the losses of the characters that are always a lost word of their own."""
        if solos := counts_by_character(histogram * (self.characters.flags[: len(histogram)] & SOLO > 0)):
            counts.lost.update(solos)
            counts.unk_tokens += sum(solos.values())
            counts.causes["unknown"] += sum(solos.values())
            lead = " " if self.view.family.prefix else ""
            counts.add_words((lead + character, count) for character, count in solos.items())

    def _longest_safe_word(self) -> int:
        return max((self.view.family.max_word_length - 1) // self.characters.expansion, 1)  # One may be a marker.

    def _count_stretches(self, texts: pa.LargeStringArray, lengths: np.ndarray, counts: ColumnCounts) -> np.ndarray:
        joined = CodePoints(texts)
        flags = self.characters.flags.take(joined.points)
        cell_starts = np.cumsum(lengths) - lengths
        opens = flags & BREAK > 0
        opens[cell_starts] = True
        starts = np.flatnonzero(opens)
        ends = np.append(starts[1:], len(flags))
        summary = np.bitwise_or.reduceat(flags, starts)

        suspect = (summary & SUSPECT > 0) | (summary & (LOST | ROUGH) == LOST | ROUGH)
        if self.view.family.max_word_length:
            suspect |= ends - starts >= self._longest_safe_word()
        lossy = ~suspect & (summary & (LOST | RUN) > 0)
        if lossy.any():
            self._count_certain(joined, flags, starts, ends, lossy, summary, counts)

        # A space stays with its stretch, since a mark after it is normalized with it. Other breaks are counted.
        first = starts[suspect]
        first = first + ((flags[first] & BREAK > 0) & (joined.points[first] != ord(" ")))
        stretches = _slices(joined.text, first, ends[suspect])
        found = self.plain.count(Counter(stretches), counts)
        lossy[suspect] = [stretch in found for stretch in stretches]
        return np.logical_or.reduceat(lossy, np.searchsorted(starts, cell_starts))

    def _count_certain(
        self,
        joined: CodePoints,
        flags: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
        certain: np.ndarray,
        summary: np.ndarray,
        counts: ColumnCounts,
    ) -> None:
        """Count the stretches whose only trouble is characters that are always lost. Nothing is tokenized."""
        family = self.view.family
        positions = np.flatnonzero(flags & (LOST | RUN) > 0)
        owners = np.searchsorted(starts, positions, "right") - 1
        positions, owners = positions[certain[owners]], owners[certain[owners]]
        new_run = np.r_[True, (np.diff(positions) != 1) | (np.diff(owners) != 0)]
        counts.lost.update(counts_by_character(np.bincount(joined.points[positions])))
        counts.causes[family.cause] += len(positions)
        if family.unk_token is not None:
            counts.unk_tokens += int(new_run.sum()) if family.fuses_unk else len(positions)

        unspaced = flags[positions] & RUN > 0
        run_starts, run_ends = (positions[new_run & unspaced], positions[np.r_[new_run[1:], True] & unspaced] + 1)
        counts.count_words(_slices(joined.text, run_starts, run_ends))
        whole = certain & (summary & LOST > 0)
        words = _slices(joined.text, starts[whole] + (flags[starts[whole]] & BREAK > 0), ends[whole])
        counts.count_words(list(map(" ".__add__, words)) if self.view.space_marker else words)


def lengths_of(texts: pa.LargeStringArray) -> np.ndarray:
    return pc.utf8_length(texts).to_numpy()


def _slices(text: str, starts: np.ndarray, ends: np.ndarray) -> list[str]:
    return [text[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
