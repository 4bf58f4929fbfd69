"""JSON Lines, and JSON in the layouts that pandas, `datasets` and people write.

The stock readers settle on types from the first lines, and turn strings that look like dates into dates. Only the
strings matter here, so each cell is kept as a string, as a list of the strings within it, or as a chat of those.
"""

import json
import pickle
import re
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from ...data.cells import TOO_DEEP, is_chat, leaves_of, role_of
from ...errors import VocabExtenderError, warn
from .files import in_batches, stored
from .flags import Reading

# An escaped backslash, a whole surrogate pair, or (in the group) half of one.
_ESCAPES = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.I)
MANY_ITEMS = 10
_CHAT = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))


def read_json(path: Path, reading: Reading, *, by_line: bool) -> Dataset:
    return stored(_tables(islice(_examples(path, reading, by_line), reading.max_rows), reading), reading.scratch)


def _tables(examples: Iterator[object], reading: Reading) -> Iterator[pa.Table]:
    kinds: dict[str, pa.DataType] = {}
    with tempfile.TemporaryFile(dir=reading.scratch) as spool:  # A key can first appear on the last line.
        for batch in in_batches(_flat(example, kinds) for example in examples):
            pickle.dump(batch, spool)
        spool.seek(0)
        while kinds and spool.peek(1):
            batch = pickle.load(spool)
            columns = {name: [_as_kind(row.get(name), kind) for row in batch] for name, kind in kinds.items()}
            yield pa.table(columns, pa.schema(kinds))


def _as_kind(cell: Any, kind: pa.DataType) -> object:
    """A column has the kind of its richest cell: a string, a list of strings, or a chat."""
    if cell is None or not pa.types.is_list(kind):
        return cell
    items = [cell] if isinstance(cell, str) else cell
    return [item if isinstance(item, dict) else {"content": item} for item in items] if kind == _CHAT else items


def _flat(example: object, kinds: dict[str, pa.DataType]) -> dict[str, object]:
    if isinstance(example, list):  # pandas' `values`.
        example = {f"column{index}": cell for index, cell in enumerate(example, 1)}
    flat: dict[str, object] = {}
    cells = example if isinstance(example, dict) else {"text": example}
    for name, cell in cells.items():
        if isinstance(cell, str):
            flat[name] = cell
            kinds.setdefault(name, pa.string())
        elif isinstance(cell, dict | list) and (leaves := list(leaves_of(cell))):
            if is_chat(cell):
                messages = ((role_of(message), leaf) for message in cell for leaf in leaves_of(message))
                flat[name] = [{"role": role, "content": leaf} for role, leaf in messages]
                kinds[name] = _CHAT
            else:
                flat[name] = leaves
                kinds[name] = _CHAT if kinds.get(name) == _CHAT else pa.list_(pa.string())
            if None in leaves:  # The report names a column of bytes as unread.
                kinds[f"{name} (its roles and types)"] = pa.binary()
    return flat


def _examples(path: Path, reading: Reading, by_line: bool) -> Iterator[object]:
    with path.open(encoding="utf-8") as file:
        first, *more = islice(filter(str.strip, file), 2)
        file.seek(0)
        is_whole_value = first.strip()[0] + first.strip()[-1] in ("{}", "[]", '""')
        is_json_lines = is_whole_value if more else by_line and not first.lstrip().startswith("[")
        if is_json_lines:
            yield from (parse_json(line.rstrip(), number) for number, line in enumerate(file, 1) if line.strip())
        else:
            yield from _examples_in(parse_json(file.read()), reading)


def parse_json(text: str, first_line: int = 1) -> Any:
    if half := next((escape for escape in _ESCAPES.finditer(text) if escape[1]), None):
        number = first_line + text.count("\n", 0, half.start())
        raise VocabExtenderError(f"line {number} holds the lone surrogate {half[1]}, half of a character. Remove it.")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        number = first_line + error.lineno - 1
        raise VocabExtenderError(f"line {number} is not valid JSON ({error.msg}). Mend or remove it.") from None
    except RecursionError:
        raise VocabExtenderError(TOO_DEEP) from None


def _examples_in(document: Any, reading: Reading) -> list[object]:
    """The examples in one JSON document."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:  # pandas' `split`.
        return [dict(zip(map(str, document["columns"]), cells, strict=True)) for cells in document["data"]]
    if {"name", "data"} <= document.keys() <= {"name", "data", "index"} and isinstance(document["data"], list):
        return document["data"]  # The same for a Series.
    values = list(document.values())
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = {key: items for key, items in lists.items() if all(isinstance(item, dict) for item in items)}
    if reading.split in lists or (any(leaves_of(lists.get("train"))) and not reading.names_text(lists)):
        return _chosen_list(lists, reading)
    if len(lists) == len(values) > len(tables) and len(set(map(len, values))) == 1:  # A list for each column.
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if tables and not reading.names_text(document):
        texts = {key: items for key, items in lists.items() if any(leaves_of(items))}
        is_plain = any(reading.names_text(items[0]) for items in tables.values())
        return _chosen_list(tables if is_plain else texts, reading)
    if all(map(str.isdecimal, document)):  # By row number.
        return values
    if not all(isinstance(value, dict) for value in values):
        if long := [key for key, items in lists.items() if len(items) >= MANY_ITEMS and any(leaves_of(items))]:
            warn(f"A JSON file was read as one example. If {long[0]!r} holds the examples, name it with --split.")
        return [document]
    inner = list(dict.fromkeys(key for value in values for key in value))
    if reading.names_text(document) or all(map(str.isdecimal, inner)):  # pandas' default: by column, then by row.
        return [{name: column.get(key) for name, column in document.items()} for key in inner]
    if reading.names_text(inner):
        return values
    raise VocabExtenderError(
        f"its columns could be {list(document)!r:.60} or {inner!r:.60}. Name the text column with --column."
    )


def _chosen_list(lists: dict[str, list[Any]], reading: Reading) -> list[object]:
    """Bare strings make the column `text`, unless --column calls them by the name of their list."""
    name = reading.choose_split({key: key for key in lists}, "list")
    column = name if reading.names_text([name]) else "text"
    return [{column: item} if isinstance(item, str) else item for item in lists[name]]
