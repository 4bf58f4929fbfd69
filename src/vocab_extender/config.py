"""The options that the public calls share, checked once."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from typing import Any, TypedDict

from .errors import VocabExtenderError

Segmenter = Callable[[str], Iterable[str]]


class AuditOptions(TypedDict, total=False):
    columns: str | Iterable[str] | None
    max_rows: int | None
    sample_size: int | None
    segmenter: str | Segmenter | None
    num_proc: int | None


class ExtendOptions(AuditOptions, total=False):
    min_word_count: int
    max_words: int | None
    tokens: str | Iterable[str]
    compress: int


@dataclass(frozen=True, slots=True)
class Options:
    columns: tuple[str, ...] | None = None
    max_rows: int | None = None
    sample_size: int | None = 10_000
    segmenter: str | Segmenter | None = None
    num_proc: int | None = None
    min_word_count: int = 10
    max_words: int | None = 1000
    tokens: tuple[str, ...] = ()
    compress: int = 0

    @property
    def changes_clean_text(self) -> bool:
        return bool(self.tokens or self.compress)


def parse_options(given: Mapping[str, Any], accepted: type) -> Options:
    """Check keyword arguments against `AuditOptions` or `ExtendOptions`, and fill in the defaults."""
    names = list(accepted.__annotations__)
    for name in given:
        if name not in names:
            close = get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(names)}."
            raise VocabExtenderError(f"There is no option {name!r} here. {hint}")
    values = dict(given)
    if values.get("columns") is not None:
        values["columns"] = _strings("columns", values["columns"])
        if not values["columns"]:
            raise VocabExtenderError("columns is empty. Name at least one column, or leave it out.")
    if "tokens" in values:
        values["tokens"] = _strings("tokens", values["tokens"])
    options = Options(**values)
    for name, least in ("max_rows", 1), ("sample_size", 1), ("num_proc", 1), ("max_words", 0):
        check_count(name, getattr(options, name), least, optional=True)
    check_count("min_word_count", options.min_word_count, 1)
    check_count("compress", options.compress, 0)
    if options.segmenter not in (None, "jieba", "cantonese") and not callable(options.segmenter):
        raise VocabExtenderError(
            f"segmenter={options.segmenter!r} is not known. Pass 'jieba', 'cantonese' or a function from text to words."
        )
    return options


def check_count(name: str, value: object, least: int, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        also = ", or None" if optional else ""
        raise VocabExtenderError(f"{name} must be a whole number of at least {least}{also}, not {value!r}.")


def _strings(name: str, value: Any) -> tuple[str, ...]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    for item in items:
        if not isinstance(item, str) or any("\ud800" <= character <= "\udfff" for character in item):
            raise VocabExtenderError(f"{name} must be a string or strings of valid text, but holds {item!r}.")
    # A set's order changes with the hash seed, and the ids would follow it.
    return tuple(sorted(items) if isinstance(value, set | frozenset) else dict.fromkeys(items))
