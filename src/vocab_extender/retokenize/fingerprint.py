"""Cache keys for `datasets.map` that follow the vocabulary."""

import uuid
from typing import Any

from datasets import Dataset
from datasets.fingerprint import Hasher


def fingerprint_of(dataset: Dataset) -> str:
    return dataset._fingerprint  # `datasets` has no public name for it.


def derived_fingerprint(dataset: Dataset, *parts: Any) -> str:
    """A key for mapping `dataset` in a way that `parts` determine."""
    try:
        return Hasher.hash([fingerprint_of(dataset), *parts])
    except Exception:  # What cannot be hashed, such as a Python pre-tokenizer, must not be served from a cache.
        return uuid.uuid4().hex
