"""The `TrainerCallback`."""

from __future__ import annotations

from os import PathLike
from typing import Any, NamedTuple, cast

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .._compat import calling_trainer
from ..config import (
    AnyModel,
    Init,
    Preprocess,
    Segmenter,
    Strings,
    TextData,
    check_count,
    explains_unknown_options,
    options_in,
)
from ..embeddings.frozen import FROZEN, is_frozen
from ..embeddings.layers import text_model
from ..errors import VocabExtenderError, warn
from ..fitting.start import MEAN
from ..planning.plan import Plan
from ..record import KEY, VERSION
from ..report.results import Extension
from .rows_only import HeldStep, check_rows_only
from .trainer_job import TrainerJob
from .trainer_sets import tokenizer_of

TOKENS_EACH = 50
"""Rows that start from the mean need more training tokens than this for each. docs/compress.md has the measurement."""


class _Link(NamedTuple):
    """What one Trainer's job left behind. `digest` and `ids` are of all the tokenizer's new tokens."""

    extension: Extension | None
    digest: str
    ids: list[int]


class VocabExtender(TrainerCallback):
    """Audits the Trainer's data, extends its tokenizer and model, renews stale ids and logs coverage.

    Pass it as `Trainer(..., processing_class=tokenizer, callbacks=[VocabExtender()])`.

    Args:
        dataset: The raw text behind the Trainer's train set, example for example, if that no longer holds it.
        eval_dataset: The same for its eval set, or a dict of them.
        preprocess: The batched function that you gave to `dataset.map`, if it was not a plain call.
        audit_only: Report, log the `_before` metrics and change nothing.
        plan: A `Plan` or its path, to apply in place of choosing tokens.
        columns: The column or columns to read. By default, those that the model is fed.
        max_rows: Read only the first examples. A stream that never ends needs it.
        sample_size: The examples on which tokens are counted, or None for all. Loss is always counted on all.
        segmenter: "jieba", "cantonese" or a function from text to words, for scripts without spaces.
        num_proc: The processes that scan a `Dataset`.
        min_word_count: A lost word that is seen this often becomes one token. Lost characters always do.
        max_words: The most such words, best savings first, or None for no limit.
        tokens: Words to have as single tokens, lost or not.
        exclude: Characters or words that no new token may hold.
        compress: Learn up to this many more tokens that shorten the text.
        special_tokens: Markers such as "<tool_call>" or a language code, which are never split or normalized.
        keep_marks: Keep the text's accents and vowel signs, and keep them inside their words.
        init: How new rows start: "mean" of their pieces, or "fitted" to the text. By default, a quick fit if it helps.
        pad_to_multiple_of: Give the model's matrices a multiple of this many rows.
        rows_only_steps: In this many first steps, only the new rows train.

    Attributes:
        extension: What was found and added, once the Trainer is built. None if there was no text to read.
    """

    @explains_unknown_options
    def __init__(
        self,
        dataset: TextData | None = None,
        *,
        eval_dataset: TextData | None = None,
        preprocess: Preprocess | None = None,
        audit_only: bool = False,
        plan: Plan | str | PathLike[str] | None = None,
        columns: Strings | None = None,
        max_rows: int | None = None,
        sample_size: int | None = 10_000,
        segmenter: str | Segmenter | None = None,
        num_proc: int | None = None,
        min_word_count: int = 10,
        max_words: int | None = 1000,
        tokens: Strings = (),
        exclude: Strings = (),
        compress: int = 0,
        special_tokens: Strings = (),
        keep_marks: bool = False,
        init: Init | None = None,
        pad_to_multiple_of: int | None = None,
        rows_only_steps: int = 0,
    ) -> None:
        self._options = options_in(locals())
        check_count("rows_only_steps", rows_only_steps, 0)
        self._rows_only_steps = 0 if audit_only else rows_only_steps
        self._held: HeldStep | None = None
        if preprocess is not None and not callable(preprocess):
            raise VocabExtenderError("preprocess must be the batched function that you give to dataset.map.")
        self.extension: Extension | None = None
        self._dataset, self._audit_only = dataset, audit_only
        self._settings: dict[str, Any] = {
            "eval_dataset": eval_dataset,
            "preprocess": preprocess,
            "audit_only": audit_only,
        }
        self._plan = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)

    def attach(self, trainer: Trainer) -> VocabExtender:
        """Do the job on a Trainer that is already built, and join its callbacks.

        Args:
            trainer: One that has not begun to train.
        """
        if any(isinstance(other, VocabExtender) and other is not self for other in trainer.callback_handler.callbacks):
            raise VocabExtenderError(
                "This Trainer has two VocabExtender callbacks, and its checkpoints can follow only one. Give all the "
                "options to one."
            )
        if self._rows_only_steps:
            check_rows_only(trainer)
        if not self._is_attached(trainer):
            parts = self._dataset, tokenizer_of(trainer), cast("AnyModel", trainer.model), self._options, self._plan
            job = TrainerJob(*parts, trainer=trainer, **self._settings)
            extension = job.run()
            self.extension = extension if extension.before.num_rows or extension.evals else None
            # The Trainer holds the link, so that a copy of it has its own and the callback keeps no model alive.
            vars(trainer)[KEY] = {self: _Link(self.extension, job.digest, job.ids)}
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        return self

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Any later, and the optimizer and the DDP wrapper would hold the old matrices.
        if (trainer := calling_trainer(self)) is not None:
            self.attach(trainer)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = calling_trainer(self)
        if trainer is None or not self._is_attached(trainer):
            raise VocabExtenderError(
                "VocabExtender was added after the Trainer was built, so it has done nothing. Pass it in "
                "Trainer(callbacks=[...]), or call VocabExtender().attach(trainer) in place of add_callback."
            )
        extension, digest, ids = vars(trainer)[KEY][self]
        if self._rows_only_steps and not ids:
            warn("rows_only_steps is ignored, since there are no new rows. The whole model trains from the first step.")
        if not self._audit_only:
            state.stateful_callbacks[KEY] = {"version": VERSION, "digest": digest}  # type: ignore[index,call-overload]
        if extension and extension.new_tokens and not self._audit_only and is_frozen(text_model(kwargs["model"])):
            raise VocabExtenderError(FROZEN)
        if state.global_step == 0:  # A resumed run has them in its history.
            self._log(trainer)
            if extension and not self._audit_only:
                _warn_if_too_short(extension, args, state)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = calling_trainer(self) if state.global_step < self._rows_only_steps else None
        if trainer is not None and (ids := vars(trainer)[KEY][self].ids):
            self._held = HeldStep(kwargs["model"], kwargs["optimizer"], ids)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        trainer = calling_trainer(self)
        if trainer is not None and trainer.train_dataset is None and self._is_attached(trainer):
            self._log(trainer)

    def _log(self, trainer: Trainer) -> None:
        if extension := vars(trainer)[KEY][self].extension:
            metrics = {
                k: v for k, v in extension.metrics().items() if extension.before.num_rows or k.startswith("eval")
            }
            trainer.log({f"vocab/{k}": v for k, v in metrics.items() if k.endswith("_before") or not self._audit_only})

    def _is_attached(self, trainer: Trainer) -> bool:
        return self in vars(trainer).get(KEY, ())


def _warn_if_too_short(extension: Extension, args: TrainingArguments, state: TrainerState) -> None:
    if not extension.compression_curve or not extension.start.startswith(MEAN):
        return
    examples = state.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    each = examples * extension.after.num_tokens / max(extension.after.num_rows, 1) / extension.compression_curve[-1][0]
    if each < TOKENS_EACH:
        warn(
            f"This run is too short for compress= to pay: it trains on {each:.1f} tokens for each new one, and the "
            "model is likely to end worse than without them. Pass init='fitted', lower compress=, or train for longer."
        )
