"""What the callback adds to each step: the Trainer's eval sets, stale ids, ranks, hooks and report."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import number_of_arguments

from ..auditing.counts import Counts
from ..auditing.scan import scan
from ..config import AnyModel, AnyTokenizer, Preprocess, TextData
from ..corpus.corpus import Corpus
from ..corpus.split import splits_of, train_split
from ..embeddings.edit import ModelEdit
from ..embeddings.matching import Vocabulary
from ..errors import VocabExtenderError, warn
from ..job import Change, Job
from ..planning.plan import Plan
from ..planning.planner import empty_plan
from ..ranks import Ranks
from ..record import digest_of, tokens_of
from ..report.private import save_beside_weights
from ..report.results import Extension
from ..report.summary import headline
from ..retokenize.tokenized_set import Setting, TokenizedSet
from ..tokenizer.edit import TokenizerEdit, save_without_python
from ..undo import Undo, all_or_nothing
from .checkpoints import guard_checkpoints
from .optimizer import check_optimizer, update_optimizer
from .trl import SftSet

SET_KINDS: dict[str, Callable[..., TokenizedSet]] = {"SFTTrainer": SftSet}
"""The trainers that tokenize by themselves, by class name, since their libraries may not be installed."""


@dataclass(kw_only=True)
class TrainerJob(Job):
    """`dataset` and `eval_dataset` are the raw text behind the Trainer's own sets, if the user named any."""

    trainer: Trainer
    eval_dataset: "TextData | None"
    preprocess: Preprocess | None
    audit_only: bool
    digest: str = ""  # Of all the tokenizer's new tokens, for the checkpoints.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ranks = Ranks(self.trainer.accelerator.process_index, self.trainer.accelerator.num_processes)
        if self.audit_only:
            self.model = self.given_plan = None

    def open_corpus(self) -> Corpus | None:
        trainer = self.trainer
        if trainer.model_wrapped is not trainer.model:
            raise VocabExtenderError("This Trainer has already wrapped its model. Attach before the first train().")
        if trainer.train_dataset is None:
            raise VocabExtenderError(
                "The Trainer has no train_dataset to learn from. Pass one, or leave the callback out."
            )
        if splits_of(trainer.train_dataset) is not None:
            raise VocabExtenderError("train_dataset is a dict of splits. Pass one of them, such as dataset['train'].")
        kinds = (partial(SET_KINDS[c.__name__], trainer) for c in type(trainer).__mro__ if c.__name__ in SET_KINDS)
        kind = next(kinds, TokenizedSet)
        setting = Setting(self.view, self.options, self.preprocess, self.audit_only)
        train = "train_dataset", trainer.train_dataset, None if self.dataset is None else train_split(self.dataset)
        self.sets = {key: kind(*entry, setting) for key, entry in {"train": train, **self._eval_sets()}.items()}
        self.ranks.require_same(
            [self.view.fingerprint, *(item.identity() for item in self.sets.values())],
            "The processes hold different tokenizers or data. Give each the same whole dataset, not a shard.",
        )
        first = self.sets["train"]
        if first.corpus is None:
            changes = self.options.changes_clean_text or (self.given_plan and self.given_plan.edit)
            if not self.audit_only and (first.holds_unk or changes):
                raise first.no_text()
            warn("train_dataset holds no text, so it was not audited. Pass VocabExtender(dataset=...).")
        return first.corpus

    def audit(self, corpus: Corpus | None) -> Counts:
        self.counts = {key: scan(item.corpus, self.view, self.options, self.ranks) for key, item in self.sets.items()}
        return self.counts["train"]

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
        if not self.audit_only:
            for key, item in self.sets.items():
                item.prove(plan, self.counts[key], evals[key][0] if key in evals else plan.before)
            self.ranks.gather(None)
            with tokenizer.on_trial():
                fresh = {key: item.rebuilt(plan, extension.fingerprint) for key, item in self.sets.items()}
            changes += [partial(self._set_datasets, fresh), *self._hooks(tokenizer)]
        return replace(extension, evals=evals), changes

    def publish(self, extension: Extension) -> None:
        if not extension.before.num_rows or not self.trainer.is_world_process_zero():
            return
        shown = extension.before if self.audit_only else extension
        try:
            folder = Path(str(self.trainer.args.output_dir))
            save_beside_weights(extension, folder, self.options.min_word_count, audit_only=self.audit_only)
        except VocabExtenderError as error:
            warn(f"The report was not saved, and callback.extension holds it. {error}")
        has_news = extension.new_tokens or extension.before.num_rows_with_loss or self.audit_only
        text = str(shown) if has_news else f"vocab-extender: {headline(extension.before.to_dict())}."
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))

    def _eval_sets(self) -> dict[str, tuple[str, TextData, "TextData | None"]]:
        held, raw = self.trainer.eval_dataset, self.eval_dataset
        if raw is not None and (held is None or isinstance(held, Mapping) != isinstance(raw, Mapping)):
            raise VocabExtenderError(
                "VocabExtender(eval_dataset=...) is the text behind the Trainer's eval_dataset, so it must have the "
                "same form: one dataset, or a dict with the same names."
            )
        if isinstance(held, Mapping):
            texts = raw if isinstance(raw, Mapping) else {}
            sets = {f"eval_{name}": (f"eval_dataset[{name!r}]", item, texts.get(name)) for name, item in held.items()}
        else:
            sets = {} if held is None else {"eval": ("eval_dataset", held, raw)}
        return {key: entry for key, entry in sets.items() if not hasattr(entry[1], "__len__") or len(entry[1])}

    def _set_datasets(self, fresh: dict[str, TextData], undo: Undo) -> None:
        undo.set(self.trainer, "train_dataset", fresh["train"])
        if any(fresh[key] is not item.dataset for key, item in self.sets.items() if key != "train"):
            held: Any = self.trainer.eval_dataset
            evals = fresh["eval"] if "eval" in fresh else type(held)({n: fresh.get(f"eval_{n}", held[n]) for n in held})
            undo.set(self.trainer, "eval_dataset", evals)

    def _hooks(self, tokenizer: TokenizerEdit) -> list[Change]:
        """The changes that keep the Trainer's checkpoints, later models and optimizer in step."""
        trainer, view, rounds = self.trainer, self.view, tokenizer.rounds
        assert self.model is not None
        self.digest = digest_of(tokens_of(rounds))
        changes: list[Change] = [partial(guard_checkpoints, trainer, self.digest), partial(save_without_python, view)]
        if trainer.model_init is not None:
            grown = partial(_grown_model, trainer.model_init, self.vocabulary(rounds))
            changes.append(lambda undo: undo.set(trainer, "model_init", grown))
        if trainer.optimizer is not None:
            if rounds:
                check_optimizer(trainer.optimizer, self.model)
            changes.append(
                partial(update_optimizer, trainer.optimizer, self.model, dict(self.model.named_parameters()))
            )
        if tokenizer and getattr(trainer.data_collator, "tokenizer", None) not in (None, view.wrapper, view.tokenizer):
            warn(
                "The data collator has a tokenizer object of its own, which lacks the new tokens. Give it the one that "
                "the Trainer has as processing_class."
            )
        return changes


def tokenizer_of(trainer: Trainer) -> AnyTokenizer:
    tokenizer: Any = trainer.processing_class
    tokenizer = getattr(trainer.data_collator, "tokenizer", None) if tokenizer is None else tokenizer
    if not hasattr(tokenizer, "save_pretrained"):
        raise VocabExtenderError(
            "The Trainer has no transformers tokenizer to extend. Pass Trainer(processing_class=tokenizer), and wrap "
            "a bare one with PreTrainedTokenizerFast(tokenizer_object=tokenizer)."
        )
    return tokenizer


def _grown_model(make: Callable[..., AnyModel], vocabulary: Vocabulary, trial: object = None) -> AnyModel:
    """`model_init` builds a fresh model for every `train()` and every trial of a search."""
    model = make(trial) if number_of_arguments(make) else make()
    with all_or_nothing() as undo:
        ModelEdit(model, vocabulary).commit(undo)
    return model
