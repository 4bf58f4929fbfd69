"""Sharing the work between processes, so that one's failure stops them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from ..errors import VocabExtenderError

Value = TypeVar("Value")


class _KnownToAll(VocabExtenderError):
    """Every rank raises this at the same point, so none needs to be told."""


@dataclass(frozen=True)
class Ranks:
    """All talk between ranks is one kind of gather. So a rank that fails can say so at whichever one comes next."""

    rank: int
    size: int

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        from accelerate.utils import gather_object  # It imports torch, which an audit does not need.

        values = gather_object([value])
        for rank, item in enumerate(values):
            if isinstance(item, _KnownToAll):
                raise _KnownToAll(f"Process {rank} failed: {item}")
        return values

    def barrier(self) -> None:
        """Wait for the others, and raise if one of them has failed."""
        self.gather(None)

    def on_first(self, work: Callable[[Callable[[], object]], Value]) -> Value:
        """The result of long work that only rank 0 does. It calls its argument often, so that no rank times out."""
        if self.rank == 0:
            return self.gather([work(lambda: self.gather([]))])[0][0]
        while not (done := self.gather(list[Value]())[0]):
            pass
        return done[0]

    def require_same(self, value: object, problem: str) -> None:
        if any(other != value for other in self.gather(value)):
            raise _KnownToAll(problem)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.barrier()
        except _KnownToAll:
            raise
        except Exception as error:
            with suppress(_KnownToAll):
                self.gather(_KnownToAll(str(error) if isinstance(error, VocabExtenderError) else repr(error)))
            raise


ONE_PROCESS = Ranks(0, 1)
