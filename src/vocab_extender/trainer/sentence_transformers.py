"""The trainers of sentence-transformers tokenize in their collator, so no ids go stale."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset, concatenate_datasets

from ..data.split import Split
from ..options import TextData
from ..retokenize.tokenized_set import SharedSettings, TokenizedSet


class SentenceSet(TokenizedSet):
    """Every column but the label is fed to the model. The train set may be a dict of sets with unlike columns."""

    def __init__(
        self, trainer: Any, name: str, dataset: TextData, raw: "TextData | None", setting: SharedSettings
    ) -> None:
        self.labels = {"dataset_name", *getattr(trainer.data_collator, "valid_label_columns", ())}
        super().__init__(name, self._joined(dataset) if isinstance(dataset, Mapping) else dataset, raw, setting)
        self.dataset = dataset

    def _joined(self, sets: Mapping[str, Dataset]) -> Dataset:
        """One table of all their text, with each column named for its set."""
        parts = []
        for key, part in sets.items():
            columns = self._fed(Split(part))
            parts.append(part.select_columns(columns).rename_columns({name: f"{key}.{name}" for name in columns}))
        return concatenate_datasets(parts)

    def choose_columns(self, split: Split) -> list[str]:
        return super().choose_columns(split) if self.setting.options["columns"] else self._fed(split)

    def _fed(self, split: Split) -> list[str]:
        return [name for name in split.text_columns if name not in self.labels]
