"""A dataset that may hold ids: the text behind it, and its ids once the vocabulary has grown."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from datasets import Dataset, IterableDataset

from ..auditing.counts import Counts
from ..corpus.columns import columns_to_learn_from
from ..corpus.corpus import Corpus
from ..corpus.split import Split, iterate
from ..errors import VocabExtenderError, warn
from ..options import Options, Preprocess, TextData
from ..plan import PlanData
from ..report.results import Report
from ..tokenizer.components import keeping_settings
from ..tokenizer.edit import rewound
from ..tokenizer.view import TokenizerView
from ..trimming.moves import has_old_places
from .age import (
    COMPARED_EXAMPLES,
    LEAST_AGREEMENT,
    check_unproven,
    gets_new_ids,
    predates_trim,
    spells_new_tokens,
    was_erased,
)
from .datasets import EXTEND_FIRST, formatted_like, is_stream, table_of
from .proof import fed_columns, find_retokenizer
from .retokenizer import FunctionRetokenizer, Retokenizer
from .stored_ids import StoredIds

HEAD_EXAMPLES = 1000
NONE = np.zeros(0, int)


@dataclass(frozen=True)
class Setting:
    """What all the sets of one Trainer share."""

    view: TokenizerView
    options: Options
    preprocess: Preprocess | None
    audit_only: bool
    follows_extend: bool = False
    """Whether the tokens were chosen before, so that a set without text is no obstacle."""
    other_splits_lose_text: bool = False
    """Whether that call saw other splits than `train` lose text still, which explains an UNK in their ids."""


class TokenizedSet:
    """`dataset` is what the model is fed, and `raw` is the text behind it, if the user named any."""

    def __init__(self, name: str, dataset: TextData, raw: "TextData | None", setting: Setting) -> None:
        self.name, self.dataset, self.raw, self.setting = name, dataset, raw, setting
        self.is_train = name == "train_dataset"
        self.keyword = "dataset" if self.is_train else "eval_dataset"
        # A stream or a torch dataset may tokenize as it is read. Only its first examples can be examined.
        self.lazy = not isinstance(dataset, Dataset | list | tuple)
        table = dataset if isinstance(dataset, Dataset) else table_of(dataset, HEAD_EXAMPLES if self.lazy else None)
        self._is_whole = not self.lazy or len(table) < HEAD_EXAMPLES
        stored = StoredIds(table, setting.view)
        self.stored = stored if stored.id_columns else None
        text = dataset if raw is None else raw
        if is_stream(text) and setting.options["max_rows"] is None and (raw is not None or Split(table).text_columns):
            raise VocabExtenderError(
                f"{name} is a stream, which may be endless. Say how many rows to read, as in "
                "VocabExtender(max_rows=100_000)."
            )
        self._table, self._split = table, Split(text, setting.options["max_rows"])
        self._retokenizer: Retokenizer | None = None
        self._changed = np.zeros(0, bool)
        self.predates_extension = False
        has_text = raw is not None or self._split.text_columns
        columns = self.choose_columns(self._split) if has_text else []
        self.corpus = Corpus(self._split, columns) if columns else None
        if self.stored is not None and setting.view.trim and self._predates_trim(self.stored):
            raise VocabExtenderError(
                f"{name} seems to have been tokenized before the trim, so its ids would mean other tokens. Tokenize "
                "it again with the trimmed tokenizer."
            )

    def _predates_trim(self, stored: StoredIds) -> bool:
        """Fresh ids can be made again from their text, or else hold nearly all its tokens."""
        view = self.setting.view
        if self.corpus is None or stored.highest >= view.size:
            return predates_trim(stored, view)
        with suppress(VocabExtenderError):
            self._find_as_it_is(NONE)
            return False
        if has_old_places(view, uses := stored.uses()):
            return True
        encodings = view.encode(view.encoder, islice(self._stored_texts(), COMPARED_EXAMPLES), ids_only=True)
        ids = [index for encoding in encodings for index in encoding.ids[1:9]]  # The first may follow a prefix.
        return bool(ids) and np.isin(ids, np.flatnonzero(uses)).mean() < LEAST_AGREEMENT

    @property
    def holds_unk(self) -> bool:
        return self.stored is not None and bool(self.stored.has_unk.any())

    def identity(self) -> tuple[int, str]:
        """Enough to tell whether two processes were given the same examples."""
        text = self._split.dataset
        first = text.with_format(None)[0] if isinstance(text, Dataset) else self._split.head[0]
        return len(self._table), repr([first.get(name) for name in self._split.text_columns])[:1000]

    def check_without_text(self, changes_all_ids: bool, after_extend: Report | None) -> None:
        """A train set that cannot be audited is fine if `extend` has read its text, or if no ids would change."""
        if after_extend is not None and not changes_all_ids:
            if not self.check_age() and self.holds_unk:
                self.check_unk(after_extend)
        elif self.holds_unk or changes_all_ids:
            raise self._no_text()
        else:
            self.warn_not_audited()

    def warn_not_audited(self) -> None:
        warn(f"{self.name} holds no text, so it was not audited. Pass VocabExtender({self.keyword}=...).")

    def _no_text(self) -> VocabExtenderError:
        why = "holds UNK ids" if self.holds_unk else "must be encoded again for the new tokens"
        return VocabExtenderError(
            f"{self.name} {why}, and has no text to rebuild them from. Keep its text columns, or pass the raw "
            f"dataset as VocabExtender({self.keyword}=...). Or extend first. {EXTEND_FIRST}"
        )

    def choose_columns(self, split: Split) -> list[str]:
        """The columns that the model is fed."""
        options = self.setting.options
        if options["columns"] and (self.is_train or set(options["columns"]) <= set(split.text_columns)):
            return columns_to_learn_from(split, options["columns"])
        if self.stored is not None:
            with suppress(VocabExtenderError):  # It matters only if there is something to add. `prove` says so then.
                if columns := list(self._find(NONE).columns):
                    return columns
            if self.setting.follows_extend and self.raw is None and not self.lazy:
                return []  # Such as the ids of questions, which a script keeps beside the windows of their contexts.
        elif isinstance(self.dataset, Dataset) and self.dataset.format["type"] == "custom":
            transform = self.dataset.format["format_kwargs"]["transform"]
            with keeping_settings(self.setting.view.backend), torch.random.fork_rng(devices=[]):
                if columns := fed_columns(transform, self.dataset.with_format(None)[:32], split.text_columns):
                    return columns
        try:
            return columns_to_learn_from(split, None)
        except VocabExtenderError:
            # Stored ids will be proven or refused, so reading too much cannot put a label in the vocabulary.
            if split.text_columns and (self.setting.audit_only or (self.stored is not None and not self.lazy)):
                return split.text_columns
            raise

    def prove(self, plan: PlanData, counts: Counts, report: Report) -> None:
        """Make sure, while the tokenizer is still the old one, that stale ids can be rebuilt."""
        if self.stored is None:
            return
        self._retokenizer = None
        goes_stale = plan.changes_tokenizer and (self.holds_unk or plan.changes_clean_text)
        if goes_stale and self.corpus is None and not self.lazy:
            raise self._no_text()
        if self.check_age() or self.corpus is None:
            return
        size = len(self.stored.dataset)
        if not plan.changes_tokenizer:
            if self.holds_unk and not self._explains_unk(report):
                self._find(NONE)  # The UNKs are from other text, unless this works.
                self.check_unk(report)
            return
        lossy = np.zeros(size, bool)
        if counts.lossy is not None:
            lossy[: counts.num_examples] = counts.lossy[:size]
        else:
            lossy[[item.example for item in counts.sample.lossy_excerpts if item.example < size]] = True
        # A user's function may rework the text, and only UNK ids show where that led to loss.
        hidden = self.setting.preprocess is not None and self.setting.view.family.unk_token is None
        everything = plan.changes_clean_text or hidden or counts.num_examples != size or counts.lossy is None
        self._changed = np.ones(size, bool) if everything else lossy | self.stored.has_unk
        if self._changed.any():
            try:
                self._retokenizer = self._find(np.flatnonzero(lossy))
            except VocabExtenderError:
                if not self.lazy:
                    raise

    def check_age(self) -> bool:
        """Refuse ids from before an earlier extension, unless they can be rebuilt. Returns whether they will be."""
        stored, view = self.stored, self.setting.view
        if stored is None or (first := self.first_unused_new_id()) is None:
            return False
        if self._split.text_columns and not self.lazy and (older := self._find_before_extension(NONE)) is not None:
            self._retokenizer, self._changed = older, np.ones(len(stored.dataset), bool)
            self.predates_extension = True
            return True
        if self.corpus is not None:
            with suppress(VocabExtenderError):
                self._find_as_it_is(NONE)
                return False
            if (self.raw is not None or self.lazy) and not gets_new_ids(view, self._stored_texts(), first):
                return False
        columns = self._split.text_columns
        texts = _texts_of(Corpus(self._split, columns)) if columns else None
        unk_is_explained = self.setting.other_splits_lose_text and not self.is_train
        check_unproven(
            self.name,
            stored,
            view,
            first,
            texts,
            is_train=self.is_train,
            is_whole=self._is_whole,
            unk_is_explained=unk_is_explained,
        )
        return False

    def renewed(self, vocabulary: str) -> TextData:
        """The dataset with the examples encoded again that `prove` or `check_age` found stale."""
        if self._retokenizer is None:
            return self.dataset
        return self._like_the_original(self._retokenizer.rebuild(self._changed, vocabulary), self._retokenizer)

    def rebuilt(self, plan: PlanData, vocabulary: str) -> TextData:
        """The dataset with fresh ids. The tokenizer must be extended by now."""
        if self.stored is not None and self.lazy and plan.changes_tokenizer:
            return self._rebuilt_lazily(plan)
        if self._retokenizer is None or not self.is_train:
            return self.renewed(vocabulary)
        result = self._retokenizer.rebuild(self._changed, vocabulary)
        self._check_new_ids(result, plan)
        return self._like_the_original(result, self._retokenizer)

    def _like_the_original(self, result: Dataset, retokenizer: Retokenizer) -> TextData:
        if not isinstance(self.dataset, Dataset):
            renewed = result.select_columns(retokenizer.outputs)
            return [{**example, **new} for example, new in zip(iterate(self.dataset), renewed, strict=True)]
        return formatted_like(self.dataset, result)

    def first_unused_new_id(self) -> int | None:
        """Where the earlier extensions begin that left no trace in the stored ids, which may predate them."""
        if self.stored is None:
            return None
        first = next((first for first in self.setting.view.first_ids if first > self.stored.highest), None)
        # The first examples of a long set need hold no lost character. But kept marks or white space are everywhere.
        if first and not self._is_whole and not self.holds_unk:
            return first if was_erased(self.setting.view, first) else None
        return first

    def _find(self, lossy: np.ndarray) -> Retokenizer:
        return self._find_before_extension(lossy) or self._find_as_it_is(lossy)

    def _find_before_extension(self, lossy: np.ndarray) -> Retokenizer | None:
        """A second Trainer, as in a seed loop or a notebook cell that is run again, gets the first one's stale ids."""
        if not (self.lazy or self.setting.view.is_mirror) and (first := self.first_unused_new_id()) is not None:
            with rewound(self.setting.view, first), suppress(VocabExtenderError):
                return self._find_as_it_is(lossy)
        return None

    def _find_as_it_is(self, lossy: np.ndarray) -> Retokenizer:
        assert self.stored is not None
        text = self._table if self.raw is None else self.raw
        if self.lazy or not isinstance(text, Dataset):
            text = table_of(text, len(self._table) + (not self.lazy))
        with keeping_settings(self.setting.view.backend):
            return self.find_retokenizer(self.stored, text, lossy)

    def find_retokenizer(self, stored: StoredIds, text: Dataset, lossy: np.ndarray) -> Retokenizer:
        if len(text) != len(stored.dataset):
            raise VocabExtenderError(
                f"{self.name} and {self.keyword}= do not have the same number of rows, as after chunking, packing "
                f"or filtering, so its ids cannot be rebuilt. {EXTEND_FIRST}"
            )
        return find_retokenizer(self.name, stored, text, self.setting.view.wrapper, self.setting.preprocess, lossy)

    def _rebuilt_lazily(self, plan: PlanData) -> TextData:
        assert self.stored is not None
        names = [name for name in (*self.stored.id_columns, "labels") if name in self.stored.types]
        now = table_of(self.dataset, HEAD_EXAMPLES)
        if now.select_columns(names)[:] != self.stored.dataset.select_columns(names)[:] and (
            not (self.is_train and plan.new_tokens)
            or StoredIds(now, self.setting.view).highest >= plan.new_tokens[0].id
        ):
            return self.dataset
        if (
            isinstance(self.dataset, IterableDataset)
            and isinstance(self._retokenizer, FunctionRetokenizer)
            and self.raw is None
        ):
            return self.dataset.map(self._retokenizer.encode, batched=True)
        view, first = TokenizerView(self.setting.view.tokenizer), plan.new_tokens[0].id if plan.new_tokens else 1 << 31
        unexplained = self.holds_unk and not plan.after.num_rows_with_loss
        if (
            (self.is_train and unexplained)
            or spells_new_tokens(self.stored, view, first)
            or ((self.holds_unk or plan.changes_clean_text) and gets_new_ids(view, self._stored_texts(), first))
        ):
            raise VocabExtenderError(
                f"{self.name} is a {type(self.dataset).__name__} whose ids were made beforehand, and cannot be "
                f"rebuilt. Use a datasets.Dataset. Or extend first. {EXTEND_FIRST}"
            )
        if self.holds_unk or self.is_train or plan.changes_clean_text:
            warn(
                f"The first rows of {self.name} did not change with the vocabulary. If its ids were made beforehand, "
                f"they lack the new tokens. {EXTEND_FIRST}"
            )
        return self.dataset

    def _stored_texts(self) -> Iterator[str]:
        """The text behind the ids that were examined."""
        return islice(_texts_of(self.corpus), len(self._table) if self.lazy else None)

    def _explains_unk(self, report: Report) -> bool:
        spelt = any(finding.code == "unk_marker" for finding in report.findings)
        return bool(report.num_rows_with_loss or spelt or self.setting.options["max_rows"])

    def check_unk(self, report: Report) -> None:
        if self._explains_unk(report):
            return
        warn(
            f"{self.name} holds UNK ids that do not come from the audited text, but from a template or another "
            "column. Name that text in tokens=, or the column in columns=."
        )

    def _check_new_ids(self, result: Dataset, plan: PlanData) -> None:
        examples = np.flatnonzero(self._changed) if len(result) == len(self._changed) else np.arange(len(result))
        renewed = StoredIds(result.select(examples, keep_in_memory=True), self.setting.view)
        if not any(token.count for token in plan.new_tokens) or renewed.highest >= plan.new_tokens[0].id:
            if renewed.has_unk.any():
                self.check_unk(plan.after)
            return
        problem = f"No new token appears in {self.name} after encoding it again"
        preprocess = self.setting.preprocess
        if preprocess is not None and (
            plan.options["compress"] or (self.holds_unk and not plan.after.num_rows_with_loss)
        ):
            raise VocabExtenderError(
                f"{problem}. preprocess= must call the same tokenizer object that the Trainer has as processing_class."
            )
        warn(f"{problem}, so the new rows will not train. Truncation may cut that text off.")


def _texts_of(corpus: Corpus | None) -> Iterator[str]:
    for batch in corpus.batches() if corpus else ():
        for cells in batch.columns.values():
            yield from cells.texts.to_pylist()
