"""From the DATA arguments to one dataset."""

import glob
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice, tee
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.dataset

from ..._utils.messages import message
from ...audit_api import audit
from ...errors import VocabExtenderError
from ...options import USE_COMPRESS, AnyDataset, AnyTokenizer
from .files import FORMATS, expand, files_by_split, format_of, has_dataset_card, in_batches, open_text, stored
from .flags import Reading
from .json_files import read_json
from .tables import read_delimited, read_workbook
from .word_lists import words_in


def load_data(arguments: Sequence[str], reading: Reading, tokenizers: Collection[AnyTokenizer] = ()) -> AnyDataset:
    """Raises if a line could be a header or data, unless `tokenizers` are given and none of them loses its text."""

    def is_lost(texts: list[str]) -> bool:
        return any(audit(texts, tokenizer).metrics()["row_coverage"] < 1 for tokenizer in tokenizers)

    if tokenizers:
        reading = replace(reading, matters=is_lost)
    parts = []
    for name in chain.from_iterable(map(expand, arguments)):
        with _naming_in_errors(name, reading.encoding):
            parts.append(_with_plain_names(_load(name, reading), reading.columns or ()))
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, dict) for part in parts):
        raise VocabExtenderError("One of several DATA arguments has splits. Choose one with --split.")
    with _naming_in_errors("the files as one dataset", reading.encoding):
        return datasets.concatenate_datasets(parts)


def read_words(path: Path) -> dict[str, str | None]:
    """The words of --tokens-file, each with its description if it has one."""
    if path.suffix in (".model", ".tiktoken"):
        raise VocabExtenderError(
            message("{path} is a tokenizer's file, and no list of words. " + USE_COMPRESS, path=path)
        )
    with _naming_in_errors(str(path), "utf-8"), open_text(str(path), "utf-8") as file:
        try:
            lines = [line.strip(" \r\n") for line in file]
        except UnicodeError:
            raise VocabExtenderError("it is not UTF-8 text. Save it as that: --encoding is for DATA alone.") from None
        words = words_in(lines, format_of(str(path)))
        return words if isinstance(words, dict) else dict.fromkeys(words)


def heading_of(tokenizer: str, arguments: Sequence[str] | None) -> str:
    """The heading of a report. A local path is cut to its last part, since reports are shared."""
    texts = tokenizer, *(arguments or ["no text"])
    name, *files = (Path(text).name if Path(text).is_absolute() else text for text in texts)
    return f"{name} on {', '.join(files[:3])}{' and more' if len(files) > 3 else ''}"


def _load(name: str, reading: Reading) -> AnyDataset:
    path = Path(name)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        saved = datasets.load_from_disk(name)
        return reading.choose_split(saved, "split") if reading.split and isinstance(saved, dict) else saved
    if name != "-" and (not path.exists() or has_dataset_card(path)):
        return datasets.load_dataset(name, split=reading.split, streaming=reading.streaming)
    if path.is_dir():
        return _load_folder(path, reading)

    suffix = (reading.file_format or format_of(name)).lower()
    if suffix not in FORMATS:
        raise VocabExtenderError(
            f"{name} is of no known format ({suffix}). Pass --format with one of: {', '.join(FORMATS)}."
        )
    if (kind := FORMATS[suffix]) == "workbook":
        return read_workbook(path, reading)
    if kind in ("parquet", "arrow"):
        return _load_arrow(path, kind, reading)
    with open_text(name, reading.encoding) as file:
        lines, ahead = tee(file)
        first = next(filter(str.strip, ahead), "")
        del ahead  # Else it would hold every line.
        if not first:
            raise VocabExtenderError("it is empty. Pass a file with at least one row of text.")
        if kind == "text" and (reading.file_format or not _is_excels_text(first, file.encoding, reading)):
            return _load_text(lines, reading)
        copy = reading.scratch / uuid.uuid4().hex
        with copy.open("w", encoding="utf-8", newline="") as utf8:
            utf8.writelines(lines)
    if kind == "json":
        return read_json(copy, reading, by_line=suffix != "json")
    return read_delimited(copy, reading, "," if suffix == "csv" else "\t")


def _load_folder(folder: Path, reading: Reading) -> AnyDataset:
    splits = files_by_split(folder, reading.file_format)
    is_expression = bool(re.search(r"[\[+]", reading.split or ""))  # Such as train[:100].
    if is_expression or all(FORMATS[format_of(names[0])] in ("parquet", "arrow") for names in splits.values()):
        files = {split: list(map(glob.escape, names)) for split, names in splits.items()}
        return datasets.load_dataset(str(folder), data_files=files, split=reading.split, streaming=reading.streaming)

    def load(names: list[str]) -> AnyDataset:
        if len(names) > 1 and FORMATS.get(reading.file_format or format_of(names[0])) == "text":
            return _load_text(_lines_of_all(names, reading.encoding), reading)  # Much quicker than one by one.
        return load_data(names, replace(reading, split=None))

    if reading.split:
        return load(reading.choose_split(splits, "split"))
    return datasets.DatasetDict({split: load(names) for split, names in splits.items()})


def _lines_of_all(names: list[str], encoding: str) -> Iterator[str]:
    for name in names:
        with _naming_in_errors(name, encoding), open_text(name, encoding) as file:
            yield from file


def _load_text(lines: Iterable[str], reading: Reading) -> AnyDataset:
    texts = islice((line.rstrip("\r\n") for line in lines if line.strip()), reading.max_rows)
    return stored((pa.table({"text": batch}) for batch in in_batches(texts)), reading.scratch)


def _load_arrow(path: Path, kind: str, reading: Reading) -> AnyDataset:
    with path.open("rb") as file:
        is_stream = kind == "arrow" and file.read(6) != b"ARROW1"
    if is_stream:  # As `datasets` saves it.
        return datasets.Dataset.from_file(str(path))
    return stored(pyarrow.dataset.dataset(path, format=kind).to_batches(batch_readahead=1), reading.scratch)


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
def _naming_in_errors(name: str, encoding: str) -> Iterator[None]:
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
        raise VocabExtenderError(message("Cannot read {name}: {cause}", name=name, cause=cause)) from error
