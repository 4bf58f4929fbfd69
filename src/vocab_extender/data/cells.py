"""The strings inside a cell, at any depth: a text, a list of words, chat messages with tool calls, and so on."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import VocabExtenderError

# In a dict that has one of the TEXT_KEYS, such as a chat message, the LABEL_KEYS hold no text to read.
TEXT_KEYS = {"content", "reasoning_content", "thinking", "value", "text", "translation"}
LABEL_KEYS = {"role", "type", "from"}
MEDIA_KEYS = {"bytes", "path"}  # How `datasets` stores an image or a sound.
MAX_DEPTH = 100
TOO_DEEP = f"A cell holds lists or dicts that are nested more than {MAX_DEPTH} deep. Flatten it, or remove it."


class Cells(NamedTuple):
    """A column's non-empty strings in example order, and for each its example's index within the batch."""

    texts: pa.LargeStringArray
    examples: np.ndarray

    def where(self, mask: np.ndarray) -> "Cells":
        return self if mask.all() else Cells(self.texts.filter(pa.array(mask)), self.examples[mask])


def holds_text(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or _is_string(kind) or any(map(holds_text, _inner_types(kind)))


def holds_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or any(map(holds_bytes, _inner_types(kind)))


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def cells_of(column: pa.Array) -> tuple[Cells, bool]:
    """The column's strings, and whether it holds something more that could be text."""
    unread: list[bool] = []
    cells = _flatten(column, np.arange(len(column)), unread)
    return cells.where(np.diff(offsets_of(cells.texts)) > 0), any(unread)


def offsets_of(texts: pa.LargeStringArray) -> np.ndarray:
    """Where each string starts in the array's buffer, and where the last one ends."""
    if not len(texts):
        return np.zeros(1, np.int64)
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, texts.offset * 8)


def bytes_of(texts: pa.LargeStringArray) -> pa.Buffer:
    """All the strings' UTF-8, end to end, without a copy."""
    offsets = offsets_of(texts)
    return texts.buffers()[2][offsets[0] : offsets[-1]] if len(texts) else pa.py_buffer(b"")


def lengths_of(texts: pa.LargeStringArray) -> np.ndarray:
    """Each string's length in characters."""
    return pc.utf8_length(texts).to_numpy()


def cut_short(texts: pa.LargeStringArray, characters: int) -> pa.LargeStringArray:
    if np.diff(offsets_of(texts)).max(initial=0) <= characters:
        return texts
    return pc.utf8_slice_codeunits(texts, 0, characters)


def cut_at(data: pa.Buffer, bounds: np.ndarray) -> pa.LargeStringArray:
    """The strings from each of these byte positions to the next, without a copy."""
    return pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, [None, pa.py_buffer(bounds), data])


def slices_of(data: pa.Buffer, starts: np.ndarray, ends: np.ndarray) -> pa.LargeStringArray:
    """The strings between these ascending byte positions, with no Python object for each."""
    bounds = np.append(np.stack([starts, ends], axis=1), ends[-1:] if len(ends) else 0).astype(np.int64)
    with_gaps = cut_at(data, bounds)
    return with_gaps.take(np.arange(0, len(with_gaps), 2))


def is_chat(value: object) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(item, Mapping) and role_of(item) for item in value)
    )


def role_of(message: Mapping[str, object]) -> str:
    """ShareGPT's files have their own names for the key and the roles."""
    role = message.get("role") or message.get("from")
    return {"human": "user", "gpt": "assistant"}.get(role, role) if isinstance(role, str) else ""


def strings_in(value: object) -> list[str]:
    return [leaf for leaf in leaves_of(value) if leaf is not None]


def leaves_of(value: object, depth: int = 0) -> Iterator[str | None]:
    """The strings that `cells_of` finds, in a Python value. None stands for something unread that could be text."""
    if isinstance(value, str):
        yield value
    elif depth > MAX_DEPTH:
        raise VocabExtenderError(TOO_DEEP)
    elif isinstance(value, Mapping):
        if value.keys() == MEDIA_KEYS:
            return
        labels = _label_keys(value)
        for key, item in value.items():
            if key not in labels or not isinstance(item, str):
                yield from leaves_of(item, depth + 1)
            elif not item.isascii():
                yield None
    elif isinstance(value, list | tuple | set) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        for item in sorted(value, key=str) if isinstance(value, set) else value:
            yield from leaves_of(item, depth + 1)
    elif isinstance(value, bytes) or (hasattr(value, "__dict__") and not hasattr(value, "size")):
        yield None  # What has a size is an array or an image.


def _label_keys(keys: Collection[str]) -> set[str]:
    return set() if TEXT_KEYS.isdisjoint(keys) else LABEL_KEYS


def _inner_types(kind: pa.DataType) -> list[pa.DataType]:
    if pa.types.is_dictionary(kind) or is_list(kind):
        return [kind.value_type]
    return [field.type for field in kind] if pa.types.is_struct(kind) and set(kind.names) != MEDIA_KEYS else []


def _is_string(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _flatten(array: pa.Array, examples: np.ndarray, unread: list[bool]) -> Cells:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if _is_string(array.type):
        array = array.cast(pa.large_string())
    if array.null_count:
        array, examples = array.drop_null(), examples[array.is_valid().to_numpy(zero_copy_only=False)]
    if isinstance(array.type, pa.JsonType):
        try:
            found = [list(leaves_of(json.loads(value))) for value in array.storage.to_pylist()]
        except RecursionError:
            raise VocabExtenderError(TOO_DEEP) from None
        unread.append(any(None in leaves for leaves in found))
        array = pa.array(found, pa.large_list(pa.large_string()))
    if is_list(array.type):
        return _flatten(array.flatten(), np.repeat(examples, pc.list_value_length(array).to_numpy()), unread)
    if pa.types.is_struct(array.type):
        fields = {field.name: array.field(field.name) for field in array.type if holds_text(field.type)}
        labels = {name for name in _label_keys(array.type.names) if name in fields and _is_string(fields[name].type)}
        unread += (pc.all(pc.string_is_ascii(fields[name].cast(pa.large_string()))).as_py() is False for name in labels)
        parts = [_flatten(field, examples, unread) for name, field in fields.items() if name not in labels]
        if not parts:
            return Cells(pa.array([], pa.large_string()), examples[:0])
        examples = np.concatenate([part.examples for part in parts])
        order = np.argsort(examples, kind="stable")
        return Cells(pa.concat_arrays([part.texts for part in parts]).take(order), examples[order])
    return Cells(array, examples)
