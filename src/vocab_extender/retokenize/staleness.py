"""Whether a column's ids are those that the newest tokenizer gives, found by comparing."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..auditing.erasure import ERASED_LAYOUT
from ..data.cells import cells_of, offsets_of, strings_in
from ..results import NewToken
from ..tokenizer.view import TokenizerView
from .history import REMOVED, Change, History, token_bytes
from .stored_ids import MOST_MISMATCHES, IntegerColumn, evenly_spaced, mismatches, per_example

EDGE = -1  # Stands for a special token, or for either end of an example.
LEAST_TRIM_EXAMPLES, TRIM_SHARE = 2000, 0.01  # A trim moves ids everywhere, so no quick pass can narrow it down.
COMPARED_AT_ONCE, SEARCHED_AT_ONCE = 1000, 2000
LEAST_FROM_TEXT = 0.25  # Of the examples. Truncation can leave little of the others' text.
NGrams = set[tuple[int, ...]]


@dataclass(frozen=True)
class Evidence:
    """Tests of which tokenizer made a column. `text` has the dataset's text columns, example for example, if any."""

    column: IntegerColumn
    unks: np.ndarray
    text: Dataset | None
    history: History

    @cached_property
    def has_text(self) -> bool:
        """Whether the column as a whole was made from `text`."""
        examples = evenly_spaced(np.flatnonzero(self.column.widths))
        return len(examples) > 0 and self._from_text(examples).mean() >= LEAST_FROM_TEXT

    def first_unk_without_text(self) -> int | None:
        found = (batch[~self._from_text(batch)] for batch in _batches(self.unks > 0))
        return next(chain.from_iterable(found), None)

    def suspects(self, change: Change) -> np.ndarray:
        """A mask of the only examples that can be stale. One that holds a new id is younger than the change."""
        is_older = ~self.column.has_new_ids(change)
        if not is_older.any():
            return is_older
        found = (self.unks > 0) | self._spells(change, change.spelt)
        if pattern := self.erased_text(change):
            if self.text is None:
                return is_older
            for name in self.text.column_names:
                found |= per_example(self.text, name, partial(_holds_text, pattern))
        return is_older & found

    def erased_text(self, change: Change) -> str:
        """A pattern for the text that left no trace in the ids before the change, if there is such text."""
        if "normalizer" in change.entry.pipeline:
            patterns = [ERASED_LAYOUT, r"\p{M}"]
        elif self.history.held.family.unk_token is None:
            patterns = [r"\p{M}"] if change.entry.pipeline else []
            patterns += map(_literal, change.entry.revived)
        else:
            return ""
        newest = self.history.newest
        surfaces = [newest.surface(token.text) for token in change.entry.tokens if token.basis != "spelling"]
        if None in surfaces:  # Part of a character, which can be in any character beyond ASCII.
            patterns.append(r"[^\x00-\x7f]")
        characters = sorted(set(unicodedata.normalize("NFC", "".join(filter(None, surfaces)))))
        probes = [f"a{character}a" for character in characters]
        old, new = (_encode(view, probes) for view in (change.before, newest))
        if changed := [c for c, was, now in zip(characters, old, new, strict=True) if was != now]:
            patterns.append(f"(?i:[{_literal(changed)}])")
        return "|".join(patterns)

    def first_stale(self, change: Change) -> int | None:
        """An example that is proven to be older than the change."""
        newest = self.history.newest
        special = {t.content for t in newest.added if t.special or (newest.is_mirror and not t.single_word)}
        markers = [token for token in change.spelt if token.text in special]  # Decoding puts spaces into those.
        if (spelt := self._spells(change, markers) & ~self.column.has_new_ids(change)).any():
            return int(spelt.argmax())
        for batch in _batches(self.suspects(change)):
            from_text = self._from_text(batch)
            for example in self._unlike_their_text(change, batch[from_text]):
                return example
            for example in self._unlike_their_spelling(change, batch[~from_text]):
                return example
        return None

    def predates_trim(self) -> bool | None:
        """Whether some ids make more sense in a numbering from before a trim. None if they make as much in both."""
        view, size = self.history.held, len(self.unks)
        if self.column.highest.max() >= view.size:
            return True
        examples = evenly_spaced(np.arange(size), max(LEAST_TRIM_EXAMPLES, int(TRIM_SHARE * size)))
        rows = self.column.rows(examples)
        if not self.history.renumberings:  # An earlier release did not record which ids it kept.
            return all(
                mismatches(v, rows).sum() > MOST_MISMATCHES * sum(map(len, rows)) for v in self.history.versions()
            )
        readings = self.history.readings(rows)
        # For each reading and example, how far the ids are from its text, or else from the text that they spell.
        faults = np.zeros((len(readings), len(rows)), int)
        if self.text is not None:
            faults += self._missing(examples, readings)
            faults += [[row.count(REMOVED) for row in reading] for reading in readings]  # A trim keeps the text's ids.
        from_text = np.any([self._from_text(examples, reading) for reading in readings], axis=0)
        if (faults[1:, from_text] < faults[0, from_text]).any():
            return True
        if len(others := np.flatnonzero(~from_text)):
            faults[:, others] = [mismatches(view, [reading[place] for place in others]) for reading in readings]
        if (
            len(frame := view.encode_with_special_tokens("")) > 1
        ):  # Such as BERT's [CLS] and [SEP], which every trim moves.
            is_framed = np.array([[row[:1] == frame[:1] and frame[-1] in row for row in ids] for ids in readings])
            faults += is_framed.any(axis=0) & ~is_framed
        # Texts that were joined or cut have mismatches too, but the old numbering seldom mends those.
        now, is_better = faults[0, others], (faults[1:, others] < faults[0, others]).any(axis=0)
        if is_better.sum() > ((now > 0) & ~is_better).sum():
            return True
        is_clear = ((old > faults[0]).any() or ids == rows for old, ids in zip(faults, readings, strict=True))
        return False if from_text.all() or all(is_clear) else None

    def _missing(self, examples: np.ndarray, readings: list[list[list[int]]]) -> np.ndarray:
        """For each reading and example, how much of its text the ids lack, by the version that suits them best."""
        found = np.zeros((len(readings), len(examples)), int)
        versions = [self._encoded(view, examples) for view in self.history.versions()]
        for place, encodings in enumerate(zip(*versions, strict=True)):
            held = [self._ngrams(reading[place]) for reading in readings]
            strings = [list(map(self._ngrams, ways)) for ways in zip(*encodings, strict=True)]
            lacking = [[min(len(way - ngrams) for way in ways) for ngrams in held] for ways in strings]
            # The text of another column could favour either reading by chance.
            own = [n for n, ways in zip(lacking, strings, strict=True) if min(n) <= MOST_MISMATCHES * len(ways[0])]
            found[:, place] = np.sum(own or lacking, axis=0)
        return found

    def _from_text(self, examples: np.ndarray, rows: list[list[int]] | None = None) -> np.ndarray:
        """A mask of those whose ids hold the first tokens of one of their strings, by any version of the tokenizer."""
        found = np.zeros(len(examples), bool)
        if self.text is None or self.history.held.is_mirror:
            return found
        held = [self._ngrams(row) for row in rows or self.column.rows(examples)]
        unk = (self.history.held.wrapper.unk_token_id,)
        for view in self.history.versions():
            for place, encoded in enumerate(self._encoded(view, examples)):
                for ids in encoded:
                    # A prefix can change how the text's first word is split.
                    start = NGrams(pairwise(ids[:16])) if len(ids) > 3 else NGrams(zip(ids[-2:])) - {unk}
                    found[place] |= len(start & held[place]) >= max(len(start) - len(ids[:16]) // 4, 1)
            if found.all():
                break
        return found

    def _unlike_their_text(self, change: Change, examples: np.ndarray) -> Iterator[int]:
        """Those that hold something of the old encoding of their text, and nothing of the new."""
        if not len(examples):
            return
        newest, widest = self.history.newest, self.column.widths.max()
        both = (self._encoded(view, examples) for view in (change.before, newest))
        for example, row, before, after in zip(examples.tolist(), self.column.rows(examples), *both, strict=True):
            if changed := [ids for ids, now in zip(before, after, strict=True) if ids != now]:
                old, new, held = self._ngrams(*before), self._ngrams(*after), self._ngrams(row)
                if len(row) == widest and not any(set(pairwise(ids)) <= held for ids in changed):
                    # It may be truncated. Then its end means nothing, and a single id can be a template's.
                    held = {ngram for ngram in held if len(ngram) == 2 and ngram[1] != EDGE}
                if held & (old - new) and not held & (new - old):
                    yield example

    def _unlike_their_spelling(self, change: Change, examples: np.ndarray) -> Iterator[int]:
        """Those that spell out in pieces what is now one token."""
        held, spelt = self.history.held, {token.id for token in change.spelt}
        if not spelt or not len(examples):
            return
        rows, markers = self.column.rows(examples), set(held.added_ids.values())
        decode = held.wrapper.batch_decode if held.is_mirror else held.backend.decode_batch
        texts = decode([[index for index in row if index >= 0] for row in rows], False)
        # In a set of chunks, a word that was cut in two can look like a new token.
        chunk_width = self.column.widths.max() if self.column.has_new_ids(change).any() else None
        for example, row, ids in zip(examples.tolist(), rows, _encode(self.history.newest, texts), strict=True):
            words = [index for index in ids if index in spelt or index not in markers]
            if not spelt.isdisjoint(words[1:-1] if len(row) == chunk_width else words):
                yield example

    def _spells(self, change: Change, tokens: Sequence[NewToken]) -> np.ndarray:
        """A mask of the examples whose tokens, joined, hold the text of one of these."""
        view, found = self.history.newest, np.zeros(len(self.unks), bool)
        # What `compress` learns is often a part of an old token too. So it is known by its first two pieces.
        added = {token.content for token in view.added}
        learned = (token for token in tokens if change.entry.compressed and token.basis == "spelling")
        merged = {token.text: token.pieces[:2] for token in learned if token.text not in added}
        if pairs := [pair[0] << 32 | pair[1] for pair in merged.values() if len(pair) == 2]:
            found |= self.column.count(partial(_starts_pair, pa.array(pairs))) > 0
        others = token_bytes(view, (token.text for token in tokens if token.text not in merged))
        patterns = ("".join(rf"\x{byte:02x}" for byte in data) for data in others)
        while pattern := "|".join(islice(patterns, SEARCHED_AT_ONCE)):
            found |= self.column.measure(partial(_holds_bytes, self.history.token_bytes, pattern))
        return found

    def _ngrams(self, *rows: Sequence[int]) -> NGrams:
        """The single ids, and the pairs of neighbours."""
        ngrams = NGrams()
        for row in rows:
            ids = [EDGE if index < 0 or index in self.history.template_ids else index for index in row]
            ngrams.update(zip(ids), pairwise([EDGE, *ids, EDGE]))
        return ngrams - {(EDGE,), (EDGE, EDGE)}

    def _encoded(self, view: TokenizerView, examples: np.ndarray) -> list[list[list[int]]]:
        """The ids of each string of each example."""
        assert self.text is not None
        strings = [strings_in(list(cells)) for cells in zip(*self.text[examples.tolist()].values(), strict=True)]
        encoded = iter(_encode(view, list(chain(*strings))))
        return [list(islice(encoded, len(texts))) for texts in strings]


def _literal(characters: Iterable[str]) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in characters)


def _batches(mask: np.ndarray) -> Iterator[np.ndarray]:
    examples = np.flatnonzero(mask)
    return (examples[start : start + COMPARED_AT_ONCE] for start in range(0, len(examples), COMPARED_AT_ONCE))


def _encode(view: TokenizerView, texts: Iterable[str]) -> list[list[int]]:
    return [encoding.ids for encoding in view.encode(view.encoder, texts, ids_only=True)]


def _starts_pair(pairs: pa.Array, ids: np.ndarray) -> np.ndarray:
    return pc.is_in(ids[:-1].astype(np.int64) << 32 | ids[1:], pairs).to_numpy(zero_copy_only=False)


def _holds_text(pattern: str, array: pa.Array) -> np.ndarray:
    cells, found = cells_of(array)[0], np.zeros(len(array), bool)
    found[cells.examples[pc.match_substring_regex(cells.texts, pattern).to_numpy(zero_copy_only=False)]] = True
    return found


def _holds_bytes(token_bytes: pa.LargeBinaryArray, pattern: str, ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The last of `token_bytes` is empty, and stands for any id that is no token."""
    tokens = token_bytes.take(np.where((ids >= 0) & (ids < len(token_bytes)), ids, len(token_bytes) - 1))
    buffers = [None, pa.py_buffer(offsets_of(tokens)[bounds]), tokens.buffers()[2]]
    examples = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
    return pc.match_substring_regex(examples, pattern).to_numpy(zero_copy_only=False)
