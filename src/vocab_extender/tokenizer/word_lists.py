"""vocab.txt, vocab.json and merges.txt, which older libraries and some servers read in place of tokenizer.json."""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from tokenizers import models

from .._utils.compat import state_of
from .plain_steps import bert_flags, has_plain_steps
from .view import TokenizerView

WORD_LISTS = {models.WordPiece: ("vocab.txt",), models.BPE: ("vocab.json", "merges.txt")}


def word_lists(view: TokenizerView) -> dict[str, str]:
    """The content of each file, or nothing if those who read them would get other ids."""
    if not has_plain_steps(view):
        return {}
    spec = json.loads(state_of(view.backend.model))
    if spec["type"] == "WordPiece":
        tokens = {index: token for token, index in spec["vocab"].items()}
        # A token's id is its line's number, so an id without a token needs a line too.
        lines = [tokens.get(index, f"[PAD{index}]") for index in range(max(tokens) + 1)]
        files, forbidden = {"vocab.txt": _text(lines)}, "\r\n"
    else:
        merges = ["#version: 0.2", *map(" ".join, spec["merges"])]
        lines = [part for pair in spec["merges"] for part in pair]
        files = {"vocab.json": json.dumps(spec["vocab"], ensure_ascii=False), "merges.txt": _text(merges)}
        forbidden = "\r\n "
    return files if set("".join(lines)).isdisjoint(forbidden) else {}


def source_has_file(view: TokenizerView, name: str) -> bool:
    """Whether the tokenizer came with this file. With kept marks assume so, as the generic class never downloads it."""
    source, named = view.wrapper.name_or_path, view.wrapper.init_kwargs
    if bert_flags(view) or any(Path(str(named.get(key))).name == name for key in ("vocab_file", "merges_file")):
        return True
    if not source or Path(source).is_dir():
        return bool(source) and Path(source, name).is_file()
    try:
        return isinstance(try_to_load_from_cache(source, name), str)
    except ValueError:  # It is a folder that is gone.
        return False


def _text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
