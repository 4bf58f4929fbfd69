"""The `TrainerCallback`."""

import inspect
import warnings
import weakref
from pathlib import Path
from typing import Any, Unpack

from datasets import Dataset
from transformers import Trainer, TrainerCallback

from ..config import ExtendOptions, parse_options
from ..embeddings.adapter import has_adapter
from ..embeddings.edit import warn_frozen
from ..embeddings.tensors import plain_layers
from ..errors import VocabExtenderError
from ..ranks import Ranks
from ..record import KEY, VERSION
from ..report.results import Extension
from ..retokenize.stored_ids import StoredIds
from ..retokenize.tokenize import Preprocess
from ..retokenize.tokenized_set import Setting
from ..tokenizer.edit import save_without_python
from ..tokenizer.view import TokenizerView
from .checkpoints import grow_each_new_model, guard_checkpoints, update_optimizer, vocabulary_digest
from .trainer_job import extend_trainer

REPORT_NAME = "vocab_report"


class VocabExtender(TrainerCallback):
    """Audits the Trainer's data, extends its tokenizer and model, renews stale ids and logs coverage.

    `dataset` and `eval_dataset` are the raw text behind the Trainer's own, example for example, if those no longer
    hold it. `preprocess` is the batched function that tokenized them, if it was not a plain call. With
    `audit_only`, nothing is changed. The other options are those of `extend`.

    >>> trainer = Trainer(model, args, train_dataset=train, processing_class=tokenizer, callbacks=[VocabExtender()])
    """

    def __init__(
        self,
        dataset: Any = None,
        *,
        eval_dataset: Any = None,
        preprocess: Preprocess | None = None,
        audit_only: bool = False,
        **options: Unpack[ExtendOptions],
    ) -> None:
        if preprocess is not None and not callable(preprocess):
            raise VocabExtenderError("preprocess must be the batched function that you give to dataset.map.")
        self.extension: Extension | None = None
        """What was found and added, once the Trainer is built. None if there was no text to read."""
        self._raw = dataset, eval_dataset
        self._preprocess = preprocess
        self._audit_only = audit_only
        self._options = parse_options(options, ExtendOptions)
        self._trainer: Any = lambda: None
        self._digest = ""
        self._checked: weakref.WeakSet[Dataset] = weakref.WeakSet()

    def attach(self, trainer: Trainer) -> "VocabExtender":
        """Do the job on a Trainer that is already built, and join its callbacks."""
        if self._trainer() is trainer:
            return self
        ranks = Ranks(trainer.accelerator)
        with ranks.together():
            if trainer.model_wrapped is not trainer.model:
                raise VocabExtenderError("This Trainer has already wrapped its model. Attach before the first train().")
            view = TokenizerView(_tokenizer_of(trainer))
            parameters = dict(trainer.model.named_parameters())
            setting = Setting(trainer, view, self._options, self._preprocess, self._audit_only)
            plan, self.extension = extend_trainer(setting, *self._raw, ranks)
            self._trainer, self._digest = weakref.ref(trainer), vocabulary_digest(plan.rounds)
            if not self._audit_only:
                guard_checkpoints(trainer, self._digest)
                save_without_python(view)
                if plan.rounds and trainer.model_init is not None:
                    grow_each_new_model(trainer, plan)
                if plan.rounds and trainer.optimizer is not None:
                    update_optimizer(trainer.optimizer, trainer.model, parameters)
                if plan.changes_tokenizer:
                    _warn_of_other_tokenizer(trainer, view)
            if self not in trainer.callback_handler.callbacks:
                trainer.add_callback(self)
            if self.extension is not None and trainer.is_world_process_zero():
                self._publish(self.extension, Path(trainer.args.output_dir))
        return self

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Any later, and the optimizer and the DDP wrapper would hold the old matrices.
        if (trainer := _trainer_holding(self)) is not None:
            self.attach(trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer()
        if trainer is None or trainer.args is not args:
            raise VocabExtenderError(
                "VocabExtender was added after the Trainer was built, so it has done nothing. Pass it in "
                "Trainer(callbacks=[...]), or call VocabExtender().attach(trainer) in place of add_callback."
            )
        if not self._audit_only:
            state.stateful_callbacks[KEY] = {"version": VERSION, "digest": self._digest}
        if self.extension is None:
            return
        needs_embeddings = self.extension.new_tokens and not has_adapter(trainer.model)
        if needs_embeddings and not plain_layers(trainer.model.get_input_embeddings())[0].weight.requires_grad:
            warn_frozen()
        if state.global_step == 0:  # A resumed run has them in its history.
            metrics = self.extension.metrics().items()
            trainer.log({f"vocab/{k}": v for k, v in metrics if k.endswith("_before") or not self._audit_only})

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """`evaluate(dataset)` and `predict(dataset)` can bring ids that were made before the extension."""
        dataset = getattr(kwargs.get("eval_dataloader"), "dataset", None)
        trainer = self._trainer()
        if (
            not (self.extension and self.extension.new_tokens and isinstance(dataset, Dataset))
            or dataset in self._checked
        ):
            return
        self._checked.add(dataset)
        stored = StoredIds(dataset, TokenizerView(_tokenizer_of(trainer)))
        if "input_ids" not in stored.id_columns or any(_same_ids(stored, own) for own in _eval_sets(trainer)):
            return
        first_new = self.extension.new_tokens[0].id
        if (stored.has_unk.any() or self._options.compress) and stored.survey("input_ids").highest < first_new:
            warnings.warn(
                "This dataset holds none of the new ids, so it was probably tokenized before the vocabulary was "
                "extended. Tokenize it again with trainer.processing_class.",
                stacklevel=2,
            )

    def _publish(self, extension: Extension, folder: Path) -> None:
        result = extension.before if self._audit_only else extension
        if extension.new_tokens or extension.before.num_rows_with_loss or self._audit_only:
            print(result)
        else:
            print(f"vocab-extender: none of the {extension.before.num_rows:,} rows loses text.")
        extension.save(folder / f"{REPORT_NAME}.json")
        result.save(folder / f"{REPORT_NAME}.html")


def _trainer_holding(callback: TrainerCallback) -> Trainer | None:
    """A callback is given no route to its Trainer, whose constructor is further up the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer) and callback in owner.callback_handler.callbacks:
            return owner
        frame = frame.f_back
    return None


def _tokenizer_of(trainer: Trainer) -> Any:
    tokenizer = trainer.processing_class
    tokenizer = getattr(trainer.data_collator, "tokenizer", None) if tokenizer is None else tokenizer
    if not hasattr(tokenizer, "save_pretrained"):
        raise VocabExtenderError(
            "The Trainer has no transformers tokenizer to extend. Pass Trainer(processing_class=tokenizer), and wrap "
            "a bare one with PreTrainedTokenizerFast(tokenizer_object=tokenizer)."
        )
    return tokenizer


def _warn_of_other_tokenizer(trainer: Trainer, view: TokenizerView) -> None:
    if getattr(trainer.data_collator, "tokenizer", None) not in (None, view.wrapper, view.tokenizer):
        warnings.warn(
            "The data collator has a tokenizer object of its own, which lacks the new tokens. Give it the one that "
            "the Trainer has as processing_class.",
            stacklevel=2,
        )


def _eval_sets(trainer: Trainer) -> list[Any]:
    return list(trainer.eval_dataset.values()) if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]


def _same_ids(stored: StoredIds, other: Any) -> bool:
    if not isinstance(other, Dataset) or len(other) != len(stored.dataset):
        return False
    return other.with_format(None)[:100].get("input_ids") == stored.dataset[:100]["input_ids"]
