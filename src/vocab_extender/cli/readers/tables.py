"""CSV, TSV and spreadsheet files. Every cell stays text, and a line that does not fit its header is an error."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from ...data.batches import MAX_EXAMPLE_BYTES
from ...errors import VocabExtenderError
from .files import in_batches, stored
from .flags import Reading
from .headers import SCALAR, TITLE_LINES, Line, Looks, filled_lines, find_header, looks_of

HEAD_LINES = 100  # Of a table, to judge its layout by.


def read_delimited(path: Path, reading: Reading, default: str) -> Dataset:
    csv.field_size_limit(MAX_EXAMPLE_BYTES)
    with path.open(encoding="utf-8", newline="") as file:
        head = list(islice(filter(str.strip, file), HEAD_LINES))
    hint = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0], re.I)  # Excel's way to name the separator.
    given = "\t" if reading.delimiter in ("\\t", "tab") else reading.delimiter or (hint and hint[1])
    if given and len(given) != 1:
        raise VocabExtenderError(f"--delimiter takes one character, or 'tab', not {given!r}.")
    unquoted = re.sub(r'"[^"]*"', "", "".join(head))
    dialects = [
        {"delimiter": delimiter, "skipinitialspace": 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")}
        for delimiter in given or dict.fromkeys(default + "\t;|,")
    ]
    scored = [(_dialect_score(path, dialect, default, reading), dialect) for dialect in dialects]
    (has_header, _), dialect = max(scored, key=itemgetter(0))
    chosen = str(dialect["delimiter"])
    if not (given or has_header) and chosen != default and reading.matters([chosen]):
        raise VocabExtenderError(f"its {chosen!r} could part cells, or be text. Name the separator with --delimiter.")
    quoted = _is_quoted(path, dialect) if reading.quotes is None else reading.quotes
    return _table(islice(_lines(path, dialect, quoted=quoted), 1 if hint else 0, None), reading)


def read_workbook(source: Path, reading: Reading) -> Dataset:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(source)
    except (CalamineError, OSError) as error:
        raise VocabExtenderError(f"it is no workbook ({error}). Name what it is with --format.") from None
    sheets = {name: cells for name in book.sheet_names if (cells := book.get_sheet_by_name(name).to_python())}
    sheet = reading.choose_split(sheets, "sheet")
    return _table(filled_lines(enumerate((list(map(_as_shown, row)) for row in sheet), 1)), reading)


def _as_shown(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _lines(path: Path, dialect: dict[str, Any], *, quoted: bool, strict: bool = True) -> Iterator[Line]:
    with path.open(encoding="utf-8", newline="") as file:
        reader = csv.reader(file, strict=strict, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, **dialect)
        try:
            yield from filled_lines((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            if strict:
                raise VocabExtenderError(
                    f"line {reader.line_num} is broken ({error}). Check the quotes there and above, and "
                    "--delimiter. If quotes are plain text in this file, pass --no-quotes."
                ) from None


def _dialect_score(path: Path, dialect: dict[str, Any], default: str, reading: Reading) -> tuple[int, float]:
    """Best is a header of several cells (2), then one of a single cell (1), then none (0). A float breaks ties."""
    lines = list(islice(_lines(path, dialect, quoted=reading.quotes is not False, strict=False), HEAD_LINES))
    if not lines:
        return 0, 0
    looks, delimiter = looks_of(lines, reading), dialect["delimiter"]
    widths = Counter(len(line.cells) for line in lines if "".join(line.cells[1:]).strip())
    share = max(widths.values(), default=0) / len(lines)
    if max(looks) >= Looks.LIKELY:
        quotes_left = sum("".join(line.cells).count('"') for line in lines)
        return (2, share) if len(lines[looks.index(max(looks))].cells) > 1 else (1, -quotes_left)
    if delimiter == default:  # Text holds commas, so they lose a tie.
        return 0, 1 if delimiter == "\t" and widths else share - 0.01
    return 0, share if delimiter != "," and share > 0.5 else -1


def _is_quoted(path: Path, dialect: dict[str, Any]) -> bool:
    """Whether quotes enclose cells. They do in a CSV, but most programs write a TSV's quotes as plain text."""
    is_csv = dialect["delimiter"] != "\t"
    plain = [len(line.cells) for line in _lines(path, dialect, quoted=False)]
    try:
        quoted = [len(line.cells) for line in _lines(path, dialect, quoted=True)]
    except VocabExtenderError:
        return is_csv
    are_rows = _even_width(plain) > 1  # Each line is a whole row by itself.
    if len(plain) == len(quoted) or (is_csv and not are_rows):
        return is_csv or plain == quoted or not are_rows
    # One stray quote can meet another. Quotes that are doubled, or that keep making whole rows, are a writer's.
    opened = [cell for line in _lines(path, dialect, quoted=False) for cell in line.cells if cell.startswith('"')]
    if _even_width(quoted) and (any('""' in cell for cell in opened) or (len(opened) > 2 and quoted[-1] > 1)):
        return True
    if are_rows and not is_csv:
        return False
    raise VocabExtenderError("its quotes could enclose several lines, or be text. Pass --quotes or --no-quotes.")


def _even_width(widths: list[int]) -> int:
    """The number of cells that all lines below any title have, or 0 if they differ."""
    start = min(TITLE_LINES, len(widths) // 2)
    below = {*dropwhile(lambda width: width != widths[-1], widths[:start]), *widths[start:]}
    return below.pop() if len(below) == 1 else 0


def _table(lines: Iterator[Line], reading: Reading) -> Dataset:
    """Copy the lines into an Arrow file. Columns without text are labels, and are left out unless they are named."""
    if not (head := list(islice(lines, HEAD_LINES))):
        raise VocabExtenderError("it is empty. Pass a file with a header and at least one row.")
    if header := find_header(head, reading):
        names = [name.strip() for name in header.cells]
        head = head[head.index(header) + 1 :]
    else:
        names = [f"column{index + 1}" for index in range(max(len(line.cells) for line in head))]
    places = {name: index for index, name in enumerate(names) if name}
    if len(places) < len(list(filter(None, names))):
        raise VocabExtenderError(f"its header, {names!r:.80}, repeats a name. Rename one, or pass --no-header.")
    if not names[0] and "column1" not in places:  # pandas' index, which is row numbers or else text.
        places = {"column1": 0} | places
    rows = islice(chain(head, lines), reading.max_rows)
    dataset = stored((_columns(batch, places) for batch in in_batches(rows)), reading.scratch)
    labels = [name for name in places if not reading.names_text([name]) and _are_labels(dataset.data[name])]
    if len(labels) == len(places):  # Then the figures are the text.
        labels = [name for name in labels if not names[places[name]] and len(places) > 1]
    return dataset.remove_columns(labels)


def _columns(lines: list[Line], places: dict[str, int]) -> pa.Table:
    named = set(places.values())
    for line in lines:
        if any(cell.strip() for index, cell in enumerate(line.cells) if index not in named):
            raise VocabExtenderError(
                f"line {line.number} has more cells than the columns {list(places)!r:.80}. Put quotes around cells "
                "that hold the separator, or name the right one with --delimiter."
            )
    return pa.table({name: [line.cell(index) for line in lines] for name, index in places.items()})


def _are_labels(column: pa.ChunkedArray) -> bool:
    """A tokenizer can lose the digits of other scripts, such as १२३, so those are text."""
    cells = (cell for chunk in column.chunks for cell in chunk.unique().to_pylist())
    return all(cell.isascii() and SCALAR.fullmatch(cell.strip()) for cell in cells)
