"""The one error and the one warning of this package."""

import inspect
import traceback
import warnings
from itertools import takewhile

_LIBRARIES = ("vocab_extender", "transformers", "trl", "contextlib")  # What can stand between us and the user's line.


class VocabExtenderError(Exception):
    """The input cannot be handled. The message names the cause and the way out, and nothing was changed."""


class VocabExtenderWarning(UserWarning):
    """The work went on, but its result may not be what you expect."""


def warn(message: str) -> None:
    """Warn at the user's own line."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    depth = len(list(takewhile(_LIBRARIES.__contains__, packages)))
    warnings.warn(message, VocabExtenderWarning, stacklevel=depth + 1)
