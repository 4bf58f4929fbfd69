"""Whether llama.cpp is new enough. Until June 2026, its WordPiece always lowercased text and stripped accents."""

import mmap
import shutil
import subprocess
import unicodedata
from pathlib import Path

from .._utils.messages import message
from ..checking.causes import without_marks
from ..checking.llama_cpp import PROGRAM
from ..errors import VocabExtenderError
from ..tokenizer.plain_steps import bert_flags
from ..tokenizer.record import tokens_of
from ..tokenizer.view import TokenizerView

HEADER_BYTES = 2**26  # The settings and the vocabulary come before the weights.


def check_release(file: Path, view: TokenizerView) -> str:
    """Raises if the converter or `llama-tokenize` is too old for this tokenizer. Says what a server needs."""
    if not any(step["type"] == "BertNormalizer" for step in view.steps["normalizer"]):
        return ""
    if bert_flags(view):
        what, flag, pair = "marks", "strip_accents", _with_and_without_marks(view)
    elif view.normalize("A") == "A":
        what, flag, pair = "capital letters", "lowercase", ("The", "the")
    else:
        return ""
    if not _has_setting(file, f"tokenizer.ggml.normalizer.{flag}"):
        old = "The converter"
    elif pair and _cannot_tell_apart(file, view, pair):
        old = "llama-tokenize on the path"
    else:
        return f" Serve it with a llama.cpp from June 2026 or later, since an older one can drop {what}."
    advice = "Use a llama.cpp from June 2026 or later, for the converter and its programs"
    advice += ", or extend with keep_marks=False." if bert_flags(view) else "."
    raise VocabExtenderError(message("{old} is too old to keep this tokenizer's {what}. " + advice, old=old, what=what))


def _with_and_without_marks(view: TokenizerView) -> tuple[str, str] | None:
    """A new token with an accented letter. An old llama.cpp leaves a mark that stands apart, as in Hindi."""
    for token in tokens_of(view.rounds):
        word = view.surface(token.text) or ""
        bare = without_marks(word)
        if bare and not unicodedata.is_normalized("NFD", word):
            return word, bare
    return None


def _has_setting(file: Path, name: str) -> bool:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(name.encode(), 0, HEADER_BYTES) >= 0


def _cannot_tell_apart(file: Path, view: TokenizerView, pair: tuple[str, str]) -> bool:
    """Whether `llama-tokenize` gives the same ids for two texts that differ for us."""
    first, second = (encoding.ids for encoding in view.encode(view.encoder, pair))
    if first == second or (program := shutil.which(PROGRAM)) is None:
        return False
    command = [program, "--model", str(file), "--stdin", "--ids", "--log-disable"]
    one, other = (subprocess.run(command, input=text.encode(), capture_output=True).stdout for text in pair)
    return one == other != b""
