"""Whisper's labels after its special tokens have moved. They show their own age, and spell their own text."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from ..characters import REPLACEMENT
from ..record import inserted_ids, shifted_ids
from ..tokenizer.view import TokenizerView
from ..tokenizer.whisper import END, NO_TIMES, START, TRANSCRIBE, TRANSLATE
from .history import History
from .retokenizer import Retokenizer, Unrepeatable
from .stored_ids import IGNORED, IntegerColumn, StoredIds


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
        old = column.rows(np.arange(len(stored.dataset)))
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
    result = []
    for row in rows:
        possible = [[ids[i] if i >= 0 else i for i in row] for ids in readings if max(row, default=0) < len(ids)]
        best = max(possible, key=lambda ids: _likeness(ids, newest), default=row)
        is_fresh = best == row and newest is history.held and _likeness(row, newest) > 0
        result.append(row if is_fresh else _encoded_again(_with_language(best, row, newest), newest))
    return result


def _likeness(row: list[int], view: TokenizerView) -> float:
    """Labels have a start, an end, and either times or the token that says that there are none."""
    ids, held = view.added_ids, set(row)
    num_times, no_speech = sum(index > ids[NO_TIMES] for index in row), ids[NO_TIMES] - 1
    is_timed_rightly = num_times == 0 if ids[NO_TIMES] in held else num_times >= 2
    signs = (ids[START] in held) + (ids[END] in held) + is_timed_rightly - (no_speech in held)
    return signs + (ids[TRANSCRIBE] in held) / 2  # One new language turns that into the rarer `<|translate|>`.


def _with_language(row: list[int], old: list[int], view: TokenizerView) -> list[int]:
    """For a language that had no token, transformers wrote the id that follows the last language's."""
    ids = view.added_ids
    if row[:2] == [ids[START], ids[TRANSLATE]] and row[2:3] in ([ids[TRANSLATE]], [ids[TRANSCRIBE]]):
        return [row[0], row[0] + old[1] - old[0], *row[2:]]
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
    padded = [now for was, now in zip(old, new, strict=True) if was[-1:] == [IGNORED] or was[-2:] == was[-1:] * 2]
    if not padded or np.ptp(column.widths):
        return new
    return [row + padded[0][-1:] * (len(old[0]) - len(row)) for row in new]
