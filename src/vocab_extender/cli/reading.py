"""The flags that say how to read DATA."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Option

from ..errors import VocabExtenderError, warn

Part = TypeVar("Part")


@dataclass(frozen=True)
class Reading:
    scratch: Path
    columns: Sequence[str] | None
    max_rows: int | None
    split: Annotated[str | None, Option(help="The split of a dataset, or the sheet of a workbook.")] = None
    streaming: Annotated[bool, Option("--streaming", help="Read a Hub dataset without downloading it.")] = False
    file_format: Annotated[str | None, Option("--format", help="txt, csv, jsonl and so on, if no suffix says.")] = None
    encoding: Annotated[str, Option(help="The encoding of text, CSV and JSON files.")] = "utf-8"
    delimiter: Annotated[str | None, Option(help="The CSV separator, if not that of the header line.")] = None
    header: Annotated[bool | None, Option(help="Whether a table's first line names its columns.")] = None
    quotes: Annotated[bool | None, Option(help="Whether quotes enclose a table's cells, or are text.")] = None

    def names_text(self, names: Iterable[str]) -> bool:
        """Whether one of these is the name of a text column, going by --column or else by the usual names."""
        wanted = {name.strip().lower() for name in self.columns or ("text", "sentence", "prompt")}
        return any(name.strip().lower() in wanted for name in names)

    def choose_split(self, parts: Mapping[str, Part], kind: str) -> Part:
        if self.split is not None and self.split in parts:
            return parts[self.split]
        if len(parts) == 1:
            if self.split is not None:
                warn(f"--split {self.split} names no {kind} of a file, so its only one was read: {[*parts]!r:.60}.")
            return next(iter(parts.values()))
        raise VocabExtenderError(f"it has the {kind}s {list(parts)}. Choose one with --split.")
