"""A run's hidden folder, the swap of its files into place, and tidying up after a run that was killed.

Files cannot be swapped in one step. So those that every loader reads first, the gates, are replaced by a note that no
loader accepts, and get their new content last. A journal lets this run, or the next, bring the old files back.
"""

import gc
import json
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .._utils.undo import Undo
from ..errors import VocabExtenderError, warn

PREFIX = ".vocab-extender-"
GATES = ["config.json", "adapter_config.json", "tokenizer_config.json"]


@contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    """Windows cannot delete a file that is open or mapped, so the block must hold its data in a function of its own."""
    inside = inside or Path(tempfile.gettempdir())
    tidy(inside)
    folder = inside / f"{PREFIX}{uuid.uuid4().hex}"
    lock = FileLock(f"{folder}.lock")  # The system lets go of it when the process ends, however it ends.
    with Undo() as undo:
        lock.acquire()
        undo.callback(_remove, folder, lock)
        folder.mkdir(mode=0o700)
        try:
            yield folder
        except VocabExtenderError as error:
            _drop_frames(error)
            raise


def tidy(inside: Path) -> None:
    """Take back and remove what killed runs left in this folder."""
    for path in inside.glob(f"{PREFIX}*.lock"):
        with suppress(OSError):  # Its run is still going, or is another user's.
            lock = FileLock(path)
            lock.acquire(blocking=False)
            if _remove(inside / path.stem, lock):
                warn(f"An earlier run was killed while it replaced a model in {inside}. The old files were put back.")


def swap(scratch: Path, place: Path, files: Sequence[Path]) -> None:
    """Move these files from `scratch / "new"` to `place`. Those that are not among the new ones are removed."""
    new, old = scratch / "new", scratch / "old"
    for file in files:
        if (place / file).is_dir():
            raise VocabExtenderError(
                f"Cannot write {place / file}: it is a folder. Move it, or choose another --output."
            )
    gates, others = _gates_and_others(files)
    existing = [file for file in files if (place / file).exists() or (place / file).is_symlink()]
    for gate in set(gates).intersection(existing):
        (old / gate).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(place / gate, old / gate, follow_symlinks=False)
    journal = {"place": str(place.relative_to(scratch.parent)), "files": {str(f): f in existing for f in files}}
    (scratch / "draft").write_text(json.dumps(journal), "utf-8")
    _move(scratch / "draft", scratch / "journal.json")

    _close(gates, scratch, place)
    for file in set(others).intersection(existing):
        _move(place / file, old / file)
    for file in others + gates[::-1]:
        if (new / file).exists():
            _move(new / file, place / file)
        else:
            (place / file).unlink(missing_ok=True)
    _remove_empty_folders(place, files)


def _take_back(scratch: Path) -> bool:
    """Undo a swap that is half done, if there is one. This too can be cut short, and run again."""
    if not (scratch / "journal.json").exists():
        return False
    journal = json.loads((scratch / "journal.json").read_bytes())
    place, old = scratch.parent / journal["place"], scratch / "old"
    existed = {Path(name): was_there for name, was_there in journal["files"].items()}
    gates, others = _gates_and_others(list(existed))
    if not any((place / gate).is_file() and (place / gate).read_bytes() == _note(scratch) for gate in gates):
        return False
    _close(gates, scratch, place)
    for file in others + gates[::-1]:
        if not existed[file]:
            (place / file).unlink(missing_ok=True)
        elif file in gates:  # The backup stays, since another try would close this gate again.
            shutil.copy2(old / file, copy := scratch / uuid.uuid4().hex, follow_symlinks=False)
            _move(copy, place / file)
        elif (old / file).exists() or (old / file).is_symlink():
            _move(old / file, place / file)
    _remove_empty_folders(place, list(existed))
    return True


def _gates_and_others(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The gates come in the order in which to close them."""
    gates = [file for name in GATES for file in files if file.name == name]
    return sorted(gates, key=lambda gate: len(gate.parts)), [file for file in files if file.name not in GATES]


def _close(gates: Sequence[Path], scratch: Path, place: Path) -> None:
    for gate in gates:
        (scratch / "draft").write_bytes(_note(scratch))
        _move(scratch / "draft", place / gate)


def _note(scratch: Path) -> bytes:
    return (
        f"vocab-extender did not finish writing this folder. Run it again: {scratch.name} has the old files.".encode()
    )


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _remove_empty_folders(place: Path, files: Sequence[Path]) -> None:
    for folder in sorted({folder for file in files for folder in file.parents if folder.parts}, reverse=True):
        with suppress(OSError):  # It still holds something.
            (place / folder).rmdir()


def _remove(folder: Path, lock: FileLock) -> bool:
    """Returns whether a swap had to be taken back first. If that fails, the folder stays, with the old files."""
    was_half_done = _take_back(folder)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        gc.collect()
        shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)
    return was_half_done


def _drop_frames(error: BaseException | None) -> None:
    """A traceback keeps the data of every call alive, and the command prints only the message."""
    while error:
        entry = error.__traceback__
        while entry:
            entry.tb_next, entry = None, entry.tb_next
        error.__traceback__, error = None, error.__context__
