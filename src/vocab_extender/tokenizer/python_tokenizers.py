"""Tokenizers without a `tokenizers` backend. One is extended by saving it, editing its files and loading those.

So its own code still cuts the text, and it is what its own class will load later.
"""

import copy
import hashlib
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import cached_assets_path
from tokenizers import AddedToken

from ..errors import VocabExtenderError
from .python_files import has_two_vocabularies, write_tokens

TRIED_TOKENS = 200
TRIAL_TOKEN = "\U00010481"


def pieces_of(wrapper: Any, text: str) -> tuple[list[str], list[int]]:
    """A text's tokens and ids. For Marian, they come from the source or target model, whichever loses less."""
    if not hasattr(wrapper, "spm_source"):
        tokens = wrapper.tokenize(text)
        if "table" in signature(wrapper.encode).parameters:  # TAPAS
            return tokens, wrapper.convert_tokens_to_ids(tokens)
        ids = wrapper.encode(text, add_special_tokens=False, verbose=False)
        return tokens if len(tokens) == len(ids) else wrapper.convert_ids_to_tokens(ids), ids
    sides = []
    for model, vocab in (
        (wrapper.spm_source, wrapper.encoder),
        (wrapper.spm_target, vars(wrapper).get("target_encoder", wrapper.encoder)),
    ):
        side = shallow_copy(wrapper, current_spm=model, current_encoder=vocab)
        tokens = side.tokenize(text)
        unknown = sum(len(token) for token in tokens if model.piece_to_id(token) == model.unk_id())
        sides.append((unknown, len(tokens), tokens, side.convert_tokens_to_ids(tokens)))
    return min(sides, key=lambda side: side[:2])[2:]


def shallow_copy(wrapper: Any, **changes: Any) -> Any:
    result = object.__new__(type(wrapper))
    vars(result).update(vars(wrapper) | changes)
    return result


def _copy_to_change(wrapper: Any) -> Any:
    """A copy with its own tables, which is safe to add tokens to. Not every class supports `deepcopy`."""
    tables = {name: copy.copy(value) for name, value in vars(wrapper).items() if isinstance(value, dict | list)}
    return shallow_copy(wrapper, **tables, tokens_trie=copy.deepcopy(vars(wrapper).get("tokens_trie")))


class Storage(NamedTuple):
    """What a trial with one new token showed."""

    files_grow: bool = False
    problem: str = ""
    """Why no token can be added, if none can."""


def storage_of(wrapper: Any) -> Storage:
    name, old = type(wrapper).__name__, wrapper.get_vocab()
    if name.startswith("MistralCommon"):
        return Storage(
            problem="Mistral's own backend cannot take new tokens. Load the tokenizer with "
            "AutoTokenizer.from_pretrained(name, mistral_format=False)."
        )
    if not wrapper.vocab_files_names and len(old) > sys.maxunicode:
        return Storage(problem=f"A {name} takes each character's code point for its id, so it has no vocabulary.")
    with tempfile.TemporaryDirectory() as folder:
        with suppress(Exception):  # If it cannot be saved, the trial fails too.
            if has_two_vocabularies(_saved_files(wrapper, Path(folder, "stock"))):
                return Storage(
                    problem=f"This {name} has one vocabulary for its input and another for its output, so a new token "
                    "cannot have one id. Use a model with a shared vocabulary."
                )
        try:
            trial = extended_copy(wrapper, old | {TRIAL_TOKEN: max(old.values()) + 1}, [], Path(folder))
        except VocabExtenderError as error:
            return Storage(problem=str(error))
    return Storage(files_grow=TRIAL_TOKEN not in trial.get_added_vocab())


def extended_copy(wrapper: Any, ids: Mapping[str, int], added: Sequence[AddedToken], home: Path | None = None) -> Any:
    """The tokenizer with the vocabulary `ids`, of which the `added` tokens are matched first.

    Some classes save and pickle their files by their paths. So by default those go where they outlive this process.
    """
    home = home or cached_assets_path("vocab-extender")
    with warnings.catch_warnings(action="ignore"):
        # A class may number tokens of its own after those of its files, as M2M100 does its languages.
        for attempt in partial(_with_edited_files, home), _with_only_added_tokens:
            with suppress(Exception):  # A class can fail in any way on files that it does not expect.
                if (result := attempt(wrapper, ids, added)).get_vocab() == ids and _loads_the_same(result, ids):
                    return result
    raise VocabExtenderError(
        f"This {type(wrapper).__name__} would load with other ids once it has new tokens, in its files or as added "
        "tokens. Use another tokenizer."
    )


def _with_edited_files(home: Path, wrapper: Any, ids: Mapping[str, int], added: Sequence[AddedToken]) -> Any:
    old, matched = wrapper.get_vocab(), {token.content for token in added}
    last = max((index for text, index in ids.items() if text not in old and text not in matched), default=-1)
    if last < 0:
        return _with_only_added_tokens(wrapper, ids, added)
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        draft = Path(scratch, "draft")
        # Added tokens below a new piece go into the files too, where a token's place is its id.
        write_tokens(_saved_files(wrapper, draft), old, {text: i for text, i in ids.items() if i <= last})
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(draft.iterdir()) if file.is_file()))
        folder = Path(scratch).with_name(digest.hexdigest()[:16])
        with suppress(OSError):  # Another process has just made the same one.
            draft.rename(folder)
    loaded = type(wrapper).from_pretrained(folder)
    loaded.add_tokens(list(added))
    # The user may have changed a setting that saving does not keep, such as `padding_side`.
    new_paths = {n for n, value in vars(loaded).items() if isinstance(value, str) and value.startswith(str(folder))}
    settings = {n: value for n, value in vars(wrapper).items() if isinstance(value, str | bool) and n not in new_paths}
    paths = {name: value for name, value in loaded.init_kwargs.items() if name in wrapper.vocab_files_names}
    vars(loaded).update(settings, init_kwargs=wrapper.init_kwargs | paths, name_or_path=wrapper.name_or_path)
    return loaded


def _with_only_added_tokens(wrapper: Any, ids: Mapping[str, int], added: Sequence[AddedToken]) -> Any:
    result, old, given = _copy_to_change(wrapper), wrapper.get_vocab(), {token.content: token for token in added}
    texts = [text for text in sorted(ids, key=ids.__getitem__) if text not in old or text in given]
    result.add_tokens([given.get(text) or AddedToken(text, normalized=False) for text in texts])
    return result


def _loads_the_same(wrapper: Any, ids: Mapping[str, int]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        _saved_files(wrapper, Path(folder))
        loaded = type(wrapper).from_pretrained(folder)
    text = " ".join(f"a {token} a{token}" for token in list(ids)[-TRIED_TOKENS:])
    return loaded.get_vocab() == ids and pieces_of(loaded, text) == pieces_of(wrapper, text)


def _saved_files(wrapper: Any, folder: Path) -> list[Path]:
    _copy_to_change(wrapper).save_pretrained(folder)  # Saving changes some tokenizers.
    names = set(wrapper.vocab_files_names.values()) - {"tokenizer_config.json", "tokenizer.json"}
    return [folder / name for name in sorted(names) if (folder / name).is_file()]
