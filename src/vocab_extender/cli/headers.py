"""Where a table's header is: on its first line, below a title, or nowhere."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..corpus.columns import is_usual_name
from ..errors import VocabExtenderError, warn
from .reading import Reading

HEAD_LINES = 100  # Of a table, to judge its layout by.
TITLE_LINES = 10
_FIGURE = re.compile(r"\s*([-+]?\d+([.,]\d+)?(e[-+]?\d+)?|true|false|\d{4}-\d\d-\d\d([ T][\d:.+Z-]+)?)?\s*", re.I)
_ASCII_NAME = re.compile(r"[a-z_][\w./()#:?-]*( [\w./()#:?-]+){0,2}", re.I | re.ASCII)
_MORE_NAMES = {"source", "target", "word", "title", "review", "comment", "content", "body"}


class Line(NamedTuple):
    number: int
    cells: Sequence[str]

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    def is_filled(self) -> bool:
        return bool("".join(self.cells).strip())

    def texts(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def width(self) -> int:
        """The number of cells up to the last one that is filled."""
        return max(index for index, cell in enumerate(self.cells, 1) if cell.strip())


def is_figure(cell: str) -> bool:
    """Whether a cell is a number, a date, true or false, or empty."""
    return _FIGURE.fullmatch(cell) is not None


def is_column_name(cell: str, reading: Reading) -> bool:
    """Whether --column gives this name, or it is a usual one, such as `text`, `id` or `label`."""
    name = cell.strip().lower()
    return reading.names_text([name]) or (_is_word(name) and (is_usual_name(name) or name in _MORE_NAMES))


def are_column_names(cells: Sequence[str], reading: Reading) -> bool:
    """Whether these are several words, with a usual name among them."""
    return len(cells) > 1 and all(map(_is_word, cells)) and any(is_column_name(cell, reading) for cell in cells)


def title_end(head: list[Line], reading: Reading) -> int:
    """The number of the last line of a title above the header, or 0 if there is none."""
    head = [line for line in head if line.is_filled()]
    if reading.header is False or len(head) < 2 or _is_no_title(head[0], head[1], reading):
        return 0
    for index, line in enumerate(head[1 : TITLE_LINES + 1], 1):
        if _is_header_below(head[:index], line, head[index + 1 :], reading):
            warn(
                f"Line {line.number} was taken for the header, and what is above it for a title: "
                f"{head[0].texts()!r:.60}. If that is wrong, pass --column with a name on the header, or --no-header."
            )
            return head[index - 1].number
    return 0


def has_header(head: list[Line], reading: Reading) -> bool:
    """Whether the first of these lines names the columns."""
    if reading.header is not None:
        return reading.header
    first, *body = head
    if reading.names_text(first.cells) or _numbers_the_columns(first):
        return True
    columns = _columns_below(first, body)
    for name, column in columns:
        if _are_figures(column):
            return not is_figure(name)
    is_one_phrase = len(first.cells) == 1 and " " in columns[0][0]
    if not is_one_phrase and all(_ASCII_NAME.fullmatch(name) and name not in column for name, column in columns):
        usual = [is_column_name(name.replace(" ", "_"), reading) for name, _ in columns]
        stands_out = any(_is_unlike_names(column) for _, column in columns)
        if all(usual) or (any(usual) and stands_out):
            return True
        if any(usual) or stands_out:
            warn(f"The line {first.texts()!r:.80} was taken for column names. Pass --header or --no-header to be sure.")
            return True
    raise VocabExtenderError(
        f"its first line, {first.texts()!r:.80}, could be column names or data. Pass --header or --no-header."
    )


def _is_no_title(first: Line, second: Line, reading: Reading) -> bool:
    names = first.texts()
    if reading.names_text(names) or _numbers_the_columns(first):
        return True
    if len(names) < len(second.texts()) or not all(map(_is_word, names)):
        return False
    # A word for each column. Above one column, a title could be that too, but would have a capital letter.
    return len(names) > 1 or (names[0].islower() and not reading.names_text(second.cells))


def _is_header_below(title: list[Line], line: Line, body: list[Line], reading: Reading) -> bool:
    if not body or any(other.width() > line.width() for other in body):
        return False
    if line.width() > 1 and _numbers_the_columns(line):
        return True
    columns = _columns_below(line, body)
    if any(is_figure(name) or name in column for name, column in columns):
        return False
    is_set_apart = line.number > title[-1].number + 1  # By a blank line.
    if line.width() == 1:
        return _heads_one_column(title, *columns[0], reading, is_set_apart=is_set_apart)
    is_narrower = all(above.width() < line.width() for above in title)
    is_sparser = all(len(above.texts()) < len(line.texts()) for above in title)
    if is_narrower and all(len(above.texts()) == 1 for above in title):
        return True
    if reading.names_text(line.cells) and (is_sparser or is_set_apart):
        return True
    if all(is_column_name(name, reading) for name, _ in columns):
        return True
    is_above_figures = any(_are_figures(column) for _, column in columns)
    return all(map(_is_short, line.texts())) and (is_above_figures or (is_narrower and is_set_apart))


def _heads_one_column(title: list[Line], name: str, column: list[str], reading: Reading, *, is_set_apart: bool) -> bool:
    """With one column, a title, a header and an example have the same shape, so only their words tell them apart."""
    if all(_is_word(" ".join(above.texts())) for above in title):  # This could be a header and a list of words.
        return len(title) == 1 and is_column_name(name, reading)
    if reading.names_text([name]) or (is_set_apart and _is_word(name)):
        return True
    is_unlike_the_rest = _is_cased_word(name) and 2 * sum(map(_is_cased_word, column)) < len(column)
    return is_unlike_the_rest and (is_column_name(name, reading) or (bool(reading.header) and len(title) == 1))


def _columns_below(line: Line, body: list[Line]) -> list[tuple[str, list[str]]]:
    """Each filled cell of the line, with the cells below it."""
    names = [name.strip() for name in line.cells]
    return [(name, [other.cell(index).strip() for other in body]) for index, name in enumerate(names) if name]


def _numbers_the_columns(line: Line) -> bool:
    """pandas names columns 0, 1, 2 if they have no other names, after an empty cell for its index."""
    count = len(line.cells) if line.cells[0] else len(line.cells) - 1
    return line.texts() == [str(number) for number in range(count)]


def _are_figures(column: list[str]) -> bool:
    return any(column) and all(map(is_figure, column))


def _is_unlike_names(column: list[str]) -> bool:
    """Whether most of its cells are long, or are numbers."""
    return 2 * sum(_is_short(cell) and not (cell and is_figure(cell)) for cell in column) < len(column)


def _is_short(cell: str) -> bool:
    return len(cell.split()) <= 3 and len(cell.encode()) <= 30


def _is_word(cell: str) -> bool:
    return cell.strip().replace("-", "_").isidentifier()


def _is_cased_word(cell: str) -> bool:
    """In a script without spaces, a whole sentence would pass for a word. Those scripts have no capitals."""
    return _is_word(cell) and cell.lower() != cell.upper()
