"""Messages that name options. The command spells those as flags, and never touches the values that they quote."""

import ast
import os
import re
import shlex
from collections.abc import Collection
from typing import Any

_OPTION = re.compile(r"\b([a-z_]+)=(?:(True|False|\d+|'\w+')|\{(\w+)\})?")
_SENTENCE_END = re.compile(r"(?<=\.) ")


class Message(str):
    """Text that remembers its parts. `message` makes one."""

    template: str
    values: dict[str, Any]


def message(template: str, /, **values: Any) -> Message:
    """`template.format(**values)`. A path, and any other text of the user's, must be one of the values."""
    text = Message(template.format(**values))
    text.template, text.values = template, values
    return text


def for_command(text: object) -> str:
    """A text or an error, with `keep_marks=True` as `--keep-marks`, and so on."""
    if isinstance(text, Exception) and text.args and isinstance(text.args[0], Message):
        text = text.args[0]
    if not isinstance(text, Message):
        return str(text)
    values = {name: for_command(v) if isinstance(v, Message | Exception) else v for name, v in text.values.items()}

    def as_flags(match: re.Match[str]) -> str:
        value = values[match[3]] if match[3] else ast.literal_eval(match[2] or "None")
        return " ".join(map(quoted, flags_of(match[1], value))).replace("{", "{{").replace("}", "}}")

    return _OPTION.sub(as_flags, text.template).format(**values)


def without_advice(text: str, options: Collection[str]) -> str:
    """The text without its sentences that name one of these options. The option `extend` is the call itself."""
    if not isinstance(text, Message) or not options:
        return text
    advice = re.compile("|".join(r"(?i:\bextend(ing)?\b)" if name == "extend" else rf"\b{name}=" for name in options))
    sentences = (sentence for sentence in _SENTENCE_END.split(text.template) if not advice.search(sentence))
    return message(" ".join(sentences), **text.values)


def flags_of(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, list):
        return [word for item in value for word in (flag.removesuffix("s"), item)]
    if value is None and name in ("columns", "tokens", "special_tokens"):
        return [flag.removesuffix("s")]
    if value is None or isinstance(value, bool):
        return [f"--no-{flag[2:]}" if value is False else flag]
    return [flag, str(value)]


def quoted(word: str) -> str:
    """So that the shell takes it as text, and the terminal shows it as text."""
    if os.name == "nt":  # PowerShell's rule.
        return word if re.fullmatch(r"[\w./\\:=-]+", word) else "'" + word.replace("'", "''") + "'"
    if word.isprintable():
        return shlex.quote(word)
    escapes = (c if c.isalnum() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)) for c in word)
    return f"$'{''.join(escapes)}'"
