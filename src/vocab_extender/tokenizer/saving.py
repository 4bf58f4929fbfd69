"""Making what `save_pretrained` writes load with the same ids, in transformers and beyond."""

import json
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

from .._compat import after_saving_tokenizers
from ..errors import VocabExtenderError, warn
from ..record import KEY, read_rounds, tokens_of
from ..report.results import NewToken
from ..undo import Undo
from .components import steps_of
from .sentencepiece_file import brought_up_to_date
from .view import PROBE, TokenizerView

GENERIC = f"{KEY}_saves_as_generic"
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


def keep_files_in_step(wrapper: Any, undo: Undo, *, generic: bool) -> None:
    """With `generic`, it is saved under the class that reads tokenizer.json as it is, and rebuilds nothing."""
    after_saving_tokenizers(_finish)
    if generic:
        undo.remember(wrapper)
        vars(wrapper)[GENERIC] = True


def needs_generic_class(
    view: TokenizerView, config: Any, texts: Sequence[str], tokens: Sequence[NewToken], *, only_vocabulary: bool
) -> bool:
    """Judge the extended tokenizer behind `view` by saving and loading it. It is refused if no class gives its ids."""
    wrapper = view.wrapper
    if GENERIC not in vars(wrapper) and only_vocabulary and _is_rebuilt_as_it_is(view):
        return False
    texts = [PROBE, *texts]
    expected = [encoding.ids for encoding in view.encode(view.encoder, texts, ids_only=True)]
    for generic in (True,) if GENERIC in vars(wrapper) else (False, True):
        with Undo() as undo, tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            keep_files_in_step(wrapper, undo, generic=generic)
            with suppress(Exception):  # A class can fail in any way on a vocabulary that it does not expect.
                loaded = TokenizerView(_saved_and_loaded(wrapper, config, folder))
                found = [encoding.ids for encoding in loaded.encode(loaded.encoder, texts, ids_only=True)]
                same_cuts = only_vocabulary or loaded.pre_tokenizer_steps == view.pre_tokenizer_steps
                if (
                    found == expected
                    and same_cuts
                    and all(loaded.backend.token_to_id(token.text) == token.id for token in tokens)
                ):
                    return generic
    raise VocabExtenderError(
        f"Once saved, this {type(wrapper).__name__} would load with other ids, since AutoTokenizer rebuilds it "
        "for this kind of model. Leave out keep_marks and any phrases in tokens, or use another model."
    )


def _saved_and_loaded(wrapper: Any, config: Any, folder: str) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    wrapper.save_pretrained(folder)
    with suppress(OSError, ValueError):  # The config decides the class, so the likely one stands in for a missing one.
        config = config or (
            wrapper.name_or_path and AutoConfig.from_pretrained(wrapper.name_or_path, trust_remote_code=False)
        )
    if config:
        config.to_json_file(Path(folder, "config.json"))
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _is_rebuilt_as_it_is(view: TokenizerView) -> bool:
    """Loading a large vocabulary takes seconds. A class that takes one, and builds these same steps, needs no trial."""
    kind = type(view.wrapper)
    if "__init__" not in vars(kind) or not kind.__module__.startswith("transformers.models"):
        return True
    parameters = signature(kind.__init__).parameters
    if "vocab" not in parameters:
        return "tokenizer_file" in parameters  # As in transformers 4, which keeps the file's steps.
    settings = {k: v for k, v in view.wrapper.init_kwargs.items() if k in parameters and isinstance(v, bool)}
    try:
        empty = kind(**settings).backend_tokenizer
    except Exception:
        return False
    own = [step for step in view.normalizer_steps if step["type"] != "Precompiled"]
    return (own, view.pre_tokenizer_steps) == (steps_of(empty.normalizer), steps_of(empty.pre_tokenizer))


def _finish(wrapper: Any, folder: str, prefix: str) -> list[str]:
    if KEY not in wrapper.init_kwargs:
        return []
    path = Path(folder, f"{prefix}tokenizer_config.json")
    saved = config = json.loads(path.read_bytes())
    tokens = tokens_of(read_rounds(config))
    if GENERIC in vars(wrapper):
        config = config | {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": wrapper.model_input_names}
    if "lang_code_to_id" in vars(wrapper):  # mBART-50 looks its language up in a fixed list while it loads.
        config = {k: v for k, v in config.items() if k != "src_lang" or all(v != token.text for token in tokens)}
    if config != saved:
        path.write_text(json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
    written = [path for path in [_write_sentencepiece(wrapper, Path(folder), prefix, {t.id for t in tokens})] if path]
    _write_word_lists(wrapper, Path(folder), prefix)
    if Path(folder, "tekken.json").exists():
        Path(folder, "tekken.json").replace(Path(folder, "tekken.json.before-extension"))
        warn(f"{folder}/tekken.json cannot hold the new tokens, so it was renamed to tekken.json.before-extension.")
    return written


def _write_sentencepiece(wrapper: Any, folder: Path, prefix: str, new_ids: set[int]) -> str | None:
    named = Path(str(vars(wrapper).get("vocab_file") or wrapper.init_kwargs.get("vocab_file")))
    beside = (Path(wrapper.name_or_path or folder, name) for name in SENTENCEPIECE_FILES)
    source = next((path for path in (named, *beside) if path.suffix == ".model" and path.is_file()), None)
    if source is None:
        return None
    target = folder / f"{prefix}{source.name}"
    if (content := brought_up_to_date(source.read_bytes(), wrapper.backend_tokenizer, new_ids)) is None:
        if target.exists():
            target.replace(target.with_name(f"{target.name}.before-extension"))
        return None
    target.unlink(missing_ok=True)  # It may be a link into the Hub's cache.
    target.write_bytes(content)
    return str(target)


def _write_word_lists(wrapper: Any, folder: Path, prefix: str) -> None:
    """A folder that is saved over may hold those of the old vocabulary."""
    if any((folder / f"{prefix}{name}").exists() for name in ("vocab.json", "vocab.txt", "merges.txt")):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for file in map(Path, wrapper.backend_tokenizer.model.save(scratch)):
                if (folder / f"{prefix}{file.name}").exists():
                    file.replace(folder / f"{prefix}{file.name}")
