"""Loading the tokenizer and the model that the command names, and the files that belong with them."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import transformers
from huggingface_hub import snapshot_download

from ..errors import VocabExtenderError
from ..options import Options
from .output import module_folders

if TYPE_CHECKING:
    from ..export.checkpoint import Checkpoint

ST_CONFIG = "config_sentence_transformers.json"
# The files that `save_pretrained` of a tokenizer or a model does not write. None depends on the vocabulary.
TOKENIZER_COMPANIONS = ["*processor_config.json", "chat_template.*", "additional_chat_templates/*"]
MODEL_COMPANIONS = ["modules.json", "sentence_*_config.json", ST_CONFIG]


def load_tokenizer(name: str) -> transformers.PreTrainedTokenizerBase:
    try:
        if Path(name).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # The Hub, the file system and each parser have errors of their own.
        raise _cannot_load("tokenizer", name, error) from error
    # Given a model's folder without tokenizer files, transformers makes up one that knows no text.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise VocabExtenderError(f"{name} holds no tokenizer files. Name the right tokenizer with --tokenizer.")
    return tokenizer


def load_model(name: str) -> "Checkpoint":
    """Its model has the class and type that the config names, and is on the GPU if it fits there with room to run."""
    import torch

    from ..export.checkpoint import Checkpoint

    try:
        checkpoint = Checkpoint(name)
    except VocabExtenderError:
        raise
    except Exception as error:
        raise _cannot_load("model", name, error) from error
    if torch.cuda.is_available() and 2 * checkpoint.model.get_memory_footprint() < torch.cuda.mem_get_info()[0]:
        checkpoint.model.to("cuda")
    return checkpoint


def weightless_model(name: str) -> "transformers.PreTrainedModel":
    """The model that `load_model` would give, built from its config on the meta device."""
    import torch

    try:
        config = transformers.AutoConfig.from_pretrained(name)
        with torch.device("meta"):
            if config.architectures:
                return getattr(transformers, config.architectures[0])(config)
            return transformers.AutoModel.from_config(config)
    except Exception as error:
        raise _cannot_load("model", name, error) from error


def avoid_fit_on_missing_weights(options: Options, checkpoint: "Checkpoint") -> Options:
    """The options with `init="mean"` if the checkpoint lacks weights, since a fit through random ones is worse."""
    if not checkpoint.missing:
        return options
    from ..model.fitting.tasks import is_causal

    if options["init"] == "fitted" or (options["init"] is None and options["compress"] and is_causal(checkpoint.model)):
        raise VocabExtenderError(
            f"There is nothing to fit rows to, since the checkpoint lacks {', '.join(sorted(checkpoint.missing)[:8])}. "
            "Pass --init mean."
        )
    return options | {"init": "mean"}


def lora_advice(checkpoint: "Checkpoint") -> str:
    """Names the modules that hold token rows, as PEFT's `modules_to_save` takes them."""
    from ..model.layers import input_height, is_embedding

    model = checkpoint.model
    modules, head, height = dict(model.named_modules()), model.get_output_embeddings(), input_height(model)
    paths = [
        path for path, part in modules.items() if part is head or (is_embedding(part) and len(part.weight) == height)
    ]
    others, names = modules.keys() - paths, []
    for path in paths:
        short = path.rpartition(".")[2]
        if modules[path] is not head or not checkpoint.missing:
            names.append(path if any(other.endswith(short) for other in others) else short)
    listed = ", ".join(dict.fromkeys(names))
    return f"With LoRA, add the callback or put these in modules_to_save, or the new rows stay frozen: {listed}"


def folder_of(name: str, patterns: list[str]) -> Path:
    wanted = [*patterns, "*config.json"]  # The Hub's client complains if nothing matches.
    return Path(name if Path(name).is_dir() else str(snapshot_download(name, allow_patterns=wanted)))


def copy_companions(name: str, folder: Path, *, of_model: bool) -> None:
    """Copy the source's processor, chat-template and sentence-transformers files that `folder` lacks."""
    if Path(name).is_file():
        return
    copy_missing(name, TOKENIZER_COMPANIONS + MODEL_COMPANIONS if of_model else TOKENIZER_COMPANIONS, folder)
    if of_model and (inner := module_folders(folder)):
        copy_missing(name, [f"{path}/*" for path in inner], folder)


def copy_missing(name: str, patterns: list[str], folder: Path) -> None:
    source = folder_of(name, patterns)
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        if not (target := folder / path.relative_to(source)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def _cannot_load(kind: str, name: str, error: Exception) -> VocabExtenderError:
    reason = (str(error).strip() or repr(error)).splitlines()[0]
    return VocabExtenderError(
        f"Cannot load the {kind} {name!r}. Give a name on the Hub or a path that exists. ({reason})"
    )
