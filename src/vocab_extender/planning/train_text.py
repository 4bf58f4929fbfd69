"""The text that a vocabulary may learn from. Test text must not shape it."""

from __future__ import annotations

from ..data.columns import columns_to_learn_from
from ..data.corpus import Corpus
from ..data.split import Split, splits_of, train_split
from ..errors import warn
from ..options import Options, TextData
from .defaults import KEEP_NOTHING


def without_learning(options: Options) -> Options:
    """For a run that has no train text."""
    options = options | KEEP_NOTHING | {"compress": 0, "byte_fallback": False}
    return options | {"init": None} if options["init"] == "fitted" else options


def train_text(dataset: TextData | None, options: Options) -> Corpus | None:
    if dataset is None:
        return None
    split = Split(train_split(dataset), options["max_rows"])
    return Corpus(split, columns_to_learn_from(split, options["columns"]))


def what_to_learn_from(dataset: TextData | None, options: Options) -> tuple[TextData | None, Options]:
    """The dataset and the options as they are, or none to learn from if a script has loaded no train split."""
    splits = splits_of(dataset)
    if splits is None or "train" in splits:
        return dataset, options
    warn(
        f"There is no 'train' split, only {list(splits)}, so no tokens were learned. That is right for a run that "
        "only evaluates. If you train on one of these, pass that split."
    )
    return None, without_learning(options)
