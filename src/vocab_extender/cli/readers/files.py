"""The files that an argument names, their format, their text, and the copies that are made of them."""

import glob
import io
import json
import re
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
from datasets import Dataset
from datasets.data_files import FILES_TO_IGNORE, DataFilesDict, get_data_patterns
from fsspec.utils import infer_compression

from ...errors import VocabExtenderError, warn
from ..output import saved_file_kind

FORMATS = {
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("xlsx", "xls", "ods"), "workbook"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    "parquet": "parquet",
}
_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice|changelog)\.txt|.*\.md|(stats|meta(data)?|info)\.json", re.I)


def paths_of(arguments: Sequence[str] | None) -> list[Path]:
    return [Path(name) for argument in arguments or () for name in expand(argument)]


def expand(argument: str) -> list[str]:
    if argument == "-" or Path(argument).exists():
        return [argument]
    if matches := sorted(name for name in glob.glob(argument, recursive=True) if not _is_report_or_plan(Path(name))):
        return matches
    looks_local = _suffix(Path(argument)) in FORMATS or (Path(argument).parent.is_dir() and "/" in argument)
    if looks_local or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", argument):
        raise VocabExtenderError(f"There is no file {argument}. Check the path.")
    return [argument]


def has_dataset_card(folder: Path) -> bool:
    """A clone of a Hub dataset has one, which says how its files are read."""
    card = folder / "README.md"
    return (folder / ".huggingface.yaml").is_file() or (card.is_file() and card.read_bytes().startswith(b"---"))


def files_by_split(folder: Path, chosen: str | None) -> dict[str, list[str]]:
    """The data files in a folder, in the splits that `datasets` would make of them. Each split has one format."""
    folder = folder.resolve()
    files = {str(path) for path in folder.rglob("*") if _may_be_data(path, folder) and kind_of_data(str(path))}
    if not files:
        raise VocabExtenderError("it holds no file of a known format. Name its files, and pass --format.")
    wanted = {name for name in files if kind_of_data(name) == FORMATS.get(str(chosen).lower())} or files
    root = glob.escape(folder.as_posix())
    found = DataFilesDict.from_patterns(get_data_patterns(root), root)
    in_splits = {str(split): wanted.intersection(map(str, map(Path, names))) for split, names in found.items()}
    if all(kind_of_data(name) == "text" for names in in_splits.values() for name in names):
        _of_one_kind(wanted)  # Text files that are named like splits could be notes on a table.
    splits = {split: _of_one_kind(names) for split, names in in_splits.items() if names} or {"train": sorted(wanted)}
    if left_out := sorted(Path(name).name for name in files.difference(*splits.values())):
        warn(f"The files {left_out!r:.100} are in no split, or of another format. To read them, name them as DATA.")
    return splits


def kind_of_data(name: str) -> str:
    """Such as "csv" for a TSV file. It is empty for an unknown format."""
    return FORMATS.get(format_of(name), "")


def format_of(name: str) -> str:
    """Its suffix. An archive without one goes by the file inside it."""
    if suffix := _suffix(Path(name)):
        return suffix
    inner = (_suffix(Path(member)) for member in _zipped_files(name))
    return next((suffix for suffix in inner if suffix in FORMATS), "txt")


def open_text(name: str, encoding: str) -> io.TextIOWrapper:
    if len(members := _zipped_files(name)) > 1:
        raise VocabExtenderError(f"it holds {len(members)} files, {members!r:.100}. Unpack it, and name those to read.")
    if members:
        raw: Any = zipfile.Path(name, members[0]).open("rb")
    else:
        raw = io.FileIO(0, closefd=False) if name == "-" else fsspec.filesystem("file").open(name, compression="infer")
    data = io.BufferedReader(raw)
    if encoding.lower() in ("utf-8", "utf8"):
        encoding = json.detect_encoding(data.peek(4))  # It reads the byte-order mark of any text.
    return io.TextIOWrapper(data, encoding, newline="")


def in_batches(rows: Iterator[Any]) -> Iterator[list[Any]]:
    while batch := list(islice(rows, 1000)):
        yield batch


def stored(tables: Iterator[pa.Table], scratch: Path) -> Dataset:
    """The tables as one dataset, which is memory-mapped from a file in `scratch`."""
    if (first := next(tables, None)) is None:
        raise VocabExtenderError("it is empty. Pass a file with at least one row of text.")
    path = str(scratch / f"{uuid.uuid4()}.arrow")
    with pa.ipc.new_stream(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write(table)
    return Dataset.from_file(path)


def _suffix(path: Path) -> str:
    return Path(path.stem if infer_compression(path.name) else path.name).suffix.lower().lstrip(".")


def _zipped_files(name: str) -> list[str]:
    if infer_compression(name) != "zip":
        return []
    with zipfile.ZipFile(name) as archive:
        return [item.filename for item in archive.infolist() if not item.is_dir() and not _is_hidden(item.filename)]


def _of_one_kind(names: set[str]) -> list[str]:
    """A licence, a readme or the like is about the files beside it. Any other file could be the data."""
    formats = {kind_of_data(name): format_of(name) for name in sorted(names) if not _NOTES.fullmatch(Path(name).name)}
    if len(formats) > 1:
        flags = " or ".join(f"--format {suffix}" for suffix in formats.values())
        raise VocabExtenderError(f"it holds files of several formats. Choose with {flags}, or name the files as DATA.")
    return sorted(name for name in names if not formats or kind_of_data(name) in formats)


def _may_be_data(path: Path, folder: Path) -> bool:
    if not path.suffix or not path.is_file() or not path.stat().st_size:
        return False
    return not (_is_hidden(path.relative_to(folder)) or path.name in FILES_TO_IGNORE or _is_report_or_plan(path))


def _is_report_or_plan(path: Path) -> bool:
    """A report or a plan that was saved beside the data is not more data."""
    return path.suffix.lower() in (".json", ".html", ".htm") and path.is_file() and saved_file_kind(path) is not None


def _is_hidden(name: str | Path) -> bool:
    return any(part.startswith((".", "__")) for part in Path(name).parts)
