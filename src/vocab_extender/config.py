"""What the public calls take: the types of their arguments, and their options, checked once."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import wraps
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeAlias, TypeVar

from .errors import VocabExtenderError

if TYPE_CHECKING:
    import torch
    from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict
    from peft import PeftModel
    from tokenizers import Tokenizer
    from tokenizers.implementations import BaseTokenizer
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

AnyDataset: TypeAlias = "Dataset | IterableDataset | DatasetDict | IterableDatasetDict"
TextData: TypeAlias = "AnyDataset | torch.utils.data.Dataset | Iterable[str | Mapping[str, Any] | None]"
AnyTokenizer: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin | Tokenizer | BaseTokenizer"
AnyModel: TypeAlias = "PreTrainedModel | PeftModel"
Strings = str | Iterable[str]
Init = Literal["mean", "fitted"]
Segmenter = Callable[[str], Iterable[str]]
Preprocess = Callable[[Any], Mapping[str, Any]]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PLAN_OPTIONS = ("min_word_count", "max_words", "tokens", "exclude", "compress", "special_tokens", "keep_marks")
"""The options that choose tokens."""
READING_OPTIONS = ("columns", "max_rows", "sample_size", "segmenter", "num_proc")


@dataclass(frozen=True)
class Options:
    columns: tuple[str, ...] | None = None
    max_rows: int | None = None
    sample_size: int | None = 10_000
    segmenter: str | Segmenter | None = None
    num_proc: int | None = None
    min_word_count: int = 10
    max_words: int | None = 1000
    tokens: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    compress: int = 0
    special_tokens: tuple[str, ...] = ()
    keep_marks: bool = False
    init: str | None = None
    pad_to_multiple_of: int | None = None

    @property
    def changes_clean_text(self) -> bool:
        return bool(self.tokens or self.compress or self.special_tokens or self.keep_marks)


def options_in(arguments: Mapping[str, Any]) -> Options:
    """Pick the options out of a call's arguments, and check them."""
    values = {field.name: arguments[field.name] for field in fields(Options) if field.name in arguments}
    values |= {name: _strings(name, values[name]) for name in ("tokens", "exclude", "special_tokens") if name in values}
    if values.get("columns") is not None:
        values["columns"] = _strings("columns", values["columns"])
        if not values["columns"]:
            raise VocabExtenderError("columns is empty. Name at least one column, or leave it out.")
    options = Options(**values)
    for name, least in (
        ("max_rows", 1),
        ("sample_size", 1),
        ("num_proc", 1),
        ("pad_to_multiple_of", 1),
        ("max_words", 0),
    ):
        check_count(name, getattr(options, name), least, optional=True)
    check_count("min_word_count", options.min_word_count, 1)
    if "" in options.exclude:
        raise VocabExtenderError("exclude holds an empty string. Name a character or a word.")
    check_count("compress", options.compress, 0)
    if options.init not in (None, "mean", "fitted"):
        raise VocabExtenderError(f"init={options.init!r} is not known. Pass 'mean' or 'fitted', or leave it out.")
    if not isinstance(options.keep_marks, bool):
        raise VocabExtenderError(f"keep_marks must be True or False, not {options.keep_marks!r}.")
    if options.segmenter not in (None, "jieba", "cantonese") and not callable(options.segmenter):
        raise VocabExtenderError(
            f"segmenter={options.segmenter!r} is not known. Pass 'jieba', 'cantonese' or a function from text to words."
        )
    return options


def explains_unknown_options(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A misspelt keyword is bad input like any other, so it gets our error and a suggestion."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]

    @wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for name in sorted(kwargs.keys() - names):
            close = get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(names)}."
            raise VocabExtenderError(f"There is no option {name!r} here. {hint}")
        return function(*args, **kwargs)

    return checked


def check_count(name: str, value: object, least: int, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        also = ", or None" if optional else ""
        raise VocabExtenderError(f"{name} must be a whole number of at least {least}{also}, not {value!r}.")


def _strings(name: str, value: object) -> tuple[str, ...]:
    items: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    for item in items:
        if not isinstance(item, str) or any("\ud800" <= character <= "\udfff" for character in item):
            raise VocabExtenderError(f"{name} must be a string or strings of valid text, but holds {item!r}.")
    # A set's order changes with the hash seed, and the ids would follow it.
    return tuple(sorted(items) if isinstance(value, set | frozenset) else dict.fromkeys(items))
