"""Loading the tokenizer and the model that the command names."""

from pathlib import Path

import transformers

from ..errors import VocabExtenderError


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
    """The model with the class, head and type that it was saved with, on the GPU if there is one."""
    import torch

    try:
        (kind, *_) = transformers.AutoConfig.from_pretrained(name).architectures or ["AutoModel"]
        model = getattr(transformers, kind).from_pretrained(name, dtype="auto")
    except Exception as error:
        raise _cannot_load("model", name, error) from error
    if torch.cuda.is_available():
        # Only these are computed on, and the rest of a large model might not fit.
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.cuda()
    return model


def _cannot_load(kind: str, name: str, error: Exception) -> VocabExtenderError:
    reason = (str(error).strip() or repr(error)).splitlines()[0]
    return VocabExtenderError(
        f"Cannot load the {kind} {name!r}. Give a name on the Hub or a path that exists. ({reason})"
    )
