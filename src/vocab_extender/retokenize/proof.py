"""Finding how a dataset was tokenized, and proving it on a sample.

Nothing is taken on trust: word tags or answer spans that slip by one token would poison training silently.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..corpus.split import Split
from ..errors import VocabExtenderError, warn
from ..options import Preprocess
from ..tokenizer.components import keeping_settings
from .datasets import EXTEND_FIRST
from .guesses import Examples, TokenizerCall, input_guesses, label_guesses
from .retokenizer import PROOF_EXAMPLES, FunctionRetokenizer, as_lists
from .stored_ids import IGNORED, MOST_CLASSES, StoredIds, holds_numbers

_COUNTS_TOKENS = re.compile(r"_(len|length|start|end|tokens)$")


class Unrepeatable(VocabExtenderError):
    def __init__(self, name: str, problem: str, tried_preprocess: bool) -> None:
        fix = (
            "preprocess= must be the batched function that made these columns from this text, with this tokenizer "
            "as it is now. If the ids came from an older cache, map again with a new new_fingerprint=."
            if tried_preprocess
            else "Pass the function that you gave to dataset.map as VocabExtender(preprocess=...). "
            f"Or extend first. {EXTEND_FIRST}"
        )
        super().__init__(f"{name} was tokenized in a way that could not be repeated: {problem}. {fix}")


def find_retokenizer(
    name: str,
    stored: StoredIds,
    text: Dataset,
    tokenizer: PreTrainedTokenizerBase,
    preprocess: Preprocess | None,
    lossy: np.ndarray,
) -> FunctionRetokenizer:
    """The way that gives the stored ids with the tokenizer as it is, on a sample that includes `lossy`."""
    text = text.with_format(None)
    picked = {*range(min(PROOF_EXAMPLES, len(text))), *_spread(lossy), *_spread(np.flatnonzero(stored.has_unk))}
    for column in {*stored.id_columns, "labels"} & set(stored.integer_lists):
        by_length = np.argsort(stored.survey(column).lengths, kind="stable")
        picked.update([*by_length[:PROOF_EXAMPLES].tolist(), *by_length[-PROOF_EXAMPLES:].tolist()])
    numbers = sorted(picked)
    proof = _Proof(name, numbers, text[numbers], stored.dataset[numbers], preprocess is not None)
    candidates = Split(text).text_columns
    if preprocess is None:
        call = _common_call(proof, stored, tokenizer, candidates)
        retokenizer = FunctionRetokenizer(stored, text, call.columns, call.outputs, call, call.pads_to_longest)
    else:
        retokenizer = _users_function(proof, stored, text, preprocess, candidates)
    for column, values in proof.stored.items():
        if column not in retokenizer.outputs and _follows_tokens(column, values, proof.stored, stored):
            raise proof.failure(f"its {column!r} depend on where the tokens fall")
        if column not in retokenizer.outputs and _COUNTS_TOKENS.search(column) and isinstance(values[0], int):
            warn(
                f"The column {column!r} of {name} is kept as it is. If it counts tokens, it is now stale: compute it "
                "in the function that you pass as preprocess=."
            )
    return retokenizer


def fed_columns(function: Preprocess, examples: Examples, candidates: Sequence[str]) -> list[str]:
    """The text columns that reach the tokenizer: those where other text gives other ids."""

    def ids(batch: Examples) -> Examples:
        result = {key: as_lists(value) for key, value in function(dict(batch)).items() if key not in candidates}
        return {key: value for key, value in result.items() if isinstance(value[0], list)}

    expected = ids(examples)
    fed = []
    for name in candidates:
        try:
            if ids({**examples, name: list(map(_altered, examples[name]))}) != expected:
                fed.append(name)
        except Exception:  # A column of labels is looked up, and an altered label is not found.
            continue
    return fed


@dataclass(frozen=True)
class _Proof:
    name: str
    numbers: list[int]
    text: Examples
    stored: Examples
    tried_preprocess: bool

    def failure(self, problem: str) -> Unrepeatable:
        return Unrepeatable(self.name, problem, self.tried_preprocess)

    def difference(self, result: Mapping[str, Any], trim: Callable[[object], object] = lambda cell: cell) -> str | None:
        for column, values in result.items():
            for number, ours, theirs in zip(self.numbers, as_lists(values), self.stored[column], strict=False):
                if ours != theirs and trim(ours) != trim(theirs):
                    return f"row {number} has other {column!r}"
        return None

    def first_proven(self, calls: Iterable[TokenizerCall], column: str) -> TokenizerCall:
        problem = f"row {self.numbers[0]} has other {column!r}"
        for call in calls:
            first_two = [{key: values[:2] for key, values in part.items()} for part in (self.text, self.stored)]
            try:
                if self.difference(call(*first_two)):
                    continue
                if (found := self.difference(call(self.text, self.stored))) is None:
                    return call
                problem = found
            except Exception:  # The tokenizer refuses this guess, as it does chat messages.
                continue
        raise self.failure(problem)


def _common_call(
    proof: _Proof, stored: StoredIds, tokenizer: PreTrainedTokenizerBase, candidates: Sequence[str]
) -> TokenizerCall:
    if "input_ids" not in stored.id_columns:
        raise proof.failure(f"it has {stored.id_columns} and no 'input_ids'")
    # The guesses read the limit that the user's last call left behind, which trying them would replace.
    with keeping_settings(tokenizer.backend_tokenizer) if tokenizer.is_fast else nullcontext():
        call = proof.first_proven(list(input_guesses(tokenizer, stored, proof.text, candidates)), "input_ids")
    if "labels" in stored.integer_lists:
        try:
            call = proof.first_proven(list(label_guesses(call, stored, proof.text, candidates)), "labels")
        except Unrepeatable:
            survey = stored.survey("labels")
            # A fixed list of class numbers is no target. If it is as long as the ids, it is refused later.
            values = [value for example in proof.stored["labels"] for value in example]
            if not survey.uniform or survey.highest >= MOST_CLASSES or IGNORED in values:
                raise
    if proof.stored.get("length") == list(map(len, proof.stored["input_ids"])):
        call = replace(call, outputs=(*call.outputs, "length"))
    return call


def _users_function(
    proof: _Proof, stored: StoredIds, text: Dataset, preprocess: Preprocess, candidates: Sequence[str]
) -> FunctionRetokenizer:
    try:
        result = dict(preprocess(dict(proof.text)))
    except Exception as error:
        raise proof.failure(f"preprocess raised {error!r} on a batch with the columns {list(proof.text)}") from error
    outputs = [name for name in result if name in stored.types and holds_numbers(stored.types[name])]
    if any(len(result[name]) != len(proof.numbers) for name in outputs):
        raise proof.failure("preprocess does not return one row for each row of its batch")
    columns = fed_columns(preprocess, proof.text, candidates)
    retokenizer = FunctionRetokenizer(stored, text, columns, outputs, preprocess, False)
    result = {name: pa.array(as_lists(result[name]), stored.types[name]).to_pylist() for name in outputs}
    if "input_ids" in outputs and (survey := stored.survey("input_ids")).padded:
        shortest = int(survey.lengths.argmin())
        alone = retokenizer.encode(text[shortest : shortest + 1])
        retokenizer = replace(retokenizer, pads_to_longest=len(alone["input_ids"][0]) != survey.widths[shortest])
    fillers = (stored.pad_id, IGNORED, 0, [0, 0])

    def unpadded(cell: object) -> object:
        if not isinstance(cell, list):
            return cell
        real = [index for index, value in enumerate(cell) if value not in fillers]
        return cell[real[0] : real[-1] + 1] if real else []

    if retokenizer.pads_to_longest:
        result.pop("special_tokens_mask", None)
    if problem := proof.difference(result, unpadded) if retokenizer.pads_to_longest else proof.difference(result):
        raise proof.failure(problem)
    return retokenizer


def _follows_tokens(column: str, values: list[Any], examples: Examples, stored: StoredIds) -> bool:
    if column in stored.id_columns or (
        column.endswith(("_position", "_positions")) and holds_numbers(stored.types[column])
    ):
        return True
    ids = examples[stored.id_columns[0]]
    if column == "labels" and column in stored.integer_lists and stored.survey(column).highest > 1000:
        return True
    return all(isinstance(value, list) and len(value) == len(row) for value, row in zip(values, ids, strict=True))


def _spread(examples: np.ndarray) -> list[int]:
    return [int(example) for example in examples[:: len(examples) // PROOF_EXAMPLES + 1]]


def _altered(value: object) -> object:
    if isinstance(value, dict):
        return {key: item if key in ("role", "from", "type") else _altered(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_altered(item) for item in value]
    return f"a 1 {value}" if isinstance(value, str) else value
