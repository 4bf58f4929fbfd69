"""Sharing a job between processes, so that one's failure stops them all."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from .errors import VocabExtenderError

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class _Failure:
    message: str


@dataclass
class Ranks:
    """All talk between ranks is one kind of gather. So a rank that fails can say so at whichever one comes next."""

    rank: int = 0
    size: int = 1
    _all_know: bool = False

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        from accelerate.utils import gather_object  # It imports torch, which an audit does not need.

        values = gather_object([value])
        for rank, item in enumerate(values):
            if isinstance(item, _Failure):
                self._all_know = True
                raise VocabExtenderError(f"Process {rank} failed: {item.message}")
        return values

    def require_same(self, value: object, problem: str) -> None:
        if any(other != value for other in self.gather(value)):
            self._all_know = True
            raise VocabExtenderError(problem)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.gather(None)
        except Exception as error:
            if not self._all_know:
                with suppress(VocabExtenderError):
                    self.gather(_Failure(str(error) if isinstance(error, VocabExtenderError) else repr(error)))
            raise
