"""The public `audit`. It stands apart from api.py so that it need not wait for torch."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

from datasets import Dataset

from ..corpus.columns import columns_to_audit
from ..corpus.corpus import Corpus
from ..corpus.split import Split, splits_of
from ..options import AnyTokenizer, AuditOptions, TextData, checked, takes
from ..report.results import Report
from ..tokenizer.view import TokenizerView
from .build_report import report_of, report_of_splits, subject_of
from .counts import Counts
from .scan import scan


@takes(AuditOptions)
def audit(dataset: TextData, tokenizer: AnyTokenizer, **options: Unpack[AuditOptions]) -> Report:
    """Find the text that `tokenizer` destroys in `dataset`, and change nothing.

    Args:
        dataset: A `datasets` object, or an iterable of strings or of dicts.
        tokenizer: A tokenizer of `transformers` or `tokenizers`, or a processor that holds one.
        **options

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> audit(["mañana", "today"], tokenizer).lost_words
    {'mañana': 1}
    """
    settings, view = checked(options), TokenizerView(tokenizer)

    def count(data: TextData) -> Counts:
        split = Split(data, settings["max_rows"])
        return scan(Corpus(split, columns_to_audit(split, settings["columns"])), view, settings)

    if (splits := splits_of(dataset)) is None:
        report = report_of(count(dataset), view)
    else:
        filled = {name: split for name, split in splits.items() if not isinstance(split, Dataset) or len(split)}
        report = report_of_splits({name: count(split) for name, split in (filled or splits).items()}, view)
    return replace(report, subject=subject_of(view, dataset))
