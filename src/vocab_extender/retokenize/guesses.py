"""The usual ways to call a tokenizer, as guesses that `proof` then has to prove."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any

from transformers import PreTrainedTokenizerBase

from .stored_ids import IGNORED, StoredIds, Survey

Examples = Mapping[str, list[Any]]
Field = tuple[str, str | None]
"""A column, and the key within it for a translation dict."""

COPY: Field = ("", None)
LONGEST = -1


@dataclass(frozen=True)
class Shape:
    """The length that ids are cut to, and the one that they are padded to: none, a number or `LONGEST`."""

    limit: int | None
    width: int | None


@dataclass(frozen=True)
class TokenizerCall:
    tokenizer: PreTrainedTokenizerBase
    outputs: tuple[str, ...]
    inputs: tuple[Field, ...]
    special_tokens: bool
    shape: Shape
    target: Field | None = None
    target_shape: Shape = Shape(None, None)
    label_padding: int | None = None

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in (*self.inputs, self.target or COPY) if name))

    @property
    def pads_to_longest(self) -> bool:
        return LONGEST in (self.shape.width, self.target_shape.width)

    def __call__(self, examples: Examples, like: Examples | None = None) -> dict[str, list[Any]]:
        """Encode a batch. With `like`, each example is padded as it is there, and not to the batch's longest."""
        tokenizer = self.tokenizer
        texts = [_values(examples, field) for field in self.inputs]
        encoded = tokenizer(
            *texts,
            is_split_into_words=isinstance(texts[0][0], list),
            add_special_tokens=self.special_tokens,
            truncation=self.shape.limit is not None,
            max_length=self.shape.limit,
            return_attention_mask=True,
            return_token_type_ids=True,
            return_special_tokens_mask=True,
            return_offsets_mapping="offset_mapping" in self.outputs,
            verbose=False,
        )
        fills = {
            "input_ids": tokenizer.pad_token_id,
            "attention_mask": 0,
            "token_type_ids": tokenizer.pad_token_type_id,
            "special_tokens_mask": 1,
            "offset_mapping": [0, 0],
        }
        like_ids = like["input_ids"] if like else None
        result: dict[str, list[Any]] = {
            name: self._pad(encoded[name], self.shape, fill, like_ids)
            for name, fill in fills.items()
            if name in encoded
        }
        result["length"] = list(map(len, result["input_ids"]))
        if self.target == COPY:
            result["labels"] = self._pad(encoded["input_ids"], self.shape, self.label_padding, like_ids)
        elif self.target is not None:
            limit = self.target_shape.limit
            targets = _values(examples, self.target)
            labels = tokenizer(text_target=targets, truncation=limit is not None, max_length=limit, verbose=False)
            result["labels"] = self._pad(
                labels["input_ids"], self.target_shape, self.label_padding, like["labels"] if like else None
            )
        return {name: result[name] for name in self.outputs}

    def _pad(
        self, examples: list[list[Any]], shape: Shape, fill: object, like: list[list[int]] | None
    ) -> list[list[Any]]:
        if shape.width is None:
            return examples
        width = max(map(len, examples)) if shape.width == LONGEST else shape.width
        widths = list(map(len, like)) if like else [width] * len(examples)
        padding = [[fill] * (width - len(example)) for example, width in zip(examples, widths, strict=True)]
        sides = (examples, padding) if self.tokenizer.padding_side == "right" else (padding, examples)
        return [[*left, *right] for left, right in zip(*sides, strict=True)]


def input_guesses(
    tokenizer: PreTrainedTokenizerBase, stored: StoredIds, text: Examples, columns: Sequence[str]
) -> Iterator[TokenizerCall]:
    aligned = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "offset_mapping")
    outputs = tuple(name for name in aligned if name in stored.types)
    fields = _fields(text, columns)
    survey = stored.survey("input_ids")
    has_target = "labels" in stored.integer_lists and (stored.survey("labels").widths != survey.widths).any()
    shapes = _shapes(tokenizer, survey, was_last_call=not has_target, has_mask="attention_mask" in outputs)
    for inputs, special, shape in product([*permutations(fields, 1), *permutations(fields, 2)], (True, False), shapes):
        yield TokenizerCall(tokenizer, outputs, inputs, special, shape)


def label_guesses(
    call: TokenizerCall, stored: StoredIds, text: Examples, columns: Sequence[str]
) -> Iterator[TokenizerCall]:
    call = replace(call, outputs=(*call.outputs, "labels"))
    shapes = _shapes(call.tokenizer, stored.survey("labels"), was_last_call=True, has_mask=False)
    targets = [(COPY, call.shape), *product(_fields(text, columns), shapes)]
    for (target, shape), fill in product(targets, (IGNORED, stored.pad_id)):
        yield replace(call, target=target, target_shape=shape, label_padding=fill)


def _fields(text: Examples, columns: Sequence[str]) -> list[Field]:
    fields: list[Field] = []
    for name in columns:
        first = text[name][0]
        fields += [(name, key) for key in first] if isinstance(first, dict) else [(name, None)]
    return fields


def _values(examples: Examples, field: Field) -> list[Any]:
    name, key = field
    return [(value[key] if key else value) or "" for value in examples[name]]


def _shapes(tokenizer: PreTrainedTokenizerBase, survey: Survey, *, was_last_call: bool, has_mask: bool) -> list[Shape]:
    """First that nothing was cut, then that the longest examples were."""
    longest = int(survey.widths.max())
    # Uncut examples do not show their limit. The tokenizer's last call may, and the model's own limit holds anyway.
    left_on = tokenizer.backend_tokenizer.truncation if was_last_call and tokenizer.is_fast else None
    limits = [left_on["max_length"] if left_on else 0, tokenizer.model_max_length]
    roomy = next((limit for limit in limits if longest <= limit < 1e9), None)
    if not survey.padded:
        # If all examples were cut, the collator may rely on their equal length.
        keeps_width = survey.uniform and has_mask and tokenizer.pad_token_id is not None
        cut = Shape(longest, longest if keeps_width else None)
        return [cut] if roomy == longest else [Shape(roomy, None), cut]
    if not survey.uniform:
        return [Shape(roomy, LONGEST), Shape(longest, LONGEST)]
    fixed = Shape(longest, longest)
    return [fixed] if survey.lengths.max() < longest or roomy == longest else [Shape(roomy, LONGEST), fixed]
