"""Flags made from the library's options and from `Reading`, so that each is declared once."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from ..errors import VocabExtenderError
from ..options import Call, Names, Option, Options, Strings, declared, resolve_options
from .readers.flags import Reading

READING_FLAGS = [item for item in fields(Reading) if item.name not in ("scratch", "matters", *declared(Options))]


def with_flags(kind: type, only: Collection[str] = ()) -> Callable[[Call], Call]:
    """Spell out a command's `**flags`: the options of `kind`, or `only` some, and those that say how to read DATA."""

    def decorate(command: Call) -> Call:
        signature = inspect.signature(command)
        parameters = [item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD]
        flags = {name: _flag(name, hint, option) for name, (hint, option) in declared(kind).items()}
        flags = {name: flags[name] for name in only or flags}
        flags |= {item.name: (item.type, item.default) for item in READING_FLAGS}
        for name, (hint, default) in flags.items():
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint))
        vars(command)["__signature__"] = signature.replace(parameters=parameters)
        command.__annotations__ = {item.name: item.annotation for item in parameters}
        return command

    return decorate


def _flag(name: str, hint: Any, option: Option) -> tuple[Any, Any]:
    """The flag's type and its default."""
    flag, types = _flag_name(name), {hint, *get_args(hint)}
    if hint in (Strings, Names) or name == "columns":
        names = dict.fromkeys([flag.removesuffix("s"), flag])
        return Annotated[list[str] | None, typer.Option(*names, help=f"{option.meaning} Repeat for more.")], None
    if bool in types:
        return Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=option.meaning)], option.default
    if _takes_all(hint, option):
        return Annotated[str, typer.Option(help=option.meaning, metavar="N|all")], str(option.default)
    kind = int | None if int in types else str | None
    return Annotated[kind, typer.Option(help=option.meaning)], option.default


def _takes_all(hint: Any, option: Option) -> bool:
    """Whether the option is a limit for which `None` means no limit. Its flag then takes `all`."""
    return hint == int | None and option.default is not None


def _flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, [])}


def options_of(flags: Mapping[str, Any]) -> Options:
    values = given_flags(flags)
    for name, (hint, option) in declared(Options).items():
        if name in values and _takes_all(hint, option):
            text = values[name].lower()
            if text not in ("all", "none") and not text.isdecimal():
                raise VocabExtenderError(f"{_flag_name(name)} takes a whole number or 'all', not {text!r}.")
            values[name] = int(text) if text.isdecimal() else None
    return resolve_options(values)


def reading_of(flags: Mapping[str, Any], scratch: Path) -> Reading:
    return Reading(scratch, **{item.name: flags[item.name] for item in fields(Reading) if item.name in flags})
