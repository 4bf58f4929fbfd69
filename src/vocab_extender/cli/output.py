"""Writing without harm: never over an input or a file of someone else's, and all the files or none."""

import filecmp
import gc
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import VocabExtenderError, warn
from ..plan import FORMAT
from ..undo import Undo, all_or_nothing

# The files that a loader reads, and our reports on them. Any that the new model lacks would be mixed into it.
WEIGHT_FILES = [
    f"{stem}{part}.{suffix}{index}"
    for stem, suffix in [
        ("model", "safetensors"),
        ("pytorch_model", "bin"),
        ("tf_model", "h5"),
        ("flax_model", "msgpack"),
    ]
    for part, index in [("", ""), ("", ".index.json"), ("-[0-9]*-of-*[0-9]", "")]
]
MODEL_FILES = [
    *WEIGHT_FILES,
    *["config.json", "generation_config.json", "*processor_config.json"],
    *["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"],
    *["modules.json", "sentence_*_config.json", "config_sentence_transformers.json"],
]
CONVERTED_FILES = ["*.onnx", "onnx/*.onnx", "openvino/*.xml", "*.gguf", "*.ot", "*.tflite", "coreml/*"]
TOKENIZER_FILES = [
    *["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"],
    *["vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "tekken.json", "source.spm", "target.spm"],
    *["tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "spm.model", "sentencepiece*.model"],
    *["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"],
    *["vocab_report.json", "vocab_report.html"],
]


def check_not_input(path: Path, inputs: Sequence[Path]) -> None:
    for source in inputs:
        if path.is_file() and source.exists() and (path.samefile(source) or source.resolve() in path.resolve().parents):
            raise VocabExtenderError(f"{path} is an input, and would be overwritten. Choose another path to write.")


def check_replaceable(path: Path, inputs: Sequence[Path], kind: str) -> None:
    """A "report" or a "plan" may replace an earlier one of its own kind, and nothing else."""
    check_not_input(path, inputs)
    if path.is_dir() or (path.is_file() and path.stat().st_size and kind_of(path) != kind):
        raise VocabExtenderError(f"{path} exists already, and is no {kind}. Choose another path to write.")


def kind_of(path: Path) -> str | None:
    """Whether the file is a "report" or a "plan" of ours, if either."""
    with path.open("rb") as file:
        start = file.read(1000)
    if start.lstrip().startswith(b"<!doctype html>") and b"<title>vocab-extender" in start:
        return "report"
    with suppress(ValueError, TypeError, KeyError, AttributeError):  # Someone else's file can hold anything.
        saved = json.loads(path.read_bytes()) if b'"format_version"' in start else {}
        if saved.get("format") == FORMAT:
            return "plan"
        reports = [saved] if "format_version" in saved else saved.values()  # A comparison has one for each tokenizer.
        if reports and all(
            "row_coverage" in report["metrics"] and "num_rows_with_loss" in report for report in reports
        ):
            return "report"
    return None


def check_apart(plan: Path, output: Path) -> None:
    """A plan may lie in the new folder, under a name that no model uses."""
    path, folder = (Path(str(part.resolve()).lower()) for part in (plan, output))  # Many file systems ignore case.
    if folder.is_relative_to(path) or (
        path.is_relative_to(folder) and any(map(path.match, MODEL_FILES + TOKENIZER_FILES))
    ):
        raise VocabExtenderError(f"--save-plan {plan} would replace what --output writes. Choose another path for it.")


def module_folders(folder: Path) -> list[Path]:
    """The subfolders that belong to a sentence-transformers model."""
    if not (modules := folder / "modules.json").is_file():
        return []
    with suppress(ValueError, TypeError, KeyError):
        paths = [Path(module["path"]) for module in json.loads(modules.read_bytes())]
        return [path for path in paths if path.parts and not path.is_absolute() and ".." not in path.parts]
    return []


@contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    """Windows cannot delete a file that is open or mapped, so the block must hold its data in a function of its own."""
    folder = Path(tempfile.mkdtemp(prefix=".vocab-extender-", dir=inside))
    try:
        yield folder
    except VocabExtenderError as error:
        _drop_frames(error)
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            gc.collect()
            shutil.rmtree(folder, ignore_errors=True)


def _drop_frames(error: BaseException | None) -> None:
    """A traceback keeps the data of every call alive, and the command prints only the message."""
    while error:
        entry = error.__traceback__
        while entry:
            entry.tb_next, entry = None, entry.tb_next
        error.__traceback__, error = None, error.__context__


@contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each writer has errors of its own, as for a full disk.
        reason = str(error.__cause__ or error) or repr(error)
        raise VocabExtenderError(f"Cannot write {what}: {reason}. Make room, or choose another --output.") from error


@contextmanager
def new_folder(target: Path, overwrite: bool, inputs: Sequence[Path]) -> Iterator[Path]:
    """An empty folder whose files go to `target` if the block succeeds."""
    place = target.resolve()
    if place.is_file() or (place.is_dir() and any(place.iterdir()) and not overwrite):
        raise VocabExtenderError(f"{target} exists already. Choose another --output, or pass --overwrite for a folder.")
    at_start = _stamps(place)
    is_model = bool(_matching(place, [*WEIGHT_FILES, "tokenizer_config.json", "adapter_config.json"]))
    not_a_model = VocabExtenderError(
        f"--overwrite replaces only a saved model or tokenizer, and {target} is none. Choose another --output."
    )
    if at_start and not is_model and Path.cwd().is_relative_to(place):
        raise not_a_model
    with ExitStack() as stack:
        try:
            # On the same file system, so that renaming puts the files in place.
            nearby = next(parent for parent in ([place] if at_start else place.parents) if parent.exists())
            staging = stack.enter_context(scratch_folder(nearby))
        except OSError as error:
            raise VocabExtenderError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from error
        new, old = staging / "new", staging / "old"
        new.mkdir()
        yield new
        if is_model:  # Windows cannot replace the files that a model is still mapped from.
            gc.collect()
        files = [path.relative_to(new) for path in sorted(new.rglob("*")) if path.is_file()]
        stale = sorted(_loaded_files(place, with_model=(new / "config.json").exists()) - set(files))
        tops, now = {file.parts[0] for file in files + stale}, _stamps(place)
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
        for file in files + stale:
            check_not_input(place / file, inputs)
        if "config.json" in now.keys() - tops:
            warn(
                f"The model in {target} was left as it is, and lacks rows for any new tokens. Pass --model to grow it."
            )
        if Path("tokenizer.json") in files:
            _warn_of_converted(target)
        with all_or_nothing() as undo:
            for file in stale + files:
                _put(new / file, place / file, old / file, undo)
        for folder in {file.parent for file in stale if file.parent.parts}:
            with suppress(OSError):  # It still holds something.
                (place / folder).rmdir()


def _warn_of_converted(folder: Path) -> None:
    if found := sorted(str(path.relative_to(folder)) for name in CONVERTED_FILES for path in folder.glob(name)):
        warn(f"{', '.join(found)} in {folder} stayed, and no longer fit the tokenizer. Convert the model again.")


def _matching(folder: Path, patterns: Sequence[str]) -> set[Path]:
    return {path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()}


def _loaded_files(folder: Path, *, with_model: bool) -> set[Path]:
    if not with_model:
        return _matching(folder, TOKENIZER_FILES)
    parts = [Path(), *module_folders(folder)]
    return {part / file for part in parts for file in _matching(folder / part, TOKENIZER_FILES + MODEL_FILES)}


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return {
        p.name: (p.lstat().st_ino, p.lstat().st_mtime_ns) for p in entries if not p.name.startswith(".vocab-extender-")
    }


def _put(source: Path, target: Path, backup: Path, undo: Undo) -> None:
    """Move `target` away, and `source` into its place if there is one."""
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
