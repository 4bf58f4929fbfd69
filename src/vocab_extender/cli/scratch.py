"""A run's scratch folder, the swap of its files into place, and cleaning up after a run that was killed.

Several files cannot be replaced atomically. So the configs, which every loader reads first, are replaced by a
placeholder that no loader accepts, and get their new content last. With a journal, this run or the next can roll back.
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
CONFIGS = ["config.json", "adapter_config.json", "tokenizer_config.json"]


@contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    """Windows cannot delete a file that is open or mapped, so the block must hold its data in a function of its own."""
    inside = inside or Path(tempfile.gettempdir())
    clean_up_killed_runs(inside)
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


def clean_up_killed_runs(inside: Path) -> None:
    """Roll back and remove what killed runs left in this folder."""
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
    configs, others = _configs_and_others(files)
    existing = [file for file in files if (place / file).exists() or (place / file).is_symlink()]
    for config in set(configs).intersection(existing):
        (old / config).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(place / config, old / config, follow_symlinks=False)
    journal = {"place": str(place.relative_to(scratch.parent)), "files": {str(f): f in existing for f in files}}
    (scratch / "draft").write_text(json.dumps(journal), "utf-8")
    _move(scratch / "draft", scratch / "journal.json")

    _write_placeholders(configs, scratch, place)
    for file in set(others).intersection(existing):
        _move(place / file, old / file)
    for file in others + configs[::-1]:
        if (new / file).exists():
            _move(new / file, place / file)
        else:
            (place / file).unlink(missing_ok=True)
    _remove_empty_folders(place, files)


def _roll_back(scratch: Path) -> bool:
    """Undo a swap that is half done, if there is one. This too can be cut short, and run again."""
    if not (scratch / "journal.json").exists():
        return False
    journal = json.loads((scratch / "journal.json").read_bytes())
    place, old = scratch.parent / journal["place"], scratch / "old"
    existed = {Path(name): was_there for name, was_there in journal["files"].items()}
    configs, others = _configs_and_others(list(existed))
    paths = [place / config for config in configs]
    if not any(path.is_file() and path.read_bytes() == _placeholder(scratch) for path in paths):
        return False
    _write_placeholders(configs, scratch, place)
    for file in others + configs[::-1]:
        if not existed[file]:
            (place / file).unlink(missing_ok=True)
        elif file in configs:  # The backup stays, since another try would write the placeholder again.
            shutil.copy2(old / file, copy := scratch / uuid.uuid4().hex, follow_symlinks=False)
            _move(copy, place / file)
        elif (old / file).exists() or (old / file).is_symlink():
            _move(old / file, place / file)
    _remove_empty_folders(place, list(existed))
    return True


def _configs_and_others(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The configs come in the order in which they get their placeholders."""
    configs = [file for name in CONFIGS for file in files if file.name == name]
    return sorted(configs, key=lambda config: len(config.parts)), [file for file in files if file.name not in CONFIGS]


def _write_placeholders(configs: Sequence[Path], scratch: Path, place: Path) -> None:
    for config in configs:
        (scratch / "draft").write_bytes(_placeholder(scratch))
        _move(scratch / "draft", place / config)


def _placeholder(scratch: Path) -> bytes:
    text = f"vocab-extender did not finish writing this folder. Run it again: {scratch.name} has the old files."
    return text.encode()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _remove_empty_folders(place: Path, files: Sequence[Path]) -> None:
    for folder in sorted({folder for file in files for folder in file.parents if folder.parts}, reverse=True):
        with suppress(OSError):  # It still holds something.
            (place / folder).rmdir()


def _remove(folder: Path, lock: FileLock) -> bool:
    """Returns whether a swap had to be rolled back first. If that fails, the folder stays, with the old files."""
    was_half_done = _roll_back(folder)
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
            following = entry.tb_next
            entry.tb_next = None
            entry = following
        error.__traceback__ = None
        error = error.__context__
