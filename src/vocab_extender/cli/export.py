"""The `export` command's files."""

from pathlib import Path
from typing import Any

from ..errors import VocabExtenderError
from ..export import gguf
from ..export.merged import Merge, base_model_name, merged_model
from ..tokenizer.saved_files import save_tokenizer
from ..tokenizer.view import TokenizerView
from .models import copy_companions, load_tokenizer
from .output import check_not_input, new_folder, scratch_folder, writing


def export_merged(
    folder: Path, output: Path, base: str | None, dtype: str | None, multiple: int | None, overwrite: bool
) -> None:
    if (own_base := base_model_name(folder)) is None:
        raise VocabExtenderError(f"{folder} holds no adapter, so there is nothing to merge. Serve it as it is.")
    if output.resolve() == folder.resolve():
        raise VocabExtenderError(f"{output} is the adapter itself, which would be lost. Choose another --output.")
    if base_model_name(output) is not None or output.resolve() == Path(base or own_base).resolve():
        raise VocabExtenderError(
            f"{output} holds an adapter or its base, which would be lost. Choose another --output."
        )
    with new_folder(output, overwrite, [folder]) as staged:
        _save_merged(Merge(folder, base or own_base, dtype, multiple), load_tokenizer(str(folder)), staged)


def export_gguf(
    folder: Path, output: Path, base: str | None, converter: Path | None, dtype: str | None, overwrite: bool
) -> str:
    """Returns a message that says what was checked."""
    if converter is None or not converter.is_file():
        raise VocabExtenderError(
            f"There is no converter{f' {converter}' if converter else ''}. Pass --converter with the path of "
            "convert_hf_to_gguf.py in a copy of llama.cpp."
        )
    own_base = base_model_name(folder)
    if own_base is None and not (folder / "config.json").exists():
        raise VocabExtenderError(f"{folder} holds no model or adapter. Name the folder that training saved.")
    if base and own_base is None:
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
        if own_base is not None:
            model = scratch / folder.resolve().name
            model.mkdir()
            _save_merged(Merge(folder, base or own_base, dtype), view.wrapper, model)
        file, checked = gguf.convert(model, view, converter, dtype, scratch)
        if output.exists() and not overwrite:
            raise VocabExtenderError(f"Something else wrote to {output} during the run. Choose another --output.")
        output.parent.mkdir(parents=True, exist_ok=True)
        file.replace(output)
    return checked


def _save_merged(merge: Merge, tokenizer: Any, target: Path) -> None:
    merged = merged_model(merge, tokenizer)
    with writing("the merged model"):
        merged.save(target, dtype=merge.dtype, trained=True)
        save_tokenizer(tokenizer, target)
        # sentence-transformers trains its modules beside the adapter.
        has_modules = (merge.adapter / "modules.json").is_file()
        copy_companions(str(merge.adapter), target, of_model=has_modules)
        copy_companions(merge.base, target, of_model=not has_modules)
