"""The `TrainerCallback`."""

from __future__ import annotations

from os import PathLike
from typing import Any, cast

from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .._compat import calling_trainer, fingerprint_of
from ..config import AnyModel, Preprocess, Segmenter, Strings, TextData, explains_unknown_options, options_in
from ..embeddings.adapter import has_adapter
from ..embeddings.edit import warn_frozen
from ..embeddings.layers import input_layer, plain_layers
from ..errors import VocabExtenderError, warn
from ..planning.plan import Plan
from ..record import KEY, VERSION
from ..report.results import Extension
from ..retokenize.stored_ids import StoredIds
from ..tokenizer.view import TokenizerView
from .trainer_job import TrainerJob, tokenizer_of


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
    ) -> None:
        self._options = options_in(locals())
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
        self._checked: set[str] = set()

    def attach(self, trainer: Trainer) -> VocabExtender:
        """Do the job on a Trainer that is already built, and join its callbacks.

        Args:
            trainer: One that has not begun to train.
        """
        if not self._is_attached(trainer):
            parts = self._dataset, tokenizer_of(trainer), cast("AnyModel", trainer.model), self._options, self._plan
            job = TrainerJob(*parts, trainer=trainer, **self._settings)
            extension = job.run()
            self.extension = extension if extension.before.num_rows else None
            # The Trainer holds the link, so that a copy of it has its own and the callback keeps no model alive.
            vars(trainer)[KEY] = vars(trainer).get(KEY, {}) | {self: (self.extension, job.digest)}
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
        extension, digest = vars(trainer)[KEY][self]
        if not self._audit_only:
            state.stateful_callbacks[KEY] = {"version": VERSION, "digest": digest}  # type: ignore[index,call-overload]
        if extension is None:
            return
        model = kwargs["model"]
        needs_embeddings = extension.new_tokens and not has_adapter(model)
        if needs_embeddings and not plain_layers(input_layer(model))[0].weight.requires_grad:
            warn_frozen()
        if state.global_step == 0:  # A resumed run has them in its history.
            metrics = extension.metrics().items()
            trainer.log({f"vocab/{k}": v for k, v in metrics if k.endswith("_before") or not self._audit_only})

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """`evaluate(dataset)` and `predict(dataset)` can bring ids that were made before the extension."""
        dataset = getattr(kwargs.get("eval_dataloader"), "dataset", None)
        if not (self.extension and self.extension.new_tokens and isinstance(dataset, Dataset)):
            return
        if fingerprint_of(dataset) in self._checked or (trainer := calling_trainer(self)) is None:
            return
        self._checked.add(fingerprint_of(dataset))
        stored = StoredIds(dataset, TokenizerView(tokenizer_of(trainer)))
        if "input_ids" not in stored.id_columns or any(_same_ids(stored, own) for own in _eval_sets(trainer)):
            return
        first_new = self.extension.new_tokens[0].id
        compresses = (self._plan.options if self._plan else self._options).compress
        if (stored.has_unk.any() or compresses) and stored.survey("input_ids").highest < first_new:
            warn(
                "This dataset holds none of the new ids, so it was probably tokenized before the vocabulary was "
                "extended. Tokenize it again with trainer.processing_class."
            )

    def _is_attached(self, trainer: Trainer) -> bool:
        return self in vars(trainer).get(KEY, ())


def _eval_sets(trainer: Trainer) -> list[object]:
    return list(trainer.eval_dataset.values()) if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]


def _same_ids(stored: StoredIds, other: object) -> bool:
    if not isinstance(other, Dataset) or len(other) != len(stored.dataset):
        return False
    return other.with_format(None)[:100].get("input_ids") == stored.dataset[:100]["input_ids"]
