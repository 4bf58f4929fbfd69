"""How `extend_and_tokenize` encodes a dataset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict
from transformers import PreTrainedTokenizerBase

from ..data.columns import columns_to_audit, columns_to_learn_from
from ..data.split import Split, splits_of
from ..errors import VocabExtenderError
from ..options import AnyDataset, AnyModel, Options, Preprocess, check_count
from ..tokenizer.components import keeping_settings
from ..tokenizer.view import TokenizerView
from .datasets import derived_fingerprint, formatted_like


def encoding_for(
    dataset: AnyDataset,
    view: TokenizerView,
    model: AnyModel | None,
    options: Options,
    target: str | None,
    max_length: int | None,
    preprocess: Preprocess | None,
) -> tuple[Preprocess, list[str]]:
    """The batched function that encodes the dataset, and the columns that it reads."""
    check_count("max_length", max_length)
    if not isinstance(dataset, Dataset | DatasetDict | IterableDataset | IterableDatasetDict):
        raise VocabExtenderError(
            f"extend_and_tokenize takes a `datasets` object, not a {type(dataset).__name__}. Pass "
            "Dataset.from_dict({'text': texts}), or call extend and tokenize yourself."
        )
    if preprocess is not None and (target is not None or max_length is not None):
        raise VocabExtenderError("preprocess= does all the encoding, so move target= and max_length= into it.")
    if preprocess is None and view.wrapper is None:
        raise VocabExtenderError(
            "A bare tokenizer cannot be called on a batch. Pass preprocess=, or wrap it with "
            "PreTrainedTokenizerFast(tokenizer_object=tokenizer)."
        )
    if target is not None and model is not None and not model.config.is_encoder_decoder:
        raise VocabExtenderError(
            "target= makes labels for an encoder-decoder model, and a decoder-only or encoder-only model cannot "
            "use them. Join the two columns into one text, or build the labels in preprocess=."
        )
    splits = splits_of(dataset) or {"train": dataset}
    first = Split(splits.get("train", next(iter(splits.values()))), options["max_rows"])
    targets = [] if target is None else columns_to_learn_from(first, [target])
    columns = columns_to_learn_from(first, options["columns"], but=targets)
    if preprocess is None:
        preprocess = _Encode(view.wrapper, columns, target, max_length)
        for data in splits.values():
            if not isinstance(data, Dataset) or len(data):
                _check_plain_strings(Split(data), columns, targets)
    return preprocess, columns + targets


def tokenized(dataset: AnyDataset, encode: Preprocess, view: TokenizerView, options: Options) -> AnyDataset:
    """`dataset.map(encode)`, never served from a cache that another vocabulary than `view`'s filled."""
    if splits_of(dataset) is not None:
        return type(dataset)({name: tokenized(split, encode, view, options) for name, split in dataset.items()})
    if not isinstance(dataset, Dataset):
        return dataset.map(encode, batched=True)
    try:
        with keeping_settings(view.backend):
            mapped = dataset.with_format(None).map(
                encode,
                batched=True,
                num_proc=None if view.has_python else options["num_proc"],
                new_fingerprint=derived_fingerprint(dataset, view.fingerprint, encode),
                desc="Tokenizing",
            )
    except pa.ArrowInvalid as error:
        raise VocabExtenderError(
            f"What preprocess= returns does not fit beside the dataset's columns: {error}. To change the number of "
            "rows, as chunking does, call extend and then your own dataset.map."
        ) from error
    return formatted_like(dataset, mapped)


def _check_plain_strings(split: Split, columns: list[str], targets: list[str]) -> None:
    columns_to_audit(split, columns + targets)
    example = split.dataset.with_format(None)[0] if isinstance(split.dataset, Dataset) else split.head[0]
    if len(columns) > 2 or any(split.is_list(n) or isinstance(example.get(n), dict) for n in columns + targets):
        raise VocabExtenderError(
            f"extend_and_tokenize encodes one string column or a pair, and {columns} is neither. "
            "Pass the batched function that encodes it as preprocess=."
        )


@dataclass(frozen=True)
class _Encode:
    """A batched function for one string column or a pair, and perhaps a target. A null cell is empty text."""

    tokenizer: PreTrainedTokenizerBase
    columns: Sequence[str]
    target: str | None
    max_length: int | None

    def __call__(self, batch: Mapping[str, list[str | None]]) -> Mapping[str, Any]:
        settings: dict[str, Any] = {"truncation": self.max_length is not None, "max_length": self.max_length}
        encoded = self.tokenizer(*([text or "" for text in batch[name]] for name in self.columns), **settings)
        if self.target is not None:
            targets = [text or "" for text in batch[self.target]]
            encoded["labels"] = self.tokenizer(text_target=targets, **settings)["input_ids"]
        return encoded
