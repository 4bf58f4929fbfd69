"""CSV and TSV files. Every cell stays text, and a row that does not fit its header is an error."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
from datasets import Dataset

from ..corpus.batches import MAX_EXAMPLE_BYTES
from ..errors import VocabExtenderError

SEPARATORS = ",;\t"
_NUMBER = re.compile(r"\s*([-+]?\d+([.,]\d+)?([eE][-+]?\d+)?)?\s*")
_TITLE = "If there is a title above the header, remove it."


def read_table(
    lines: Iterable[str], target: Path, delimiter: str | None, wanted: Sequence[str], limit: int | None
) -> Dataset:
    """Copy the rows into an Arrow file. Columns of numbers alone are labels, and are left out unless `wanted`."""
    csv.field_size_limit(MAX_EXAMPLE_BYTES)
    rows = _rows(iter(lines), delimiter, {name.lower() for name in wanted})
    names = next(rows)
    schema = pa.schema([(name, pa.string()) for name in names])
    numeric = {name for name in names if name.lower() not in ("text", *map(str.lower, wanted))}
    rows = islice(rows, limit)
    with pa.ipc.new_stream(str(target), schema) as writer:
        while batch := list(islice(rows, 1000)):
            columns = dict(zip(names, zip(*batch, strict=True), strict=True))
            numeric = {name for name in numeric if all(map(_NUMBER.fullmatch, columns[name]))}
            writer.write_table(pa.table(columns, schema))
    dataset = Dataset.from_file(str(target))
    return dataset.remove_columns(sorted(numeric)) if len(numeric) < len(names) else dataset


def _rows(lines: Iterator[str], delimiter: str | None, wanted: set[str]) -> Iterator[list[str]]:
    """The column names, then each row that is not blank."""
    head = list(islice(lines, 100))
    filled = [line for line in head if line.strip(SEPARATORS + ' "\r\n')]
    if not filled:
        raise VocabExtenderError("it is empty. Pass a file with a header and at least one row.")
    reader = csv.reader(chain(head, lines), strict=True, **_dialect(filled, delimiter))
    try:
        rows = (row for row in reader if "".join(row).strip())
        header = [name.strip() for name in next(rows)]
        kept = [index for index, name in enumerate(header) if name]
        if len({header[index] for index in kept}) < len(kept):
            raise VocabExtenderError(f"the header on line {reader.line_num} repeats a name. Rename one. {_TITLE}")
        yield [header[index] for index in kept]
        # An unnamed first column is a row number, as pandas writes it.
        named = {0, *kept}
        likely_names = wanted or {"text", "sentence", "prompt"}
        has_header = not likely_names.isdisjoint(name.lower() for name in header)
        for count, row in enumerate(rows):
            if any(cell.strip() for index, cell in enumerate(row) if index not in named):
                raise VocabExtenderError(
                    f"line {reader.line_num} has more cells than the header {header} has names. {_TITLE} Otherwise "
                    "put quotes around cells that hold the separator, or name it with --delimiter."
                )
            if count < 5 and not has_header and not likely_names.isdisjoint(cell.strip().lower() for cell in row):
                raise VocabExtenderError(
                    f"the header seems to be on line {reader.line_num}. {_TITLE} Or pass --column."
                )
            yield [row[index] if index < len(row) else "" for index in kept]
    except csv.Error as error:
        raise VocabExtenderError(
            f"line {reader.line_num} is broken ({error}). Check the quotes there and above, and --delimiter."
        ) from None


def _dialect(lines: list[str], delimiter: str | None) -> dict:
    if delimiter is not None:
        delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
        if len(delimiter) != 1:
            raise VocabExtenderError(f"--delimiter takes one character, or 'tab', not {delimiter!r}.")
        return {"delimiter": delimiter}
    try:
        sniffed = csv.Sniffer().sniff(lines[0], SEPARATORS)
    except csv.Error:  # One column, or a title.
        for separator in ";\t":
            if len(lines) > 2 and all(separator in line for line in lines[1:][-5:]):
                raise VocabExtenderError(
                    f"the first line has no separator, and those below have {separator!r}. {_TITLE} If it is one "
                    "column, pass --delimiter with a character that does not part its cells."
                ) from None
        return {"delimiter": ","}
    return {"delimiter": sniffed.delimiter, "skipinitialspace": sniffed.skipinitialspace}
