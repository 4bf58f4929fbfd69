"""Which characters the user's text uses alike: those that stand between the same neighbours."""

from collections.abc import Sequence

import numpy as np

PROFILED, NEIGHBOURS = 20_000, 256  # How many of the commonest characters get a profile, and count as neighbours.
SCALE = 1024  # Profiles are whole numbers of this length, so their products are exact on any machine.


class Usage:
    """A profile for each character in `texts`. White space is ignored, so a list of words reads as its sentence."""

    def __init__(self, texts: Sequence[str]) -> None:
        points = np.frombuffer("".join("".join(texts).split()).encode("utf-32-le"), np.uint32)
        counts = np.bincount(points)
        seen = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), PROFILED)]
        self._rank = {chr(point): rank for rank, point in enumerate(seen.tolist())}
        ranks = np.full(len(counts), PROFILED, np.int32)
        ranks[seen] = np.arange(len(seen))
        text = ranks[points]
        sides = [_pairs(text[1:], text[:-1], len(seen)), _pairs(text[:-1], text[1:], len(seen))]
        profiles = _unit(np.sqrt(np.hstack(sides)))
        self._profiles = np.rint(SCALE * _unit(profiles - profiles.sum(axis=0) / max(len(seen), 1))).astype(np.float32)
        self._pools: dict[tuple[str, ...], tuple[list[str], np.ndarray]] = {}

    def closest(self, character: str, candidates: tuple[str, ...], count: int) -> list[str]:
        """The candidates that are used most like `character`, in order, from the closer half of those in the text."""
        if character not in self._rank:
            return []
        if candidates not in self._pools:
            present = [candidate for candidate in candidates if candidate in self._rank]
            self._pools[candidates] = present, self._profiles[[self._rank[candidate] for candidate in present]]
        present, profiles = self._pools[candidates]
        if not (count := min(count, len(present) // 2)):
            return []
        distances = -np.einsum("ij,j->i", profiles, self._profiles[self._rank[character]])
        near = np.flatnonzero(distances <= np.partition(distances, count - 1)[count - 1])
        return [present[index] for index in near[np.argsort(distances[near], kind="stable")[:count]]]


def _pairs(characters: np.ndarray, neighbours: np.ndarray, size: int) -> np.ndarray:
    cells = (characters * NEIGHBOURS + neighbours)[(characters < size) & (neighbours < NEIGHBOURS)]
    return np.bincount(cells, minlength=size * NEIGHBOURS).reshape(size, NEIGHBOURS)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-9)
