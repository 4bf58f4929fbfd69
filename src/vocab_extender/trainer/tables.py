"""Any dataset that a Trainer takes, as a `Dataset` that can be examined."""

from itertools import islice
from typing import Any

import torch
from datasets import Dataset, IterableDataset

from ..data.source import rows_of
from ..errors import VocabExtenderError


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | torch.utils.data.IterableDataset)


def table_of(dataset: Any, limit: int | None) -> Dataset:
    """The first rows of any dataset, with the fields that Arrow can hold."""
    with torch.random.fork_rng(devices=[]):
        rows = [row if hasattr(row, "items") else {"text": row} for row in islice(rows_of(dataset), limit)]
    if not rows:
        raise VocabExtenderError("The dataset is empty. Pass one with at least one row of text.")
    columns = {}
    for name, first in rows[0].items():
        if hasattr(first, "tolist") and getattr(first, "ndim", 0) <= 1:
            columns[name] = [row[name].tolist() for row in rows]
        elif first is None or isinstance(first, str | int | float | list | dict):
            columns[name] = [row.get(name) for row in rows]
    return Dataset.from_dict(columns or {"row": list(range(len(rows)))})
