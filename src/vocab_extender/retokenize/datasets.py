"""Examining any kind of dataset, and deriving a new one from it."""

import uuid
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher

from .._utils.compat import fingerprint_of
from ..data.split import iterate
from ..errors import VocabExtenderError
from ..options import TextData

LAZY_EXAMPLES = 1000
EXTEND_FIRST = (
    "Add this before your first dataset.map, once the tokenizer and the model are loaded:\n"
    "    from vocab_extender import extend\n"
    "    extend(raw_dataset, tokenizer, model)"
)


def is_stream(dataset: TextData) -> bool:
    import torch

    return isinstance(dataset, IterableDataset | torch.utils.data.IterableDataset)


def table_of(dataset: Any, wanted: int | list[int] | None) -> Dataset:
    """Any dataset with the fields that Arrow can hold: all its examples, so many of the first, or those listed."""
    import torch

    if isinstance(dataset, Dataset) and wanted is None:
        return dataset
    with torch.random.fork_rng(devices=[]):
        if isinstance(wanted, list) and not is_stream(dataset) and wanted[-1] < len(dataset):
            found = [dataset[index] for index in wanted]
        else:
            found = list(islice(iterate(dataset), 1 if isinstance(wanted, list) else wanted))
    examples = [_fields_of(example) for example in found]
    if not examples:
        raise VocabExtenderError("The dataset is empty. Pass one with at least one row of text.")
    columns = {name: [example.get(name) for example in examples] for name in examples[0]}
    return Dataset.from_dict(columns or {"row": list(range(len(examples)))})


def _fields_of(example: Any) -> dict[str, Any]:
    """Those that are text or numbers. Other arrays than these are images or sounds."""
    if isinstance(example, tuple):
        example = {f"item {place}": value for place, value in enumerate(example)}
    example = vars(example) if is_dataclass(example) else example if hasattr(example, "items") else {"text": example}
    fields: dict[str, Any] = {}
    for name, value in example.items():
        if hasattr(value, "items") or is_dataclass(value):
            fields[name] = _fields_of(value) or None
        elif hasattr(value, "tolist") and (value.ndim <= 1 or (value.ndim == 2 and "float" not in str(value.dtype))):
            fields[name] = value.tolist()
        elif value is None or isinstance(value, str | int | float | list):
            fields[name] = value
    return fields


def derived_fingerprint(dataset: Dataset, *parts: object) -> str:
    """A cache key for mapping `dataset` in a way that `parts` determine."""
    try:
        return Hasher.hash([fingerprint_of(dataset), *parts])
    except Exception:  # What cannot be hashed, such as a Python pre-tokenizer, must not be served from a cache.
        return uuid.uuid4().hex


def formatted_like(original: Dataset, derived: Dataset) -> Dataset:
    """`derived` in the format that the user gave `original`, with its new columns on show too."""
    settings = original.format
    hidden = set(original.column_names) - set(settings["columns"])
    columns = [name for name in derived.column_names if name not in hidden] if hidden else None
    return derived.with_format(settings["type"], columns, settings["output_all_columns"], **settings["format_kwargs"])
