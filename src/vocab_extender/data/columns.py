"""Which columns of a split are read."""

import re
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from datasets import Dataset

from .._utils.characters import UNSPACED
from .._utils.messages import message
from ..errors import VocabExtenderError
from .batches import as_example
from .cells import strings_in
from .split import Split

SAMPLED_EXAMPLES = 500
SENTENCE_WORDS = 4  # Shorter strings could be labels.
_TEXT_NAME = re.compile(
    r"(text|sentence|token|message|conversation|system|system_(prompt|message)|prompt|completion|instruction|input"
    r"|output|response|chosen|rejected|context|question|query|answer|translation)s?\d?|\w+_text",
    re.I,
)
_ID_NAME = re.compile(r"(.*[\W_])?(id|idx|uid|uuid|guid|url|path|file)s?", re.I)
_LABEL_NAME = re.compile(r"(.*[\W_])?(label|tag|[ux]?pos|class|category|lang|language)s?", re.I)
_IDENTIFIER = re.compile(r"[\w.:/#@-]*[0-9_][\w.:/#@-]*|\w+://\S+")  # Digits of other scripts can be lost, so are text.
_SENTENCE_ENDS = tuple(".?!。？！।؟።")

Column = list[list[str]]
"""The strings in each sampled example's cell."""


def is_usual_name(name: str) -> bool:
    """Whether datasets often give this name to a column of text, ids or labels."""
    return any(pattern.fullmatch(name) for pattern in (_TEXT_NAME, _ID_NAME, _LABEL_NAME))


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
    """The named columns, else all that hold text and are not ids or labels."""
    if named:
        columns_to_audit(split, named)
        return [name for name in named if name not in but] or list(named)
    late = _late_columns(split)
    candidates = [name for name in (*split.text_columns, *late) if name not in but]
    if not candidates:
        raise split.no_text()
    if len(candidates) == 1:
        return candidates

    examples = [*_sampled_examples(split, candidates), *late.values()]
    columns = {name: [strings_in(example.get(name)) for example in examples] for name in candidates}
    texts = _text_columns(columns)
    has_phrases = any(_mean_words([" ".join(cell) for cell in columns[name] if cell]) > 1.2 for name in texts)
    if not texts or not (has_phrases or all(_TEXT_NAME.fullmatch(str(name)) for name in texts)):
        problem = (
            "Several columns hold text: {candidates}. Name those that the model reads, so that ids and labels do not "
            "become tokens, as in columns={likely}."
        )
        raise VocabExtenderError(message(problem, candidates=candidates, likely=texts or candidates))
    flat = {name: columns[name] for name in texts if any(isinstance(example.get(name), str) for example in examples)}
    return [name for name in texts if name in flat or not _only_quotes(columns[name], flat.values())]


def label_columns(split: Split, names: list[str]) -> set[str]:
    """The columns among `names` that look like ids or labels. If all of them do, none counts."""
    if len(names) < 2:
        return set()
    examples = _sampled_examples(split, names)
    texts = _text_columns({name: [strings_in(example.get(name)) for example in examples] for name in names})
    return set(names).difference(texts or names)


def _text_columns(columns: Mapping[str, Column]) -> list[str]:
    values = {name: [text for cell in column for text in cell if text] for name, column in columns.items()}
    most_distinct = max(len(set(strings)) for strings in values.values())
    return [name for name in columns if not _is_id_or_label(str(name), values[name], most_distinct)]


def _late_columns(split: Split) -> dict[str, Mapping[str, Any]]:
    """The keys that first hold text far down a list of dicts, each with the example where it does."""
    late: dict[str, Mapping[str, Any]] = {}
    if isinstance(split.dataset, list | tuple):
        known = set(split.text_columns)
        for number, example in enumerate(split.dataset[: split.max_rows]):
            for name, cell in as_example(example, number).items():
                if name not in known and strings_in(cell):
                    known.add(name)
                    late[name] = as_example(example, number)
    return late


def _sampled_examples(split: Split, names: list[str]) -> Sequence[Mapping[str, Any]]:
    if not isinstance(split.dataset, Dataset):
        return split.head
    step = len(split.dataset) // SAMPLED_EXAMPLES + 1
    return split.dataset[::step].select(names).to_pylist()


def _is_id_or_label(name: str, values: list[str], most_distinct: int) -> bool:
    distinct = set(values)
    if not distinct or _TEXT_NAME.fullmatch(name) or _are_sentences(distinct):
        return False
    if _ID_NAME.fullmatch(name) or all(map(_is_identifier, distinct)):
        return True
    if _LABEL_NAME.fullmatch(name) and (_mean_words(distinct) < 2 or 2 * len(distinct) <= len(values)):
        return True  # The name alone is not enough: `labels` can be the phrases that the model should write.
    # Judged against the other columns, since a small dataset may repeat its sentences as well.
    return 4 * len(distinct) <= min(most_distinct, len(values))


def _is_identifier(text: str) -> bool:
    return _IDENTIFIER.fullmatch(text[:200]) is not None and not UNSPACED.search(text)


def _are_sentences(texts: Collection[str]) -> bool:
    return _mean_words(texts) >= SENTENCE_WORDS or fmean(text.endswith(_SENTENCE_ENDS) for text in texts) > 0.5


def _mean_words(texts: Collection[str]) -> float:
    """The mean number of words, with two characters to a word in a script without spaces."""
    return fmean([max(len(text[:200].split()), len(UNSPACED.findall(text[:200])) / 2) for text in texts] or [0])


def _only_quotes(column: Column, others: Collection[Column]) -> bool:
    """Whether a nested column only repeats parts of the others, as the answers to questions on a context do."""
    if not others or not any(column):
        return False
    wholes = [" ".join(text for cell in example for text in cell) for example in zip(*others, strict=True)]
    return all(text in whole for cell, whole in zip(column, wholes, strict=True) for text in cell)
