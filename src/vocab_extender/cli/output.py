"""Writing a folder whole, or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import VocabExtenderError


@contextmanager
def new_folder(target: Path | None, overwrite: bool) -> Iterator[Path | None]:
    """An empty folder that becomes `target` if the block succeeds. With no target, there is none."""
    if target is None:
        yield None
        return
    place = target.resolve()
    if place.exists() and (not place.is_dir() or any(place.iterdir())):
        if not overwrite:
            raise VocabExtenderError(f"{target} exists already. Choose another --output, or pass --overwrite.")
        if not (place / "tokenizer_config.json").exists() or Path.cwd().is_relative_to(place):
            raise VocabExtenderError(
                f"--overwrite replaces only a saved model or tokenizer, from outside it, and not {target}. Choose "
                "another --output."
            )
    try:
        # On the same file system, so that one rename puts it in place.
        nearby = next(parent for parent in place.parents if parent.exists())
        staging = tempfile.TemporaryDirectory(prefix=f".{place.name}-", dir=nearby)
    except OSError as error:
        raise VocabExtenderError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from error
    with staging as name:
        new, old = Path(name, "new"), Path(name, "old")
        new.mkdir()
        yield new
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.exists():
            place.rename(old)
        try:
            new.rename(place)
        except BaseException:
            if old.exists():
                old.rename(place)
            raise
