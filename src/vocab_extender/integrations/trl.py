"""TRL's `SFTTrainer` tokenizes before any callback runs, so its own preparation is what rebuilds its ids."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
from datasets import Dataset, IterableDataset

from .._compat import formatting_func_of, prepare_like_trl
from ..config import TextData
from ..corpus.split import Split
from ..retokenize.retokenizer import PROOF_EXAMPLES, Retokenizer
from ..retokenize.stored_ids import StoredIds
from ..retokenize.tokenized_set import Setting, TokenizedSet

if TYPE_CHECKING:
    from trl import SFTConfig, SFTTrainer

_ENCODED = ("input_ids", "labels", "completion_mask", "assistant_masks", "seq_lengths")


class SftSet(TokenizedSet):
    def __init__(
        self, trainer: "SFTTrainer", name: str, dataset: TextData, raw: "TextData | None", setting: Setting
    ) -> None:
        self.trainer, self.args = trainer, cast("SFTConfig", trainer.args)
        if (formatting := formatting_func_of(trainer)) and isinstance(raw, Dataset | IterableDataset):
            raw = raw.map(lambda example: {"text": formatting(example)})
        super().__init__(name, dataset, raw, setting)

    def choose_columns(self, split: Split) -> list[str]:
        own = [] if self.setting.options.columns else self._columns_read(split.text_columns)
        return own or super().choose_columns(split)

    def find_retokenizer(self, stored: StoredIds, text: Dataset, lossy: np.ndarray) -> Retokenizer:
        args = self.args
        if self.setting.preprocess is None and not self.lazy and (columns := self._columns_read(text.column_names)):
            packing = args.packing if self.is_train or args.eval_packing is None else args.eval_packing
            packed = "seq_lengths" in stored.types or packing
            found = SftRetokenizer(stored, text, columns, _ENCODED, self.trainer, packed, self.raw is not None)
            if found.reproduces(lossy):
                return found
        return super().find_retokenizer(stored, text, lossy)

    def first_id_it_lacks(self) -> None:
        """The Trainer made these ids itself, with the tokenizer as it is."""

    def _columns_read(self, names: list[str]) -> list[str]:
        choices = ["prompt", "completion"], ["messages"], ["conversations"], [self.args.dataset_text_field]
        return next((choice for choice in choices if set(choice) <= set(names)), [])


@dataclass(frozen=True)
class SftRetokenizer(Retokenizer):
    trainer: "SFTTrainer"
    packed: bool
    from_raw: bool

    def reproduces(self, lossy: np.ndarray) -> bool:
        """Whether preparing the text with the tokenizer as it is gives what the Trainer holds."""
        dataset = self.stored.dataset
        if self.from_raw:
            ours = self._prepare(self.text)
            if len(ours) != len(dataset):
                return False
            examples = list(range(0, len(ours), len(ours) // (4 * PROOF_EXAMPLES) + 1))
            ours = ours.select(examples, keep_in_memory=True)
        else:
            examples = sorted({*range(min(PROOF_EXAMPLES, len(dataset))), *lossy[:PROOF_EXAMPLES].tolist()})
            ours = self._prepare(self.text.select(examples, keep_in_memory=True))
        theirs = dataset[examples]
        return all(ours[:].get(name) == theirs[name] for name in _ENCODED if name in theirs)

    def rebuild(self, changed: np.ndarray, vocabulary: str) -> Dataset:
        # Truncation can drop examples and packing joins them, so all of them are prepared again.
        return self._prepare(self.text)

    def _prepare(self, text: Dataset) -> Dataset:
        args = copy.copy(cast("SFTConfig", self.trainer.args))
        args.shuffle_dataset &= self.from_raw  # The Trainer's own examples are shuffled already.
        text = text.with_format(None).remove_columns([name for name in _ENCODED if name in text.column_names])
        return prepare_like_trl(self.trainer, text, args, self.packed)
