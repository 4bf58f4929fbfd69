"""The files that an argument names, their format, and their text."""

import glob
import io
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
from datasets.data_files import FILES_TO_IGNORE, DataFilesDict, get_data_patterns
from fsspec.utils import infer_compression

from ..errors import VocabExtenderError, warn
from .output import kind_of

FORMATS = {
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("xlsx", "xls", "ods"), "workbook"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    "parquet": "parquet",
}


def paths_of(arguments: Sequence[str] | None) -> list[Path]:
    return [Path(name) for argument in arguments or () for name in expand(argument)]


def expand(argument: str) -> list[str]:
    if argument == "-" or Path(argument).exists():
        return [argument]
    if matches := sorted(name for name in glob.glob(argument, recursive=True) if not _is_ours(Path(name))):
        return matches
    looks_local = _suffix(Path(argument)) in FORMATS or (Path(argument).parent.is_dir() and "/" in argument)
    if looks_local or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", argument):
        raise VocabExtenderError(f"There is no file {argument}. Check the path.")
    return [argument]


def has_dataset_card(folder: Path) -> bool:
    """A clone of a Hub dataset has one, which says how its files are read."""
    return (card := folder / "README.md").is_file() and card.read_bytes().startswith(b"---")


def files_by_split(folder: Path) -> dict[str, list[str]]:
    """The data files in a folder, in the splits that `datasets` would make of them."""
    folder = folder.resolve()
    files = {path for path in folder.rglob("*") if path.is_file() and not _is_hidden(path.relative_to(folder))}
    files = {path for path in files if _suffix(path) in FORMATS and not _is_ours(path)}
    files = {path for path in files if path.name not in FILES_TO_IGNORE}
    if not files:
        raise VocabExtenderError("it holds no file of a known format. Name its files, and pass --format.")
    root = glob.escape(folder.as_posix())
    found = DataFilesDict.from_patterns(get_data_patterns(root), root)
    splits = {str(split): files.intersection(map(Path, names)) for split, names in found.items()}
    if left_out := sorted(path.name for path in files.difference(*splits.values())):
        warn(f"The files {left_out!r:.100} are in no split of their folder. To read them, name the files as DATA.")
    return {split: sorted(map(str, paths)) for split, paths in splits.items() if paths}


def format_of(name: str) -> str:
    return _suffix(Path(name)) or _suffix(Path(_zipped_file(name) or "")) or "txt"


def open_text(name: str, encoding: str) -> io.TextIOWrapper:
    if member := _zipped_file(name):
        raw: Any = zipfile.Path(name, member).open("rb")
    else:
        raw = io.FileIO(0, closefd=False) if name == "-" else fsspec.filesystem("file").open(name, compression="infer")
    data = io.BufferedReader(raw)
    if encoding.lower() in ("utf-8", "utf8"):
        encoding = json.detect_encoding(data.peek(4))  # It reads the byte-order mark of any text.
    return io.TextIOWrapper(data, encoding, newline="")


def _suffix(path: Path) -> str:
    return Path(path.stem if infer_compression(path.name) else path.name).suffix.lower().lstrip(".")


def _zipped_file(name: str) -> str | None:
    """The name of the one file in a zip archive. None for any other kind of file."""
    if infer_compression(name) != "zip":
        return None
    with zipfile.ZipFile(name) as archive:
        names = [item.filename for item in archive.infolist() if not item.is_dir() and not _is_hidden(item.filename)]
    if len(names) != 1:
        raise VocabExtenderError(f"it holds {len(names)} files, {names!r:.100}. Unpack it, and name those to read.")
    return names[0]


def _is_ours(path: Path) -> bool:
    """A report or a plan that was saved beside the data is not more data."""
    return path.suffix.lower() in (".json", ".html", ".htm") and path.is_file() and kind_of(path) is not None


def _is_hidden(name: str | Path) -> bool:
    return any(part.startswith((".", "__")) for part in Path(name).parts)
