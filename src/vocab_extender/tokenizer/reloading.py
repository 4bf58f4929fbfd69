"""Whether a tokenizer loads as it was saved.

A named class, such as `BertTokenizer`, takes only the vocabulary from tokenizer.json and builds the other steps anew.
The generic class reads the file as it is.
"""

import tempfile
import warnings
from contextlib import suppress
from functools import partial
from inspect import getattr_static, getmembers, isfunction, signature
from pathlib import Path
from typing import Any

from .._utils.undo import Undo
from .components import from_json, steps_of
from .record import tokens_of
from .view import PROBE, TokenizerView

TRIED_TOKENS = 200  # Of each extension.


def wrong_class_message(view: TokenizerView) -> str:
    """An error message if the tokenizer was loaded through a class whose steps do not fit its vocabulary."""
    if view.wrapper is None or view.has_python:
        return ""
    replaced = [item for entry in view.rounds for item in entry.pipeline.items()]
    if undone := [name for name, old in replaced if steps_of(from_json(name, old)) == view.steps[name]]:
        return (
            f"This tokenizer was loaded through the wrong class. An extension changed its {undone[0]}, and this "
            f"{type(view.wrapper).__name__} has put the old one back. Load it with AutoTokenizer."
        )
    markers = [m for m in "Ġ▁" if sum(view.family.has(m + start) for start in ("a", "s", "t", "d", "the")) >= 2]
    if not markers or any(marker in "".join(view.words("a a")) for marker in markers):
        return ""
    return (
        f"This tokenizer was loaded through the wrong class. Its words begin with {markers[0]}, which this "
        f"{type(view.wrapper).__name__} never writes, so it loses the spaces and new tokens would only hide that. "
        "Load it with PreTrainedTokenizerFast.from_pretrained(name), or give --tokenizer its tokenizer.json."
    )


def can_be_generic(wrapper: Any) -> bool:
    """A class of the user's, or one that switches between languages, does more than the generic class could."""
    switches = hasattr(wrapper, "src_lang") or hasattr(wrapper, "set_prefix_tokens")
    return type(wrapper).__module__.startswith("transformers.") and not switches


def make_generic(wrapper: Any, undo: Undo) -> None:
    """Turn it into a `PreTrainedTokenizerFast` that keeps the old class's methods, so that it is saved as one."""
    from transformers import PreTrainedTokenizerFast  # An audit need not wait for transformers.

    settings = {name: getattr(wrapper, name) for name in ("model_input_names", "padding_side", "truncation_side")}
    if "do_lower_case" in wrapper.init_kwargs and not TokenizerView(wrapper).normalize("é").isascii():
        settings["strip_accents"] = False  # For those who load the folder with BERT's own class.
    undo.remember(wrapper)
    vars(wrapper).update(settings)
    for name, method in getmembers(type(wrapper), isfunction):
        if not hasattr(PreTrainedTokenizerFast, name) and not isinstance(getattr_static(wrapper, name), staticmethod):
            vars(wrapper).setdefault(name, partial(method, wrapper))
    wrapper.init_kwargs.update(settings)
    undo.set(wrapper, "__class__", PreTrainedTokenizerFast)


def class_builds_same_steps(view: TokenizerView) -> bool:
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
    normalizer = [step for step in view.steps["normalizer"] if step["type"] != "Precompiled"]
    return (normalizer, view.steps["pre_tokenizer"]) == (steps_of(empty.normalizer), steps_of(empty.pre_tokenizer))


def loads_the_same(view: TokenizerView, config: Any, *, same_cuts: bool) -> bool:
    """Save the tokenizer beside a model's `config`, load it, and compare the ids of texts that hold its new tokens."""
    surfaces = [view.surface(token.text) or "" for entry in view.rounds for token in entry.tokens[:TRIED_TOKENS]]
    texts = [PROBE, *(f"a {text} ({text}) a{text}" for text in surfaces)]

    def behaviour(tokenizer: TokenizerView) -> list[object]:
        return [
            [encoding.ids for encoding in tokenizer.encode(tokenizer.encoder, texts, ids_only=True)],
            view.is_renumbered and (tokenizer.size, tokenizer.added_ids),
            tokenizer.trim and tokenizer.encode_with_special_tokens("a", "b"),
            [tokenizer.backend.token_to_id(token.text) for token in tokens_of(view.rounds)],
            tokenizer.steps["pre_tokenizer"] if same_cuts else None,
            [tokenizer.steps[name] for entry in view.rounds for name in entry.pipeline],
        ]

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            loaded = _saved_and_loaded(view.wrapper, config, folder)
        except Exception:  # A class can fail in any way on a vocabulary that it does not expect.
            return False
    return behaviour(TokenizerView(loaded)) == behaviour(view)


def _saved_and_loaded(wrapper: Any, config: Any, folder: str) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    wrapper.save_pretrained(folder)
    if config is None and wrapper.name_or_path:  # The config decides the class, so the likely one stands in.
        with suppress(OSError, ValueError):
            config = AutoConfig.from_pretrained(wrapper.name_or_path, trust_remote_code=False)
    if config is not None:
        config.to_json_file(Path(folder, "config.json"))
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
