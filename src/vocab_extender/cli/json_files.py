"""JSON Lines, and JSON in the layouts that pandas, `datasets` and people write.

The stock readers settle on types from the first lines, and turn strings that look like dates into dates. Only the
strings matter here, so each cell is kept as a string, as a list of the strings within it, or as a chat of those.
"""

import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from ..corpus.cells import is_chat, leaves_of, role_of
from ..errors import VocabExtenderError, warn
from .reading import Reading

# An escaped backslash, a whole surrogate pair, or (in the group) half of one.
_ESCAPES = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.I)
MANY_ITEMS = 10
_CHAT = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))


def read_json(path: Path, reading: Reading, *, by_line: bool) -> Dataset:
    try:
        return _to_dataset(islice(_examples(path, reading, by_line), reading.max_rows), path)
    except UnicodeEncodeError:
        with path.open(encoding="utf-8") as file:
            check_escapes(file)
        raise


def check_escapes(lines: Iterable[str]) -> None:
    """JSON can spell half of a character, which no text can hold."""
    for number, line in enumerate(lines, 1):
        if half := next(filter(None, _ESCAPES.findall(line)), None):
            raise VocabExtenderError(
                f"line {number} holds the lone surrogate {half}, which is half of a character, as when an emoji "
                "is cut in two. Remove it."
            )


def _to_dataset(examples: Iterator[object], path: Path) -> Dataset:
    kinds: dict[str, pa.DataType] = {}
    with tempfile.TemporaryFile(dir=path.parent) as held:  # A key can first appear on the last line.
        count = 0
        while batch := [_flat(example, kinds) for example in islice(examples, 1000)]:
            pickle.dump(batch, held)
            count += 1
        if not kinds:
            raise VocabExtenderError("it is empty of text. Pass a file with at least one string.")
        held.seek(0)
        with pa.ipc.new_stream(f"{path}.arrow", schema := pa.schema(kinds)) as writer:
            for batch in (pickle.load(held) for _ in range(count)):
                columns = {name: [example.get(name) for example in batch] for name in kinds}
                for name in (name for name, kind in kinds.items() if pa.types.is_list(kind)):
                    columns[name] = [[cell] if isinstance(cell, str) else cell for cell in columns[name]]
                    if kinds[name] == _CHAT:
                        columns[name] = [cell and list(map(_as_message, cell)) for cell in columns[name]]
                writer.write_table(pa.table(columns, schema))
    return Dataset.from_file(f"{path}.arrow")


def _as_message(item: object) -> object:
    return item if isinstance(item, dict) else {"content": item}


def _flat(example: object, kinds: dict[str, pa.DataType]) -> dict[str, object]:
    if isinstance(example, list):  # pandas' `values`.
        example = {f"column{index}": cell for index, cell in enumerate(example, 1)}
    flat: dict[str, object] = {}
    for name, cell in example.items() if isinstance(example, dict) else [("text", example)]:
        if isinstance(cell, str):
            flat[name] = cell
            kinds.setdefault(name, pa.string())
        elif isinstance(cell, dict | list) and (leaves := list(leaves_of(cell))):
            if is_chat(cell):
                messages = ((role_of(message), leaf) for message in cell for leaf in leaves_of(message))
                flat[name], kinds[name] = [{"role": role, "content": leaf} for role, leaf in messages], _CHAT
            else:
                flat[name], kinds[name] = leaves, _CHAT if kinds.get(name) == _CHAT else pa.list_(pa.string())
            if None in leaves:  # The report names a column of bytes as unread.
                kinds[f"{name} (its roles and types)"] = pa.binary()
    return flat


def _examples(path: Path, reading: Reading, by_line: bool) -> Iterator[object]:
    with path.open(encoding="utf-8") as file:
        first, *more = islice(filter(str.strip, file), 2)
        file.seek(0)
        is_json_lines = _is_json(first) if more else by_line and not first.lstrip().startswith("[")
        if is_json_lines:
            yield from (parse_json(line.rstrip(), number) for number, line in enumerate(file, 1) if line.strip())
        else:
            yield from _within(parse_json(file.read()), reading)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except json.JSONDecodeError:
        return False
    return True


def parse_json(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        number = first_line + error.lineno - 1
        raise VocabExtenderError(f"line {number} is not valid JSON ({error.msg}). Mend or remove it.") from None


def _within(document: Any, reading: Reading) -> list[object]:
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
        most = max(map(len, tables.values()))  # A shorter list, such as that of the labels, only describes the table.
        texts = {key: items for key, items in lists.items() if len(items) >= most and any(leaves_of(items))}
        is_plain = any(reading.names_text(items[0]) for items in tables.values())
        return _chosen_list(tables if is_plain else tables | texts, reading)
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
