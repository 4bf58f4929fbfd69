"""An adapter merged into its base. vLLM and llama.cpp cannot load an adapter that holds rows."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from .._utils.undo import Undo
from ..errors import VocabExtenderError
from ..model.edit import ModelEdit, stop_at
from ..model.layers import input_layer
from ..model.row_plan import rows_for
from ..planning.end_of_turn import end_of_turn, is_known_as_taught
from ..tokenizer.view import TokenizerView
from .checkpoint import Checkpoint
from .weight_files import Tensors

CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
CLASSIFIER_KEYS = "classifier.bias", "score.weight", "out_proj.bias"


class Merge(NamedTuple):
    """The adapter to merge, and into which model. The matrices are padded to a `multiple` of rows."""

    adapter: Path
    base: str
    dtype: str | None
    multiple: int | None = None


def base_model_name(folder: Path) -> str | None:
    """The name of the base model, if `folder` holds an adapter."""
    path = folder / "adapter_config.json"
    return str(json.loads(path.read_bytes()).get("base_model_name_or_path")) if path.is_file() else None


def merged_model(merge: Merge, tokenizer: Any) -> Checkpoint:
    """The base is grown by us, since the stock resize would shrink spare rows away and leave no record."""
    try:
        import peft
    except ImportError as error:
        raise VocabExtenderError(
            "Merging an adapter needs the 'peft' extra. Install it with: pip install peft"
        ) from error
    try:
        folder = str(merge.adapter)
        config, weights = peft.PeftConfig.from_pretrained(folder), peft.load_peft_weights(folder, "cpu")
        checkpoint = _load_base(merge, config, weights)
        base = checkpoint.model
        # An adapter that holds a whole matrix needs a base of just that height.
        layers = input_layer(base), base.get_output_embeddings()
        paths = tuple(path for path, module in base.named_modules() if module in layers)
        heights = (len(value) for key, value in weights.items() if key.removesuffix(".weight").endswith(paths))
        height = next(heights, None)
        view = TokenizerView(tokenizer)
        with warnings.catch_warnings(action="ignore"):  # PEFT's warnings are about training.
            _grow(base, view, height)
            end = end_of_turn(view, tokenizer)
            old_row = end and _output_row(base, end.id)
            head, adapted = base.get_output_embeddings(), peft.PeftModel.from_pretrained(base, folder)
            if head is not None and any(f".{path}.lora_" in key for path in paths for key in weights):
                head.weight = torch.nn.Parameter(head.weight.clone())  # Or one update would go into both tied layers.
            merged = adapted.merge_and_unload(safe_merge=True)
            if merge.multiple:
                _grow(merged, view, merge.multiple)
        _take_special_ids(merged, tokenizer)
        # An adapter that was trained without this package has no record, but its rows show what it learned.
        if end and (is_known_as_taught(view, end) or _output_row(merged, end.id) != old_row):
            stop_at(merged, end.id, Undo())
        return checkpoint
    except VocabExtenderError:
        raise
    except Exception as error:  # The Hub, the file system and each loader have errors of their own.
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise VocabExtenderError(
            f"Cannot merge {merge.adapter} into {merge.base}. Name the right model, not quantized, with --base. "
            f"({reason})"
        ) from error


def _load_base(merge: Merge, config: Any, weights: Tensors) -> Checkpoint:
    """The base model, in the class and with the number of labels that the adapter was trained for."""
    dtype = merge.dtype or "float32"
    named = (config.auto_mapping or {}).get("base_model_class") or "AutoModel"
    heads = [len(value) for key, value in weights.items() if key.endswith(CLASSIFIER_KEYS)]
    labels = {"num_labels": min(heads)} if heads and config.task_type in ("SEQ_CLS", "TOKEN_CLS") else {}
    task = str(getattr(config.task_type, "value", config.task_type))
    checkpoint = Checkpoint(merge.base, getattr(transformers, CLASSES.get(task, named)), dtype, **labels)
    if getattr(checkpoint.model, "is_quantized", False):  # Merging into a few bits would round the training away.
        checkpoint.model.dequantize().to(getattr(torch, dtype))
    checkpoint.missing -= {key.removeprefix("base_model.model.") for key in weights}
    return checkpoint


def _grow(model: Any, view: TokenizerView, multiple: int | None) -> None:
    ModelEdit(model, replace(rows_for(model, view, view.rounds), multiple=multiple), trains=False).commit(Undo())


def _output_row(model: Any, index: int) -> list[list[float]]:
    head = model.get_output_embeddings()
    return [] if head is None else head.weight[index : index + 1].tolist()


def _take_special_ids(model: Any, tokenizer: Any) -> None:
    """An adapter saves no config. A Trainer takes these ids from the tokenizer, and goes on stopping at the old end."""
    settings = getattr(model, "generation_config", None)
    for name in "eos_token_id", "bos_token_id", "pad_token_id":
        if (index := getattr(tokenizer, name)) is None:
            continue
        for config in filter(None, (model.config.get_text_config(), settings)):
            old = getattr(config, name, None)
            if old is None:
                old = []
            ids = old if isinstance(old, list) else [old]
            if index not in ids:
                setattr(config, name, [index, *ids] if name == "eos_token_id" and config is settings else index)
