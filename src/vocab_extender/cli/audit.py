"""The steps of the `audit` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from .._utils.messages import flags_of
from ..audit_api import audit
from ..options import AuditOptions, declared
from ..report.syntax import COMMAND, Command, own_options
from . import models
from .flags import READING_FLAGS, options_of
from .output import WEIGHT_FILES
from .readers.dataset import load_data
from .readers.flags import Reading


def pairs_of(tokenizers: Sequence[str], model_names: Sequence[str]) -> dict[str, str]:
    """Each tokenizer with its model, if any. One of each is a pair, as for `extend`. Else a model brings its own."""
    if len(tokenizers) == len(model_names) == 1:
        return {tokenizers[0]: model_names[0]}
    return dict.fromkeys(tokenizers, "") | {name: name for name in model_names}


def audit_each(data: list[str], pairs: Mapping[str, str], reading: Reading, options: Any) -> dict[str, dict]:
    tokenizers = {name: models.load_tokenizer(name) for name in pairs}
    dataset = load_data(data, reading, tokenizers.values())
    options = {name: options[name] for name in declared(AuditOptions)}
    return {
        name: audit(
            dataset, tokenizers[name], model=models.load_model(model).model if model else None, **options
        ).to_dict()
        for name, model in pairs.items()
    }


def with_commands(
    reports: Mapping[str, dict],
    data: list[str],
    pairs: Mapping[str, str],
    flags: Mapping[str, Any],
    *,
    is_shared: bool = False,
) -> dict[str, dict]:
    """The reports with what their advice needs to spell out a whole command. A shared one holds no absolute path."""

    def shown(words: list[str]) -> list[str]:
        return [Path(word).name if is_shared and Path(word).is_absolute() else word for word in words]

    words = [f"./{name}" if name.startswith("-") and name != "-" else name for name in data]
    if "-" in data and (redirected := Path("/dev/stdin").resolve()).is_file():
        words[data.index("-")] = str(redirected)
        flags = {**flags, "file_format": flags["file_format"] or "txt"}
    for item in READING_FLAGS:
        if flags[item.name] != item.default:
            words += flags_of(item.name.removeprefix("file_"), flags[item.name])
    options = own_options(options_of(flags))
    return {
        name: report | {"options": options, COMMAND: Command(shown(words), shown(_source_flags(name, pairs[name])))}
        for name, report in reports.items()
    }


def _source_flags(tokenizer: str, model: str) -> list[str]:
    if model and model != tokenizer:
        return ["--model", model, "--tokenizer", tokenizer]
    if (path := Path(tokenizer)).exists():
        has_model = path.is_dir() and any(any(path.glob(pattern)) for pattern in WEIGHT_FILES)
    else:
        has_model = isinstance(try_to_load_from_cache(tokenizer, "config.json"), str)  # Loading the tokenizer got it.
    return ["--model" if model or has_model else "--tokenizer", tokenizer]
