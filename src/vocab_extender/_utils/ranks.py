"""Sharing the work between processes, so that one's failure stops them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from ..errors import VocabExtenderError

Value = TypeVar("Value")


class _SharedError(VocabExtenderError):
    """Every rank raises this at the same point, so none needs to be told."""


@dataclass(frozen=True)
class Ranks:
    """The ranks communicate only through `gather`. So a rank that fails can report it in the next one."""

    rank: int
    size: int

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        from accelerate.utils import gather_object  # It imports torch, which an audit does not need.

        values = gather_object([value])
        for rank, item in enumerate(values):
            if isinstance(item, _SharedError):
                raise _SharedError(f"Process {rank} failed: {item}")
        return values

    def barrier(self) -> None:
        """Wait for the others, and raise if one of them has failed."""
        self.gather(None)

    def on_first(self, work: Callable[[Callable[[], object]], Value]) -> Value:
        """The result of long work that only rank 0 does. It calls its argument often, so that no rank times out."""
        # Rank 0 sends an empty list while it works, and then a list that holds the result.
        if self.rank == 0:
            result = work(lambda: self.gather([]))
            return self.gather([result])[0][0]
        while not (done := self.gather(list[Value]())[0]):
            pass
        return done[0]

    def require_same(self, value: object, problem: str) -> None:
        if any(other != value for other in self.gather(value)):
            raise _SharedError(problem)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all."""
        try:
            yield
            self.barrier()
        except _SharedError:
            raise
        except Exception as error:
            with suppress(_SharedError):
                self.gather(_SharedError(str(error) if isinstance(error, VocabExtenderError) else repr(error)))
            raise


ONE_PROCESS = Ranks(0, 1)
