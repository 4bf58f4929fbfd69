"""A GGUF file, made by llama.cpp's own converter and checked by its own tokenizer."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

from .._utils.messages import message
from ..checking import llama_cpp
from ..checking.causes import other_marks
from ..checking.comparing import compare, near, texts_with
from ..errors import VocabExtenderError
from ..planning.end_of_turn import Token, end_of_turn, is_known_as_taught
from ..planning.plan import stop_ids
from ..tokenizer.edit import state_before
from ..tokenizer.plain_steps import has_plain_steps
from ..tokenizer.record import tokens_of
from ..tokenizer.saved_files import added_tokens_json, save_tokenizer
from ..tokenizer.sentencepiece_file import from_merges
from ..tokenizer.view import TokenizerView
from .llama_cpp_version import check_release

OUTTYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
PRE_TOKENIZERS = {
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?": "llama-bpe",
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?": "qwen2",
    '[{"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"': "smollm",
    '[{"type": "ByteLevel"': "gpt-2",
    '[{"type": "BertPreTokenizer"}]': "bert-bge",
}
"""llama.cpp's name for each way to cut text, by a substring of the pre-tokenizer's JSON."""
TOKENIZER_FILES = "tokenizer", "special_tokens_map", "added_tokens", "chat_template"
VOCABULARY_FILES = "vocab.", "merges.", "spiece.", "sentencepiece.", "tekken."


def check_expressible(view: TokenizerView) -> None:
    single_words = {token.content for token in view.added if token.single_word}
    cause: str
    if not has_plain_steps(view):
        cause = message(
            "an option changed how it normalizes or cuts text. Extend with keep_marks=False and keep_whitespace=False, "
            "and without byte_fallback=True or phrases"
        )
    elif view.family.byte_fallback and view.family.spec["type"] == "Unigram" and any(r.pipeline for r in view.rounds):
        cause = message("its Unigram does not fall back on bytes. Extend without byte_fallback=True")
    elif words := [token.text for token in tokens_of(view.rounds) if token.text in single_words]:
        cause = f"it would match the phrase {words[0]!r} inside longer words too. Extend without phrases"
    elif view.is_mirror or not (view.steps["pre_tokenizer"] or view.family.byte_fallback):
        cause = "it splits text in Python code. Train with a stock pre-tokenizer"
    else:
        return
    raise VocabExtenderError(
        message("llama.cpp cannot express this tokenizer, since {cause}, or use --format merged.", cause=cause)
    )


def _stop_token(model: Path, view: TokenizerView) -> Token | None:
    """The end of turn, if the model is to stop at it. The converter does not read the generation config."""
    path, end = model / "generation_config.json", end_of_turn(view, view.wrapper)
    settings = SimpleNamespace(**json.loads(path.read_bytes())) if end and path.is_file() else None
    return end if end and (end.id in stop_ids(settings) or is_known_as_taught(view, end)) else None


def convert(model: Path, view: TokenizerView, converter: Path, dtype: str | None, scratch: Path) -> tuple[Path, str]:
    """Write the GGUF file into `scratch` and check it. Returns the file, and a message that says what was checked."""
    stop = _stop_token(model, view)
    staged = scratch / model.resolve().name
    if staged != model:
        _stage_model(model, staged)
    _stage_tokenizer(view, staged)
    file = _run_converter(converter, staged, view, stop, dtype)
    needed_release = check_release(file, view)
    return file, _check_ids(file, view, stop) + needed_release


def _stage_model(model: Path, staged: Path) -> None:
    """Link the model's files, without its tokenizer, which is saved anew."""
    staged.mkdir(exist_ok=True)
    # sentence-transformers keeps its pooling and its other modules in folders such as 1_Pooling.
    for path in (*model.iterdir(), *model.glob("[0-9]*_*/*")):
        if path.is_file() and not path.name.startswith((*TOKENIZER_FILES, *VOCABULARY_FILES, "optimizer")):
            target = staged / path.relative_to(model)
            target.parent.mkdir(exist_ok=True)
            try:
                os.link(path.resolve(), target)  # Windows lets few users make symbolic links.
            except OSError:
                shutil.copyfile(path, target)


def _run_converter(converter: Path, staged: Path, view: TokenizerView, stop: Token | None, dtype: str | None) -> Path:
    old, result = staged.parent / "old.json", staged.parent / "result.gguf"
    old.write_text(state_before(view, 0))
    config = json.loads((staged / "config.json").read_bytes())
    outtype = OUTTYPES.get(dtype or config.get("dtype") or config.get("torch_dtype"), "f32")
    known = json.dumps(_original_traits(view) | {"end_of_turn": stop and stop.id})
    wrapper = [sys.executable, "-P", Path(__file__).with_name("run_converter.py"), old, known]
    done = llama_cpp.run([*wrapper, converter.resolve(), staged, "--outfile", result, "--outtype", outtype])
    if done.returncode or not result.is_file():
        raise VocabExtenderError(
            f"The converter failed: {llama_cpp.last_error(done)}. Check that it knows this model, and that its own "
            "requirements are installed."
        )
    return result


def _original_traits(view: TokenizerView) -> dict[str, object]:
    """What the converter can no longer tell from a trimmed tokenizer: the first size, and how text is cut."""
    if view.trim is None:
        # llama.cpp has one way to cut text for WordPiece, yet the converter refuses a vocabulary that it has not met.
        return {"pre_tokenizer": "bert-bge"} if view.word_steps == [{"type": "BertPreTokenizer"}] else {}
    steps = json.dumps(view.word_steps).replace("\\\\", "\\")
    name = next((name for sign, name in PRE_TOKENIZERS.items() if sign in steps), None)
    return {"size": view.trim.original_size, "pre_tokenizer": name}


def _check_ids(file: Path, view: TokenizerView, stop: Token | None) -> str:
    """Says what was checked, and raises if llama.cpp gives other ids or would not stop."""
    if not llama_cpp.is_installed():
        return "The ids were not checked, since llama-tokenize is not on the path."
    tokens, runtime = [token.text for token in tokens_of(view.rounds)], llama_cpp.llama_cpp(file, view)
    if differences := compare(view, runtime, texts_with(view, tokens)).differences:
        fix = " ".join(other_marks(view, runtime, differences) or ["Leave that token out, or use --format merged."])
        raise VocabExtenderError(
            f"llama.cpp gives other ids than this tokenizer, first at {near(view, differences[0])!r}, so the model "
            f"would misread text there. {fix}"
        )
    checked = f"llama-tokenize gives the same ids on a text with the {len(tokens):,} new tokens."
    return checked + (_check_stop(stop, llama_cpp.tokenize(file, "a")[1]) if stop else "")


def _check_stop(stop: Token, log: str) -> str:
    """llama.cpp lists its ends of generation as it loads a file."""
    if not (ends := re.findall(r"EOG token += (\d+)", log)):
        return f" It does not say whether it stops at {stop.text}."
    if str(stop.id) not in ends:
        raise VocabExtenderError(
            f"llama.cpp would not stop at {stop.text}, which ends the model's turn. Use the converter of the same "
            "release, or --format merged."
        )
    return f" llama.cpp stops at {stop.text}."


def _stage_tokenizer(view: TokenizerView, folder: Path) -> None:
    save_tokenizer(view.wrapper, folder)
    if view.family.byte_fallback and view.family.spec["type"] == "BPE" and not (folder / "tokenizer.model").exists():
        (folder / "tokenizer.model").write_bytes(from_merges(view.backend))  # Without one, all merges would rank alike.
    # The converter looks for added tokens here, where transformers 5 no longer writes them.
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"added_tokens_decoder": added_tokens_json(view)}))
