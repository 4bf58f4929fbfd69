"""CSV, TSV and spreadsheet files. Every cell stays text, and a line that does not fit its header is an error."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from ..corpus.batches import MAX_EXAMPLE_BYTES
from ..errors import VocabExtenderError, warn
from .headers import HEAD_LINES, TITLE_LINES, Line, are_column_names, has_header, is_column_name, is_figure, title_end
from .reading import Reading

SEPARATORS = ",;\t|"


def read_delimited(path: Path, reading: Reading, default: str) -> Dataset:
    csv.field_size_limit(MAX_EXAMPLE_BYTES)
    with path.open(encoding="utf-8", newline="") as file:
        head = list(islice(file, HEAD_LINES))
    hint = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0], re.I)  # Excel's way to name the separator.
    if hint:
        head[0] = ""
    filled = [line for line in head if line.strip(SEPARATORS + ' "\r\n')]
    if not filled:
        raise VocabExtenderError("it is empty. Pass a file with a header and at least one row.")
    if delimiter := reading.delimiter or (hint and hint[1]):
        dialect = _given_dialect(delimiter)
    else:
        dialect = _guessed_dialect(filled, default, reading)

    reader = csv.reader(head, **dialect)
    skip = title_end([Line(reader.line_num, cells) for cells in reader], reading) or (1 if hint else 0)
    quoted = reading.quotes
    if quoted is None:
        quoted = dialect["delimiter"] != "\t" or _is_quoted(path, dialect, skip)
    return _table(_lines(path, dialect, skip, quoted=quoted), path, reading)


def read_workbook(source: Path, scratch: Path, reading: Reading) -> Dataset:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(source)
    except (CalamineError, OSError) as error:
        raise VocabExtenderError(f"it is no workbook ({error}). Name what it is with --format.") from None
    sheets = {name: cells for name in book.sheet_names if (cells := book.get_sheet_by_name(name).to_python())}
    sheet = reading.choose_split(sheets, "sheet")
    lines = (Line(number, list(map(_as_shown, cells))) for number, cells in enumerate(sheet, 1))
    head = list(islice(lines, HEAD_LINES))
    return _table(chain(head[title_end(head, reading) :], lines), scratch, reading)


def _as_shown(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _lines(path: Path, dialect: dict[str, Any], skip: int, *, quoted: bool) -> Iterator[Line]:
    dialect = dialect | {"quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}
    with path.open(encoding="utf-8", newline="") as file:
        reader = csv.reader(islice(file, skip, None), strict=True, **dialect)
        try:
            for cells in reader:
                yield Line(skip + reader.line_num, cells)
        except csv.Error as error:
            raise VocabExtenderError(
                f"line {skip + reader.line_num} is broken ({error}). Check the quotes there and above, and "
                "--delimiter. If quotes are plain text in this file, pass --no-quotes."
            ) from None


def _is_quoted(path: Path, dialect: dict[str, Any], skip: int) -> bool:
    """Spreadsheets put quotes around some cells of a TSV. Most other programs leave quotes as plain text."""
    plain_widths, has_quotes = _shape(_lines(path, dialect, skip, quoted=False))
    if not has_quotes or len(set(plain_widths)) > 1:
        return True
    try:
        quoted_widths, quotes_remain = _shape(_lines(path, dialect, skip, quoted=True))
    except VocabExtenderError:
        return False
    if quoted_widths == plain_widths:
        return True
    if plain_widths[0] > 1:
        return False
    if not quotes_remain:
        warn("Quotes in the TSV were read as plain text. If they enclose cells of several lines, pass --quotes.")
    return quotes_remain


def _shape(lines: Iterator[Line]) -> tuple[list[int], bool]:
    """The number of cells in each line, and whether any cell holds a quote."""
    widths, has_quotes = [], False
    for line in lines:
        if line.is_filled():
            widths.append(len(line.cells))
            has_quotes |= '"' in "".join(line.cells)
    return widths, has_quotes


def _given_dialect(delimiter: str) -> dict[str, Any]:
    if delimiter in ("\\t", "tab"):
        return {"delimiter": "\t"}
    if len(delimiter) != 1:
        raise VocabExtenderError(f"--delimiter takes one character, or 'tab', not {delimiter!r}.")
    return {"delimiter": delimiter}


def _guessed_dialect(lines: list[str], default: str, reading: Reading) -> dict[str, Any]:
    starts = [line.replace('"', "") for line in lines[: TITLE_LINES + 1]]
    in_header = [mark for mark in SEPARATORS if any(are_column_names(line.split(mark), reading) for line in starts)]
    if not in_header and any(is_column_name(line, reading) for line in starts):  # One column.
        return {"delimiter": default}
    top = [re.sub(r'"[^"]*"', "quoted", line) for line in lines[: TITLE_LINES + 1]]
    found = [separator for separator in dict.fromkeys("\t" + default + SEPARATORS) if separator in top[0]]
    if len(lines) > 2:  # The first line could be a title. Commas are too common in text to count here.
        found += [separator for separator in dict.fromkeys(default + "\t;|") if _parts_every_line(separator, lines)]
    if not found:
        return {"delimiter": default}

    def evidence(separator: str) -> tuple[int, bool]:
        is_even = len({line.count(separator) for line in lines[1:]}) == 1
        return sum(separator in line for line in lines), is_even

    best = max(found, key=evidence)
    parted = [line for line in top if best in line][:2]  # One of them is not a title.
    spaced = all(line.count(best) == line.count(f"{best} ") for line in parted)
    return {"delimiter": best, "skipinitialspace": spaced}


def _parts_every_line(separator: str, lines: list[str]) -> bool:
    """Judged from the middle on, which is below any title. One that only ends lines is text, as it is in code."""
    rows = list(csv.reader(lines, delimiter=separator))
    return all(len(cells) > 1 for cells in rows[len(rows) // 2 :][:20]) and any(
        "".join(row[1:]).strip() for row in rows
    )


def _table(lines: Iterator[Line], scratch: Path, reading: Reading) -> Dataset:
    """Copy the lines into an Arrow file. Columns without text are labels, and are left out unless they are named."""
    lines = filter(Line.is_filled, lines)
    head = list(islice(lines, HEAD_LINES))
    header = [name.strip() for name in head[0].cells]
    if has_header(head, reading):
        places = {name: index for index, name in enumerate(header) if name}
        if len(places) < len(list(filter(None, header))):
            raise VocabExtenderError(f"the header on line {head[0].number} repeats a name. Rename one.")
        del head[0]
        if not header[0] and "column1" not in places:  # pandas' index, which is row numbers or else text.
            places = {"column1": 0} | places
    else:
        places = {f"column{index + 1}": index for index in range(len(header))}
    named = set(places.values())
    labels = {name for name in places if not reading.names_text([name])}
    schema = pa.schema([(name, pa.string()) for name in places])
    lines = islice(chain(head, lines), reading.max_rows)
    with pa.ipc.new_stream(f"{scratch}.arrow", schema) as writer:
        while batch := list(islice(lines, 1000)):
            for number, cells in batch:
                if any(cell.strip() for index, cell in enumerate(cells) if index not in named):
                    raise VocabExtenderError(
                        f"line {number} has more cells than the first line, {header!r:.80}. If that is a title, remove "
                        "it. Otherwise put quotes around cells that hold the separator, or name it with --delimiter."
                    )
            columns = {name: [line.cell(index) for line in batch] for name, index in places.items()}
            labels = {name for name in labels if _are_labels(columns[name])}
            writer.write_table(pa.table(columns, schema))
    dataset = Dataset.from_file(f"{scratch}.arrow")
    if len(labels) == len(places):  # Then the figures are the text.
        labels = {name for name in labels if not header[places[name]] and len(places) > 1}
    return dataset.remove_columns(sorted(labels))


def _are_labels(cells: list[str]) -> bool:
    """A tokenizer can lose the digits of other scripts, such as १२३, so those are text."""
    return all(map(is_figure, cells)) and "".join(cells).isascii()
