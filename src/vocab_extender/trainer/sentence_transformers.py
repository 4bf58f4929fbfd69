"""The trainers of sentence-transformers tokenize in their collator, so no ids go stale."""

from collections.abc import Mapping
from typing import Any

from datasets import concatenate_datasets

from ..data.split import Split
from ..options import TextData
from ..retokenize.tokenized_set import Setting, TokenizedSet


class SentenceSet(TokenizedSet):
    """Every column but the label is fed to the model. The train set may be a dict of sets with unlike columns."""

    def __init__(self, trainer: Any, name: str, dataset: TextData, raw: "TextData | None", setting: Setting) -> None:
        self.labels = {"dataset_name", *getattr(trainer.data_collator, "valid_label_columns", ())}
        if isinstance(dataset, Mapping):
            parts = [part.select_columns(self._fed(Split(part))) for part in dataset.values()]
            joined = [
                part.rename_columns({c: f"{key}.{c}" for c in part.column_names})
                for key, part in zip(dataset, parts, strict=True)
            ]
            super().__init__(name, concatenate_datasets(joined), raw, setting)
            self.dataset = dataset
        else:
            super().__init__(name, dataset, raw, setting)

    def choose_columns(self, split: Split) -> list[str]:
        return super().choose_columns(split) if self.setting.options["columns"] else self._fed(split)

    def _fed(self, split: Split) -> list[str]:
        return [name for name in split.text_columns if name not in self.labels]
