"""Which of the tokens that the text does not use are the likeliest to turn up in more text like it."""

import re
from collections.abc import Sequence

import numpy as np

SPELLING_WEIGHT = 0.5  # How far a token's spelling counts against its commonness in pretraining.
SMOOTHING = 0.5
_PLACEHOLDER = re.compile(r"\[unused\d+\]")


def likeliest_first(spellings: Sequence[str], commonness: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """The ids in that order. `commonness` is each token's log-probability in pretraining, up to a constant.

    A token belongs to the text's languages if its characters, and their pairs, are commoner in the tokens that are
    used than in the whole vocabulary.
    """
    points = np.frombuffer("".join(spellings).encode("utf-32-le"), np.uint32).astype(np.int64)
    owners = np.repeat(np.arange(len(spellings)), list(map(len, spellings)))
    in_used = is_used[owners]
    singles = _log_ratio(points, in_used, np.full(len(points), in_used.mean()))
    inner = np.flatnonzero(owners[1:] == owners[:-1])
    expected = in_used.mean() * np.exp(singles[inner] + singles[inner + 1])
    expected *= in_used[inner].sum() / max(expected.sum(), 1e-9)
    pairs = _log_ratio(points[inner] << 21 | points[inner + 1], in_used[inner], expected)
    log_odds = np.bincount(owners, singles, len(spellings)) + np.bincount(owners[inner], pairs, len(spellings))
    # One character that the text never has rules a token out, however well its others fit.
    is_foreign = np.bincount(owners, ~np.isin(points, points[in_used]), len(spellings)) > 0
    belongs = -np.logaddexp(0, -SPELLING_WEIGHT * (log_odds + np.log(max(is_used.mean(), 1e-9))))
    # No text gives a placeholder. The lowest id is dropped first, so that [CLS] moves and stale ids can be detected.
    placeholders = [
        len(spellings) - index if _PLACEHOLDER.fullmatch(text) else 0 for index, text in enumerate(spellings)
    ]
    return np.lexsort([-(commonness + belongs), is_foreign, np.array(placeholders)])


def _log_ratio(features: np.ndarray, in_used: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """At each place, the log of how much more often than expected its feature stands in a used token."""
    kinds = np.unique(features, return_inverse=True)[1]
    return np.log((np.bincount(kinds, in_used) + SMOOTHING) / (np.bincount(kinds, expected) + SMOOTHING))[kinds]
