"""TRL's `SFTTrainer` tokenizes before any callback runs, so its own preparation is the recipe."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset

from ..retokenize.retokenizer import PROOF_EXAMPLES
from ..retokenize.stored_ids import StoredIds

_ENCODED = ("input_ids", "labels", "completion_mask", "assistant_masks", "seq_lengths")


def prepares_its_data(trainer: Any) -> bool:
    return "trl" in sys.modules and any(cls.__name__ == "SFTTrainer" for cls in type(trainer).__mro__)


def text_of(trainer: Any, raw: Any) -> Any:
    """The user's raw dataset after the Trainer's `formatting_func`, if it has one."""
    formatting = trainer._formatting_func  # TRL keeps it under no public name.
    if formatting is None or not hasattr(raw, "map"):
        return raw
    return raw.map(lambda example: {"text": formatting(example)})


def columns_of(trainer: Any, names: list[str]) -> list[str]:
    for choice in (
        ["prompt", "completion"],
        ["messages"],
        ["conversations"],
        [trainer.args.dataset_text_field],
    ):
        if set(choice) <= set(names):
            return choice
    return []


@dataclass(frozen=True)
class TrlRetokenizer:
    trainer: Any
    stored: StoredIds
    text: Dataset
    packed: bool
    from_raw: bool

    @property
    def columns(self) -> list[str]:
        return columns_of(self.trainer, self.text.column_names)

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
        trainer = self.trainer
        args = copy.copy(trainer.args)
        args.shuffle_dataset &= self.from_raw  # The Trainer's own examples are shuffled already.
        text = text.with_format(None).remove_columns([name for name in _ENCODED if name in text.column_names])
        # Private, but nothing else applies the same templates, masks and packing.
        return trainer._prepare_dataset(text, trainer.processing_class, args, self.packed, None, "vocab")
