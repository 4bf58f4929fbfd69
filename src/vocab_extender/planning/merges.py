"""BPE training that starts from existing tokens.

The stock trainer reads only text. Spelling the ids as text for it works, but is several times as slow.
"""

import heapq
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np

END = -1
MIN_COUNT = 2
MAX_IDS, PLACE_BITS = 1 << 19, 25  # Two ids and a place fit in one integer, which sorts quickly.


def learn_merges(
    ids: np.ndarray, joinable: np.ndarray, weights: np.ndarray, first_id: int, allowed: Callable[[int, int], bool]
) -> Iterator[tuple[int, int, int]]:
    """Yields the commonest pair and its count, again and again. The pairs get ids from `first_id` up.

    `joinable` says whether each token may join the next, and `weights` how often its word occurs.
    """
    assert len(ids) < 1 << PLACE_BITS, "the sample is bounded well below this"
    ids = np.concatenate([ids, [END]], dtype=np.int32)  # Following a link that is END leads here.
    positions = np.arange(len(joinable), dtype=np.int32)[joinable]
    after, before = np.full((2, len(ids)), END, np.int32)
    after[:-1][joinable], before[1:][joinable] = positions + 1, positions
    # A pair's count only falls once it exists. So the heap holds old counts, and the top one is checked.
    heap: list[tuple[int, int, int, np.ndarray, Iterator | None]] = []
    order = count()

    def offer(pairs: Iterator[tuple[int, int, np.ndarray]]) -> None:
        if pair := next(pairs, None):
            heapq.heappush(heap, (-pair[0], next(order), pair[1], pair[2], pairs))

    offer(_pairs_at(positions, ids, after, weights))
    new_id = first_id
    while heap and new_id < MAX_IDS:
        _, _, pair, places, rest = heapq.heappop(heap)
        if rest is not None:
            offer(rest)
        left, right = divmod(pair, MAX_IDS)
        places = places[(ids.take(places) == left) & (ids.take(after.take(places)) == right)]
        chosen = _without_overlaps(places, after) if left == right else places
        total = int(weights.take(chosen).sum())
        if total < MIN_COUNT:
            continue
        if heap and total < -heap[0][0]:
            heapq.heappush(heap, (-total, next(order), pair, places, None))
            continue
        if not allowed(left, right):
            continue
        yield left, right, total
        swallowed = after[chosen]
        following = after[swallowed]
        ids[chosen], ids[swallowed] = new_id, END
        after[chosen], before[following] = following, chosen
        earlier = before[chosen]
        earlier = earlier[(earlier != END) & (ids[earlier] != new_id)]
        offer(_pairs_at(np.concatenate([earlier, chosen[following != END]]), ids, after, weights))
        new_id += 1


def _pairs_at(
    places: np.ndarray, ids: np.ndarray, after: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray]]:
    """The count, pair and ascending places of each pair that starts at these places, commonest first."""
    if not len(places):
        return
    # The later steps work in place, since the first call is large.
    pairs = np.multiply(ids.take(places), MAX_IDS, dtype=np.int64)
    pairs += ids.take(after.take(places))
    pairs <<= PLACE_BITS
    pairs |= places
    pairs.sort()
    places = pairs.astype(np.int32) & ((1 << PLACE_BITS) - 1)
    pairs >>= PLACE_BITS
    bounds = np.flatnonzero(np.concatenate([[True], pairs[1:] != pairs[:-1], [True]]))
    totals, pairs = np.add.reduceat(weights.take(places), bounds[:-1], dtype=weights.dtype), pairs[bounds[:-1]]
    for index in np.argsort(-totals, kind="stable"):
        if totals[index] < MIN_COUNT:
            return
        yield int(totals[index]), int(pairs[index]), places[bounds[index] : bounds[index + 1]]


def _without_overlaps(places: np.ndarray, after: np.ndarray) -> np.ndarray:
    """In a run of one token, only every second pair can be merged."""
    index = np.arange(len(places))
    starts_run = np.ones(len(places), bool)
    starts_run[1:] = after[places[:-1]] != places[1:]
    return places[(index - np.maximum.accumulate(index * starts_run)) % 2 == 0]
