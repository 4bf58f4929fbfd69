"""Reading a folder that may be anyone's, without running its code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import models

from ..errors import VocabExtenderError
from ..tokenizer.saved_files import SENTENCEPIECE_FILES
from ..tokenizer.view import TokenizerView

Settings = dict[str, Any]


@dataclass(frozen=True)
class Folder:
    path: Path
    view: TokenizerView
    """What `AutoTokenizer` loads."""
    config: Settings
    """The model's. For an adapter it is that of the base model, if that can be found."""
    base: str | None
    """The base model's name, if the folder holds only an adapter."""


def open_folder(path: Path) -> Folder:
    if not path.is_dir():
        raise VocabExtenderError(f"There is no folder {path}. Check the path.")
    config, base = settings_in(path, "config.json"), None
    if (adapter := settings_in(path, "adapter_config.json")) and not config:
        base = str(adapter.get("base_model_name_or_path") or "")
        with suppress(OSError, ValueError):
            config = transformers.PretrainedConfig.get_config_dict(base)[0] if base else {}
    _refuse_own_code(path, config, settings_in(path, "tokenizer_config.json"))
    patterns = "tokenizer*", "vocab.*", *SENTENCEPIECE_FILES
    has_tokenizer = any(any(path.glob(pattern)) for pattern in patterns)
    if not (has_tokenizer or base):
        raise _no_tokenizer(path)
    with reading(f"the tokenizer of {path}"):
        tokenizer = _load(path if has_tokenizer else str(base), is_bare=not config)
    if _is_empty(tokenizer):
        raise _no_tokenizer(path)
    return Folder(path, _view_of(tokenizer), config, base)


def settings_in(folder: Path, name: str) -> Settings:
    """A JSON file's object, which is empty if there is no such file."""
    if not (path := folder / name).is_file():
        return {}
    with reading(path):
        return {**json.loads(path.read_bytes())}


@contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except (VocabExtenderError, MemoryError):
        raise
    except Exception as error:  # Each parser has errors of its own.
        raise VocabExtenderError(
            f"Cannot read {what}, which may be half written or from a newer library. Save or copy it again, or "
            f"upgrade. ({reason_of(error)})"
        ) from error


def reason_of(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:200]


def _load(source: Path | str, *, is_bare: bool) -> Any:
    if settings_in(Path(source), "tokenizer.json") and is_bare and not Path(source, "tokenizer_config.json").exists():
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(Path(source, "tokenizer.json")))
    return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _is_empty(tokenizer: Any) -> bool:
    """Without the file that holds the vocabulary, transformers makes up a tokenizer that knows no text."""
    if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) <= 1:
        return True
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend is not None and len(tokenizer) <= len(backend.get_added_tokens_decoder()) + 1


def _view_of(tokenizer: Any) -> TokenizerView:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, models.WordLevel):
        return TokenizerView(tokenizer)
    # A view knows only vocabularies that can be extended. This one stands in to spell the tokens.
    backend.no_truncation()
    backend.no_padding()
    unk = tokenizer.unk_token or backend.id_to_token(0)
    return TokenizerView(tokenizer, models.WordPiece(backend.get_vocab(), unk_token=unk))


def _refuse_own_code(path: Path, config: Settings, tokenizer_config: Settings) -> None:
    """A folder may bring code that transformers has since taken in. It then loads without."""
    code, named = tokenizer_config.get("auto_map") or {}, str(tokenizer_config.get("tokenizer_class"))
    if (isinstance(code, list) or "AutoTokenizer" in code) and not hasattr(transformers, named):
        name = "tokenizer_config.json"
    elif config.get("auto_map") and config.get("model_type") not in transformers.CONFIG_MAPPING:
        name = "config.json"
    else:
        return
    raise VocabExtenderError(
        f"{path} needs remote code, which the auto_map of {name} names, and check runs none. "
        "Check a folder whose classes are in transformers."
    )


def _no_tokenizer(path: Path) -> VocabExtenderError:
    return VocabExtenderError(
        f"{path} holds no tokenizer's vocabulary, so it may be half written. Save the tokenizer into it with "
        "tokenizer.save_pretrained."
    )
