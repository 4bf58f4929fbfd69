"""From the DATA arguments to one dataset."""

import glob
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets

from ..errors import VocabExtenderError
from ..options import AnyDataset
from .files import FORMATS, expand, files_by_split, format_of, has_dataset_card, kind_of_data, open_text
from .json_files import read_json
from .reading import Reading
from .tables import read_delimited, read_workbook
from .word_lists import words_in


def load_data(arguments: Sequence[str], reading: Reading) -> AnyDataset:
    parts = []
    for name in chain.from_iterable(map(expand, arguments)):
        with _blaming(name, reading.encoding):
            parts.append(_with_plain_names(_load(name, reading), reading.columns or ()))
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, dict) for part in parts):
        raise VocabExtenderError("One of several DATA arguments has splits. Choose one with --split.")
    with _blaming("the files as one dataset", reading.encoding):
        return datasets.concatenate_datasets(parts)


def read_words(path: Path) -> list[str]:
    """The words of --tokens-file."""
    with _blaming(str(path), "utf-8"), open_text(str(path), "utf-8") as file:
        try:
            lines = [line.strip(" \r\n") for line in file]
        except UnicodeError:
            raise VocabExtenderError("it is not UTF-8 text. Save it as that: --encoding is for DATA alone.") from None
        return words_in(lines, format_of(str(path)))


def subject_of(tokenizer: str, arguments: Sequence[str] | None) -> str:
    """The heading of a report. A local path is cut to its last part, since reports are shared."""
    texts = tokenizer, *(arguments or ["no text"])
    name, *files = (Path(text).name if Path(text).is_absolute() else text for text in texts)
    return f"{name} on {', '.join(files[:3])}{' and more' if len(files) > 3 else ''}"


def _load(name: str, reading: Reading) -> AnyDataset:
    path = Path(name)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _chosen_split(datasets.load_from_disk(name), reading.split)
    if name != "-" and (not path.exists() or has_dataset_card(path)):
        return datasets.load_dataset(name, split=reading.split, streaming=reading.streaming)
    if path.is_dir():
        return _load_folder(path, reading)

    suffix = (reading.file_format or format_of(name)).lower()
    if suffix not in FORMATS:
        raise VocabExtenderError(
            f"{name} is of no known format ({suffix}). Pass --format with one of: {', '.join(FORMATS)}."
        )
    copy = Path(tempfile.mkdtemp(dir=reading.scratch), "copy")
    match FORMATS[suffix]:
        case "workbook":
            return read_workbook(path, copy, reading)
        case "text":
            return _load_text(name, copy, reading)
        case "csv":
            with open_text(name, reading.encoding) as file:
                _write_utf8(file, copy)
            return read_delimited(copy, reading, "\t" if suffix == "tsv" else ",")
        case "json":
            with open_text(name, reading.encoding) as file:
                _write_utf8(file, copy)
            return read_json(copy, reading, by_line=suffix != "json")
        case kind:
            return _load_with_datasets(kind, path, cache=copy.parent)


def _load_folder(folder: Path, reading: Reading) -> AnyDataset:
    splits = files_by_split(folder)
    is_expression = bool(re.search(r"[\[+]", reading.split or ""))  # Such as train[:100].
    if is_expression or all(kind_of_data(names[0]) in ("parquet", "arrow") for names in splits.values()):
        return datasets.load_dataset(str(folder), split=reading.split, streaming=reading.streaming)

    def load(names: list[str]) -> AnyDataset:
        if kind_of_data(names[0]) == "text" and len(names) > 1 and reading.file_format is None:
            return _load(_joined(names, reading), replace(reading, encoding="utf-8"))
        return load_data(names, replace(reading, split=None))

    if isinstance(chosen := _chosen_split(splits, reading.split), list):
        return load(chosen)
    return datasets.DatasetDict({split: load(names) for split, names in chosen.items()})


def _joined(names: list[str], reading: Reading) -> str:
    """One text file in place of a file for each document, which is much quicker to load."""
    whole = Path(tempfile.mkdtemp(dir=reading.scratch), "joined.txt")
    with whole.open("w", encoding="utf-8", newline="") as joined:
        for name in names:
            with _blaming(name, reading.encoding), open_text(name, reading.encoding) as file:
                joined.writelines(chain(file, "\n"))
    return str(whole)


def _chosen_split(splits: Any, split: str | None) -> Any:
    if not split or not isinstance(splits, dict):
        return splits
    if split not in splits:
        raise VocabExtenderError(f"it has no split {split!r}. It has {list(splits)}.")
    return splits[split]


def _load_text(name: str, copy: Path, reading: Reading) -> AnyDataset:
    with open_text(name, reading.encoding) as file:
        first = next(filter(str.strip, file), "")
        lines = chain([first], file)
        if reading.file_format is None and _is_excels_text(first, file.encoding, reading):
            _write_utf8(lines, copy)
            return read_delimited(copy, reading, "\t")
        _write_utf8(islice(filter(str.strip, lines), reading.max_rows), copy)
    return _load_with_datasets("text", copy, cache=copy.parent)


def _load_with_datasets(kind: str, path: Path, cache: Path) -> AnyDataset:
    pattern = glob.escape(str(path.resolve()))
    with _quietly():
        return datasets.load_dataset(kind, data_files=pattern, split="train", cache_dir=str(cache))


def _write_utf8(lines: Iterable[str], copy: Path) -> None:
    with copy.open("w+", encoding="utf-8", newline="") as file:
        file.writelines(lines)
        file.seek(0)
        if not any(map(str.strip, file)):
            raise VocabExtenderError("it is empty. Pass a file with at least one row of text.")


def _is_excels_text(first_line: str, encoding: str, reading: Reading) -> bool:
    """Excel saves a sheet as `.txt` too, with tabs between its cells, and in UTF-16 unless it is told otherwise."""
    signs = ["\t" in first_line, encoding == "utf-16", reading.names_text(first_line.split("\t"))]
    return sum(signs) >= 2


def _with_plain_names(dataset: AnyDataset, wanted: Sequence[str]) -> AnyDataset:
    """Column names in lower case, or as --column spells them, unless that would make two the same."""
    if isinstance(dataset, dict):
        return type(dataset)({name: _with_plain_names(split, wanted) for name, split in dataset.items()})
    spellings = {name.strip().lower(): name for name in wanted}
    names = {name: spellings.get(name.strip().lower(), name.strip().lower()) for name in dataset.column_names or ()}
    changes = {old: new for old, new in names.items() if old != new and new}
    return dataset.rename_columns(changes) if changes and len(set(names.values())) == len(names) else dataset


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the reader's own bars and logs, so that an error is one line."""
    level, bars = datasets.logging.get_verbosity(), datasets.is_progress_bar_enabled()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    if bars and not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.logging.set_verbosity(level)
        if bars:
            datasets.enable_progress_bars()


@contextmanager
def _blaming(name: str, encoding: str) -> Iterator[None]:
    name = "standard input" if name == "-" else name
    try:
        yield
    except UnicodeError as error:
        raise VocabExtenderError(
            f"Cannot read {name}: it is not {encoding} text. Name its encoding with --encoding, or save it as UTF-8. "
            "That depends on its language: cp1252 is for Western Europe, cp1251 for Cyrillic, cp1253 for Greek, "
            "gb18030 for Chinese, and so on. A wrong one garbles the text."
        ) from error
    except Exception as error:  # Each reader has errors of its own, and `datasets` wraps them.
        cause = error if isinstance(error, VocabExtenderError) else error.__cause__ or error
        if isinstance(cause, MemoryError):  # The file is not to blame.
            raise cause from None
        raise VocabExtenderError(f"Cannot read {name}: {cause}") from error
