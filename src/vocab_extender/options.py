"""What the public calls take. Each option is declared here once, with its default, its meaning and its check."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial, wraps
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias, TypedDict, TypeVar, cast

from ._utils.messages import message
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
Names = Strings | Mapping[str, object]
Segmenter = Callable[[str], Iterable[str]]
Preprocess = Callable[[Any], Mapping[str, Any]]
Call = TypeVar("Call", bound=Callable[..., Any])

_SURROGATE = re.compile("[\ud800-\udfff]")
ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
USE_COMPRESS = "To learn the pieces of a language, pass its text and compress=, such as compress=2000."


class Option(NamedTuple):
    """`check` takes the option's name and a value, and returns the value to use or raises."""

    default: Any
    check: Callable[[str, Any], Any]
    meaning: str


def check_count(name: str, value: Any, least: int = 1, *, optional: bool = True) -> Any:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if (is_whole and value >= least) or (value is None and optional):
        return value
    also = ", or None" if optional else ""
    raise VocabExtenderError(f"{name} must be a whole number of at least {least}{also}, not {value!r}.")


def _strings(name: str, value: object) -> tuple[str, ...]:
    items: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    for item in items:
        if not isinstance(item, str) or _SURROGATE.search(item):
            raise VocabExtenderError(f"{name} must be a string or strings of valid text, but holds {item!r}.")
    # A set's order changes with the hash seed, and the ids would follow it.
    return tuple(sorted(items) if isinstance(value, set | frozenset) else dict.fromkeys(items))


def _names(name: str, value: object) -> dict[str, str | None]:
    """Each token, with its description if it has one."""
    if isinstance(value, os.PathLike) or hasattr(value, "get_vocab") or hasattr(value, "id_to_piece"):
        raise VocabExtenderError(message(f"{name}= takes words, and not a file or a tokenizer. {USE_COMPRESS}"))
    if not isinstance(value, Mapping):
        return dict.fromkeys(_strings(name, value))
    descriptions = {key: value[key] if isinstance(value[key], str) else None for key in _strings(name, value)}
    for key, description in descriptions.items():
        if value[key] is None or isinstance(value[key], Integral):
            continue
        is_role = key in ROLES or key.endswith("_special_tokens") or (name != "tokens" and key.endswith("_token"))
        if is_role:
            texts = list(map(str, value[key])) if isinstance(value[key], list | tuple) else [str(value[key])]
            then = f" Then set tokenizer.{key} = {texts[0]!r}." if key in ROLES and texts else ""
            raise VocabExtenderError(
                f"In {name}, each key is a token and its value a description, so {key!r} would become a token. Pass "
                f"special_tokens={texts!r:.100}.{then}"
            )
        if description is not None and not _strings(name, description)[0].strip(" "):
            raise VocabExtenderError(f"The description of {key!r:.60} is empty. Describe the token, or pass None.")
    return descriptions


def _column_names(name: str, value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    if not (names := _strings(name, value)):
        raise VocabExtenderError("columns is empty. Name at least one column, or leave it out.")
    return names


def _filled_strings(name: str, value: object) -> tuple[str, ...]:
    if "" in (texts := _strings(name, value)):
        raise VocabExtenderError(f"{name} holds an empty string. Name a character or a word.")
    return texts


def _one_of(choices: tuple[object, ...], name: str, value: object) -> object:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise VocabExtenderError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


_yes_or_no = partial(_one_of, (True, False, None))


def _segmenter(name: str, value: object) -> object:
    if value not in (None, "jieba", "cantonese") and not callable(value):
        raise VocabExtenderError(
            f"The segmenter {value!r} is not known. Pass 'jieba', 'cantonese' or a function from text to words."
        )
    return value


class TextOptions(TypedDict, total=False):
    """Which text is read."""

    columns: Annotated[
        str | Sequence[str] | None,
        Option(None, _column_names, "The columns to read. By default all that hold text. Only an audit reads labels."),
    ]
    max_rows: Annotated[
        int | None, Option(None, check_count, "Read only the first examples. A stream that never ends needs it.")
    ]


class ScanOptions(TextOptions, total=False):
    num_proc: Annotated[int | None, Option(None, check_count, "The processes that scan a Dataset.")]


class TrimOptions(ScanOptions, total=False):
    """Which tokens stay. Only `trim` takes these."""

    size: Annotated[
        int | None, Option(None, check_count, "The tokens to keep. By default, enough that unseen text grows under 1%.")
    ]
    keep: Annotated[Strings, Option((), _filled_strings, "Tokens or texts whose tokens must stay.")]


class AuditOptions(ScanOptions, total=False):
    """How it is scanned."""

    sample_size: Annotated[
        int | None, Option(10_000, check_count, "The examples on which tokens are counted. Loss is counted on all.")
    ]
    segmenter: Annotated[
        str | Segmenter | None,
        Option(None, _segmenter, '"jieba", "cantonese" or a function from text to words, for scripts without spaces.'),
    ]


class TokenOptions(TypedDict, total=False):
    """Which tokens are chosen. A plan has these settled."""

    min_word_count: Annotated[
        int,
        Option(
            10,
            partial(check_count, optional=False),
            "A token of more than one character must occur in this many distinct examples, unless you name it.",
        ),
    ]
    max_words: Annotated[
        int | None, Option(1000, partial(check_count, least=0), "The most lost words to add, best savings first.")
    ]
    tokens: Annotated[
        Names, Option((), _names, "Words and markers to have as single tokens, or a dict of them with descriptions.")
    ]
    exclude: Annotated[Strings, Option((), _filled_strings, "Characters or words that no new token may hold.")]
    compress: Annotated[
        int,
        Option(0, partial(check_count, least=0, optional=False), "Learn up to this many tokens that shorten the text."),
    ]
    special_tokens: Annotated[
        Names, Option((), _names, 'The same for markers that decoding can skip, such as "<|end|>" or a language code.')
    ]
    reuse_reserved: Annotated[
        bool,
        Option(
            False,
            partial(_one_of, (True, False)),
            "Give the new tokens the ids of reserved ones, such as [unused0], so that the model keeps its shape.",
        ),
    ]
    keep_marks: Annotated[
        bool | None, Option(None, _yes_or_no, "Keep accents and vowel signs. By default, if the text needs them.")
    ]
    keep_whitespace: Annotated[
        bool | None,
        Option(None, _yes_or_no, "Keep line breaks, tabs and indentation. By default, if the model will write code."),
    ]
    byte_fallback: Annotated[
        bool, Option(False, partial(_one_of, (True, False)), "Spell any character that has no token in bytes.")
    ]


class RowOptions(TypedDict, total=False):
    """How the model's new rows start."""

    init: Annotated[
        Literal["mean", "fitted"] | None,
        Option(
            None,
            partial(_one_of, ("mean", "fitted", None)),
            'How new rows start: "mean" of their pieces, or "fitted" to the text. By default, fitted after compress.',
        ),
    ]
    pad_to_multiple_of: Annotated[
        int | None, Option(None, check_count, "Give the model's matrices a multiple of this many rows.")
    ]


class ProposeOptions(AuditOptions, TokenOptions):
    pass


class ApplyOptions(TextOptions, RowOptions):
    pass


class Options(ProposeOptions, RowOptions):
    """All of them. Past `checked`, every key is there."""


def declared(kind: type) -> dict[str, tuple[Any, Option]]:
    """The type and the declaration of each option of one of the classes above."""
    return {name: (hint.__origin__, hint.__metadata__[0]) for name, hint in kind.__annotations__.items()}


def resolve_options(given: Mapping[str, Any]) -> Options:
    """Every option, as given or by default."""
    return cast("Options", values_of(Options, given))


def values_of(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item.check(name, given.get(name, item.default)) for name, (_, item) in declared(kind).items()}


def descriptions_in(options: TokenOptions) -> dict[str, str | None]:
    """All the named tokens of checked options."""
    tokens, special = (
        cast("dict[str, str | None]", names or {}) for names in (options["tokens"], options["special_tokens"])
    )
    return tokens | {name: description or tokens.get(name) for name, description in special.items()}


def changes_clean_text(options: TokenOptions) -> bool:
    """Whether text without loss may get other ids."""
    adds_pieces = options["tokens"] or options["compress"] or options["special_tokens"]
    return bool(adds_pieces or options["keep_marks"] or options["keep_whitespace"])


def takes(kind: type) -> Callable[[Call], Call]:
    """Spell out a call's `**options` in its signature and under its `Args:`, and refuse any other keyword."""

    def decorate(function: Call) -> Call:
        signature, options = inspect.signature(function), declared(kind)
        parameters = [item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD]
        for name, (hint, item) in options.items():
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=item.default, annotation=hint)
            parameters.append(keyword)
        names = [item.name for item in parameters if item.name != "self"]

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            for name in sorted(kwargs.keys() - names):
                close = get_close_matches(name, names, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(names)}."
                raise VocabExtenderError(f"There is no option {name!r} here. {hint}")
            return function(*args, **kwargs)

        vars(call)["__signature__"] = signature.replace(parameters=parameters)
        call.__doc__ = with_options(function.__doc__, kind)
        return cast("Call", call)

    return decorate


def with_options(docstring: str | None, kind: type) -> str:
    """The docstring with a line for each option in place of the line `**options`."""
    lines = [f"    {name}: {item.meaning}" for name, (_, item) in declared(kind).items()]
    return inspect.cleandoc(docstring or "").replace("    **options", "\n".join(lines))
