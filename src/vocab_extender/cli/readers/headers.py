"""Where a table's header is: on its first line, below a title, or nowhere."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from statistics import fmean, median
from typing import NamedTuple

import regex

from ..._utils.characters import UNSPACED
from ...data.columns import is_usual_name
from ...errors import VocabExtenderError, warn
from .flags import Reading

TITLE_LINES = 10
SCALAR = regex.compile(r"([-+]?\d+([.,]\d+)?(e[-+]?\d+)?|true|false|\d{4}-\d\d-\d\d([ T][\d:.+Z-]+)?)?", regex.I)
_NO_VALUE = regex.compile(r"#?n/?a|nan|null|none|unknown|missing|[-?.]+", regex.I)
_NAME = regex.compile(r"\w[\w ./()#:%'-]*(?<!\.)")
_MORE_NAMES = {"source", "target", "word", "title", "review", "comment", "content", "body"}


class Line(NamedTuple):
    number: int
    cells: Sequence[str]
    follows_a_gap: bool

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    def texts(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


class Looks(IntEnum):
    """How much a cell, or a whole line, looks like column names, going by what stands below it."""

    DATA = 0  # A number above numbers, or a label that comes again.
    TEXT = 1  # Too long for a name, or not spelt like one.
    EITHER = 2  # It could be a name, but so could the cells below it.
    LIKELY = 3  # A short name above longer text, or above labels that repeat.
    CERTAIN = 4  # A usual name, or a word above numbers.


def filled_lines(rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Line]:
    follows_a_gap = False
    for number, cells in rows:
        if is_filled := bool("".join(cells).strip()):
            yield Line(number, cells, follows_a_gap)
        follows_a_gap = not is_filled


def is_value(cell: str) -> bool:
    """Whether a cell is a number, a date, true or false, or stands for a missing one."""
    return bool(SCALAR.fullmatch(cell) or _NO_VALUE.fullmatch(cell))


def find_header(lines: list[Line], reading: Reading) -> Line | None:
    """The line that names the columns, if any. Where that is in doubt and the answer matters, the user must say."""
    if reading.header is False:
        return None
    looks = looks_of(lines, reading)
    best = max(looks)
    index = looks.index(best) if best >= Looks.EITHER else 0
    if best < Looks.LIKELY and not reading.header:
        last = max((index for index, look in enumerate(looks) if look > Looks.DATA), default=-1)
        texts = [text for line in lines[: last + 1] for text in line.texts()]
        if texts and reading.matters(texts):
            raise VocabExtenderError(
                f"it starts with {texts!r:.80}, which could be column names or data. Pass --header or --no-header. "
                "If the header is below a title, pass --column with a name on it."
            )
        return None
    if best == Looks.EITHER and len(lines[index].cells) == 1:  # --header means the first line, unless it is too narrow.
        index = 0
    skipped = [text for line in lines[: index + 1] for text in line.texts() if not _is_usual(text, reading)]
    if index or (skipped and not reading.header and reading.matters(skipped)):
        warn(f"Line {lines[index].number} is the header, so {skipped!r:.80} is not data. If wrong, pass --no-header.")
    return lines[index]


def looks_of(lines: list[Line], reading: Reading) -> list[Looks]:
    """For the first line, and for each that could have a title above it."""
    looks = [_looks_of_line(lines[0], lines[1:], reading)]
    for index, line in enumerate(lines[1:-1][:TITLE_LINES], 1):
        look = _looks_below_title(lines[:index], line, lines[index + 1 :], reading)
        is_rival = look > Looks.DATA if index == 1 else look >= Looks.EITHER and line.follows_a_gap
        if is_rival:  # Then what passed for a header above it could be a title.
            looks = [Looks.EITHER if above == Looks.LIKELY else above for above in looks]
        looks.append(look)
    return looks


def _looks_below_title(title: list[Line], line: Line, body: list[Line], reading: Reading) -> Looks:
    look, is_named = _looks_of_line(line, body, reading), reading.columns and reading.names_text(line.cells)
    if all(len(above.texts()) < len(line.texts()) for above in title) or is_named:
        return look
    median_words = median(_num_words(" ".join(other.cells)) for other in body)
    if line.follows_a_gap and not body[-1].follows_a_gap:
        reads_like_data = any(_num_words(" ".join(above.cells)) >= median_words for above in title)
        return Looks.EITHER if look == Looks.LIKELY and reads_like_data else look
    if look == Looks.CERTAIN and (len(title) == 1 or median_words > 1):  # A list of words can hold the word "text".
        return look if all(_is_usual(name, reading) for name in line.texts()) else Looks.EITHER
    # With one column, a title, a header and an example all have the same shape.
    return Looks.EITHER if look >= Looks.LIKELY and len(line.cells) == 1 else Looks.DATA


def _looks_of_line(line: Line, body: list[Line], reading: Reading) -> Looks:
    names = {index: cell.strip() for index, cell in enumerate(line.cells) if cell.strip()}
    below = {index: [other.cell(index).strip() for other in body if other.cell(index).strip()] for index in names}
    if any(reading.names_text([name]) and (reading.columns or name not in below[i]) for i, name in names.items()):
        return Looks.CERTAIN
    if 2 * sum(len(other.texts()) > max(names) + 1 for other in body) > len(body):  # Too narrow for a header.
        return Looks.TEXT
    if line.texts() == list(map(str, range(len(names)))):  # As pandas names columns.
        return Looks.CERTAIN
    looks = [_looks_of_cell(name, below[index], reading) for index, name in names.items()]
    if min(looks) == Looks.DATA:
        return Looks.DATA if max(looks) < Looks.LIKELY else Looks.TEXT
    return Looks.TEXT if min(looks) == Looks.TEXT else max(looks)


def _looks_of_cell(name: str, column: list[str], reading: Reading) -> Looks:
    if column and all(map(is_value, column)):
        return Looks.DATA if is_value(name) else Looks.CERTAIN
    if name in column:
        return Looks.DATA
    if _is_usual(name, reading):
        return Looks.CERTAIN
    if not _NAME.fullmatch(name) or _num_words(name) > 4:
        return Looks.TEXT
    longer = fmean([_num_words(cell) > _num_words(name) for cell in column] or [0])
    if longer >= 0.9 or 0 < 4 * len(set(column)) <= len(column):
        return Looks.LIKELY
    return Looks.EITHER if _num_words(name) <= 2 or longer > 0.5 else Looks.TEXT


def _is_usual(name: str, reading: Reading) -> bool:
    """Whether --column gives this name, or datasets often do, as with `text`, `id` or `label`."""
    is_word = name.isascii() and name.replace("-", "_").isidentifier()
    return reading.names_text([name]) or (is_word and (is_usual_name(name) or name.lower() in _MORE_NAMES))


def _num_words(cell: str) -> float:
    """In words, with three characters to a word in a script without spaces."""
    return max(len(cell[:200].split()), len(UNSPACED.findall(cell[:200])) / 3)
