"""A dataset that may hold ids: the text behind it, and its ids once the vocabulary has changed."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset

from ..data.columns import columns_to_learn_from
from ..data.corpus import Corpus
from ..data.split import Split, iterate
from ..errors import VocabExtenderError, warn
from ..options import Options, Preprocess, TextData
from ..planning.plan import PlanData
from ..results import Report
from ..tokenizer.components import keeping_settings
from ..tokenizer.record import inserted_ids
from ..tokenizer.view import TokenizerView
from .calls import fed_columns, find_calls, users_function
from .datasets import EXTEND_FIRST, LAZY_EXAMPLES, formatted_like, is_stream, table_of
from .history import History
from .retokenizer import FunctionRetokenizer, Retokenizer, Unrepeatable
from .staleness import Evidence
from .stored_ids import StoredIds, evenly_spaced, integer_columns
from .whisper_labels import moved_ids
from .without_text import KnownFacts, sign_of_staleness

_POSITIONS, _COUNTS_TOKENS = re.compile(r"_positions?$"), re.compile(r"_(len|length|start|end|tokens)$")


class StaleIds(VocabExtenderError):
    """A set's ids would not be the tokenizer's, and cannot be made again."""


@dataclass(frozen=True)
class SharedSettings:
    """What all the sets of one Trainer share."""

    history: History
    options: Options
    preprocess: Preprocess | None
    audit_only: bool


class TokenizedSet:
    """`dataset` is what the model is fed, and `raw` is the text behind it, if the user named any."""

    def __init__(self, name: str, dataset: TextData, raw: "TextData | None", setting: SharedSettings) -> None:
        self.dataset: Any = dataset
        self.name, self.raw, self.setting = name, raw, setting
        self.is_train = name == "train_dataset"
        self.keyword = "dataset" if self.is_train else "eval_dataset"
        # A stream or a torch dataset may tokenize as it is read. Only some of its examples can be examined.
        self.lazy = not isinstance(dataset, Dataset | list | tuple)
        self.stored: StoredIds
        self._read(setting.history)
        text = dataset if raw is None else raw
        is_unlimited = is_stream(text) and setting.options["max_rows"] is None
        if is_unlimited and (raw is not None or Split(self.stored.dataset).text_columns):
            raise VocabExtenderError(
                f"{name} is a stream, which may be endless. Say how many rows to read, as in "
                "VocabExtender(max_rows=100_000)."
            )
        self._split = Split(text, setting.options["max_rows"])
        self._renewal: tuple[Retokenizer, np.ndarray] | None = None
        if setting.history.held.trim:
            self._check_trim()
        columns = self.choose_columns(self._split) if raw is not None or self._split.text_columns else []
        self.corpus = Corpus(self._split, columns) if columns else None

    @property
    def is_stale(self) -> bool:
        return self._renewal is not None

    def identity(self) -> tuple[int, str]:
        """Enough to tell whether two processes were given the same examples."""
        text = self._split.dataset
        first = text[:1].to_pylist()[0] if isinstance(text, Dataset) else self._split.head[0]
        return len(self.stored.dataset), repr([first.get(name) for name in self._split.text_columns])[:1000]

    def warn_not_audited(self) -> None:
        warn(f"{self.name} holds no text, so it was not audited. Pass VocabExtender({self.keyword}=...).")

    def choose_columns(self, split: Split) -> list[str]:
        """The columns that the model is fed."""
        options, history = self.setting.options, self.setting.history
        if options["columns"] and (self.is_train or set(options["columns"]) <= set(split.text_columns)):
            return columns_to_learn_from(split, options["columns"])
        if self.stored.columns:
            with suppress(Unrepeatable):
                found = self.find_retokenizer(history)
                if found.columns and all(column.path[0] in found.outputs for column in self.stored.columns):
                    return list(found.columns)
            if self.raw is None and not any(e.has_text for e in self._evidence(history)) and not history.held.is_mirror:
                return []  # Such as the ids of questions, which a script keeps beside the windows of their contexts.
        elif isinstance(self.dataset, Dataset) and self.dataset.format["type"] == "custom":
            transform = self.dataset.format["format_kwargs"]["transform"]
            with keeping_settings(history.held.backend), torch.random.fork_rng(devices=[]):
                if columns := fed_columns(transform, self.dataset.with_format(None)[:32], split.text_columns):
                    return columns
        try:
            return columns_to_learn_from(split, None)
        except VocabExtenderError:
            # Stored ids will be proven or refused, so reading too much cannot put a label in the vocabulary.
            if split.text_columns and (self.setting.audit_only or (self.stored.columns and not self.lazy)):
                return split.text_columns
            raise

    def find_retokenizer(self, history: History) -> Retokenizer:
        if len(self.text) != len(self.stored.dataset):
            raise Unrepeatable(f"it and {self.keyword}= do not have the same number of rows, as after chunking")
        if self.setting.preprocess is not None:
            return users_function(self.stored, self.text, history, self.setting.preprocess)
        if (text := self._text_beside(self.stored.dataset)) is None:
            raise Unrepeatable("it has no text")
        return find_calls(self.stored, text, history)

    def prove(self, plan: PlanData | None, circumstances: KnownFacts) -> None:
        """Make sure, before the tokenizer changes, that the ids which are stale by then can be made again."""
        self._circumstances, self._renewal = circumstances, None
        if not self.lazy:
            history = self.setting.history
            self._plan_renewal(history.including(plan) if plan else history, bool(plan and plan.changes_clean_text))

    def renewed(self, view: TokenizerView, lossy: Sequence[int] = ()) -> TextData:
        """The dataset with the ids of `view`, the tokenizer as it is now. `lossy` are some examples that had loss."""
        history = History(view)
        if self.lazy and self.stored.columns:
            return self._renewed_lazily(history, lossy)
        if self._renewal is None:
            return self.dataset
        retokenizer, examples = self._renewal
        result = retokenizer.rebuild(examples, view.fingerprint)
        self.stored = StoredIds(result, history, self._text_beside(result))
        if self.setting.preprocess and retokenizer.columns:
            self._check_is_fresh(history)
        if isinstance(self.dataset, Dataset):
            return formatted_like(self.dataset, result)
        renewed = result.select_columns(retokenizer.outputs)
        return [{**example, **new} for example, new in zip(iterate(self.dataset), renewed, strict=True)]

    def check_without_text(self) -> None:
        """A train set that cannot be audited must not lose text that no extension knows of."""
        for evidence in self._evidence(self.setting.history):
            if evidence.unks.any() and not self._circumstances.loses_text:
                raise self._refusal(evidence, "holds UNK ids", "")

    def with_stored_unks(self, report: Report) -> Report:
        """The report on its text, corrected if the ids that the model is fed lose more."""
        unks, size = self.stored.unks, len(self.stored.dataset)
        count = int(np.any(list(unks.values()), axis=0).sum()) if unks else 0
        is_explained = count <= report.num_rows_with_loss
        if size != report.num_rows:
            is_explained = self.stored.lose_no_more(report.num_unk_tokens, report.metrics()["unk_rate"])
        if not count or is_explained or any(finding.code == "unk_marker" for finding in report.findings):
            return report
        warn(
            f"{self.name} holds UNK ids in {[name for name in unks if unks[name].any()]} that do not come from the "
            "audited text, but from a template, another column or rows past max_rows. Name that text in tokens=, or "
            "the column in columns=."
        )
        rows = math.ceil(count * report.num_rows / size)
        total = sum(int(found.sum()) for found in unks.values())
        return replace(report, num_rows_with_loss=rows, num_unk_tokens=total)

    def _read(self, history: History, also: Sequence[int] = ()) -> None:
        """Set `text` and `stored`. Of a lazy dataset they hold a sample, which includes the examples in `also`."""
        examples: int | list[int] | None = LAZY_EXAMPLES if self.lazy else None
        if self.lazy and not is_stream(self.dataset) and hasattr(self.dataset, "__len__"):
            size = len(self.dataset)
            examples = sorted({*evenly_spaced(np.arange(size), LAZY_EXAMPLES).tolist(), *(i for i in also if i < size)})
        self.text = table = table_of(self.dataset, examples).with_format(None)
        if self.raw is not None and integer_columns(table):
            limit = examples or (None if isinstance(self.raw, Dataset) else len(table) + 1)
            self.text = table_of(self.raw, limit).with_format(None)
        self.stored = StoredIds(table, history, self._text_beside(table))

    def _text_beside(self, table: Dataset) -> Dataset | None:
        """The text columns alone, if they match the table example for example."""
        names = Split(self.text).text_columns if len(self.text) == len(table) else []
        return self.text.select_columns(names) if names else None

    def _evidence(self, history: History) -> list[Evidence]:
        text = self._text_beside(self.stored.dataset)
        return [Evidence(column, self.stored.unks[column.name], text, history) for column in self.stored.columns]

    def _check_trim(self) -> None:
        for evidence in self._evidence(self.setting.history):
            if (is_older := evidence.predates_trim()) is not False:
                raise StaleIds(
                    f"The column {evidence.column.name!r} of {self.name} {'was' if is_older else 'may have been'} "
                    "tokenized before the trim, so its ids would mean other tokens. Tokenize it with the trimmed "
                    f"tokenizer, and keep its text column or pass the text as VocabExtender({self.keyword}=...)."
                )

    def _check_is_fresh(self, history: History) -> None:
        for evidence in self._evidence(history):
            if any(evidence.first_stale(change) is not None for change in history.changes):
                raise StaleIds(
                    f"The column {evidence.column.name!r} of {self.name} is still stale after encoding it again. "
                    "preprocess= must call the same tokenizer object that the Trainer has as processing_class."
                )

    def _plan_renewal(self, history: History, changes_all: bool) -> None:
        """Note in `_renewal` which examples to tokenize again, and how. Raise if stale ones would be left."""
        all_evidence, size = self._evidence(history), len(self.stored.dataset)
        if inserted_ids(history.rounds):
            return self._plan_moved_ids(history)
        suspects = np.full(size, changes_all and bool(all_evidence))
        for change in history.changes:
            suspects = np.any([suspects, *(evidence.suspects(change) for evidence in all_evidence)], axis=0)
        if not suspects.any():
            return
        made = []
        problem = "it does not return that column" if self.setting.preprocess else "no plain call gives it"
        try:
            retokenizer, examples = self.find_retokenizer(history), np.flatnonzero(suspects)
            if retokenizer.prove(examples) or history.newest is not history.held:
                if not suspects.all() and not all(change.only_repairs for change in history.changes):
                    retokenizer.prove(np.flatnonzero(~suspects))  # Truncation can hide the end of a new token.
                    examples = np.arange(size)
                self._check_kept_columns(retokenizer)
                self._renewal = retokenizer, examples
            made = list(retokenizer.outputs)
        except Unrepeatable as error:
            problem = str(error)
        for evidence in (evidence for evidence in all_evidence if evidence.column.path[0] not in made):
            if sign := self._sign_of_staleness(evidence, changes_all):
                raise self._refusal(evidence, sign, problem)

    def _plan_moved_ids(self, history: History) -> None:
        try:
            if (retokenizer := moved_ids(self.stored, history)).outputs:
                self._check_kept_columns(retokenizer)
                self._renewal = retokenizer, np.arange(len(self.stored.dataset))
        except Unrepeatable as error:
            raise StaleIds(
                f"{self.name} was tokenized before the extension, which moves the ids of the special tokens, and "
                f"{error}. Tokenize after extending. {EXTEND_FIRST}"
            ) from None

    def _sign_of_staleness(self, evidence: Evidence, changes_all: bool) -> str:
        if changes_all:
            return "must be encoded again for the new tokens"
        for change in evidence.history.changes:
            if (example := evidence.first_stale(change)) is not None:
                return f"was tokenized before the extension, as row {example} shows"
            if sign := sign_of_staleness(self.stored, evidence, change, self._circumstances):
                return sign
        return ""

    def _refusal(self, evidence: Evidence, sign: str, problem: str) -> StaleIds:
        start = f"The column {evidence.column.name!r} of {self.name} {sign}"
        if self.corpus is None:
            cause = f", and has no text to rebuild it from. Keep its text, or pass VocabExtender({self.keyword}=...)."
        elif self.setting.preprocess is None:
            cause = (
                f". The way that it was tokenized could not be repeated: {problem}. Pass the function that you gave "
                "to dataset.map as VocabExtender(preprocess=...)."
            )
        else:
            cause = f". preprocess= must be the batched function that made it from this text, but {problem}."
        return StaleIds(f"{start}{cause} Or tokenize after extending. {EXTEND_FIRST}")

    def _check_kept_columns(self, retokenizer: Retokenizer) -> None:
        """A column that is not made again must not depend on where the tokens fall."""
        stored = self.stored
        renewed = [column for column in stored.columns if column.path[0] in retokenizer.outputs]
        for name in (name for name in stored.types if name not in retokenizer.outputs):
            widths = stored.list_lengths(name)
            is_aligned = any(np.array_equal(widths, stored.list_lengths(column.path[0])) for column in renewed)
            is_other_text = any(column.path[0] == name for column in stored.columns) and name != "labels"
            has_value_per_token = widths.any() and is_aligned and not is_other_text
            if has_value_per_token or (_POSITIONS.search(name) and stored.holds_integers(name)):
                raise Unrepeatable(f"its {name!r} depend on where the tokens fall")
            if _COUNTS_TOKENS.search(name) and stored.holds_integers(name):
                warn(
                    f"The column {name!r} of {self.name} is kept as it is. If it counts tokens, it is now stale: "
                    "compute it in the function that you pass as preprocess=."
                )

    def _renewed_lazily(self, history: History, lossy: Sequence[int]) -> TextData:
        """One that tokenizes as it is read has followed by itself. Of the others, only a stream can be mapped."""
        before = [column.all_rows() for column in self.stored.columns]
        self._read(history)
        if before != [column.all_rows() for column in self.stored.columns]:
            return self.dataset
        has_changed = history.held.fingerprint != self.setting.history.held.fingerprint
        if lossy:
            self._read(history, lossy)
        self._plan_renewal(history, changes_all=False)
        if isinstance(self.dataset, IterableDataset) and self.raw is None and (has_changed or self.is_stale):
            with suppress(Unrepeatable):
                if isinstance(retokenizer := self.find_retokenizer(history), FunctionRetokenizer):
                    self._check_kept_columns(retokenizer)
                    stream = self.dataset.map(retokenizer.encode, batched=True)
                    self.stored = StoredIds(table_of(stream, LAZY_EXAMPLES), history)
                    return stream
        if self.is_stale:
            raise StaleIds(
                f"{self.name} is a {type(self.dataset).__name__} whose {[c.name for c in self.stored.columns]} were "
                f"made beforehand, and cannot be rebuilt. Use a datasets.Dataset. Or extend first. {EXTEND_FIRST}"
            )
        if has_changed and len(self.stored.dataset) >= LAZY_EXAMPLES:
            warn(
                f"The rows of {self.name} that were examined did not change with the vocabulary. If its ids were made "
                f"beforehand, the others may lack the new tokens. {EXTEND_FIRST}"
            )
        return self.dataset
