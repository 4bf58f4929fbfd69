"""The kinds of dataset that are accepted, and which of their columns are read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from os import PathLike
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from ..errors import VocabExtenderError
from .batches import BATCH_BYTES, Batch, as_example, python_batches, stream_batches, table_batches
from .cells import holds_text, is_list, strings_in

HEAD_EXAMPLES = 32
TABLE_EXAMPLES = 50_000
STREAM_EXAMPLES = 4096


def splits_of(dataset: Any) -> dict[str, Any] | None:
    """The splits of a dict of datasets, or None for a single dataset."""
    if isinstance(dataset, DatasetDict | IterableDatasetDict):
        if not dataset:
            raise VocabExtenderError("The dataset has no splits. Pass one that holds text.")
        return {str(name): split for name, split in dataset.items()}
    return None


def train_split(dataset: Any) -> Any:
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


def reads_tables(stream: IterableDataset) -> bool:
    """Whether a stream reads files into Arrow tables. Taking those example by example is much slower."""
    return stream._ex_iterable.iter_arrow is not None  # `datasets` has no public way to ask.


class Split:
    """The first `max_rows` examples of one split."""

    def __init__(self, dataset: Any, max_rows: int | None = None) -> None:
        _check_kind(dataset)
        if isinstance(dataset, Dataset):
            dataset = dataset.with_format("arrow")  # This also takes off any `with_transform`.
            if max_rows is not None and max_rows < len(dataset):
                dataset = dataset.select(range(max_rows))
        elif isinstance(dataset, IterableDataset):
            dataset = dataset.with_format(None)
        self.dataset = dataset
        self.max_rows = max_rows
        if (not len(dataset)) if isinstance(dataset, Dataset) else not self.head:
            raise VocabExtenderError("The dataset is empty. Pass one with at least one row of text.")

    @cached_property
    def head(self) -> list[Mapping[str, Any]]:
        """The first examples of a stream or iterable, which is all that can be known of its columns."""
        once = isinstance(self.dataset, Iterator)
        examples = list(islice(iterate(self.dataset), min(HEAD_EXAMPLES, self.max_rows or HEAD_EXAMPLES)))
        if once:
            self.dataset = chain(examples, self.dataset)
        return [as_example(example, number) for number, example in enumerate(examples)]

    @cached_property
    def schema(self) -> Any:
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
        return [n for n in self.names if any(True for example in self.head for _ in strings_in(example.get(n)))]

    def is_list(self, name: str) -> bool:
        if self.schema is not None:
            return is_list(self.schema.field(name).type)
        return any(isinstance(example.get(name), list | tuple) for example in self.head)

    def columns_to_audit(self, columns: Sequence[str] | None) -> list[str] | None:
        """The named columns, else all that hold text. None leaves that to be found out while reading."""
        if self.schema is None:
            return list(columns) if columns else None
        for name in columns or ():
            if name not in self.text_columns:
                raise self.not_text(name)
        if not self.text_columns:
            raise self.no_text()
        return list(columns or self.text_columns)

    def columns_to_learn_from(self, columns: Sequence[str] | None, but: Sequence[str] = ()) -> list[str]:
        """The named columns, else those that are surely the model's text, never ids or labels."""
        if columns:
            self.columns_to_audit(columns)
            return [name for name in columns if name not in but] or list(columns)
        candidates = [name for name in self.text_columns if name not in but]
        if not candidates:
            raise self.no_text()
        if len(candidates) == 1:
            return candidates
        if "prompt" in candidates and "completion" in candidates:
            return ["prompt", "completion"]
        lists = [name for name in self.names if self.is_list(name)]
        if "tokens" in candidates and "tokens" in lists and len(lists) > 1 and "text" not in candidates:
            return ["tokens"]
        raise VocabExtenderError(
            f"Several columns hold text: {candidates}. Name those that the model reads, such as "
            f"columns=[{candidates[0]!r}], so that ids and labels do not become tokens."
        )

    def batches(self, columns: Sequence[str] | None) -> Iterator[Batch]:
        if isinstance(self.dataset, Dataset):
            for index, table in enumerate(self.dataset.select_columns(columns).iter(TABLE_EXAMPLES)):
                yield from table_batches(table, index * TABLE_EXAMPLES)
            return
        examples = self.dataset if self.schema is None else self.dataset.select_columns(columns)
        if isinstance(examples, IterableDataset) and reads_tables(examples):
            examples = examples if self.max_rows is None else examples.take(self.max_rows)
            # A stream hands out a fixed number of examples at a time, so its first examples set that number.
            longest = max(sum(map(len, strings_in(list(example.values())))) for example in self.head)
            tables = examples.with_format("arrow").iter(max(1, min(STREAM_EXAMPLES, BATCH_BYTES // (longest + 1))))
            yield from stream_batches(table.select(self._text_of(table.schema, columns)) for table in tables)
        else:
            yield from python_batches(islice(iterate(examples), self.max_rows), columns)

    def _text_of(self, schema: pa.Schema, columns: Sequence[str] | None) -> list[str]:
        """The columns to read from one table of a stream, whose types may show only as it goes."""
        fields = [field for field in schema if columns is None or field.name in columns]
        for field in fields:
            if columns is not None and pa.types.is_primitive(field.type) and not pa.types.is_null(field.type):
                raise self.not_text(field.name)
        return [field.name for field in fields if holds_text(field.type)]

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


def _check_kind(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, str | bytes | PathLike):
        fix = "Pass [text] for one text, or datasets.load_dataset('text', data_files=path) for a file."
    elif isinstance(dataset, Mapping):
        fix = "Pass Dataset.from_dict(columns) for columns, or DatasetDict(splits) for splits."
    elif kind == "DataFrame":
        fix = "Pass Dataset.from_pandas(frame), or Dataset.from_polars(frame)."
    elif isinstance(dataset, set | frozenset):
        fix = "Its order changes from run to run, so pass sorted(dataset)."
    elif isinstance(dataset, Iterable) or (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return
    else:
        fix = "Pass a Dataset, an IterableDataset, or an iterable of strings or of row dicts."
    raise VocabExtenderError(f"A {kind} is not a dataset. {fix}")
