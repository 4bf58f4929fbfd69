"""One of the Trainer's datasets: the text behind it, and its ids once the vocabulary has grown."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset

from ..auditing.counts import Counts
from ..config import Options
from ..corpus.split import Split
from ..errors import VocabExtenderError
from ..integrations import trl as sft
from ..planning.planner import Plan, recorded_rounds
from ..tokenizer.edit import keeping_settings, rewound
from ..tokenizer.view import TokenizerView
from .retokenizer import Retokenizer, fed_columns, find_retokenizer
from .stored_ids import StoredIds
from .tables import is_stream, table_of
from .tokenize import Preprocess, formatted_like

HEAD_EXAMPLES = 1000
EXTEND_FIRST = (
    "Extend before you tokenize:\n    from vocab_extender import extend\n    extend(raw_dataset, tokenizer, model)"
)


@dataclass(frozen=True)
class Setting:
    """What all the feeds of one Trainer share."""

    trainer: Any
    view: TokenizerView
    options: Options
    preprocess: Preprocess | None
    audit_only: bool


class Feed:
    """`dataset` is what the Trainer holds, and `raw` is the text behind it, if the user named any."""

    def __init__(self, name: str, dataset: Any, raw: Any, setting: Setting) -> None:
        self.name, self.dataset, self.setting = name, dataset, setting
        self.is_train = name == "train_dataset"
        self.keyword = "dataset" if self.is_train else "eval_dataset"
        self.is_sft = sft.prepares_its_data(setting.trainer)
        self.raw = sft.text_of(setting.trainer, raw) if self.is_sft and raw is not None else raw
        # A stream or a torch dataset may tokenize as it is read. Only its first examples can be examined.
        self.lazy = not isinstance(dataset, Dataset | list | tuple)
        table = dataset if isinstance(dataset, Dataset) else table_of(dataset, HEAD_EXAMPLES if self.lazy else None)
        stored = StoredIds(table, setting.view)
        self.stored = stored if stored.id_columns else None
        text = self.raw if self.raw is not None else dataset
        if is_stream(text) and setting.options.max_rows is None and (raw is not None or Split(table).text_columns):
            raise VocabExtenderError(
                f"{name} is a stream, which may be endless. Say how many rows to read, as in "
                "VocabExtender(max_rows=100_000)."
            )
        source = Split(text, setting.options.max_rows)
        self.source = source if raw is not None or source.text_columns else None
        self._table = table
        self._retokenizer: Retokenizer | sft.TrlRetokenizer | None = None
        self._changed = np.zeros(0, bool)

    @property
    def holds_unk(self) -> bool:
        return self.stored is not None and bool(self.stored.has_unk.any())

    def identity(self) -> tuple[int, str]:
        """Enough to tell whether two processes were given the same examples."""
        if self.source is None:
            return len(self._table), ""
        text = self.source.dataset
        first = text.with_format(None)[0] if isinstance(text, Dataset) else self.source.head[0]
        return len(self._table), repr([first.get(name) for name in self.source.text_columns])[:1000]

    def no_text(self) -> VocabExtenderError:
        why = "holds UNK ids" if self.holds_unk else "must be encoded again for the new tokens"
        return VocabExtenderError(
            f"{self.name} {why}, and has no text to rebuild them from. Keep its text columns, or pass the raw "
            f"dataset as VocabExtender({self.keyword}=...). Or else: {EXTEND_FIRST}"
        )

    def columns(self) -> list[str]:
        """The columns that the model is fed."""
        assert self.source is not None
        options, source = self.setting.options, self.source
        if options.columns and (self.is_train or set(options.columns) <= set(source.text_columns)):
            return source.columns_to_learn_from(options.columns)
        if self.is_sft and (columns := sft.columns_of(self.setting.trainer, source.text_columns)):
            return columns
        if self.stored is not None:
            try:
                if columns := list(self._find([]).columns):
                    return columns
            except VocabExtenderError:
                pass  # It matters only if there is something to add, and `prove` says so then.
        elif isinstance(self.dataset, Dataset) and self.dataset.format["type"] == "custom":
            transform = self.dataset.format["format_kwargs"]["transform"]
            with keeping_settings(self.setting.view.backend), torch.random.fork_rng(devices=[]):
                if columns := fed_columns(transform, self.dataset.with_format(None)[:32], source.text_columns):
                    return columns
        try:
            return source.columns_to_learn_from(None)
        except VocabExtenderError:
            # Stored ids will be proven or refused, so reading too much cannot put a label in the vocabulary.
            if source.text_columns and (self.setting.audit_only or (self.stored is not None and not self.lazy)):
                return source.text_columns
            raise

    def prove(self, scan: Counts | None, plan: Plan) -> None:
        """Make sure, while the tokenizer is still the old one, that stale ids can be rebuilt."""
        if self.stored is None:
            return
        options = self.setting.options
        if scan is None:
            if plan.changes_tokenizer and not self.lazy and (self.holds_unk or options.changes_clean_text):
                raise self.no_text()
            return
        size = len(self.stored.dataset)
        if (older := self._find_before_extension([])) is not None:
            self._retokenizer, self._changed = older, np.ones(size, bool)
            return
        if self.is_train and self._first_id_it_lacks() is not None:
            try:
                self._find_as_it_is([])
            except VocabExtenderError:
                warnings.warn(
                    f"{self.name} holds none of the ids of the tokenizer's last extension. If it was tokenized before "
                    "that, tokenize it again.",
                    stacklevel=2,
                )
        if not plan.changes_tokenizer:
            if self.holds_unk and not self._explains_unk(scan):
                self._find([])  # The UNKs are from other text, unless this works.
                self._warn_of_unk()
            return
        lossy = np.zeros(size, bool)
        if isinstance(self.source and self.source.dataset, Dataset):
            lossy[: scan.num_examples] = scan.lossy_examples()[:size]
        else:
            lossy[[item.example for item in scan.sample.lossy_excerpts if item.example < size]] = True
        # A user's function may rework the text, and only UNK ids show where that led to loss.
        hidden = self.setting.preprocess is not None and self.setting.view.family.unk_token is None
        everything = options.changes_clean_text or hidden or scan.num_examples != size or not scan.lossy_bits
        self._changed = np.ones(size, bool) if everything else lossy | self.stored.has_unk
        if self._changed.any():
            try:
                self._retokenizer = self._find(np.flatnonzero(lossy))
            except VocabExtenderError:
                if not self.lazy:
                    raise

    def rebuilt(self, plan: Plan) -> Any:
        """The dataset for the Trainer, now that the tokenizer is extended."""
        if self.stored is not None and self.lazy and plan.changes_tokenizer:
            return self._rebuilt_lazily(plan)
        if self._retokenizer is None:
            return self.dataset
        result = self._retokenizer.rebuild(self._changed, plan.new.fingerprint)
        if self.is_train:
            self._check_new_ids(result, plan)
        if not isinstance(self.dataset, Dataset):
            renewed = (
                result.select_columns(self._retokenizer.outputs)
                if isinstance(self._retokenizer, Retokenizer)
                else result
            )
            return [{**example, **new} for example, new in zip(self.dataset, renewed, strict=True)]
        return formatted_like(self.dataset, result)

    def _first_id_it_lacks(self) -> int | None:
        """Where the earlier extensions begin that left no trace in the stored ids, which may predate them."""
        if self.stored is None or self.lazy or self.is_sft:
            return None
        firsts = (entry.tokens[0].id for entry in recorded_rounds(self.setting.view) if entry.tokens)
        return next((first for first in firsts if first > self.stored.highest), None)

    def _find(self, lossy: Any) -> Retokenizer | sft.TrlRetokenizer:
        return self._find_before_extension(lossy) or self._find_as_it_is(lossy)

    def _find_before_extension(self, lossy: Any) -> Retokenizer | sft.TrlRetokenizer | None:
        """A second Trainer, as in a seed loop or a notebook cell that is run again, gets the first one's stale ids."""
        if (first := self._first_id_it_lacks()) is not None:
            with rewound(self.setting.view.backend, first), suppress(VocabExtenderError):
                return self._find_as_it_is(lossy)
        return None

    def _find_as_it_is(self, lossy: Any) -> Retokenizer | sft.TrlRetokenizer:
        assert self.stored is not None
        trainer, view = self.setting.trainer, self.setting.view
        text = self._table if self.raw is None else self.raw
        if self.lazy or not isinstance(text, Dataset):
            text = table_of(text, len(self._table) + (not self.lazy))
        with keeping_settings(view.backend):
            if self.is_sft and self.setting.preprocess is None and not self.lazy:
                packed = "seq_lengths" in self.stored.types or (
                    trainer.args.packing
                    if self.is_train or trainer.args.eval_packing is None
                    else trainer.args.eval_packing
                )
                retokenizer = sft.TrlRetokenizer(trainer, self.stored, text, packed, self.raw is not None)
                if retokenizer.columns and retokenizer.reproduces(np.asarray(lossy, int)):
                    return retokenizer
            if len(text) != len(self.stored.dataset):
                raise VocabExtenderError(
                    f"{self.name} and {self.keyword}= do not have the same number of rows, as after chunking, packing "
                    f"or filtering, so its ids cannot be rebuilt. {EXTEND_FIRST}"
                )
            return find_retokenizer(self.name, self.stored, text, view.wrapper, self.setting.preprocess, lossy)

    def _rebuilt_lazily(self, plan: Plan) -> Any:
        assert self.stored is not None
        names = [name for name in (*self.stored.id_columns, "labels") if name in self.stored.types]
        now = table_of(self.dataset, HEAD_EXAMPLES)
        if now.select_columns(names)[:] != self.stored.dataset.select_columns(names)[:] and (
            not (self.is_train and plan.tokens) or StoredIds(now, plan.old).highest >= plan.tokens[0].id
        ):
            return self.dataset
        if (
            isinstance(self.dataset, IterableDataset)
            and isinstance(self._retokenizer, Retokenizer)
            and self.raw is None
        ):
            return self.dataset.map(self._retokenizer.encode, batched=True)
        if self.is_train and ((self.holds_unk and not plan.after.num_lossy) or self.setting.options.compress):
            raise VocabExtenderError(
                f"{self.name} is a {type(self.dataset).__name__} whose ids were made beforehand, and cannot be "
                f"rebuilt. Use a datasets.Dataset. Or else: {EXTEND_FIRST}"
            )
        if self.holds_unk or self.is_train or self.setting.options.changes_clean_text:
            warnings.warn(
                f"The first rows of {self.name} did not change with the vocabulary. If its ids were made beforehand, "
                f"they lack the new tokens. {EXTEND_FIRST}",
                stacklevel=2,
            )
        return self.dataset

    def _explains_unk(self, scan: Counts) -> bool:
        return bool(scan.num_lossy or scan.total().spelt_unks or self.setting.options.max_rows)

    def _warn_of_unk(self) -> None:
        warnings.warn(
            f"{self.name} holds UNK ids that do not come from the audited text, but from a template or another "
            "column. Name that text in tokens=, or the column in columns=.",
            stacklevel=2,
        )

    def _check_new_ids(self, result: Dataset, plan: Plan) -> None:
        examples = np.flatnonzero(self._changed) if len(result) == len(self._changed) else np.arange(len(result))
        renewed = StoredIds(result.select(examples, keep_in_memory=True), plan.old)
        if not any(token.count for token in plan.tokens) or renewed.highest >= plan.tokens[0].id:
            if renewed.has_unk.any() and not self._explains_unk(plan.after):
                self._warn_of_unk()
            return
        problem = f"No new token appears in {self.name} after encoding it again"
        preprocess = self.setting.preprocess
        if preprocess is not None and (self.setting.options.compress or (self.holds_unk and not plan.after.num_lossy)):
            raise VocabExtenderError(
                f"{problem}. preprocess= must call the same tokenizer object that the Trainer has as processing_class."
            )
        warnings.warn(f"{problem}, so the new rows will not train. Truncation may cut that text off.", stacklevel=2)
