"""The kinds of dataset that are accepted."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from os import PathLike
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from .._utils.compat import with_line_reader
from ..errors import VocabExtenderError
from ..options import TextData
from .batches import TEXT, as_example, lines_of
from .cells import holds_text, is_list, strings_in
from .partitions import first_examples, is_dask

HEAD_EXAMPLES, DASK_EXAMPLES = 32, 500


def splits_of(dataset: object) -> dict[str, Dataset | IterableDataset] | None:
    """The splits of a dict of datasets, or None for a single dataset."""
    if isinstance(dataset, DatasetDict | IterableDatasetDict):
        if not dataset:
            raise VocabExtenderError("The dataset has no splits. Pass one that holds text.")
        return {str(name): split for name, split in dataset.items()}
    return None


def train_split(dataset: TextData) -> TextData:
    """What a vocabulary may learn from. It will be read more than once."""
    if (splits := splits_of(dataset)) is not None:
        if "train" not in splits:
            raise VocabExtenderError(
                f"New tokens are learned from the 'train' split alone, and there are only {list(splits)}. "
                f"Pass the one to learn from, such as dataset[{next(iter(splits))!r}]."
            )
        return splits["train"]
    if isinstance(dataset, Iterator):
        raise VocabExtenderError(
            "The dataset is an iterator that can be read only once, and extending reads it twice. Pass "
            "list(dataset), or IterableDataset.from_generator(function) if it is large."
        )
    return dataset


def iterate(dataset: Any) -> Iterator[Any]:
    """An iterator over any dataset, even a torch one that has only a length and an index."""
    return iter(dataset) if isinstance(dataset, Iterable) else map(dataset.__getitem__, range(len(dataset)))


class Split:
    """The first `max_rows` examples of one split."""

    def __init__(self, dataset: TextData, max_rows: int | None = None) -> None:
        _check_kind(dataset)
        if isinstance(dataset, Dataset):
            dataset = dataset.with_format("arrow")  # This also takes off any `with_transform`.
            if max_rows is not None and max_rows < len(dataset):
                dataset = dataset.select(range(max_rows))
        elif isinstance(dataset, IterableDataset):
            dataset = with_line_reader(dataset.with_format(None), lines_of)
        elif type(dataset).__name__ == "Series" and hasattr(dataset, "to_delayed"):  # One column of a Dask DataFrame.
            dataset = dataset.to_frame(TEXT)  # type: ignore[union-attr]
        self.dataset: Any = dataset  # Its kind decides what it can do, and `schema` tells the kinds apart.
        self.max_rows = max_rows
        examples = dataset if isinstance(dataset, Dataset) else self.head
        if not len(examples):
            raise VocabExtenderError("The dataset is empty. Pass one with at least one row of text.")

    @cached_property
    def head(self) -> list[Mapping[str, Any]]:
        """The first examples of a stream or iterable, which is all that can be known of its columns."""
        if is_dask(self.dataset):
            return list(first_examples(self.dataset, min(DASK_EXAMPLES, self.max_rows or DASK_EXAMPLES)))
        examples = list(islice(iterate(self.dataset), min(HEAD_EXAMPLES, self.max_rows or HEAD_EXAMPLES)))
        if isinstance(self.dataset, Iterator):  # Put back what was read.
            self.dataset = chain(examples, self.dataset)
        return [as_example(example, number) for number, example in enumerate(examples)]

    @cached_property
    def schema(self) -> pa.Schema | None:
        typed = isinstance(self.dataset, Dataset | IterableDataset) and self.dataset.features is not None
        return self.dataset.features.arrow_schema if typed else None

    @property
    def names(self) -> list[str]:
        if self.schema is not None:
            return list(self.schema.names)
        return list(dict.fromkeys(name for example in self.head for name in example))

    @property
    def text_columns(self) -> list[str]:
        if self.schema is not None:
            return [field.name for field in self.schema if holds_text(field.type)]
        return [n for n in self.names if any(strings_in(example.get(n)) for example in self.head)]

    def is_list(self, name: str) -> bool:
        if self.schema is not None:
            return is_list(self.schema.field(name).type)
        return any(isinstance(example.get(name), list | tuple) for example in self.head)

    def not_text(self, name: str) -> VocabExtenderError:
        problem = f"Column {name!r} holds no text" if name in self.names else f"There is no column {name!r}"
        return VocabExtenderError(
            f"{problem}. The columns are {self.names}. Name one that holds text: {self.text_columns}."
        )

    def no_text(self) -> VocabExtenderError:
        return VocabExtenderError(
            f"None of the columns {self.names} holds text. Pass the dataset as it was before tokenizing, with "
            "strings, lists of words, chat messages or a translation dict."
        )


def _check_kind(dataset: object) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, str | bytes | PathLike):
        fix = "Pass [text] for one text, or load a file first, as with datasets.load_dataset('csv', data_files=path)."
    elif isinstance(dataset, Mapping):
        fix = "Pass Dataset.from_dict(columns) for columns, or DatasetDict(splits) for splits."
    elif kind == "DataFrame" and not is_dask(dataset):
        fix = "Pass Dataset.from_pandas(frame), or Dataset.from_polars(frame)."
    elif isinstance(dataset, set | frozenset):
        fix = "Its order changes from run to run, so pass sorted(dataset)."
    elif isinstance(dataset, Iterable) or (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return
    else:
        fix = "Pass a Dataset, an IterableDataset, or an iterable of strings or of row dicts."
    raise VocabExtenderError(f"A {kind} is not a dataset. {fix}")
