"""The job of `extend_and_tokenize`, which also tokenizes the dataset while it prepares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from ..config import AnyDataset, Preprocess, check_count
from ..corpus.columns import columns_to_audit, columns_to_learn_from
from ..corpus.corpus import Corpus
from ..corpus.split import Split, splits_of, train_split
from ..errors import VocabExtenderError
from ..job import Change, Job
from ..planning.plan import Plan
from ..report.results import Extension
from ..retokenize.datasets import derived_fingerprint, formatted_like
from ..tokenizer.edit import TokenizerEdit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(kw_only=True)
class TokenizingJob(Job):
    target: str | None
    max_length: int | None
    preprocess: Preprocess | None

    def open_corpus(self) -> Corpus:
        self._check_arguments()
        split = Split(train_split(self.dataset), self.options.max_rows)
        targets = [] if self.target is None else columns_to_learn_from(split, [self.target])
        columns = columns_to_learn_from(split, self.options.columns, but=targets)
        if self.preprocess is None:
            self.preprocess = encode = Encode(self.view.wrapper, columns, self.target, self.max_length)
            for data in (splits_of(self.dataset) or {"": self.dataset}).values():
                if not isinstance(data, Dataset) or len(data):
                    encode.check(Split(data))
        return Corpus(split, columns + targets)

    def prepare(self, plan: Plan, tokenizer: TokenizerEdit) -> tuple[Extension, list[Change]]:
        extension, changes = super().prepare(plan, tokenizer)
        with tokenizer.on_trial():
            self.tokenized = self._tokenized(self.dataset, extension.fingerprint)
        return extension, changes

    def _tokenized(self, dataset: AnyDataset, vocabulary: str) -> AnyDataset:
        """`dataset.map(preprocess)`, never served from a cache that another vocabulary filled."""
        if splits_of(dataset) is not None:
            return type(dataset)({name: self._tokenized(split, vocabulary) for name, split in dataset.items()})
        if not isinstance(dataset, Dataset):
            return dataset.map(self.preprocess, batched=True)
        try:
            mapped = dataset.with_format(None).map(
                self.preprocess,
                batched=True,
                num_proc=None if self.view.has_python else self.options.num_proc,
                new_fingerprint=derived_fingerprint(dataset, vocabulary, self.preprocess),
                desc="Tokenizing",
            )
        except pa.ArrowInvalid as error:
            raise VocabExtenderError(
                f"What preprocess= returns does not fit beside the dataset's columns: {error}. To change the number of "
                "rows, as chunking does, call extend and then your own dataset.map."
            ) from error
        return formatted_like(dataset, mapped)

    def _check_arguments(self) -> None:
        check_count("max_length", self.max_length, 1, optional=True)
        if not isinstance(self.dataset, Dataset | DatasetDict | IterableDataset | IterableDatasetDict):
            raise VocabExtenderError(
                f"extend_and_tokenize takes a `datasets` object, not a {type(self.dataset).__name__}. Pass "
                "Dataset.from_dict({'text': texts}), or call extend and tokenize yourself."
            )
        if self.preprocess is not None and (self.target is not None or self.max_length is not None):
            raise VocabExtenderError("preprocess= does all the encoding, so move target= and max_length= into it.")
        if self.preprocess is None and self.view.wrapper is None:
            raise VocabExtenderError(
                "A bare tokenizer cannot be called on a batch. Pass preprocess=, or wrap it with "
                "PreTrainedTokenizerFast(tokenizer_object=tokenizer)."
            )
        if self.target is not None and self.model is not None and not self.model.config.is_encoder_decoder:
            raise VocabExtenderError(
                "target= makes labels for an encoder-decoder model, and a decoder-only or encoder-only model cannot "
                "use them. Join the two columns into one text, or build the labels in preprocess=."
            )


@dataclass(frozen=True)
class Encode:
    """A batched function for one string column or a pair, and perhaps a target. A null cell is empty text."""

    tokenizer: "PreTrainedTokenizerBase"
    columns: Sequence[str]
    target: str | None
    max_length: int | None

    def check(self, split: Split) -> None:
        names = [*self.columns, *([self.target] if self.target else [])]
        columns_to_audit(split, names)
        example = split.dataset.with_format(None)[0] if isinstance(split.dataset, Dataset) else split.head[0]
        if len(self.columns) > 2 or any(split.is_list(n) or isinstance(example.get(n), dict) for n in names):
            raise VocabExtenderError(
                f"extend_and_tokenize encodes one string column or a pair, and {list(self.columns)} is neither. "
                "Pass the batched function that encodes it as preprocess=."
            )

    def __call__(self, batch: Mapping[str, list[str | None]]) -> Mapping[str, Any]:
        settings: dict[str, Any] = {"truncation": self.max_length is not None, "max_length": self.max_length}
        encoded = self.tokenizer(*([text or "" for text in batch[name]] for name in self.columns), **settings)
        if self.target is not None:
            targets = [text or "" for text in batch[self.target]]
            encoded["labels"] = self.tokenizer(text_target=targets, **settings)["input_ids"]
        return encoded
