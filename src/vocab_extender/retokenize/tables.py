"""Any dataset that a Trainer takes, as a `Dataset` that can be examined."""

from itertools import islice
from typing import Any

import torch
from datasets import Dataset, IterableDataset

from ..corpus.split import iterate
from ..errors import VocabExtenderError


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | torch.utils.data.IterableDataset)


def table_of(dataset: Any, limit: int | None) -> Dataset:
    """The first examples of any dataset, with the fields that Arrow can hold."""
    with torch.random.fork_rng(devices=[]):
        examples = [
            example if hasattr(example, "items") else {"text": example} for example in islice(iterate(dataset), limit)
        ]
    if not examples:
        raise VocabExtenderError("The dataset is empty. Pass one with at least one row of text.")
    columns = {}
    for name, first in examples[0].items():
        if hasattr(first, "tolist") and getattr(first, "ndim", 0) <= 1:
            columns[name] = [example[name].tolist() for example in examples]
        elif first is None or isinstance(first, str | int | float | list | dict):
            columns[name] = [example.get(name) for example in examples]
    return Dataset.from_dict(columns or {"row": list(range(len(examples)))})
