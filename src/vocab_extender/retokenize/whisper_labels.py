"""Whisper's labels after its special tokens have moved. Their layout shows which numbering they are in."""

import re
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from .._utils.characters import REPLACEMENT
from ..tokenizer.record import inserted_ids, shifted_ids
from ..tokenizer.view import TokenizerView
from ..tokenizer.whisper import END, NO_TIMES, START, TRANSCRIBE, TRANSLATE
from .history import History
from .retokenizer import Retokenizer, Unrepeatable
from .stored_ids import IGNORED, IntegerColumn, StoredIds

# A prompt, the start, the language (or `k` in its place), the task, no times, text and times, and the end.
_LABELS = re.compile(r"(?:P[tT]*(?=S))?(?P<prefix>S?[Lk]?[kK]?(?:N(?!t*T))?)(?P<text>[tT]*)(?P<end>E*)")
LEAST_SCORE = 2  # From this `_format_score` up, a row has the special tokens of a label.
OLD_LANGUAGES = 99


@dataclass(frozen=True)
class MovedIds(Retokenizer):
    """`rows` has each of the `outputs` as the newest tokenizer gives it."""

    rows: dict[str, list[list[int]]]

    def prove(self, examples: np.ndarray) -> bool:
        return bool(self.rows)

    def rebuild(self, examples: np.ndarray, vocabulary: str) -> Dataset:
        dataset = self.stored.dataset
        schema = pa.schema(dataset.features.arrow_schema.field(name) for name in self.rows)
        result = Dataset(pa.table(self.rows, schema), split=dataset.split)
        if others := [name for name in dataset.column_names if name not in self.rows]:
            # `map` would write all the audio features again.
            result = concatenate_datasets([dataset.select_columns(others), result], split=dataset.split, axis=1)
        return result.select_columns(dataset.column_names)


def moved_ids(stored: StoredIds, history: History) -> MovedIds:
    rows = {}
    for column in stored.columns:
        old = column.all_rows()
        if (new := _renewed(old, history)) != old:
            if len(column.path) > 1 or not pa.types.is_integer(stored.types[column.name].value_type):
                raise Unrepeatable(f"its {column.name!r} is no plain list of ids")
            rows[column.name] = _padded_like(column, old, new)
    return MovedIds(stored, stored.dataset, history, [], list(rows), rows)


def _renewed(rows: list[list[int]], history: History) -> list[list[int]]:
    """Each row is read in the numbering in which it looks most like Whisper's labels. In doubt that is the latest."""
    newest, readings = history.newest, []
    for number in reversed(range(len(history.held.rounds) + 1)):
        inserted = inserted_ids(history.rounds[number:])
        readings.append(shifted_ids(newest.size - len(inserted), inserted))
    kinds, best = _kinds(newest), []
    for row in rows:
        possible = [[ids[i] if i >= 0 else i for i in row] for ids in readings if max(row, default=0) < len(ids)]
        scored = ((_format_score(ids, kinds), ids) for ids in possible or [row])
        best.append(max(scored, key=lambda pair: pair[0]))
    # The first new tokens have the old ids of the special ones. So plain text can look like a label by chance.
    if 2 * sum(score >= LEAST_SCORE for score, _ in best) < len(rows):
        best = [(0, [readings[0][i] if 0 <= i < len(readings[0]) else i for i in row]) for row in rows]
    result = []
    for row, (score, ids) in zip(rows, best, strict=True):
        is_fresh = ids == row and score >= LEAST_SCORE and newest is history.held
        result.append(row if is_fresh else _encoded_again(_with_language(ids, newest), newest))
    return result


def _kinds(view: TokenizerView) -> str:
    """A letter for each id, as `_LABELS` reads them."""
    ids = view.added_ids
    languages, times = ids[TRANSLATE] - ids[START] - 1, view.size - ids[NO_TIMES] - 1
    return "t" * ids[END] + "ES" + "L" * languages + "kK?P?N" + "T" * times


def _format_score(row: list[int], kinds: str) -> float:
    """How many of a label's special tokens stand around the text. It is -1 if one is where none can be."""
    letters = "".join(kinds[index : index + 1] or "?" for index in row if index >= 0)
    if not (found := _LABELS.fullmatch(letters)):
        return -1
    prefix, is_timed = found["prefix"], found["text"].count("T") >= 2
    # One new language turns `<|transcribe|>` into the rarer `<|translate|>`.
    return len(prefix) + LEAST_SCORE * (bool(found["end"]) + is_timed) + ("K" in prefix) / 2


def _with_language(row: list[int], view: TokenizerView) -> list[int]:
    """For Cantonese, before it had a token, transformers wrote the id that follows the last language's."""
    ids = view.added_ids
    for place in 0, 1:
        if row[place : place + 2] in ([ids[TRANSLATE], ids[TRANSLATE]], [ids[TRANSLATE], ids[TRANSCRIBE]]):
            return [*row[:place], ids[START] + OLD_LANGUAGES + 1, *row[place + 1 :]]
    return row


def _encoded_again(row: list[int], view: TokenizerView) -> list[int]:
    result: list[int] = []
    for is_text, group in groupby(row, lambda index: 0 <= index < view.added_ids[END]):
        ids = list(group)
        # Text that was cut inside a character keeps its ids, which still mean the same.
        if is_text and REPLACEMENT not in (text := view.encoder.decode(ids, skip_special_tokens=False)):
            ids = view.encoder.encode(text, add_special_tokens=False).ids
        result += ids
    return result


def _padded_like(column: IntegerColumn, old: list[list[int]], new: list[list[int]]) -> list[list[int]]:
    """The new rows, padded to the old width if the old ones were padded to one."""
    padded = [now for was, now in zip(old, new, strict=True) if was[-1:] == [IGNORED] or was[-2:] == was[-1:] * 2]
    if not padded or np.ptp(column.widths):
        return new
    return [row + padded[0][-1:] * (len(old[0]) - len(row)) for row in new]
