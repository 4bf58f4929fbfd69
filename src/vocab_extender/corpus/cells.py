"""The strings inside a cell: a text, a list of words, chat messages or a translation dict."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# A dict with one of these keeps its text there. Its other keys, such as `role`, are labels.
TEXT_KEYS = ("content", "reasoning_content", "thinking", "value", "text", "translation")


class Cells(NamedTuple):
    """A column's non-empty strings in example order, and for each its example's index within the batch."""

    texts: pa.LargeStringArray
    examples: np.ndarray

    def where(self, mask: np.ndarray) -> "Cells":
        return self if mask.all() else Cells(self.texts.filter(pa.array(mask)), self.examples[mask])


def holds_text(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.JsonType) or _is_string(kind):
        return True
    if pa.types.is_dictionary(kind) or is_list(kind):
        return holds_text(kind.value_type)
    return pa.types.is_struct(kind) and bool(_text_fields(kind))


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def cells_of(column: pa.Array) -> Cells:
    cells = _flatten(column, np.arange(len(column)))
    return cells.where(np.diff(offsets_of(cells.texts)) > 0)


def offsets_of(texts: pa.LargeStringArray) -> np.ndarray:
    """Where each string starts in the array's buffer, and where the last one ends."""
    if not len(texts):
        return np.zeros(1, np.int64)
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, texts.offset * 8)


def bytes_of(texts: pa.LargeStringArray) -> pa.Buffer:
    """All the strings' UTF-8, end to end, without a copy."""
    offsets = offsets_of(texts)
    return texts.buffers()[2][offsets[0] : offsets[-1]] if len(texts) else pa.py_buffer(b"")


def strings_in(value: object) -> Iterator[str]:
    """The same strings as `cells_of` finds, in a Python value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        plain = all(item is None or isinstance(item, str) for item in value.values())
        for key in _text_keys(value, plain):
            yield from strings_in(value[key])
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        for item in value:
            yield from strings_in(item)


def _text_keys(keys: Collection[str], all_strings: bool) -> list[str]:
    return [key for key in keys if key in TEXT_KEYS] or (list(keys) if all_strings else [])


def _text_fields(kind: pa.StructType) -> list[str]:
    plain = all(_is_string(field.type) or pa.types.is_null(field.type) for field in kind)
    return [name for name in _text_keys(kind.names, plain) if holds_text(kind.field(name).type)]


def _is_string(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _flatten(array: pa.Array, examples: np.ndarray) -> Cells:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if _is_string(array.type):
        array = array.cast(pa.large_string())
    if array.null_count:
        array, examples = array.drop_null(), examples[array.is_valid().to_numpy(zero_copy_only=False)]
    if isinstance(array.type, pa.JsonType):
        found = [list(strings_in(json.loads(value))) for value in array.storage.to_pylist()]
        array = pa.array(found, pa.large_list(pa.large_string()))
    if is_list(array.type):
        return _flatten(array.flatten(), np.repeat(examples, pc.list_value_length(array).to_numpy()))
    if pa.types.is_struct(array.type):
        parts = [_flatten(array.field(name), examples) for name in _text_fields(array.type)]
        examples = np.concatenate([part.examples for part in parts])
        order = np.argsort(examples, kind="stable")
        return Cells(pa.concat_arrays([part.texts for part in parts]).take(order), examples[order])
    return Cells(array, examples)
