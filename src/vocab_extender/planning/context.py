"""What an extension works from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._utils.ranks import ONE_PROCESS, Ranks
from ..auditing.counts import Counts
from ..auditing.scan import scan
from ..data.corpus import Corpus
from ..options import AnyModel, Options, TextData
from ..tokenizer.view import TokenizerView


@dataclass(frozen=True)
class Context:
    """`corpus` is the text that tokens may be learned from, and `view` is the tokenizer before any change."""

    view: TokenizerView
    model: AnyModel | None
    corpus: Corpus | None
    options: Options
    ranks: Ranks = ONE_PROCESS
    stored_uses: Callable[[], np.ndarray] | None = None
    """Counts how often a Trainer's train set holds each id."""
    has_weights: bool = True
    """False if the model was built from its config alone, for a dry run."""
    prompts: Sequence[str] = ()
    """What the user's object, such as a sentence encoder, puts around each text."""
    other_splits: Sequence[TextData] = ()
    """Text that the model will read and that no token is learned from."""

    @cached_property
    def counts(self) -> Counts:
        """The audit of the corpus. It is scanned once, when first needed."""
        return scan(self.corpus, self.view, self.options, self.ranks)

    def count_ids(self, corpus: Corpus, view: TokenizerView, title: str) -> Counts:
        """A scan that counts each id, and spends no time on words or on a sample."""
        options = self.options | {"sample_size": 1, "segmenter": None}
        return scan(corpus, view, options, self.ranks, count_ids=True, title=title)
