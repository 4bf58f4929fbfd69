"""llama.cpp's own tokenizer, run on a GGUF file."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import VocabExtenderError
from ..tokenizer.view import TokenizerView
from .comparing import Ids, Runtime

PROGRAM = "llama-tokenize"


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


def run(command: list) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", stdin=subprocess.DEVNULL)


def last_error(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stderr.strip().splitlines()
    return lines[-1][:300].rstrip(".") if lines else f"It ended with code {done.returncode}"


def tokenize(file: Path, text: str) -> tuple[Ids, str]:
    """The ids of one text, and what llama.cpp logged as it loaded the file."""
    with tempfile.TemporaryDirectory() as scratch:
        (prompt := Path(scratch, "prompt.txt")).write_bytes(text.encode())
        options = ["--model", str(file.absolute()), "--file", str(prompt), "--ids", "--no-bos", "--no-escape"]
        done = run([PROGRAM, *options])
    if done.returncode or not done.stdout.strip().endswith("]"):
        reason = last_error(done)
        raise VocabExtenderError(f"{PROGRAM} cannot read {file.name}: {reason}. Use the converter of the same release.")
    return json.loads(done.stdout[done.stdout.rindex("[") :]), done.stderr


def llama_cpp(file: Path, view: TokenizerView) -> Runtime:
    """The program takes one text at a time and loads the file for each. So a special token joins many into one."""
    roles = view.wrapper.eos_token, view.wrapper.sep_token, view.wrapper.bos_token
    separator = next((token for token in roles if token in view.added_ids and token != view.wrapper.unk_token), None)
    separator = separator or view.wrapper.eos_token or ""

    def encode(texts: Sequence[str]) -> list[Ids]:
        others, separator_id = [text for text in texts if text != separator], view.backend.token_to_id(separator) or 0
        parts: list[Ids] = [[]]
        ids = tokenize(file, separator.join([*others, ""]))[0] if separator and others else []
        for index in ids:
            if index == separator_id:
                parts.append([])
            else:
                parts[-1].append(index)
        if others and len(parts) == len(others) + 1:
            found = dict(zip(others, parts, strict=False)) | {separator: [separator_id]}
            return [found[text] for text in texts]
        if len(texts) == 1 or not separator:
            return [tokenize(file, text)[0] for text in texts]
        if (theirs := tokenize(file, separator)[0]) != [separator_id]:
            raise OtherVocabulary(
                f"llama.cpp gives other ids for {separator}, {theirs} in place of [{separator_id}], so {file.name} "
                "does not have this tokenizer. Export it again."
            )
        return encode(texts[: len(texts) // 2]) + encode(texts[len(texts) // 2 :])

    compared_alone = {token.content for token in view.added if not token.single_word}
    return Runtime(f"llama.cpp on {file.name}", encode, file.name, compared_alone=compared_alone)


class OtherVocabulary(VocabExtenderError):
    """The file disagrees even on the token that ends a text."""
