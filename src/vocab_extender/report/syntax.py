"""Advice as a shell command if the result's dict holds a `Command`, and otherwise as a Python call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._utils.messages import flags_of, for_command, quoted
from ..options import AuditOptions, TrimOptions, declared

COMMAND = "command"


@dataclass(frozen=True)
class Command:
    """What an audit was run on."""

    data: Sequence[str] = ()
    """The DATA arguments, and the flags that say how to read them."""
    source: Sequence[str] = ()
    """`--model` or `--tokenizer`, with its value."""


def own_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """An audit's options that differ from their defaults."""
    own = {name: options[name] for name, (_, item) in declared(AuditOptions).items() if options[name] != item.default}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in own.items()}


def line_for(report: Mapping[str, Any], call: str, options: Mapping[str, Any]) -> str:
    """The line to copy for `call`, with `options` and with those of the audit's options that the call takes."""
    own = {
        name: value
        for name, value in report.get("options", {}).items()
        if call != "trim" or name in declared(TrimOptions)
    }
    options = own | dict(options)
    if (command := report.get(COMMAND)) is None:
        return _python(call, options, takes_model="model" not in report["refusals"])
    # A model with one tokenizer would be taken for a pair, and a comparison needs no weights.
    source = ["--tokenizer", command.source[-1]] if call == "audit" else command.source
    words = ["vocab-extender", call, *command.data, *source]
    words += [word for name, value in options.items() for word in flags_of(name, "all" if value is None else value)]
    if call != "audit":
        stem = "shortened" if "compress" in options else "extended"
        if call == "trim":
            stem = "trimmed"
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 10_000))
        words += ["--output", next(name for name in names if not Path(name).exists())]
    return " ".join(map(quoted, words))


def phrased(result: Mapping[str, Any], text: str) -> str:
    return for_command(text) if COMMAND in result else text


def _python(call: str, options: dict[str, Any], *, takes_model: bool) -> str:
    source = "tokenizer, model" if takes_model else "tokenizer"
    if call == "audit":
        source = f"AutoTokenizer.from_pretrained({options.pop('tokenizer')!r})"
    dataset = f"dataset[{options.pop('split')!r}]" if "split" in options else "dataset"
    keywords = (f"{name}={name if callable(value) else repr(value)}" for name, value in options.items())
    return f"{call}({', '.join([dataset, source, *keywords])})"
