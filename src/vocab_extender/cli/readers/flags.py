"""The flags that say how to read DATA."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Option

from ...errors import VocabExtenderError

Part = TypeVar("Part")
FileFormat = Annotated[str | None, Option("--format", help="txt, csv, jsonl and so on, if that is in doubt.")]


@dataclass(frozen=True)
class Reading:
    scratch: Path
    columns: Sequence[str] | None
    max_rows: int | None
    split: Annotated[str | None, Option(help="The split of a dataset, or the sheet of a workbook.")] = None
    streaming: Annotated[bool, Option("--streaming", help="Read a Hub dataset without downloading it.")] = False
    file_format: FileFormat = None
    encoding: Annotated[str, Option(help="The encoding of text, CSV and JSON files.")] = "utf-8"
    delimiter: Annotated[str | None, Option(help="The CSV separator, if not that of the header line.")] = None
    header: Annotated[bool | None, Option(help="Whether a table's first line names its columns.")] = None
    quotes: Annotated[bool | None, Option(help="Whether quotes enclose a table's cells, or are text.")] = None
    matters: Callable[[list[str]], bool] = bool
    """Whether it could change the result to take these texts for data, or not to. By default any text could."""

    def names_text(self, names: Iterable[str]) -> bool:
        """Whether one of these is the name of a text column, going by --column or else by the usual names."""
        wanted = {name.strip().lower() for name in self.columns or ("text", "sentence", "prompt")}
        return any(name.strip().lower() in wanted for name in names)

    def choose_split(self, parts: Mapping[str, Part], kind: str) -> Part:
        name = self.split or (next(iter(parts)) if len(parts) == 1 else "")
        if name not in parts:
            raise VocabExtenderError(f"it has the {kind}s {list(parts)}. Choose one of them with --split.")
        return parts[name]
