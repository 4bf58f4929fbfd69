"""CSV, TSV and spreadsheet files. Every cell stays text, and a line that does not fit its header is an error."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from ..corpus.batches import MAX_EXAMPLE_BYTES
from ..errors import VocabExtenderError, warn
from .reading import Reading

SEPARATORS = ",;\t|"
_NO_TEXT = re.compile(r"\s*([-+]?\d+([.,]\d+)?(e[-+]?\d+)?|true|false|\d{4}-\d\d-\d\d([ T][\d:.+Z-]+)?)?\s*", re.I)
_NAME = re.compile(r"[a-z_][\w./()#:?-]*( [\w./()#:?-]+){0,2}", re.I | re.ASCII)
_TITLE = "If there is a title above the header, remove it."

Lines = Iterator[tuple[int, Sequence[str]]]
"""Each line's number and cells."""


def read_delimited(path: Path, reading: Reading, default: str) -> Dataset:
    csv.field_size_limit(MAX_EXAMPLE_BYTES)
    with path.open(encoding="utf-8", newline="") as file:
        head = list(islice(file, 100))
    hint = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0] if head else "", re.I)  # Excel's way to name the separator.
    filled = [line for line in head[bool(hint) :] if line.strip(SEPARATORS + ' "\r\n')]
    if not filled:
        raise VocabExtenderError("it is empty. Pass a file with a header and at least one row.")
    dialect = _dialect(filled, reading.delimiter or (hint[1] if hint else None), default)
    quoted = reading.quotes if reading.quotes is not None else dialect["delimiter"] != "\t" or _is_quoted(path, dialect)
    lines = _lines(path, dialect | {"quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE})
    return _table(islice(lines, bool(hint), None), path, reading)


def read_workbook(source: Path, scratch: Path, reading: Reading) -> Dataset:
    from python_calamine import CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(source)
    except Exception as error:
        raise VocabExtenderError(f"it is no workbook ({error}). Name what it is with --format.") from None
    sheets = {name: cells for name in book.sheet_names if (cells := book.get_sheet_by_name(name).to_python())}
    cells = reading.choose_split(sheets, "sheet")
    texts = ([str(int(c)) if isinstance(c, float) and c.is_integer() else str(c) for c in line] for line in cells)
    return _table(enumerate(texts, 1), scratch, reading)


def _lines(path: Path, dialect: dict[str, Any]) -> Lines:
    with path.open(encoding="utf-8", newline="") as file:
        reader = csv.reader(file, strict=True, **dialect)
        try:
            for cells in reader:
                yield reader.line_num, cells
        except csv.Error as error:
            raise VocabExtenderError(
                f"line {reader.line_num} is broken ({error}). Check the quotes there and above, and --delimiter. If "
                "quotes are plain text in this file, pass --no-quotes."
            ) from None


def _is_quoted(path: Path, dialect: dict[str, Any]) -> bool:
    """Spreadsheets put quotes around some cells of a TSV. Most other programs leave quotes as plain text."""
    shapes = [
        (len(cells), '"' in "".join(cells)) for _, cells in _lines(path, dialect | {"quoting": csv.QUOTE_NONE}) if cells
    ]
    if not any(quote for _, quote in shapes) or len({width for width, _ in shapes}) > 1:
        return True
    try:
        parsed = [(len(cells), '"' in "".join(cells)) for _, cells in _lines(path, dialect) if cells]
    except VocabExtenderError:
        return False
    if len(parsed) == len(shapes) and {width for width, _ in parsed} == {shapes[0][0]}:
        return True
    if shapes[0][0] == 1 and not any(quote for _, quote in parsed):
        warn("Quotes in the TSV were read as plain text. If they enclose cells of several lines, pass --quotes.")
        return False
    return shapes[0][0] == 1


def _dialect(lines: list[str], delimiter: str | None, default: str) -> dict[str, Any]:
    if delimiter is not None:
        delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
        if len(delimiter) != 1:
            raise VocabExtenderError(f"--delimiter takes one character, or 'tab', not {delimiter!r}.")
        return {"delimiter": delimiter}
    first = re.sub(r'"[^"]*"', "", lines[0])
    if found := [separator for separator in dict.fromkeys("\t" + default + SEPARATORS) if separator in first]:
        # In a line of data, the separator is the one that the next lines have too.
        best = max(found, key=lambda separator: sum(separator in line for line in lines))
        return {"delimiter": best, "skipinitialspace": first.count(best) == first.count(f"{best} ")}
    for separator in ";\t":  # One column, or a title.
        if len(lines) > 2 and all(separator in line for line in lines[1:][-5:]):
            raise VocabExtenderError(
                f"the first line has no separator, and those below have {separator!r}. {_TITLE} If it is one "
                "column, pass --delimiter with a character that does not part its cells."
            )
    return {"delimiter": default}


def _has_header(first: Sequence[str], body: list[tuple[int, Sequence[str]]], reading: Reading) -> bool:
    if reading.header is not None:
        return reading.header
    if reading.names_text(first) or [name for name in first if name] == list(
        map(str, range(len(first) - (not first[0])))
    ):
        return True
    for number, cells in body[:5]:
        if reading.names_text(cells):
            raise VocabExtenderError(f"the header seems to be on line {number}. {_TITLE} Or pass --header.")
    columns = [[cells[index].strip() for _, cells in body if index < len(cells)] for index in range(len(first))]
    for name, column in zip(first, columns, strict=True):
        if name and any(column) and all(map(_NO_TEXT.fullmatch, column)):
            return not _NO_TEXT.fullmatch(name)
    names = [(name, column) for name, column in zip(first, columns, strict=True) if name]
    if all(
        _NAME.fullmatch(name) and name not in column and (len(first) > 1 or " " not in name) for name, column in names
    ):
        return True
    raise VocabExtenderError(
        f"its first line, {list(first)!r:.80}, could be column names or data. Pass --header or --no-header. {_TITLE}"
    )


def _table(lines: Lines, scratch: Path, reading: Reading) -> Dataset:
    """Copy the lines into an Arrow file. Columns without text are labels, and are left out unless they are named."""
    lines = (line for line in lines if "".join(line[1]).strip())
    head = list(islice(lines, 100))
    header = [name.strip() for name in head[0][1]]
    if has_header := _has_header(header, head[1:], reading):
        places = {name: index for index, name in enumerate(header) if name}
        if len(places) < len(list(filter(None, header))):
            raise VocabExtenderError(f"the header on line {head[0][0]} repeats a name. Rename one. {_TITLE}")
    else:
        places = {f"column{index + 1}": index for index in range(len(header))}
    named = {0, *places.values()}  # An unnamed first column is a row number, as pandas writes it.
    labels = {name for name in places if not reading.names_text([name])}
    schema = pa.schema([(name, pa.string()) for name in places])
    lines = islice(chain(head[has_header:], lines), reading.max_rows)
    with pa.ipc.new_stream(f"{scratch}.arrow", schema) as writer:
        while batch := list(islice(lines, 1000)):
            for number, cells in batch:
                if any(cell.strip() for index, cell in enumerate(cells) if index not in named):
                    raise VocabExtenderError(
                        f"line {number} has more cells than the header {header} has names. {_TITLE} Otherwise put "
                        "quotes around cells that hold the separator, or name it with --delimiter."
                    )
            columns = {name: [c[index] if index < len(c) else "" for _, c in batch] for name, index in places.items()}
            labels = {name for name in labels if all(map(_NO_TEXT.fullmatch, columns[name]))}
            writer.write_table(pa.table(columns, schema))
    dataset = Dataset.from_file(f"{scratch}.arrow")
    return dataset.remove_columns(sorted(labels)) if len(labels) < len(places) else dataset
