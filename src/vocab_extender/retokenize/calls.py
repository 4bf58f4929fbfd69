"""Finding how a dataset was tokenized: by the user's function, or else by one of the usual calls for each column."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations, product
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..data.cells import LABEL_KEYS, holds_text, strings_in
from ..data.split import Split
from ..options import Preprocess
from ..tokenizer.components import keeping_settings
from .history import History
from .retokenizer import Examples, FunctionRetokenizer, Unrepeatable, as_lists
from .stored_ids import IGNORED, IntegerColumn, StoredIds, evenly_spaced

LONGEST = -1
ID_OUTPUTS = "input_ids", "labels"
OUTPUTS = *ID_OUTPUTS, "attention_mask", "token_type_ids", "special_tokens_mask", "offset_mapping", "length"
Shape = tuple[int | None, int | None]
"""A limit and a width."""
Field = tuple[str, str | None]
"""A column, and the key within it for a translation dict."""


@dataclass(frozen=True)
class TokenizerCall:
    """Ids are cut to `limit`, and padded to `width`: a number or `LONGEST`. `labels` has `IGNORED` for padding."""

    tokenizer: PreTrainedTokenizerBase
    fields: tuple[Field, ...]
    is_target: bool
    special_tokens: bool
    limit: int | None
    width: int | None
    outputs: dict[str, str]
    """For each column that it makes, which of the `OUTPUTS` that is."""
    truncation: str

    def texts(self, examples: Examples) -> list[list[Any]]:
        return [[(cell[key] if key else cell) or "" for cell in examples[name]] for name, key in self.fields]

    def __call__(self, examples: Examples) -> dict[str, list[Any]]:
        texts = self.texts(examples)
        keywords = ("text_target", "text_pair_target") if self.is_target else ("text", "text_pair")
        encoded = self.tokenizer(
            **dict(zip(keywords, texts, strict=False)),
            is_split_into_words=isinstance(texts[0][0], list),
            add_special_tokens=self.special_tokens,
            truncation=self.limit is not None and self.truncation,
            padding={None: False, LONGEST: "longest"}.get(self.width, "max_length"),
            max_length=self.limit,
            return_attention_mask=True,
            return_token_type_ids=True,
            return_special_tokens_mask=True,
            return_offsets_mapping="offset_mapping" in self.outputs.values(),
            verbose=False,
        )
        encoded["length"] = list(map(len, encoded["input_ids"]))
        if "labels" in self.outputs.values():
            pairs = zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
            encoded["labels"] = [[i if is_real else IGNORED for i, is_real in zip(*p, strict=True)] for p in pairs]
        return {column: encoded[output] for column, output in self.outputs.items()}


def find_calls(stored: StoredIds, text: Dataset, history: History) -> FunctionRetokenizer:
    """A call for each column of ids that has one, with the other columns that it makes, such as the mask."""
    fields = [
        (name, key)
        for name in Split(text).text_columns
        for key in (text[0][name] if isinstance(text[0][name], dict) else [None])
    ]
    calls: list[TokenizerCall] = []
    for column in stored.columns:
        made = {name for call in calls for name in call.outputs}
        if column.name in made:
            continue
        examples = _varied_examples(stored, column)
        works = partial(_gives_stored_ids, stored, text, history, examples)
        guesses = list(_guesses(history, stored, column, fields))
        if (call := next(filter(works, guesses), None)) is None:
            continue
        # The same call on other columns.
        for rival in (guess for guess in guesses if guess != call and replace(guess, fields=call.fields) == call):
            if works(rival) and len({_new_ids(c, text[examples.tolist()], history) for c in (call, rival)}) > 1:
                raise Unrepeatable(f"both {call.fields[0][0]!r} and {rival.fields[0][0]!r} give its {column.name!r}")
        names = [name for name in stored.types if stored.holds_integers(name) and name != column.name]
        later = list(stored.types)[list(stored.types).index(column.name) :]
        for name in (name for name in names if name not in made or name in later):
            # Masks without padding are all alike. Then a name is a hint, and the ids before it are the likelier source.
            outputs = sorted(OUTPUTS, key=lambda output: output not in name)
            if output := next((o for o in outputs if works(replace(call, outputs={name: o}))), None):
                call.outputs[name] = output
        calls.append(call)
    if not calls:
        raise Unrepeatable(f"row 0 has other {stored.columns[0].name!r} than any plain call gives")
    return _retokenizer(stored, text, history, calls)


def _guesses(
    history: History, stored: StoredIds, column: IntegerColumn, fields: list[Field]
) -> Iterator[TokenizerCall]:
    tokenizer, inputs = history.held.wrapper, [*permutations(fields, 1), *permutations(fields, 2)]
    shapes = _limits_and_widths(tokenizer, stored, column) if len(column.path) == 1 else []
    is_target = (True, False) if column.name == "labels" else (False, True)
    for target, special, texts, (limit, width), output in product(is_target, (True, False), inputs, shapes, ID_OUTPUTS):
        if output == "labels" and not width:  # Without padding, they are the same as `input_ids`.
            continue
        ways = ["longest_first", "only_second", "only_first"] if limit and len(texts) > 1 else ["longest_first"]
        for truncation in ways:
            yield TokenizerCall(tokenizer, texts, target, special, limit, width, {column.name: output}, truncation)


def _limits_and_widths(tokenizer: Any, stored: StoredIds, column: IntegerColumn) -> list[Shape]:
    """The guesses in the order to try: first that nothing was truncated, and then that the longest examples were."""
    longest, is_uniform = int(column.widths.max()), np.ptp(column.widths) == 0
    lengths = stored.unpadded_lengths(column)
    # Uncut examples do not show their limit. The tokenizer's last call may, and the model's own limit holds anyway.
    is_last = column.widths.tobytes() == stored.columns[-1].widths.tobytes()
    last_truncation = tokenizer.backend_tokenizer.truncation if is_last and tokenizer.is_fast else None
    limits = [last_truncation["max_length"] if last_truncation else 0, tokenizer.model_max_length]
    known_limit = next((limit for limit in limits if longest <= limit < 1e9), None)
    # If all examples were cut, the collator may rely on their equal length.
    has_mask = any(other.highest.max() == 1 and (other.widths == longest).all() for other in stored.integers)
    cut = (longest, longest if has_mask and column.name != "labels" else None)
    plain: list[Shape] = (
        [cut, (longest, None)] if known_limit == longest else [(known_limit, None), cut, (longest, None)]
    )
    if (lengths == column.widths).all():
        return plain
    if is_uniform and (lengths.max() < longest or known_limit == longest):
        return [*plain, (longest, longest)]
    return [(known_limit, None), (known_limit, LONGEST), (longest, None), (longest, longest if is_uniform else LONGEST)]


def _varied_examples(stored: StoredIds, column: IntegerColumn) -> np.ndarray:
    """Some from all over the set, from the shortest to the longest, and some with UNK."""
    by_length = np.argsort(stored.unpadded_lengths(column), kind="stable")
    kinds = np.arange(len(by_length)), by_length, by_length[-8:], np.flatnonzero(stored.unks[column.name])
    return np.unique(np.concatenate(list(map(evenly_spaced, kinds))))


def _new_ids(call: TokenizerCall, examples: Examples, history: History) -> tuple[int, ...]:
    """The ids that the newest tokenizer gives. Unlike the old ids, they tell apart texts that differ in lost text."""
    view, texts = history.newest, strings_in(call.texts(examples))
    return tuple(index for encoding in view.encode(view.encoder, texts, ids_only=True) for index in encoding.ids)


def _gives_stored_ids(
    stored: StoredIds, text: Dataset, history: History, examples: np.ndarray, call: TokenizerCall
) -> bool:
    retokenizer = _retokenizer(stored, text, history, [call])
    with suppress(Exception):  # Beside `Unrepeatable`, the tokenizer refuses some guesses, as it does chat messages.
        retokenizer.prove_batch(examples[:2])  # Most wrong guesses fail cheaply here.
        retokenizer.prove_batch(examples)
        return True
    return False


def _retokenizer(stored: StoredIds, text: Dataset, history: History, calls: list[TokenizerCall]) -> FunctionRetokenizer:
    columns = list(dict.fromkeys(name for call in calls for name, _ in call.fields))
    outputs = list(dict.fromkeys(name for call in calls for name in call.outputs))
    pads = any(call.width == LONGEST for call in calls)
    return FunctionRetokenizer(stored, text, history, columns, outputs, partial(_call_all, calls), pads)


def _call_all(calls: list[TokenizerCall], examples: Examples) -> dict[str, list[Any]]:
    return {name: values for call in calls for name, values in call(examples).items()}


def users_function(stored: StoredIds, text: Dataset, history: History, preprocess: Preprocess) -> FunctionRetokenizer:
    """A retokenizer that calls `preprocess`, once that has given the stored ids for a sample."""
    examples = _varied_examples(stored, stored.columns[0])
    batch = text[examples.tolist()]
    with keeping_settings(history.held.backend):
        try:
            result = dict(preprocess(dict(batch)))
        except Exception as error:
            raise Unrepeatable(f"preprocess raised {error!r} on a batch with the columns {list(batch)}") from error
        outputs = [name for name in result if name in stored.types and not holds_text(stored.types[name])]
        if not outputs or any(len(result[name]) != len(examples) for name in outputs):
            raise Unrepeatable("preprocess does not return one row of ids for each row of its batch")
        columns = fed_columns(preprocess, batch, Split(text).text_columns)
        retokenizer = FunctionRetokenizer(stored, text, history, columns, outputs, preprocess, pads_to_longest=False)
        shortest = int(stored.unpadded_lengths(stored.columns[0])[examples].argmin())
        alone = retokenizer.encode(text[[int(examples[shortest])]])
    pads = any(alone[name][0] != as_lists(result[name][shortest]) for name in outputs)
    retokenizer = replace(retokenizer, pads_to_longest=pads)
    retokenizer.prove_batch(examples)
    return retokenizer


def fed_columns(function: Preprocess, examples: Examples, candidates: Sequence[str]) -> list[str]:
    """The text columns that reach the tokenizer: those where other text gives other ids."""

    def ids(batch: Examples) -> Examples:
        result = {key: as_lists(value) for key, value in function(dict(batch)).items() if key not in candidates}
        return {key: value for key, value in result.items() if isinstance(value[0], list | dict)}

    expected, fed = ids(examples), []
    for name in candidates:
        with suppress(Exception):  # A column of labels is looked up, and an altered label is not found.
            if ids({**examples, name: list(map(_altered, examples[name]))}) != expected:
                fed.append(name)
    return fed


def _altered(value: object) -> object:
    if isinstance(value, dict):
        return {key: item if key in LABEL_KEYS else _altered(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_altered(item) for item in value]
    return f"a 1 {value}" if isinstance(value, str) else value
