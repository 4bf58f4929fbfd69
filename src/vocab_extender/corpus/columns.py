"""Which columns of a split are read."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from datasets import Dataset

from ..characters import UNSPACED
from ..errors import VocabExtenderError
from .cells import strings_in
from .split import Split

JUDGED_EXAMPLES = 500
SENTENCE = 4  # In words. Shorter strings could be labels.
_NAMES_NO_TEXT = re.compile(
    r"(.*[\W_])?(id|idx|uid|uuid|guid|url|path|file|label|tag|[ux]?pos|class|category|lang|language|source)s?", re.I
)


def columns_to_audit(split: Split, named: Sequence[str] | None) -> list[str] | None:
    """The named columns, else all that hold text. None leaves that to be found out while reading."""
    if split.schema is None:
        return list(named) if named else None
    for name in named or ():
        if name not in split.text_columns:
            raise split.not_text(name)
    if not split.text_columns:
        raise split.no_text()
    return list(named or split.text_columns)


def columns_to_learn_from(split: Split, named: Sequence[str] | None, but: Sequence[str] = ()) -> list[str]:
    """The named columns, else those that are surely the model's text, never ids or labels."""
    if named:
        columns_to_audit(split, named)
        return [name for name in named if name not in but] or list(named)
    candidates = [name for name in split.text_columns if name not in but]
    if not candidates:
        raise split.no_text()
    if len(candidates) == 1:
        return candidates
    if {"prompt", "completion"} <= set(candidates):
        return ["prompt", "completion"]
    lists = [name for name in split.names if split.is_list(name)]
    if "tokens" in candidates and "tokens" in lists and len(lists) > 1 and "text" not in candidates:
        return ["tokens"]
    data = split.dataset
    sample = (
        data[:: len(data) // JUDGED_EXAMPLES + 1].select(candidates).to_pylist()
        if isinstance(data, Dataset)
        else split.head
    )
    cells = {name: [strings_in(example.get(name)) for example in sample] for name in candidates}
    texts = [name for name in candidates if not _is_id_or_label(name, cells)]
    if any(_words([" ".join(cell) for cell in cells[name] if cell]) > 1.2 for name in texts):
        plain = [name for name in texts if any(isinstance(example.get(name), str) for example in sample)]
        return [name for name in texts if name in plain or not _only_quotes(cells[name], [cells[p] for p in plain])]
    likely = texts or candidates
    ask = f"Several columns hold text: {candidates}. Name those that the model reads, so that ids and labels do not "
    error = VocabExtenderError(f"{ask}become tokens, as in columns={likely}.")
    error.for_command = f"{ask}become tokens, as in {' '.join(f'--column {name!r}' for name in likely)}."
    raise error


def _is_id_or_label(name: str, cells: Mapping[str, list[list[str]]]) -> bool:
    distinct = {key: {text for cell in column for text in cell if text} for key, column in cells.items()}
    values = distinct[name]
    if not values or _words(list(values)) >= SENTENCE:
        return False
    is_code = all(re.fullmatch(r"\S*[\d_]\S*", text) and not UNSPACED.search(text) for text in values)
    # Judged against the other columns, since a small dataset may repeat its sentences as well.
    repeats = 4 * len(values) <= min(max(map(len, distinct.values())), sum(map(len, cells[name])))
    return is_code or repeats or _NAMES_NO_TEXT.fullmatch(name) is not None


def _words(texts: Sequence[str]) -> float:
    """The mean number of words, with two characters to a word in a script without spaces."""
    return fmean([max(len(text[:200].split()), len(UNSPACED.findall(text[:200])) / 2) for text in texts] or [0])


def _only_quotes(column: list[list[str]], others: list[list[list[str]]]) -> bool:
    """Whether a nested column only repeats parts of the others, as the answers to questions on a context do."""
    wholes = [" ".join(text for cell in example for text in cell) for example in zip(*others, strict=True)]
    return (
        bool(others)
        and any(column)
        and all(t in whole for cell, whole in zip(column, wholes, strict=True) for t in cell)
    )
