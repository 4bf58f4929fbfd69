"""What a saved adapter needs beside its rows: the biases of its tokens, and a way to a base model that fits it."""

import copy
import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel

from .._utils import peft_internals
from .._utils.compat import is_sharded, unwrapped_path, wrap_method
from .._utils.undo import Undo
from ..errors import VocabExtenderError
from ..tokenizer.record import KEY
from .layers import input_height, is_tied

HOW_TO_LOAD = """# How to load this adapter

It has rows for tokens that its base model lacks. Loaded onto the plain base model, it fails with
`IndexError: index ... is out of bounds`. Give the base model those rows first:

```python
from peft import PeftModel
from transformers import AutoTokenizer
from vocab_extender import extend

extend(None, AutoTokenizer.from_pretrained(folder), base_model, init="mean")
model = PeftModel.from_pretrained(base_model, folder)
```

Or merge it into a model that loads anywhere, with `vocab-extender export FOLDER --format merged --output merged`.

Both ways also make a chat model stop at the end of turn that it was taught, which an adapter's own files cannot do.
Do not call `resize_token_embeddings` on Flan-T5 or mT5, since it overwrites their output layer. Nor on Whisper,
whose new rows go before its special tokens.
"""
NOT_AUTO = "(see HOW_TO_LOAD: AutoPeftModel would resize this model wrongly)"


def finish_each_save(
    model: Any, size: int, base_height: int | None, biases: list[torch.Tensor], undo: Undo, *, saves_only_rows: bool
) -> None:
    """From now on this one model completes each of its saves. Once loaded, its matrices will have `size` rows."""
    undo.remember(model)
    if peft_internals.base_of(model) is not model and saves_only_rows and "save_pretrained" not in vars(model):
        # Seeing a changed vocab_size, PEFT would save both matrices whole.
        vars(model)["save_pretrained"] = partial(type(model).save_pretrained, model, save_embedding_layers=False)
    if KEY not in vars(model):
        if hasattr(type(model), "get_adapter_state_dict"):
            wrap_method(model, "get_adapter_state_dict", partial(_adapter_tensors, saves_only_rows), undo)
        wrap_method(model, "save_pretrained", partial(_save, model), undo)
    tensors = peft_internals.base_of(model).state_dict(keep_vars=True)
    # They are frozen, so a copy stays true, and is at hand when the model has been sharded.
    kept = {
        unwrapped_path(name): tensor.detach()[..., :size].cpu().clone()
        for name, tensor in tensors.items()
        if any(tensor is bias for bias in biases) and not (tensor.requires_grad or tensor.is_meta or is_sharded(tensor))
    }
    has_own_head = model.get_output_embeddings() is not None and not is_tied(model)
    vars(model)[KEY] = {
        "biases": kept,
        "outgrew_base": base_height is None or size > base_height,
        "resize_is_wrong": has_own_head and getattr(model.config, "tie_word_embeddings", False),
    }


def save_base_with_adapter(whole: Any, model: Any, undo: Undo) -> None:
    """sentence-transformers cannot grow a base model as it loads an adapter. So its folder gets the grown one."""
    if not isinstance(whole, nn.Module) or not getattr(model, "__dict__", {}).get(KEY, {}).get("outgrew_base"):
        return
    for module in whole.modules():
        if model in module.children() and hasattr(module, "config_keys"):
            is_known = "config_kwargs" in inspect.signature(type(module).__init__).parameters
            if not is_known or transformers.__version__.startswith("4."):
                raise VocabExtenderError(
                    "These releases could not load the saved adapter, since its base model lacks the new rows. Extend "
                    "the model without an adapter, save it, load it from there and then call add_adapter. Or upgrade "
                    "to sentence-transformers 6.3 and transformers 5."
                )
            undo.remember(module, model)
            keys: Any = module.config_keys
            vars(module)["config_keys"] = list(dict.fromkeys([*keys, "config_kwargs"]))
            vars(module)["config_kwargs"] = {"vocab_size": input_height(model)}
            vars(model)[KEY]["saves_base"] = True


def _adapter_tensors(only_rows: bool, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
    """After `add_adapter`, transformers saves these itself, and fails on those that tied layers share."""
    tensors = stock(*args, **kwargs).items()
    return {key: value.clone() for key, value in tensors if not (only_rows and "token_adapter.base_layer" in key)}


def _save(model: Any, save: Callable[..., object], save_directory: Any, *args: Any, **kwargs: Any) -> object:
    result, extras, name = (
        save(save_directory, *args, **kwargs),
        vars(model)[KEY],
        peft_internals.active_adapter(model)[0],
    )
    folder = (
        Path(save_directory, name)
        if Path(save_directory, name).is_dir() and name != "default"
        else Path(save_directory)
    )
    if not kwargs.get("is_main_process", True) or not (folder / "adapter_config.json").is_file():
        return result
    if extras["biases"]:
        names = {f"base_model.model.{key}": unwrapped_path(key) for key in peft_internals.base_of(model).state_dict()}
        _add_tensors(
            folder, {key: extras["biases"][plain].clone() for key, plain in names.items() if plain in extras["biases"]}
        )
    if extras.get("saves_base"):
        _save_base(peft_internals.base_of(model), folder)
    elif extras["outgrew_base"]:
        (folder / "HOW_TO_LOAD.md").write_text(HOW_TO_LOAD, encoding="utf-8")
        if extras.get("resize_is_wrong"):
            _stop_auto_loading(peft_internals.base_of(model), folder / "adapter_config.json")
    return result


def _stop_auto_loading(base: PreTrainedModel, path: Path) -> None:
    """Flan-T5's config says "tied", so `AutoPeftModel` puts the embeddings in the place of its head as it resizes.
    And it would put Whisper's new rows last.

    Without a task, that loader must import the library that the config names, and its error shows our text instead.
    `PeftModel.from_pretrained` needs neither.
    """
    mapping = {"base_model_class": type(base).__name__.removeprefix("FSDP"), "parent_library": NOT_AUTO}
    config = json.loads(path.read_bytes()) | {"task_type": None, "auto_mapping": mapping}
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def _add_tensors(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    """PEFT loads whatever an adapter's file holds under the name of one of the model's tensors."""
    if (path := folder / "adapter_model.safetensors").is_file():
        save_file({key: value.clone() for key, value in load_file(path).items()} | tensors, path, {"format": "pt"})
    elif (path := folder / "adapter_model.bin").is_file():
        torch.save(torch.load(path, weights_only=True) | tensors, path)


def _save_base(base: PreTrainedModel, folder: Path) -> None:
    """A quantized layer is written as the values that it stands for, so the folder gives what was trained."""
    from peft.utils.integrations import dequantize_module_weight

    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        plain = type(base)(config)
    state = {unwrapped_path(name): value for name, value in base.state_dict().items() if "modules_to_save" not in name}
    for name, layer in base.named_modules() if getattr(base, "is_quantized", False) else ():
        if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear:
            state[f"{unwrapped_path(name)}.weight"] = dequantize_module_weight(layer).to(base.dtype)
    plain.load_state_dict({name: state[name] for name in plain.state_dict()}, assign=True)
    plain.save_pretrained(folder)
