"""The flags that say how to read DATA."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ..errors import VocabExtenderError

Part = TypeVar("Part")


@dataclass(frozen=True)
class Reading:
    scratch: Path
    columns: Sequence[str] | None
    split: str | None
    streaming: bool
    file_format: str | None
    encoding: str
    delimiter: str | None
    header: bool | None
    quotes: bool | None
    max_rows: int | None

    def names_text(self, names: Iterable[str]) -> bool:
        """Whether one of these is the name of a text column, going by --column or else by the usual names."""
        wanted = {name.strip().lower() for name in self.columns or ("text", "sentence", "prompt")}
        return any(name.strip().lower() in wanted for name in names)

    def choose_split(self, parts: Mapping[str, Part], kind: str) -> Part:
        if self.split is not None and self.split in parts:
            return parts[self.split]
        if len(parts) == 1:
            return next(iter(parts.values()))
        raise VocabExtenderError(f"it has the {kind}s {list(parts)}. Choose one with --split.")
