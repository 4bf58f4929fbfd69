"""What the callback adds to each step: the Trainer's eval sets, stale ids, ranks, hooks and report."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import Trainer
from transformers.trainer_utils import number_of_arguments

from .._compat import fingerprint_of, show_ties_to_fsdp
from ..auditing.counts import Counts
from ..auditing.scan import scan
from ..config import Options, Preprocess, TextData
from ..corpus.columns import columns_to_audit
from ..corpus.corpus import Corpus
from ..corpus.split import Split
from ..embeddings.edit import ModelEdit
from ..embeddings.frozen import FROZEN, is_frozen
from ..embeddings.layers import text_model
from ..embeddings.matching import Vocabulary
from ..embeddings.rows import Rows
from ..errors import VocabExtenderError, warn
from ..job import EARLIER, Change, Job
from ..planning.plan import Plan
from ..planning.planner import empty_plan, still_to_do
from ..ranks import Ranks
from ..record import digest_of
from ..report.private import save_beside_weights
from ..report.results import Extension
from ..report.summary import headline
from ..retokenize.tokenized_set import Setting
from ..tokenizer.edit import TokenizerEdit, save_without_python
from ..tokenizer.view import TokenizerView
from ..undo import Undo, all_or_nothing
from .checkpoints import guard_checkpoints
from .optimizer import check_optimizer, update_optimizer
from .reference import reference_changes
from .trainer_sets import LaterSets, own_sets, replace_sets


@dataclass(kw_only=True)
class TrainerJob(Job):
    """`dataset` and `eval_dataset` are the raw text behind the Trainer's own sets, if the user named any."""

    trainer: Trainer
    eval_dataset: "TextData | None"
    preprocess: Preprocess | None
    audit_only: bool
    digest: str = ""
    ids: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ranks = Ranks(self.trainer.accelerator.process_index, self.trainer.accelerator.num_processes)
        self.trains = self.trainer.train_dataset is not None
        earlier = EARLIER.get(self.view.wrapper) if self.given_plan is None else None
        self.earlier = earlier if earlier and len(earlier.rounds) == len(self.view.rounds) else None
        self.explains_loss = partial(_lose_text, self.earlier.other_splits if self.earlier else [], self.tokenizer)
        if self.audit_only:
            self.model = self.given_plan = None
            self.options = replace(self.options, init=None, pad_to_multiple_of=None)
            self.extends = False
        elif self.earlier:
            own, theirs = self.options, self.earlier.options
            self.options = replace(own, exclude=own.exclude or theirs.exclude, max_rows=own.max_rows or theirs.max_rows)
        if not self.trains:  # Test text must not shape the vocabulary.
            self.options = replace(self.options, compress=0, keep_marks=False, init=None)

    def open_corpus(self) -> Corpus | None:
        if self.trainer.model_wrapped is not self.trainer.model:
            raise VocabExtenderError("This Trainer has already wrapped its model. Attach before the first train().")
        changes = self.options.changes_clean_text or bool(self.given_plan and self.given_plan.edit)
        follows = self.earlier is not None and not changes
        setting = Setting(self.view, self.options, self.preprocess, self.audit_only, follows, self.explains_loss)
        self.sets = own_sets(self.trainer, self.dataset, self.eval_dataset, setting)
        self.ranks.require_same(
            [self.view.fingerprint, *(item.identity() for item in self.sets.values())],
            "The processes hold different tokenizers or data. Give each the same whole dataset, not a shard.",
        )
        if (train := self.sets.get("train")) is None:
            return None
        if train.corpus is None and self.earlier and not changes:
            if not self.audit_only and not train.check_age() and train.holds_unk:
                train.check_unk(self.earlier.extension.after)
        elif train.corpus is None:
            if not self.audit_only and (train.holds_unk or changes):
                raise train.no_text()
            warn("train_dataset holds no text, so it was not audited. Pass VocabExtender(dataset=...).")
        return train.corpus

    def audit(self, corpus: Corpus | None) -> Counts:
        self.counts = {key: scan(item.corpus, self.view, self.options, self.ranks) for key, item in self.sets.items()}
        return self.counts["train"] if self.trains else super().audit(None)

    def plan(self, corpus: Corpus | None, counts: Counts) -> Plan:
        return empty_plan(self.view, counts, self.options) if self.audit_only else super().plan(corpus, counts)

    def prepare(self, plan: Plan, tokenizer: TokenizerEdit) -> tuple[Extension, list[Change]]:
        self.ranks.require_same(plan.edit, "The processes chose different tokens. Is the segmenter deterministic?")
        extension, changes = super().prepare(plan, tokenizer)
        evals = {
            key: self.reports(item.corpus, self.counts[key], tokenizer.new)
            for key, item in self.sets.items()
            if item.corpus and key != "train"
        }
        self.picks_up = self.earlier is not None and not plan.edit and not (self.audit_only and plan.before.num_rows)
        if self.earlier and self.picks_up:
            extension = self.earlier.extension
        if not self.audit_only:
            changes += self._hooks(extension, tokenizer)
            for key, item in self.sets.items():
                item.prove(plan, self.counts[key], evals[key][0] if key in evals else plan.before)
            self.ranks.gather(None)
            with tokenizer.on_trial():
                fresh = {key: item.rebuilt(plan, tokenizer.new.fingerprint) for key, item in self.sets.items()}
            changes += self._set_changes(fresh, tokenizer)
        return replace(extension, evals=evals), changes

    def publish(self, extension: Extension) -> None:
        if not (extension.before.num_rows or extension.evals) or not self.trainer.is_world_process_zero():
            return
        folder = Path(str(self.trainer.args.output_dir))
        options = self.earlier.options if self.earlier and self.picks_up else self.options
        try:
            if self.trains or not (folder / "vocab_report.json").exists():  # That of the training says more.
                save_beside_weights(
                    extension, folder, options.min_word_count, audit_only=self.audit_only and self.trains
                )
        except VocabExtenderError as error:
            warn(f"The report was not saved, and callback.extension holds it. {error}")
        if self.picks_up:
            text = f"vocab-extender: the Trainer goes on with the {len(extension.new_tokens):,} new tokens of extend."
        elif self.audit_only and self.trains:
            text = str(extension.before)
        elif extension.new_tokens or extension.before.num_rows_with_loss or not self.trains:
            text = str(extension)
        else:
            text = f"vocab-extender: {headline(extension.before.to_dict())}."
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))

    def _set_changes(self, fresh: dict[str, TextData], tokenizer: TokenizerEdit) -> list[Change]:
        rebuilt = {key: item for key, item in fresh.items() if item is not self.sets[key].dataset}
        known = {
            fingerprint_of(dataset): item
            for key, item in fresh.items()
            for dataset in (self.sets[key].dataset, item)
            if isinstance(dataset, Dataset)
        }
        later = LaterSets(self.trainer, self.preprocess, bool if tokenizer else self.explains_loss, known)
        return [partial(replace_sets, self.trainer, rebuilt), *[later.watch] * bool(tokenizer.rounds)]

    def _hooks(self, extension: Extension, tokenizer: TokenizerEdit) -> list[Change]:
        """The changes that keep the Trainer's checkpoints, other models and optimizer in step."""
        trainer, view, vocabulary = self.trainer, self.view, self.vocabulary(tokenizer.rounds)
        assert self.model is not None
        must_train = self.trains and bool(extension.new_tokens or self.model_edit.new_ids)
        if must_train and is_frozen(self.model):
            raise VocabExtenderError(FROZEN)
        self.digest, self.ids = digest_of(self.model_edit.tokens), [token.id for token in self.model_edit.tokens]
        changes: list[Change] = [partial(guard_checkpoints, trainer, self.digest), partial(save_without_python, view)]
        changes += reference_changes(trainer, self.model_edit, vocabulary)
        changes.append(partial(_extend_own_tokenizer, trainer.model, vocabulary, self.applied_plan))
        if trainer.model_init is not None:
            grown = partial(_grown_model, trainer.model_init, vocabulary, self.applied_plan, self.rows)
            changes.append(lambda undo: undo.set(trainer, "model_init", grown))
        if trainer.is_fsdp_enabled and self.model_edit.adapter:
            changes.append(partial(show_ties_to_fsdp, trainer))
        if trainer.optimizer is not None:
            if must_train:
                check_optimizer(trainer.optimizer, self.model)
            old = dict(self.model.named_parameters())
            changes.append(partial(update_optimizer, trainer.optimizer, self.model, old))
        if tokenizer and getattr(trainer.data_collator, "tokenizer", None) not in (None, view.wrapper, view.tokenizer):
            warn(
                "The data collator has a tokenizer object of its own, which lacks the new tokens. Give it the one that "
                "the Trainer has as processing_class."
            )
        return changes


def _lose_text(splits: list[TextData], tokenizer: Any) -> bool:
    view, options = TokenizerView(tokenizer), Options(max_rows=1_000_000, sample_size=1)
    filled = (Split(data, options.max_rows) for data in splits if not isinstance(data, Dataset) or len(data))
    corpora = (Corpus(split, columns_to_audit(split, None)) for split in filled)
    return (bool(splits) and view.family.unk_token is None) or any(
        scan(c, view, options, Ranks()).num_lossy for c in corpora
    )


def _grown_model(
    make: Callable[..., Any], vocabulary: Vocabulary, plan: Plan, rows: Rows | None, trial: object = None
) -> Any:
    """`model_init` builds a fresh model for every `train()` and every trial of a search."""
    model = make(trial) if number_of_arguments(make) else make()
    with all_or_nothing() as undo:
        _extend_own_tokenizer(model, vocabulary, plan, undo)
        edit = ModelEdit(text_model(model), vocabulary)
        if rows is not None:
            edit.start_from(rows)
        edit.commit(undo)
    return model


def _extend_own_tokenizer(model: Any, vocabulary: Vocabulary, plan: Plan, undo: Undo) -> None:
    """A `SentenceTransformer` holds one, which need not be the Trainer's."""
    if text_model(model) is not model and hasattr(model, "tokenizer"):
        view = TokenizerView(model.tokenizer)
        TokenizerEdit(view, view.extended(still_to_do(plan, view).edit), tuple(vocabulary.rounds)).commit(undo)
