"""Finding how a dataset was tokenized, proving it on a sample, and doing it again.

Nothing is taken on trust: word tags or answer spans that slip by one token would poison training silently.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from ..corpus.split import Split
from ..errors import VocabExtenderError
from ..tokenizer.edit import keeping_settings
from .fingerprint import derived_fingerprint, fingerprint_of
from .guesses import Examples, TokenizerCall, input_guesses, label_guesses
from .stored_ids import IGNORED, StoredIds, holds_numbers
from .tokenize import Preprocess

PROOF_EXAMPLES = 64  # Of each kind: the first, the shortest, the longest, those with UNK and those with loss.
ONE_BATCH_EXAMPLES = 100_000
MOST_CLASSES = 20
_COUNTS_TOKENS = re.compile(r"_(len|length|start|end|tokens)$")


class Unrepeatable(VocabExtenderError):
    def __init__(self, name: str, problem: str, tried_preprocess: bool) -> None:
        fix = (
            "preprocess= must be the batched function that made these columns from this text, with this tokenizer "
            "as it is now. If the ids came from an older cache, map again with a new new_fingerprint=."
            if tried_preprocess
            else "Pass the function that you gave to dataset.map as VocabExtender(preprocess=...)."
        )
        super().__init__(f"{name} was tokenized in a way that could not be repeated: {problem}. {fix}")


@dataclass(frozen=True)
class Retokenizer:
    """A proven way from `text` to the `outputs` of `stored`. With `pads_to_longest`, examples affect each other."""

    stored: StoredIds
    text: Dataset
    function: Preprocess
    outputs: Sequence[str]
    columns: Sequence[str]
    pads_to_longest: bool

    def encode(self, examples: Examples) -> dict[str, Any]:
        result = self.function(dict(examples))
        return {name: _as_lists(result[name]) for name in self.outputs}

    def rebuild(self, changed: np.ndarray, vocabulary: str) -> Dataset:
        """The stored dataset with the `changed` examples encoded again. The others are not copied."""
        dataset = self.stored.dataset
        examples = np.arange(len(dataset)) if self.pads_to_longest else np.flatnonzero(changed)
        whole = len(examples) == len(dataset)
        part, text = (dataset, self.text) if whole else (_select(dataset, examples), _select(self.text, examples))
        one_batch = (
            self.pads_to_longest and self.stored.survey("input_ids").uniform and len(examples) <= ONE_BATCH_EXAMPLES
        )
        patch = (
            part.with_format("arrow")
            .map(
                lambda table, indices: _with_columns(table, self.encode(text[indices[0] : indices[-1] + 1])),
                batched=True,
                batch_size=None if one_batch else 1000,
                with_indices=True,
                features=dataset.features,
                new_fingerprint=derived_fingerprint(
                    part, fingerprint_of(text), vocabulary, self.encode(text[:PROOF_EXAMPLES])
                ),
                desc="Re-encoding",
            )
            .with_format(None)
        )
        if whole:
            return patch
        order = np.arange(len(dataset))
        order[examples] = len(dataset) + np.arange(len(examples))
        return _select(concatenate_datasets([dataset, patch], split=dataset.split), order)


def find_retokenizer(
    name: str,
    stored: StoredIds,
    text: Dataset,
    tokenizer: Any,
    preprocess: Preprocess | None,
    lossy: Sequence[int] = (),
) -> Retokenizer:
    """The recipe that gives the stored ids with the tokenizer as it is, on a sample that includes `lossy`."""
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
        retokenizer = Retokenizer(stored, text, call, call.outputs, call.columns, call.pads_to_longest)
    else:
        retokenizer = _users_function(proof, stored, text, preprocess, candidates)
    for column, values in proof.stored.items():
        if column not in retokenizer.outputs and _follows_tokens(column, values, proof.stored, stored):
            raise proof.failure(f"its {column!r} depend on where the tokens fall")
        if column not in retokenizer.outputs and _COUNTS_TOKENS.search(column) and isinstance(values[0], int):
            warnings.warn(
                f"The column {column!r} of {name} is kept as it is. If it counts tokens, it is now stale: compute it "
                "in the function that you pass as preprocess=.",
                stacklevel=2,
            )
    return retokenizer


def fed_columns(function: Preprocess, examples: Examples, candidates: Sequence[str]) -> list[str]:
    """The text columns that reach the tokenizer: those where other text gives other ids."""

    def ids(batch: Examples) -> Any:
        result = {key: _as_lists(value) for key, value in function(dict(batch)).items() if key not in candidates}
        return {key: value for key, value in result.items() if isinstance(value[0], list)}

    expected = ids(examples)
    fed = []
    for name in candidates:
        try:
            if ids({**examples, name: _altered(examples[name])}) != expected:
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

    def difference(self, result: Mapping[str, Any], trim: Callable[[Any], Any] = lambda example: example) -> str | None:
        for column, values in result.items():
            for number, ours, theirs in zip(self.numbers, _as_lists(values), self.stored[column], strict=False):
                if ours != theirs and trim(ours) != trim(theirs):
                    return f"row {number} has other {column!r}"
        return None

    def first_proven(self, calls: Any, column: str) -> TokenizerCall:
        problem = f"row {self.numbers[0]} has other {column!r}"
        for call in calls:
            few = [{key: values[:2] for key, values in examples.items()} for examples in (self.text, self.stored)]
            try:
                if self.difference(call(*few)):
                    continue
                if (found := self.difference(call(self.text, self.stored))) is None:
                    return call
                problem = found
            except Exception:  # The tokenizer refuses this guess, as it does chat messages.
                continue
        raise self.failure(problem)


def _common_call(proof: _Proof, stored: StoredIds, tokenizer: Any, candidates: Sequence[str]) -> TokenizerCall:
    if "input_ids" not in stored.id_columns:
        raise proof.failure(f"it has {stored.id_columns} and no 'input_ids'")
    # The guesses read the limit that the user's last call left behind, which trying them would replace.
    with keeping_settings(tokenizer.backend_tokenizer):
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
) -> Retokenizer:
    try:
        result = dict(preprocess(dict(proof.text)))
    except Exception as error:
        raise proof.failure(f"preprocess raised {error!r} on a batch with the columns {list(proof.text)}") from error
    outputs = [name for name in result if name in stored.types and holds_numbers(stored.types[name])]
    if any(len(result[name]) != len(proof.numbers) for name in outputs):
        raise proof.failure("preprocess does not return one row for each row of its batch")
    retokenizer = Retokenizer(stored, text, preprocess, outputs, fed_columns(preprocess, proof.text, candidates), False)
    result = {name: pa.array(_as_lists(result[name]), stored.types[name]).to_pylist() for name in outputs}
    if "input_ids" in outputs and (survey := stored.survey("input_ids")).padded:
        shortest = int(survey.lengths.argmin())
        alone = retokenizer.encode(text[shortest : shortest + 1])
        retokenizer = replace(retokenizer, pads_to_longest=len(alone["input_ids"][0]) != survey.widths[shortest])
    fillers = (stored.pad_id, IGNORED, 0, [0, 0])

    def unpadded(example: Any) -> Any:
        real = (
            [index for index, value in enumerate(example) if value not in fillers] if isinstance(example, list) else []
        )
        return example[real[0] : real[-1] + 1] if real else [] if isinstance(example, list) else example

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
    return all(
        isinstance(value, list) and len(value) == len(example) for value, example in zip(values, ids, strict=True)
    )


def _spread(examples: Sequence[int] | np.ndarray) -> list[int]:
    return [int(example) for example in examples[:: len(examples) // PROOF_EXAMPLES + 1]]


def _select(dataset: Dataset, examples: np.ndarray) -> Dataset:
    return dataset.select(examples, keep_in_memory=True)


def _with_columns(table: Any, columns: Mapping[str, list[Any]]) -> Any:
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))
    return table


def _as_lists(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [_as_lists(item) for item in value]
    return list(value) if isinstance(value, tuple) else value


def _altered(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key in ("role", "from", "type") else _altered(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_altered(item) for item in value]
    return f"a 1 {value}" if isinstance(value, str) else value
