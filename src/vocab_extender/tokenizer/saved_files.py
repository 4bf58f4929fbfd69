"""Keeping the files that `save_pretrained` leaves in a folder in agreement, for older libraries and for servers."""

import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .._utils.compat import SAVES_TOKENIZER, wrap_method
from .._utils.undo import Undo
from ..errors import warn
from ..results import write_text
from .components import ADDED_FLAGS
from .plain_steps import bert_flags
from .record import KEY, tokens_of
from .sentencepiece_file import updated_model_file
from .view import TokenizerView
from .word_lists import WORD_LISTS, source_has_file, word_lists

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


def update_files_on_save(wrapper: Any, undo: Undo) -> None:
    """Make each save of this tokenizer also update the other files in the folder, before any upload."""
    if SAVES_TOKENIZER not in vars(wrapper):
        wrap_method(wrapper, SAVES_TOKENIZER, partial(_save, wrapper), undo)


def save_tokenizer(wrapper: Any, folder: Path) -> None:
    """Save the tokenizer and update the other files in the folder, even if it was extended in another process."""
    with Undo() as undo:
        if not TokenizerView(wrapper).is_mirror:
            update_files_on_save(wrapper, undo)
        wrapper.save_pretrained(folder)


def warn_of_stale_files(view: TokenizerView) -> None:
    """A tokenizer that was loaded again is stock, so saving it over an older folder leaves that folder's files."""
    if view.wrapper is None or view.is_mirror or not view.wrapper.name_or_path or not (view.rounds or view.trim):
        return
    folder = Path(view.wrapper.name_or_path)
    names = [*SENTENCEPIECE_FILES, *WORD_LISTS.get(type(view.backend.model), ()), "tekken.json"]
    present = [name for name in names if (folder / name).is_file()]
    if not present or not _holds_same_extension(view, folder):
        return
    with tempfile.TemporaryDirectory() as scratch:
        _write_sentencepiece(view, partial(Path, scratch))
        _write_word_lists(view, partial(Path, scratch))
        stale = [name for name in present if _content(folder / name) != _content(Path(scratch, name))]
    if stale:
        warn(
            f"{folder} holds {' and '.join(stale)} of an older vocabulary, so a server that reads that in place of "
            "tokenizer.json gets other ids. Call extend(None, tokenizer) and save the tokenizer there again."
        )


def _holds_same_extension(view: TokenizerView, folder: Path) -> bool:
    """Whether the folder holds this same extension, and the extension changed any ids."""
    try:
        record = json.loads((folder / "tokenizer_config.json").read_bytes()).get(KEY)
    except (OSError, ValueError):
        return False
    changed = view.trim or any(entry.tokens or entry.pipeline for entry in view.rounds)
    return bool(changed) and record == view.wrapper.init_kwargs[KEY]


def _content(path: Path) -> object:
    """The file's content, without the formatting that differs between the libraries that write it."""
    if not path.exists():
        return None
    content = path.read_bytes()
    with suppress(ValueError):
        return json.loads(content)
    if path.suffix == ".txt":
        return [line for line in content.splitlines() if not line.startswith(b"#version")]
    return content


def _save(wrapper: Any, save: Callable[..., tuple[str, ...]], save_directory: Any, **kwargs: Any) -> tuple[str, ...]:
    files = save(save_directory=save_directory, **kwargs)
    view = TokenizerView(wrapper)

    def path_of(name: str) -> Path:
        return Path(save_directory, f"{kwargs['filename_prefix']}-{name}" if kwargs.get("filename_prefix") else name)

    lists = _write_word_lists(view, path_of)
    _rewrite_config(view, path_of("tokenizer_config.json"), lists_added_tokens=bool(lists))
    written = _write_sentencepiece(view, path_of) + lists
    if view.is_renumbered and (path := path_of("added_tokens.json")).exists():
        added = {text: view.added_ids[text] for text in json.loads(path.read_bytes()) if text in view.added_ids}
        path.write_text(json.dumps(added, indent=2) + "\n")
    if (view.rounds or view.trim) and path_of("tekken.json").exists():
        _put_aside(path_of("tekken.json"))
        warn(f"{path_of('tekken.json')} cannot hold the new tokens, so it was renamed to tekken.json.before-extension.")
    return tuple(dict.fromkeys(file for file in [*files, *written] if Path(file).exists()))


def _rewrite_config(view: TokenizerView, path: Path, *, lists_added_tokens: bool) -> None:
    """Use the names that transformers 4 reads as well as 5."""
    try:
        config = json.loads(path.read_bytes())
    except json.JSONDecodeError:  # Another rank is saving into the same folder, and will rewrite it next.
        return
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    is_ours = config.get("src_lang") in {token.text for token in tokens_of(view.rounds)}
    if is_ours and "lang_code_to_id" in vars(view.wrapper):  # mBART-50 looks it up in a fixed list while it loads.
        del config["src_lang"]
    for name in "vocab_file", "merges_file":  # A slow class would follow such a path to the source's file.
        config.pop(name, None)
    if lists_added_tokens and not all(token.special for token in view.added):  # A word list cannot tell which they are.
        config["added_tokens_decoder"] = added_tokens_json(view)
    config |= bert_flags(view)
    write_text(path, json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n")


def added_tokens_json(view: TokenizerView) -> dict[str, dict[str, Any]]:
    """As transformers 4 writes them into tokenizer_config.json."""
    tokens = view.backend.get_added_tokens_decoder().items()
    return {str(index): {flag: getattr(token, flag) for flag in ADDED_FLAGS} for index, token in tokens}


def _write_word_lists(view: TokenizerView, path_of: Callable[[str], Path]) -> list[str]:
    """Write those that the source or the folder had, or put them aside if they would give other ids."""
    names = WORD_LISTS.get(type(view.backend.model), ())
    if not any(path_of(name).exists() or source_has_file(view, name) for name in names):
        return []
    contents = word_lists(view)
    for name in names:
        if name in contents:
            with tempfile.TemporaryDirectory(dir=path_of(name).parent) as scratch:
                Path(scratch, name).write_bytes(contents[name].encode())
                Path(scratch, name).replace(path_of(name))  # The old one may be a link into the Hub's cache.
        elif view.rounds or view.trim:
            with suppress(FileNotFoundError):
                _put_aside(path_of(name))
    return [str(path_of(name)) for name in contents]


def _write_sentencepiece(view: TokenizerView, path_of: Callable[[str], Path]) -> list[str]:
    """Write the tokenizer's SentencePiece file with the new pieces, and put aside any that would give other ids."""
    wrapper = view.wrapper
    named = Path(str(vars(wrapper).get("vocab_file") or wrapper.init_kwargs.get("vocab_file")))
    beside = [Path(wrapper.name_or_path, name) for name in SENTENCEPIECE_FILES if wrapper.name_or_path]
    in_folder = list(map(path_of, SENTENCEPIECE_FILES))
    source = next((path for path in (named, *beside, *in_folder) if path.suffix == ".model" and path.is_file()), None)
    if source is None:
        return []
    content = updated_model_file(source.read_bytes(), view) if _sentencepiece_can_match(view) else None
    target = source if source in in_folder else path_of(source.name)
    if content is None:
        if (tokens_of(view.rounds) or view.trim) and target.exists():
            _put_aside(target)
        return []
    target.unlink(missing_ok=True)  # It may be a link into the Hub's cache.
    target.write_bytes(content)
    return [str(target)]


def _sentencepiece_can_match(view: TokenizerView) -> bool:
    """SentencePiece has its own normalizer, and cuts around an added token in its own way."""
    ours = {*(token.text for token in tokens_of(view.rounds)), *(t for entry in view.rounds for t in entry.revived)}
    added = [token.content for token in view.added if not token.special and token.content in ours]
    changed = {name for entry in view.rounds for name in entry.pipeline}
    if not view.symbols:
        return not added and not changed
    if "pre_tokenizer" in changed or {"type": "NFC"} in view.steps["normalizer"] or view.family.byte_fallback:
        return False
    return all(text.isspace() for text in added)  # Its character map can keep the same white space.


def _put_aside(path: Path) -> None:
    path.replace(path.with_name(f"{path.name}.before-extension"))
