"""Writing without harm: never over an input or a file of someone else's, and all the files or none."""

import filecmp
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import VocabExtenderError, warn
from ..undo import Undo, all_or_nothing

WEIGHTS = "model.safetensors"


def check_not_input(path: Path, inputs: Sequence[Path]) -> None:
    for source in inputs:
        if path.is_file() and source.exists() and (path.samefile(source) or source.resolve() in path.resolve().parents):
            raise VocabExtenderError(f"{path} is an input, and would be overwritten. Choose another path to write.")


def check_replaceable(path: Path, inputs: Sequence[Path]) -> None:
    """A report or a plan may replace an earlier one, and nothing else."""
    check_not_input(path, inputs)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(1000)
        if start and b'"format_version"' not in start and b"<title>vocab-extender" not in start:
            raise VocabExtenderError(f"{path} exists already, and is no report or plan. Choose another path to write.")


@contextmanager
def new_folder(target: Path | None, overwrite: bool, inputs: Sequence[Path]) -> Iterator[Path | None]:
    """An empty folder whose files go to `target` if the block succeeds. With no target, there is none."""
    if target is None:
        yield None
        return
    place = target.resolve()
    if place.is_file() or (place.is_dir() and any(place.iterdir()) and not overwrite):
        raise VocabExtenderError(f"{target} exists already. Choose another --output, or pass --overwrite for a folder.")
    at_start, is_model = _stamps(place), (place / "tokenizer_config.json").exists()
    not_a_model = VocabExtenderError(
        f"--overwrite replaces only a saved model or tokenizer, and {target} is none. Choose another --output."
    )
    if at_start and not is_model and Path.cwd().is_relative_to(place):
        raise not_a_model
    try:
        # On the same file system, so that renaming puts the files in place.
        nearby = next(parent for parent in ([place] if at_start else place.parents) if parent.exists())
        staging = tempfile.TemporaryDirectory(prefix=".vocab-extender-", dir=nearby)
    except OSError as error:
        raise VocabExtenderError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from error
    with staging as name:
        new, old = Path(name, "new"), Path(name, "old")
        new.mkdir()
        yield new
        files = [path.relative_to(new) for path in sorted(new.rglob("*")) if path.is_file()]
        tops, now = {file.parts[0] for file in files}, _stamps(place)
        if any(now[top] != at_start.get(top) for top in now if top in tops or not overwrite):
            raise VocabExtenderError(
                f"Something else wrote to {target} during the run, so it was left as it is. Choose another --output."
            )
        if not now:
            place.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # The folder may exist, as a mount point for one.
                if not place.exists():
                    new.rename(place)
                    return
        if not is_model and tops & now.keys():
            raise not_a_model
        files = [f for f in files if not ((place / f).is_file() and filecmp.cmp(new / f, place / f, shallow=False))]
        for file in files:
            check_not_input(place / file, inputs)
        _check_weights(target, tops, set(now))
        with all_or_nothing() as undo:
            for file in files:
                _put(new / file, place / file, old / file, undo)


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return {
        p.name: (p.lstat().st_ino, p.lstat().st_mtime_ns) for p in entries if not p.name.startswith(".vocab-extender-")
    }


def _check_weights(target: Path, ours: set[str], theirs: set[str]) -> None:
    if WEIGHTS in theirs - ours and f"{WEIGHTS}.index.json" in ours:
        raise VocabExtenderError(
            f"{target / WEIGHTS} would be loaded in place of the new weights. Move it away, or choose another --output."
        )
    if "config.json" in theirs - ours:
        warn(f"The model in {target} was left as it is, and lacks rows for any new tokens. Pass --model to grow it.")


def _put(source: Path, target: Path, backup: Path, undo: Undo) -> None:
    if target.is_dir():
        raise VocabExtenderError(f"Cannot write {target}: it is a folder. Move it away, or choose another --output.")
    for folder in reversed([parent for parent in target.parents if not parent.exists()]):
        folder.mkdir()
        undo.callback(folder.rmdir)
    backup.parent.mkdir(parents=True, exist_ok=True)
    for was, now in (target, backup), (source, target):
        if was.exists() or was.is_symlink():
            undo.callback(_move_back, now, was)
            was.rename(now)


def _move_back(now: Path, was: Path) -> None:
    with suppress(FileNotFoundError):  # A signal can come before the move itself.
        now.rename(was)
