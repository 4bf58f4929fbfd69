"""TRL's trainers tokenize before any callback runs, so their own preparation is what rebuilds their ids."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from .._compat import formatting_func_of, prepare_like_trl
from ..corpus.split import Split
from ..options import TextData
from ..retokenize.history import History
from ..retokenize.retokenizer import Retokenizer, Unrepeatable
from ..retokenize.stored_ids import spread
from ..retokenize.tokenized_set import Setting, TokenizedSet

_ENCODED = (
    *("input_ids", "labels", "completion_mask", "assistant_masks", "seq_lengths"),
    *("prompt_ids", "chosen_ids", "rejected_ids", "completion_ids", "KL_completion_ids"),
)


class TrlSet(TokenizedSet):
    """A set of `DPOTrainer`, `KTOTrainer` or `GRPOTrainer`. The last holds no ids."""

    def __init__(self, trainer: Any, name: str, dataset: TextData, raw: "TextData | None", setting: Setting) -> None:
        self.trainer = trainer
        super().__init__(name, dataset, raw, setting)

    def choose_columns(self, split: Split) -> list[str]:
        columns = [] if self.setting.options["columns"] else self.columns_read(split.text_columns)
        return columns or super().choose_columns(split)

    def find_retokenizer(self, history: History) -> Retokenizer:
        columns = self.columns_read(self.text.column_names)
        if self.setting.preprocess is None and not self.lazy and columns:
            split = None if self.raw is None else "train" if self.is_train else "eval"
            found = TrlRetokenizer(
                self.stored, self.text, history, columns, _ENCODED, self.trainer, self.packed(), split
            )
            with suppress(Unrepeatable):  # The user may have tokenized it.
                found.prove(np.arange(len(self.stored.dataset)))
                return found
        return super().find_retokenizer(history)

    def columns_read(self, names: list[str]) -> list[str]:
        return [name for name in ("prompt", "chosen", "rejected", "completion") if name in names]

    def packed(self) -> bool | None:
        return None


class RewardSet(TrlSet):
    def columns_read(self, names: list[str]) -> list[str]:
        return [name for name in super().columns_read(names) if name != "prompt" or self.raw is not None]


class SftSet(TrlSet):
    def __init__(self, trainer: Any, name: str, dataset: TextData, raw: "TextData | None", setting: Setting) -> None:
        if (formatting := formatting_func_of(trainer)) and isinstance(raw, Dataset | IterableDataset):
            raw = raw.map(lambda example: {"text": formatting(example)})
        super().__init__(trainer, name, dataset, raw, setting)

    def columns_read(self, names: list[str]) -> list[str]:
        choices = ["prompt", "completion"], ["messages"], ["conversations"], [self.trainer.args.dataset_text_field]
        return next((choice for choice in choices if set(choice) <= set(names)), [])

    def packed(self) -> bool:
        args = self.trainer.args
        packing = args.packing if self.is_train or args.eval_packing is None else args.eval_packing
        return "seq_lengths" in self.stored.types or packing


@dataclass(frozen=True)
class TrlRetokenizer(Retokenizer):
    """`raw` names the split, if the text is as the user gave it. The Trainer's own examples are shuffled already."""

    trainer: Any
    packed: bool | None
    raw: str | None

    def prove(self, examples: np.ndarray) -> bool:
        """TRL prepared all of them at once, with the tokenizer as it is, so some are proof enough."""
        dataset, some = self.stored.dataset, spread(examples).tolist()
        ours = self._prepared if self.raw else self._prepare(self.text.select(some, keep_in_memory=True))
        if self.raw and len(ours) != len(dataset):
            raise Unrepeatable("TRL makes another number of rows from that text")
        made, held = ours[some] if self.raw else ours[:], dataset[some]
        for name in (name for name in _ENCODED if name in held and name != "KL_completion_ids"):  # A neighbour's.
            if made.get(name) != held[name]:
                raise Unrepeatable(f"TRL makes other {name!r} from that text")
        return False

    @cached_property
    def _prepared(self) -> Dataset:
        return self._prepare(self.text)

    def rebuild(self, examples: np.ndarray, vocabulary: str) -> Dataset:
        # Truncation can drop examples and packing joins them, so all of them are prepared again.
        return self._prepare(self.text)

    def _prepare(self, text: Dataset) -> Dataset:
        args = copy.copy(self.trainer.args)
        args.shuffle_dataset = bool(self.raw) and getattr(args, "shuffle_dataset", False)
        text = text.with_format(None).remove_columns([name for name in _ENCODED if name in text.column_names])
        # `RewardTrainer` has put the prompt in front of both answers already.
        hidden = (
            {"prompt": "_prompt"} if "prompt" in text.column_names and self.columns == ["chosen", "rejected"] else {}
        )
        prepared = prepare_like_trl(self.trainer, text.rename_columns(hidden), args, self.raw or "vocab", self.packed)
        return prepared.rename_columns({new: old for old, new in hidden.items()})
