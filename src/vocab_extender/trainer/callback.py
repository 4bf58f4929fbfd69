"""The `TrainerCallback`."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from os import PathLike
from typing import Any, Unpack

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .._utils.compat import calling_trainer, wrap_method
from .._utils.undo import Undo, all_or_nothing
from ..errors import VocabExtenderError, warn
from ..model.configs import vocabulary_size
from ..model.frozen_rows import check_rows_train
from ..model.layers import text_model
from ..options import Options, Preprocess, TextData, check_count, resolve_options, takes, with_options
from ..planning.plan import PlanData, read_plan
from ..results import Extension
from ..tokenizer.record import KEY, VERSION, digest_of, with_trim
from .attachment import Attachment, Request, attachment_of
from .extend_trainer import audit_trainer, extend_trainer
from .fused_head import avoid_head_copies
from .resume import watch_checkpoints
from .row_steps import RowsOnlyStep, ScaledStep, check_row_steps
from .trainer_sets import watch_later_sets

LEAST_TOKENS_PER_ROW = 50
"""Rows that start from the mean need more training tokens than this for each. On Cantonese, 52 were not enough."""


class VocabExtender(TrainerCallback):
    """Audits the Trainer's data, extends its tokenizer and model, renews stale ids and logs coverage.

    Pass it as `Trainer(..., processing_class=tokenizer, callbacks=[VocabExtender()])`.

    Args:
        dataset: The raw text behind the Trainer's train set, example for example, if that no longer holds it.
        eval_dataset: The same for its eval set, or a dict of them.
        preprocess: The batched function that you gave to `dataset.map`, if it was not a plain call.
        audit_only: Report, log the `_before` metrics and change nothing.
        plan: A `Plan` or its path, to apply in place of choosing tokens.
        rows_only_steps: In this many first steps, only the new rows train.
        rows_learning_rate: The peak rate for the new rows, in place of the model's. It follows the same schedule.
        **options

    Attributes:
        extension: What was found and added, once the Trainer is built. None if there was no text to read.
    """

    __doc__ = with_options(__doc__, Options)

    @takes(Options)
    def __init__(
        self,
        dataset: TextData | None = None,
        *,
        eval_dataset: TextData | None = None,
        preprocess: Preprocess | None = None,
        audit_only: bool = False,
        plan: PlanData | str | PathLike[str] | None = None,
        rows_only_steps: int = 0,
        rows_learning_rate: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_count("rows_only_steps", rows_only_steps, least=0, optional=False)
        rate: Any = rows_learning_rate
        is_number = isinstance(rate, Real) and not isinstance(rate, bool)
        if rate is not None and not (is_number and 0 < float(rate) < math.inf):
            raise VocabExtenderError(f"rows_learning_rate must be a number above 0, or None, not {rate!r}.")
        if preprocess is not None and not callable(preprocess):
            raise VocabExtenderError("preprocess must be the batched function that you give to dataset.map.")
        plan = plan if plan is None or isinstance(plan, PlanData) else read_plan(plan)
        self.extension: Extension | None = None
        self._request = Request(resolve_options(options), dataset, eval_dataset, preprocess, plan, audit_only)
        self._rows_only_steps = 0 if audit_only else rows_only_steps
        self._rows_rate = None if audit_only else rows_learning_rate
        self._open_steps: list[RowsOnlyStep | ScaledStep] = []

    def attach(self, trainer: Trainer) -> VocabExtender:
        """Do the work on a Trainer that is already built, and join its callbacks.

        Args:
            trainer: One that has not begun to train.
        """
        if any(isinstance(other, VocabExtender) and other is not self for other in trainer.callback_handler.callbacks):
            raise VocabExtenderError(
                "This Trainer has two VocabExtender callbacks, and its checkpoints can follow only one. Give all the "
                "options to one."
            )
        if self._request.options["special_tokens"] and getattr(trainer, "reward_funcs", None):
            warn("This trainer removes special tokens before a reward function reads the text. Name tags in tokens=.")
        if self._rows_only_steps or self._rows_rate:
            check_row_steps(trainer, "rows_learning_rate" if self._rows_rate else "rows_only_steps")
        if attachment_of(trainer, self) is None:
            attachment = Attachment(self, self._request)
            with all_or_nothing() as undo:
                if self._request.audit_only:
                    audit_trainer(trainer, attachment)
                else:
                    watch_checkpoints(trainer, attachment, undo)
                    if self._rows_only_steps or self._rows_rate:
                        wrap_method(trainer, "train", self._train, undo, pickles=True)
                    watch_later_sets(trainer, attachment, undo)
                    extend_trainer(trainer, attachment)
            vars(trainer)[KEY], self.extension = attachment, attachment.extension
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
        if trainer is None or (attachment := attachment_of(trainer, self)) is None:
            raise VocabExtenderError(
                "VocabExtender was added after the Trainer was built, so it has done nothing. Pass it in "
                "Trainer(callbacks=[...]), or call VocabExtender().attach(trainer) in place of add_callback."
            )
        self._close_steps()  # `auto_find_batch_size` begins again after a step that ran out of memory.
        if self._rows_only_steps and not attachment.row_ids:
            warn("rows_only_steps is ignored, since there are no new rows. The whole model trains from the first step.")
        if not self._request.audit_only:
            record = with_trim({"version": VERSION, "digest": digest_of(attachment.tokens)}, attachment.trim)
            if attachment.compressed:
                record |= {"compressed": attachment.compressed, "height": vocabulary_size(text_model(trainer.model))}
            state.stateful_callbacks[KEY] = record  # type: ignore[index,call-overload]
            if attachment.extension and attachment.extension.new_tokens:
                check_rows_train(text_model(kwargs["model"]), [token.id for token in attachment.extension.new_tokens])
            avoid_head_copies(text_model(trainer.model), Undo())
        if state.global_step == 0:  # A resumed run has them in its history.
            _log(trainer, attachment)
            _warn_if_too_short(attachment, args, state)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        is_rows_only = state.global_step < self._rows_only_steps
        attachment = attachment_of(calling_trainer(self), self) if is_rows_only or self._rows_rate else None
        if attachment is None or not attachment.row_ids:
            return
        model, optimizer = kwargs["model"], kwargs["optimizer"]
        if is_rows_only:
            self._open_steps.append(RowsOnlyStep(model, optimizer, attachment.row_ids))
        if self._rows_rate:
            self._open_steps.append(ScaledStep(model, optimizer, attachment.row_ids, self._rows_rate))

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close_steps()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        trainer = calling_trainer(self)
        if trainer is not None and trainer.train_dataset is None and (attachment := attachment_of(trainer, self)):
            _log(trainer, attachment)

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """No event follows a step that Ctrl-C or an error cuts short, and its rows would stay half changed."""
        try:
            return train(*args, **kwargs)
        finally:
            self._close_steps()

    def _close_steps(self) -> None:
        while self._open_steps:
            self._open_steps.pop().release()


def _log(trainer: Trainer, attachment: Attachment) -> None:
    if (extension := attachment.extension) is None:
        return
    metrics = extension.metrics()
    if attachment.request.audit_only:
        metrics = {name: value for name, value in metrics.items() if name.endswith("_before")}
    trainer.log({f"vocab/{name}": value for name, value in metrics.items()})


def _warn_if_too_short(attachment: Attachment, args: TrainingArguments, state: TrainerState) -> None:
    if not attachment.has_mean_rows or (extension := attachment.extension) is None or not extension.compression_curve:
        return
    examples = state.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    each = examples * extension.after.num_tokens / max(extension.after.num_rows, 1) / extension.compression_curve[-1][0]
    if each < LEAST_TOKENS_PER_ROW:
        warn(
            f"This run is too short for compress= to pay: it trains on {each:.1f} tokens for each new one, and the "
            "model is likely to end worse than without them. Pass init='fitted', lower compress=, or train for longer."
        )
