"""Writing without harm: never over an input or a file of someone else's, and all the files or none."""

import filecmp
import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import VocabExtenderError, warn
from ..planning.plan import FORMAT
from .scratch import CONFIGS, PREFIX, clean_up_killed_runs, scratch_folder, swap

# The files that a loader reads, and our reports on them. Any that the new model lacks would be mixed into it.
_WEIGHT_NAMES = {"model": "safetensors", "pytorch_model": "bin", "tf_model": "h5", "flax_model": "msgpack"}
WEIGHT_FILES = [
    pattern
    for stem, suffix in _WEIGHT_NAMES.items()
    for pattern in (f"{stem}.{suffix}", f"{stem}.{suffix}.index.json", f"{stem}-[0-9]*-of-*[0-9].{suffix}")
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
    if path.is_dir() or (path.is_file() and path.stat().st_size and saved_file_kind(path) != kind):
        raise VocabExtenderError(f"{path} exists already, and is no {kind}. Choose another path to write.")


def saved_file_kind(path: Path) -> str | None:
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
        if reports and all("row_coverage" in item["metrics"] and "num_rows_with_loss" in item for item in reports):
            return "report"
    return None


def check_plan_path(plan: Path, output: Path) -> None:
    """A plan may lie in the new folder, under a name that no model uses."""
    path, folder = (Path(str(part.resolve()).lower()) for part in (plan, output))  # Many file systems ignore case.
    is_model_file = path.is_relative_to(folder) and any(map(path.match, MODEL_FILES + TOKENIZER_FILES))
    if is_model_file or folder.is_relative_to(path):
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
    for folder in place.parent, place:
        clean_up_killed_runs(folder)
    at_start = _stamps(place)
    if place.is_file() or (at_start and not overwrite):
        raise VocabExtenderError(f"{target} exists already. Choose another --output, or pass --overwrite for a folder.")
    is_model = bool(_matching(place, [*WEIGHT_FILES, "tokenizer_config.json", "adapter_config.json"]))
    not_a_model = VocabExtenderError(
        f"--overwrite replaces only a saved model or tokenizer, and {target} is none. Choose another --output."
    )
    if at_start and not is_model and Path.cwd().is_relative_to(place):
        raise not_a_model
    with ExitStack() as stack:
        try:
            # On the same file system, so that renaming puts the files in place.
            nearby = next(parent for parent in (place, *place.parents) if parent.exists())
            staging = stack.enter_context(scratch_folder(nearby))
        except OSError as error:
            raise VocabExtenderError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from error
        new = staging / "new"
        new.mkdir()
        yield new
        if is_model:  # Windows cannot replace the files that a model is still mapped from.
            gc.collect()
        files = [path.relative_to(new) for path in sorted(new.rglob("*")) if path.is_file()]
        stale = sorted(_loaded_files(place, with_model=(new / "config.json").exists()) - set(files))
        top_level, now = {file.parts[0] for file in files + stale}, _stamps(place)
        if any(now[name] != at_start.get(name) for name in now if name in top_level or not overwrite):
            raise VocabExtenderError(
                f"Something else wrote to {target} during the run, so it was left as it is. Choose another --output."
            )
        if not now:
            place.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # The folder may exist, as a mount point for one.
                if not place.exists():
                    new.rename(place)
                    return
        if not is_model and top_level & now.keys():
            raise not_a_model
        files = [file for file in files if file.name in CONFIGS or not _is_same(new / file, place / file)]
        for file in files + stale:
            check_not_input(place / file, inputs)
        if "config.json" in now.keys() - top_level:
            warn(
                f"The model in {target} was left as it is, and lacks rows for any new tokens. Pass --model to grow it."
            )
        if Path("tokenizer.json") in files:
            _warn_of_converted(target)
        swap(staging, place, stale + files)


def _is_same(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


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
    """The inode and the modification time of each entry, which show whether another process wrote to it."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return {p.name: (p.lstat().st_ino, p.lstat().st_mtime_ns) for p in entries if not p.name.startswith(PREFIX)}
