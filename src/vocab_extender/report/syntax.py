"""Advice in the syntax at hand. The command puts a `Command` into a result's dict, and else the reader is in Python."""

import ast
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..options import Options, TrimOptions, declared

COMMAND = "command"
_OPTION = re.compile(rf"\b({'|'.join(declared(Options) | declared(TrimOptions))})=(True|False|\d+|'\w+'|\[.*?'\])?")


@dataclass(frozen=True)
class Command:
    """What an audit was run on."""

    data: Sequence[str] = ()
    """The DATA arguments, and the flags that say how to read them."""
    source: Sequence[str] = ()
    """`--model` or `--tokenizer`, with its value."""
    segmenter: str | None = None


def line_for(result: Mapping[str, Any], call: str, options: Mapping[str, Any]) -> str:
    if (command := result.get(COMMAND)) is None:
        return _python(call, dict(options))
    # A model with one tokenizer would be taken for a pair, and a comparison needs no weights.
    source = ["--tokenizer", command.source[-1]] if call == "audit" else command.source
    words = ["vocab-extender", call, *command.data, *source]
    words += ["--segmenter", command.segmenter] if command.segmenter and call != "trim" else []
    words += [word for name, value in options.items() for word in _flags(name, value)]
    if call != "audit":
        stem = "trimmed" if call == "trim" else "shortened" if "compress" in options else "extended"
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 10_000))
        words += ["--output", next(name for name in names if not Path(name).exists())]
    return " ".join(map(quoted, words))


def phrased(result: Mapping[str, Any], message: str) -> str:
    return in_flags(message) if COMMAND in result else message


def in_flags(message: str) -> str:
    """The message with `keep_marks=True` as `--keep-marks`, and so on."""

    def flags(match: re.Match[str]) -> str:
        try:
            return " ".join(map(quoted, _flags(match[1], ast.literal_eval(match[2] or "None"))))
        except (SyntaxError, ValueError):  # The user's own text can look like an option.
            return match[0]

    return _OPTION.sub(flags, message)


def quoted(word: str) -> str:
    """So that the shell takes it as text, and the terminal shows it as text."""
    if os.name == "nt":  # PowerShell's rule.
        return word if re.fullmatch(r"[\w./\\:=-]+", word) else "'" + word.replace("'", "''") + "'"
    if word.isprintable():
        return shlex.quote(word)
    escapes = (c if c.isalnum() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)) for c in word)
    return f"$'{''.join(escapes)}'"


def _flags(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, list):
        return [word for item in value for word in (flag.removesuffix("s"), item)]
    if value is None and name in ("columns", "tokens", "special_tokens"):
        return [flag.removesuffix("s")]
    if value is None or isinstance(value, bool):
        return [f"--no-{flag[2:]}" if value is False else flag]
    return [flag, str(value)]


def _python(call: str, options: dict[str, Any]) -> str:
    source = "tokenizer, model"
    if call == "audit":
        source = f"AutoTokenizer.from_pretrained({options.pop('tokenizer')!r})"
    dataset = f"dataset[{options.pop('split')!r}]" if "split" in options else "dataset"
    return f"{call}({', '.join([dataset, source, *(f'{k}={v!r}' for k, v in options.items())])})"
