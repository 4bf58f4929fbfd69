"""The tokenizing half of `extend_and_tokenize`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from datasets import Dataset

from ..corpus.split import Split, splits_of
from ..errors import VocabExtenderError
from ..tokenizer.view import TokenizerView
from .fingerprint import derived_fingerprint

Preprocess = Callable[[Any], Any]


@dataclass(frozen=True)
class Encode:
    """A batched function for one string column or a pair, and perhaps a target. A null cell is empty text."""

    tokenizer: Any
    columns: Sequence[str]
    target: str | None
    max_length: int | None

    def check(self, source: Split) -> None:
        names = [*self.columns, *([self.target] if self.target else [])]
        source.columns_to_audit(names)
        example = source.dataset.with_format(None)[0] if isinstance(source.dataset, Dataset) else source.head[0]
        if len(self.columns) > 2 or any(source.is_list(n) or isinstance(example.get(n), dict) for n in names):
            raise VocabExtenderError(
                f"extend_and_tokenize encodes one string column or a pair, and {list(self.columns)} is neither. "
                "Pass the batched function that encodes it as preprocess=."
            )

    def __call__(self, batch: Any) -> Any:
        settings = {"truncation": self.max_length is not None, "max_length": self.max_length}
        encoded = self.tokenizer(*([text or "" for text in batch[name]] for name in self.columns), **settings)
        if self.target is not None:
            targets = [text or "" for text in batch[self.target]]
            encoded["labels"] = self.tokenizer(text_target=targets, **settings)["input_ids"]
        return encoded


def tokenized(dataset: Any, function: Preprocess, view: TokenizerView, num_proc: int | None) -> Any:
    """`dataset.map(function)`, never served from a cache that another vocabulary filled."""
    if (splits := splits_of(dataset)) is not None:
        return type(dataset)({name: tokenized(splits[str(name)], function, view, num_proc) for name in dataset})
    if not isinstance(dataset, Dataset):
        return dataset.map(function, batched=True)
    try:
        mapped = dataset.with_format(None).map(
            function,
            batched=True,
            num_proc=None if view.has_python else num_proc,
            new_fingerprint=derived_fingerprint(dataset, view.fingerprint, function),
            desc="Tokenizing",
        )
    except pa.ArrowInvalid as error:
        raise VocabExtenderError(
            f"What preprocess= returns does not fit beside the dataset's columns: {error}. To change the number of "
            "rows, as chunking does, call extend and then your own dataset.map."
        ) from error
    return formatted_like(dataset, mapped)


def formatted_like(original: Dataset, derived: Dataset) -> Dataset:
    """`derived` in the format that the user gave `original`, with its new columns on show too."""
    settings = original.format
    hidden = set(original.column_names) - set(settings["columns"])
    columns = [name for name in derived.column_names if name not in hidden] if hidden else None
    return derived.with_format(settings["type"], columns, settings["output_all_columns"], **settings["format_kwargs"])
