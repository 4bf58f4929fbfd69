"""TRL's trainers tokenize before any callback runs, so their own preparation is what rebuilds their ids."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

import numpy as np
from datasets import Dataset, IterableDataset

from .._utils.compat import formatting_func_of, trl_preparation
from ..data.split import Split
from ..options import TextData
from ..planning.plan import PlanData
from ..retokenize.datasets import EXTEND_FIRST
from ..retokenize.history import History
from ..retokenize.retokenizer import Retokenizer, Unrepeatable
from ..retokenize.stored_ids import IGNORED, evenly_spaced
from ..retokenize.tokenized_set import SharedSettings, StaleIds, TokenizedSet
from ..retokenize.without_text import KnownFacts

_ENCODED = (
    *("input_ids", "labels", "completion_mask", "assistant_masks", "seq_lengths"),
    *("prompt_ids", "chosen_ids", "rejected_ids", "completion_ids", "KL_completion_ids"),
    *("prompt_input_ids", "chosen_input_ids", "rejected_input_ids", "chosen_labels", "rejected_labels"),
    *("prompt_token_type_ids", "prompt_attention_mask", "chosen_attention_mask", "rejected_attention_mask"),
)
"""The columns that TRL makes from text, in any of its trainers and releases."""
WORKING_VERSIONS = "Use TRL 0.24 to 1.21, of which KTOTrainer needs 1.3 or later."
Preparation = Callable[[Dataset, Any, str, bool], Dataset]
"""From text, the trainer's arguments, the split's name and whether to pack, to what the trainer is fed."""


class TrlSet(TokenizedSet):
    """A set of `DPOTrainer` or `KTOTrainer`, or one without ids of a trainer that generates, as `GRPOTrainer` does."""

    def __init__(
        self, trainer: Any, name: str, dataset: TextData, raw: "TextData | None", setting: SharedSettings
    ) -> None:
        self.trainer = trainer
        super().__init__(name, dataset, raw, setting)

    def choose_columns(self, split: Split) -> list[str]:
        if self._lacks_answers():
            return []
        columns = [] if self.setting.options["columns"] else self.columns_read(split.text_columns)
        return columns or super().choose_columns(split)

    def find_retokenizer(self, history: History) -> Retokenizer:
        columns, prepare = self.columns_read(self.text.column_names), self.preparation()
        if self.setting.preprocess is None and not self.lazy and columns and prepare and not self._lacks_answers():
            split = None if self.raw is None else "train" if self.is_train else "eval"
            found = TrlRetokenizer(
                self.stored, self.text, history, columns, _ENCODED, prepare, self.trainer.args, self.packed(), split
            )
            with suppress(Unrepeatable):  # The user may have tokenized it.
                found.prove(np.arange(len(self.stored.dataset)))
                return found
        return super().find_retokenizer(history)

    def prove(self, plan: PlanData | None, circumstances: KnownFacts) -> None:
        try:
            super().prove(plan, circumstances)
        except StaleIds as error:
            if self.preparation():
                raise
            raise StaleIds(
                f"The ids of {self.name} would be stale, and this release of {type(self.trainer).__name__} cannot be "
                f"asked to tokenize again. {WORKING_VERSIONS} Or extend before you build the trainer. {EXTEND_FIRST}"
            ) from error

    def preparation(self) -> Preparation | None:
        return trl_preparation(self.trainer)

    def columns_read(self, names: list[str]) -> list[str]:
        return [name for name in ("prompt", "chosen", "rejected", "completion", "privileged_context") if name in names]

    def packed(self) -> bool:
        return False

    def _lacks_answers(self) -> bool:
        """Before TRL 0.29, `DPOTrainer` drops their text. The prompts alone are not what the model is fed."""
        return "chosen_input_ids" in self.stored.types and "chosen" not in self.text.column_names


class OrpoSet(TrlSet):
    """`ORPOTrainer` and `CPOTrainer` prepare their sets in the constructor, from parts that are all public."""

    def preparation(self) -> Preparation | None:
        return partial(_prepare_like_orpo, self.trainer) if hasattr(self.trainer, "tokenize_row") else None


def _prepare_like_orpo(trainer: Any, text: Dataset, *_: object) -> Dataset:
    from trl.data_utils import maybe_apply_chat_template, maybe_extract_prompt

    def tokenized(example: dict[str, Any]) -> dict[str, Any]:
        example = {**example, **maybe_extract_prompt(example)}
        example |= maybe_apply_chat_template(example, trainer.processing_class)
        return example | trainer.tokenize_row(example)

    def has_answers(*labels: list[int]) -> bool:
        return all(set(answer) != {IGNORED} for answer in labels)

    # For a cache key, `map` would hash the trainer with its whole model.
    prepared = text.map(tokenized, new_fingerprint=uuid4().hex, desc="Re-encoding")
    return prepared.filter(has_answers, input_columns=["chosen_labels", "rejected_labels"])


class RewardSet(TrlSet):
    def columns_read(self, names: list[str]) -> list[str]:
        return [name for name in super().columns_read(names) if name != "prompt" or not self._holds_prompts()]

    def _holds_prompts(self) -> bool:
        """Whether TRL has left the prompt in front of the stored answers. Some releases do, and others do not."""
        if self.raw is not None or not {"prompt", "chosen"} <= set(self.text.column_names):
            return False
        some = self.text[evenly_spaced(np.arange(len(self.text))).tolist()]
        return all(answer[: len(ask)] == ask for ask, answer in zip(some["prompt"], some["chosen"], strict=True))


class SftSet(TrlSet):
    def __init__(
        self, trainer: Any, name: str, dataset: TextData, raw: "TextData | None", setting: SharedSettings
    ) -> None:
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
    """`raw_split` names the split, if the text is as the user gave it. The Trainer's own is shuffled already."""

    prepare: Preparation
    args: Any
    packed: bool
    raw_split: str | None

    def prove(self, examples: np.ndarray) -> bool:
        """TRL prepared all of them at once, with the tokenizer as it is, so some are proof enough."""
        dataset, some = self.stored.dataset, evenly_spaced(examples).tolist()
        if not self.raw_split:
            made = self._prepare(self.text.select(some, keep_in_memory=True))[:]
        elif len(self._prepared) == len(dataset):
            made = self._prepared[some]
        else:
            raise Unrepeatable("TRL makes another number of rows from that text")
        held = dataset[some]
        # KTO takes `KL_completion_ids` from a neighbouring example.
        for name in (name for name in _ENCODED if name in held and name != "KL_completion_ids"):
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
        args = copy.copy(self.args)
        args.shuffle_dataset = bool(self.raw_split) and getattr(args, "shuffle_dataset", False)
        text = text.with_format(None).remove_columns([name for name in _ENCODED if name in text.column_names])
        # `RewardTrainer` has put the prompt in front of both answers already.
        has_prompt_twice = "prompt" in text.column_names and self.columns == ["chosen", "rejected"]
        hidden = {"prompt": "_prompt"} if has_prompt_twice else {}
        prepared = self.prepare(text.rename_columns(hidden), args, self.raw_split or "vocab", self.packed)
        return prepared.rename_columns({new: old for old, new in hidden.items()})
