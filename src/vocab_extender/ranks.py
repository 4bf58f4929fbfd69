"""Sharing the callback's work between processes, so that one's failure stops them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from accelerate.utils import gather_object

from .auditing.scan import Team
from .errors import VocabExtenderError


@dataclass(frozen=True, slots=True)
class _Failure:
    message: str


class Ranks(Team):
    """All talk between ranks is one kind of gather. So a rank that fails can say so at whichever one comes next."""

    def __init__(self, accelerator: Any) -> None:
        self.rank, self.size = accelerator.process_index, accelerator.num_processes
        self._all_know = False

    def gather(self, value: Any) -> list[Any]:
        values = gather_object([value]) if self.size > 1 else [value]
        for rank, item in enumerate(values):
            if isinstance(item, _Failure):
                self._all_know = True
                raise VocabExtenderError(f"Process {rank} failed: {item.message}")
        return values

    def require_same(self, value: Any, problem: str) -> None:
        if any(other != value for other in self.gather(value)):
            self._all_know = True
            raise VocabExtenderError(problem)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.gather(None)
        except Exception as error:
            if self.size > 1 and not self._all_know:
                gather_object([_Failure(str(error) if isinstance(error, VocabExtenderError) else repr(error))])
            raise
