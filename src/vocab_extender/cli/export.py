"""The `export` command's files."""

from pathlib import Path
from typing import Any

from ..errors import VocabExtenderError
from ..export import gguf
from ..export.llama_cpp_version import check_release
from ..export.merged import base_model_name, merged_model
from ..tokenizer.saved_files import save_tokenizer
from ..tokenizer.view import TokenizerView
from .models import copy_companions, load_tokenizer
from .output import check_not_input, new_folder, scratch_folder, writing


def export_merged(
    folder: Path, output: Path, base: str | None, dtype: str | None, multiple: int | None, overwrite: bool
) -> None:
    if base_model_name(folder) is None:
        raise VocabExtenderError(f"{folder} holds no adapter, so there is nothing to merge. Serve it as it is.")
    if output.resolve() == folder.resolve():
        raise VocabExtenderError(f"{output} is the adapter itself, which would be lost. Choose another --output.")
    if base_model_name(output) is not None or output.resolve() == Path(base or str(base_model_name(folder))).resolve():
        raise VocabExtenderError(
            f"{output} holds an adapter or its base, which would be lost. Choose another --output."
        )
    with new_folder(output, overwrite, [folder]) as staged:
        _save_merged(folder, base, load_tokenizer(str(folder)), dtype, staged, multiple)


def export_gguf(
    folder: Path, output: Path, base: str | None, converter: Path | None, dtype: str | None, overwrite: bool
) -> str:
    """Returns what was checked."""
    if converter is None or not converter.is_file():
        raise VocabExtenderError(
            f"There is no converter{f' {converter}' if converter else ''}. Pass --converter with the path of "
            "convert_hf_to_gguf.py in a copy of llama.cpp."
        )
    if not (folder / "config.json").exists() and base_model_name(folder) is None:
        raise VocabExtenderError(f"{folder} holds no model or adapter. Name the folder that training saved.")
    if base and base_model_name(folder) is None:
        raise VocabExtenderError(f"{folder} holds no adapter, so there is nothing to merge. Leave out --base.")
    check_not_input(output, [converter])
    if output.exists() and not (overwrite and output.is_file() and output.suffix == ".gguf"):
        raise VocabExtenderError(
            f"{output} exists already. Choose another --output, or pass --overwrite for a .gguf file."
        )
    view = TokenizerView(load_tokenizer(str(folder)))
    gguf.check_expressible(view)
    nearby = next(parent for parent in output.resolve().parents if parent.exists())
    with scratch_folder(nearby) as scratch:
        model = folder
        if base_model_name(folder) is not None:
            (model := scratch / folder.resolve().name).mkdir()
            _save_merged(folder, base, view.wrapper, dtype, model)
        stop = gguf.stop_of(model, view)
        file = gguf.convert(model, view, stop, converter, dtype, scratch)
        needs = check_release(file, view)
        checked = gguf.check_file(file, view, stop) + needs
        if output.exists() and not overwrite:
            raise VocabExtenderError(f"Something else wrote to {output} during the run. Choose another --output.")
        output.parent.mkdir(parents=True, exist_ok=True)
        file.replace(output)
    return checked


def _save_merged(
    folder: Path, base: str | None, tokenizer: Any, dtype: str | None, target: Path, multiple: int | None = None
) -> None:
    base = base or str(base_model_name(folder))
    merged = merged_model(folder, base, tokenizer, dtype or "float32", multiple)
    with writing("the merged model"):
        merged.save(target, dtype=dtype, trained=True)
        save_tokenizer(tokenizer, target)
        has_modules = (folder / "modules.json").is_file()  # sentence-transformers trains those beside the adapter.
        copy_companions(str(folder), target, of_model=has_modules)
        copy_companions(base, target, of_model=not has_modules)
