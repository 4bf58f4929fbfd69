"""Changes that can be taken back. Each undo step is noted before its change, so Ctrl-C cannot lose it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class Undo(ExitStack):
    """Takes its changes back when its block ends."""

    def __exit__(self, *error: Any) -> bool | None:
        if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
            return super().__exit__(*error)
        held: list[int] = []  # Ctrl-C waits, so that the changes are never left half undone.
        handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
        try:
            return super().__exit__(*error)
        finally:
            signal.signal(signal.SIGINT, handler)
            if held:
                signal.raise_signal(signal.SIGINT)

    def set(self, owner: object, name: str, value: object) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def remember(self, *owners: object) -> None:
        """Note the attributes of objects that other code will change, and the entries of those that are dicts."""
        for attributes in (owner if isinstance(owner, dict) else vars(owner) for owner in owners):
            for entries in attributes, *(value for value in attributes.values() if isinstance(value, dict)):
                self.callback(_refill, entries, entries.copy())


@contextmanager
def all_or_nothing() -> Iterator[Undo]:
    """An `Undo` whose changes stay, unless the block raises."""
    with Undo() as undo:
        yield undo
        undo.pop_all()


def _refill(entries: dict, saved: dict) -> None:
    entries.clear()
    entries.update(saved)
