"""From the DATA arguments to one dataset."""

import glob
import json
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import datasets
import fsspec
from fsspec.utils import infer_compression

from ..config import AnyDataset
from ..errors import VocabExtenderError
from .delimited import read_table

FORMATS = {
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    "parquet": "parquet",
    "arrow": "arrow",
}


@dataclass(frozen=True)
class Reading:
    scratch: Path
    columns: Sequence[str] | None
    split: str | None
    streaming: bool
    file_format: str | None
    encoding: str
    delimiter: str | None
    max_rows: int | None


def load_data(arguments: Sequence[str], reading: Reading) -> AnyDataset:
    parts = []
    for name in (name for argument in arguments for name in _expand(argument)):
        with _blaming(name, reading.encoding):
            parts.append(_with_plain_names(_load(name, reading), reading.columns or ()))
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, dict) for part in parts):
        raise VocabExtenderError("One of several DATA arguments has splits. Choose one with --split.")
    with _blaming("the files as one dataset", reading.encoding):
        return datasets.concatenate_datasets(parts)


def read_words(path: Path, encoding: str) -> list[str]:
    with _blaming(str(path), encoding), _open(str(path), encoding, newline=None) as lines:
        if not (words := [line.strip() for line in lines if line.strip()]):
            raise VocabExtenderError("it is empty. Put one word on each line.")
    return words


def _expand(argument: str) -> list[str]:
    if argument == "-" or Path(argument).exists():
        return [argument]
    if matches := sorted(glob.glob(argument, recursive=True)):
        return matches
    looks_local = _suffix(Path(argument)) in FORMATS or (Path(argument).parent.is_dir() and "/" in argument)
    if looks_local or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", argument):
        raise VocabExtenderError(f"There is no file {argument}. Check the path.")
    return [argument]


def _suffix(path: Path) -> str:
    return Path(path.stem if infer_compression(path.name) else path.name).suffix.lower().lstrip(".")


def _load(name: str, reading: Reading) -> AnyDataset:
    path = Path(name)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        saved = datasets.load_from_disk(name)
        if reading.split and isinstance(saved, dict) and reading.split not in saved:
            raise VocabExtenderError(f"{name} has no split {reading.split!r}. It has {list(saved)}.")
        return saved[reading.split] if reading.split and isinstance(saved, dict) else saved
    if name != "-" and (path.is_dir() or not path.exists()):
        return datasets.load_dataset(name, split=reading.split, streaming=reading.streaming)

    suffix = (reading.file_format or _suffix(path) or "txt").lower()
    if suffix not in FORMATS:
        raise VocabExtenderError(
            f"{name} is of no known format ({suffix}). Pass --format with one of: {', '.join(FORMATS)}."
        )
    kind = FORMATS[suffix]
    folder = Path(tempfile.mkdtemp(dir=reading.scratch))
    if kind in ("text", "csv", "json"):
        with _open(name, reading.encoding, newline="" if kind == "csv" else None) as lines:
            path = folder / "clean"
            if kind == "csv":
                return read_table(lines, path, reading.delimiter, reading.columns or (), reading.max_rows)
            with path.open("w", encoding="utf-8") as clean:
                # JSON keeps its blank lines, so that a broken one can be named by its number.
                clean.writelines(lines if kind == "json" else islice(filter(str.strip, lines), reading.max_rows))
        if not path.stat().st_size:
            raise VocabExtenderError("it is empty. Pass a file with at least one row of text.")
    try:
        with _quietly():
            files = glob.escape(str(path.resolve()))
            return datasets.load_dataset(kind, data_files=files, split="train", cache_dir=str(folder))
    except Exception:
        if kind == "json":
            _name_broken_line(path)
        raise


def _open(name: str, encoding: str, newline: str | None) -> IO[str]:
    encoding = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    if name == "-":
        return open(sys.stdin.fileno(), encoding=encoding, newline=newline, closefd=False)
    return fsspec.filesystem("file").open(name, "rt", compression="infer", encoding=encoding, newline=newline)


def _name_broken_line(path: Path) -> None:
    with path.open(encoding="utf-8") as lines:
        try:
            json.load(lines)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" and error.lineno > 2:  # One document, not one a line.
                raise VocabExtenderError(f"line {error.lineno} is not valid JSON ({error.msg}). Mend it.") from None
        else:
            return
        lines.seek(0)
        for number, line in enumerate(lines, 1):
            try:
                if line.strip() and not isinstance(json.loads(line, parse_constant=_refuse), dict):
                    raise VocabExtenderError(f'line {number} is not a JSON object, such as {{"text": "..."}}.')
            except json.JSONDecodeError as error:
                raise VocabExtenderError(f"line {number} is not valid JSON ({error.msg}). Mend or remove it.") from None


def _refuse(constant: str) -> None:
    raise json.JSONDecodeError(f"{constant} must be null", constant, 0)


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
            f"Cannot read {name}: it is not {encoding} text. Name its encoding with --encoding, such as "
            "cp1252, utf-16, gb18030 or big5."
        ) from error
    except Exception as error:  # Each reader has errors of its own, and all mean bad input here.
        raise VocabExtenderError(f"Cannot read {name}: {error.__cause__ or error}") from error
