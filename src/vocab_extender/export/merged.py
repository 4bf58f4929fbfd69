"""An adapter merged into its base. vLLM and llama.cpp cannot load an adapter that holds rows."""

import json
import warnings
from pathlib import Path
from typing import Any

import transformers

from ..config import Options
from ..embeddings.layers import input_layer
from ..errors import VocabExtenderError
from ..job import Job

CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def base_of(folder: Path) -> str | None:
    """The name of the base model, if `folder` holds an adapter."""
    path = folder / "adapter_config.json"
    return str(json.loads(path.read_bytes()).get("base_model_name_or_path")) if path.is_file() else None


def merged_model(folder: Path, tokenizer: Any, dtype: str, multiple: int | None) -> Any:
    """The base is grown by us, since the stock resize would shrink spare rows away and leave no record."""
    try:
        import peft
    except ImportError as error:
        raise VocabExtenderError(
            "Merging an adapter needs the 'peft' extra. Install it with: pip install peft"
        ) from error
    try:
        config, weights = peft.PeftConfig.from_pretrained(str(folder)), peft.load_peft_weights(str(folder), "cpu")
        name = str(config.base_model_name_or_path)
        own = (config.auto_mapping or {}).get("base_model_class") or "AutoModel"
        heads = [
            len(value)
            for key, value in weights.items()
            if key.endswith(("classifier.bias", "score.weight", "out_proj.bias"))
        ]
        labels = {"num_labels": min(heads)} if heads and config.task_type in ("SEQ_CLS", "TOKEN_CLS") else {}
        kind = getattr(transformers, CLASSES.get(str(getattr(config.task_type, "value", config.task_type)), own))
        base = kind.from_pretrained(name, dtype=dtype, **labels)
        # An adapter that holds a whole matrix needs a base of just that height.
        paths = [
            path for path, module in base.named_modules() if module in (input_layer(base), base.get_output_embeddings())
        ]
        height = next(
            (len(value) for key, value in weights.items() if key.removesuffix(".weight").endswith(tuple(paths))), None
        )
        with warnings.catch_warnings(action="ignore"):  # They speak of training.
            Job(None, tokenizer, base, Options(init="mean", pad_to_multiple_of=height), logs=False).run()
            merged = peft.PeftModel.from_pretrained(base, str(folder)).merge_and_unload(safe_merge=True)
            if multiple:
                Job(None, tokenizer, merged, Options(init="mean", pad_to_multiple_of=multiple), logs=False).run()
        _take_special_ids(merged, tokenizer)
        return merged
    except VocabExtenderError:
        raise
    except Exception as error:  # The Hub, the file system and each loader have errors of their own.
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise VocabExtenderError(
            f"Cannot merge {folder} into {base_of(folder)}. Check the base model in adapter_config.json. ({reason})"
        ) from error


def _take_special_ids(model: Any, tokenizer: Any) -> None:
    """An adapter saves no config. A Trainer takes these ids from the tokenizer, and goes on stopping at the old end."""
    settings = getattr(model, "generation_config", None)
    for name in "eos_token_id", "bos_token_id", "pad_token_id":
        if (index := getattr(tokenizer, name)) is None:
            continue
        for config in filter(None, (model.config.get_text_config(), settings)):
            old = getattr(config, name, None)
            if index not in (ids := old if isinstance(old, list) else [old] * (old is not None)):
                setattr(config, name, [index, *ids] if name == "eos_token_id" and config is settings else index)
