"""Which candidates are common enough to become tokens. A vocabulary gets published, so rare text must stay out of it.

A candidate is common if `min_word_count` examples hold it, each in a text of its own: an example counts once however
often it holds it, and so does a text however many examples share it. Excluded text is blanked out before counting.
"""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._utils.exclusions import BLANK, Exclusions
from ..data.batches import Batch
from ..data.cells import Cells, bytes_of, offsets_of
from ..data.corpus import Corpus
from ..tokenizer.view import TokenizerView

WORD_LENGTH = 12  # A cell whose strings are shorter than this on average is a list of words, and so one text.
Candidate = TypeVar("Candidate")


class _Spellings(dict[int, str]):
    """A table for `str.translate`, from a character to its normalized form. It is much faster than normalizing."""

    def __init__(self, view: TokenizerView) -> None:
        self.normalizer, self.padding = view.normalizer, f" {view.space_marker}"

    def __missing__(self, point: int) -> str:
        character = chr(point)
        is_kept = self.normalizer is None or character.isspace() or character == BLANK
        image = character if is_kept else self.normalizer.normalize_str(character)
        self[point] = image.strip(self.padding) or image[:1]
        return self[point]


class Commonness:
    """Filters out rare candidates, and counts them. Each search reads only as much of the corpus as it needs."""

    def __init__(self, corpus: Corpus | None, view: TokenizerView, min_examples: int, excluded: Exclusions) -> None:
        self.corpus, self.view, self.min_examples, self.excluded = corpus, view, min_examples, excluded
        self.num_held_back = 0

    def keep_common(
        self, best_first: Iterable[Candidate], text_of: Callable[[Candidate], bytes], wanted: int
    ) -> Iterator[Candidate]:
        """The candidates that are common. The rare ones among the first `wanted` count as held back."""
        candidates, size, rank = iter(best_first), wanted + wanted // 4, 0
        while chunk := list(islice(candidates, size)):
            texts = list(map(text_of, chunk))
            rare = self._rare_among(texts)
            for candidate, text in zip(chunk, texts, strict=True):
                if text not in rare:
                    yield candidate
                elif rank < wanted:
                    self.num_held_back += 1
                rank += 1
            size *= 2

    def _rare_among(self, candidates: Sequence[bytes]) -> set[bytes]:
        """`candidates` are UTF-8, since a byte-level token can end inside a character."""
        rare = {text for text in candidates if sum(byte & 0xC0 != 0x80 for byte in text) > 1}
        # One character is never rare, but it can be excluded.
        rare |= {text for text in set(candidates) - rare if text.decode(errors="ignore") in self.excluded}
        if self.corpus is None or not rare:
            return rare
        composes = self.view.normalize("e\u0301").endswith("é")
        search = _Search(rare, self.min_examples, _Spellings(self.view), composes, self.excluded)
        texts: dict[bytes, set[bytes]] = defaultdict(set)
        counts: dict[bytes, int] = defaultdict(int)
        for common, sightings in self.corpus.collect(search):
            for candidate, examples in sightings.items():
                for digests in examples.values():
                    if not digests <= texts[candidate]:
                        counts[candidate] += 1
                    texts[candidate] |= digests
            # The search holds this same set, so that later batches are searched for less.
            rare -= common | {candidate for candidate in sightings if counts[candidate] >= self.min_examples}
            if not rare:
                break
        return rare


@dataclass
class _Search:
    """What is done with each batch. It pickles, for Dask."""

    candidates: set[bytes]
    min_examples: int
    spellings: _Spellings
    composes: bool
    excluded: Exclusions

    def __call__(self, batch: Batch) -> tuple[set[bytes], dict[bytes, dict[int, set[bytes]]]]:
        """The candidates that this batch alone shows to be common, and the others' texts by example, as digests."""
        candidates = sorted(self.candidates)
        texts, examples = _distinct_texts(batch)
        found, in_text = _occurrences(candidates, self._as_tokenized(texts))
        pairs = pc.unique(found * len(batch.numbers) + examples[in_text]).to_numpy()
        is_common = np.bincount(pairs // len(batch.numbers), minlength=len(candidates)) >= self.min_examples
        sightings: dict[bytes, dict[int, set[bytes]]] = defaultdict(lambda: defaultdict(set))
        is_rare = ~is_common[found]
        for candidate, text in sorted(set(zip(found[is_rare].tolist(), in_text[is_rare].tolist(), strict=True))):
            digest = hashlib.blake2b(texts[text].as_buffer(), digest_size=8).digest()
            sightings[candidates[candidate]][examples[text]].add(digest)
        return {candidates[index] for index in np.flatnonzero(is_common)}, dict(sightings)

    def _as_tokenized(self, texts: pa.LargeStringArray) -> pa.LargeStringArray:
        """The texts as the vocabulary is given them, without what is excluded."""
        whole = str(bytes_of(texts), "utf-8")
        if (blanked := self.excluded.blanked(whole)) is whole and self.spellings.normalizer is None:
            return texts
        ends = np.cumsum(pc.utf8_length(texts).to_numpy()).tolist()
        parts = [blanked[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        if self.composes:
            parts = [unicodedata.normalize("NFC", part) for part in parts]
        parts = [part.translate(self.spellings) for part in parts]
        if "".join(parts) in self.excluded:  # In another case, say.
            parts = list(map(self.excluded.blanked, parts))
        return pa.array(parts, pa.large_string())


def _distinct_texts(batch: Batch) -> tuple[pa.LargeStringArray, np.ndarray]:
    """Each text of the batch once, and the first example that holds it."""
    columns = [_with_words_joined(cells) for cells in batch.columns.values() if len(cells.texts)]
    if not columns:
        return pa.array([], pa.large_string()), np.zeros(0, np.int64)
    examples = np.concatenate([cells.examples for cells in columns])
    order = np.argsort(examples, kind="stable")
    encoded = pa.concat_arrays([cells.texts for cells in columns]).take(order).dictionary_encode()
    firsts = np.unique(encoded.indices.to_numpy(), return_index=True)[1]
    return encoded.dictionary, examples[order][firsts]


def _with_words_joined(cells: Cells) -> Cells:
    strings = np.bincount(cells.examples)
    characters = np.bincount(cells.examples, pc.utf8_length(cells.texts).to_numpy())
    is_word = (characters < WORD_LENGTH * strings)[cells.examples]
    starts = np.flatnonzero(~is_word | (np.diff(cells.examples, prepend=-1) != 0))
    lists = pa.LargeListArray.from_arrays(np.append(starts, len(cells.texts)), cells.texts)
    return Cells(pc.binary_join(lists, pa.scalar(" ", pa.large_string())), cells.examples[starts])


def _occurrences(candidates: Sequence[bytes], texts: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """For each occurrence, the index of the candidate and that of the text.

    Every place in the texts walks down a trie of the candidates, all at once, and is dropped where it falls off.
    """
    data, bounds = np.frombuffer(bytes_of(texts), np.uint8), offsets_of(texts) - offsets_of(texts)[0]
    places, nodes = np.arange(len(data), dtype=np.int32), np.zeros(len(data), np.int32)
    found, in_text = [], []
    for depth, (children, ending) in enumerate(_trie_levels(candidates)):
        nodes = children.take(nodes * 256 + data.take(places + depth, mode="clip"))
        places, nodes = places[nodes >= 0], nodes[nodes >= 0]
        matches = ending[nodes]
        starts, matches = places[matches >= 0], matches[matches >= 0]
        owners = np.searchsorted(bounds, starts, "right") - 1
        is_inside = starts + depth < bounds[owners + 1]  # The texts lie end to end.
        found.append(matches[is_inside])
        in_text.append(owners[is_inside])
    return np.concatenate(found), np.concatenate(in_text)


def _trie_levels(candidates: Sequence[bytes]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each depth: the child at `256 * node + byte`, and the candidate that ends at each child. -1 is none."""
    lengths = np.array(list(map(len, candidates)))
    data, starts = np.frombuffer(b"".join(candidates), np.uint8), np.cumsum(lengths) - lengths
    longer, nodes, width = np.arange(len(candidates)), np.zeros(len(candidates), np.int64), 1
    for depth in range(lengths.max()):
        edges, nodes = np.unique(nodes * 256 + data[starts[longer] + depth], return_inverse=True)
        children, ending = np.full(256 * width, -1, np.int32), np.full(len(edges), -1)
        children[edges] = np.arange(len(edges))
        ends = lengths[longer] == depth + 1
        ending[nodes[ends]] = longer[ends]
        yield children, ending
        longer, nodes, width = longer[~ends], nodes[~ends], len(edges)
