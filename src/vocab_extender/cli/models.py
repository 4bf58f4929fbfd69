"""Loading the tokenizer and the model that the command names, and the files that belong with them."""

import json
import shutil
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

from ..errors import VocabExtenderError

# What `save_pretrained` of a tokenizer and a model leaves behind. None of it depends on the vocabulary.
TOKENIZER_COMPANIONS = ["*processor_config.json", "chat_template.*", "additional_chat_templates/*"]
MODEL_COMPANIONS = [
    "generation_config.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
]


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


def load_model(name: str) -> "transformers.PreTrainedModel":
    """The model with the class, head and type that it was saved with, on the GPU if it fits there with room to run."""
    import torch

    try:
        (kind, *_) = transformers.AutoConfig.from_pretrained(name).architectures or ["AutoModel"]
        model = getattr(transformers, kind).from_pretrained(name, dtype="auto")
    except Exception as error:
        raise _cannot_load("model", name, error) from error
    if torch.cuda.is_available():
        model.to("cuda" if 2 * model.get_memory_footprint() < torch.cuda.mem_get_info()[0] else "cpu")
    return model


def copy_companions(name: str, folder: Path, *, of_model: bool) -> None:
    """Copy the source's processor, generation, chat-template and sentence-transformers files that `folder` lacks."""
    if Path(name).is_file():
        return

    def copy(patterns: list[str]) -> None:
        source = Path(name if Path(name).is_dir() else str(snapshot_download(name, allow_patterns=patterns)))
        for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
            if not (target := folder / path.relative_to(source)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)

    copy(TOKENIZER_COMPANIONS + MODEL_COMPANIONS * of_model)
    if (modules := folder / "modules.json").exists():
        paths = (Path(module["path"]) for module in json.loads(modules.read_bytes()))
        if inner := [path for path in paths if path.parts and not path.is_absolute() and ".." not in path.parts]:
            copy([f"{path}/*" for path in inner])


def _cannot_load(kind: str, name: str, error: Exception) -> VocabExtenderError:
    reason = (str(error).strip() or repr(error)).splitlines()[0]
    return VocabExtenderError(
        f"Cannot load the {kind} {name!r}. Give a name on the Hub or a path that exists. ({reason})"
    )
