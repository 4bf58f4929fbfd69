"""What a saved adapter needs beside its rows: the biases of its tokens, and a way to a base model that fits it."""

import copy
import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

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
from .layers import input_height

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


class SaveExtras(TypedDict):
    """What each save of an adapter must add. The model holds it, as a dict that unpickles without this package."""

    biases: dict[str, torch.Tensor]
    outgrew_base: bool  # The base model may lack some of the adapter's rows.
    resize_is_wrong: bool  # `resize_token_embeddings` would damage the base model.
    saves_base: bool  # The grown base model goes into the adapter's folder.


def frozen_biases(model: Any, biases: list[torch.Tensor], size: int) -> dict[str, torch.Tensor]:
    """Copies of the first `size` entries of those that do not train, by name. The model may be sharded when saved."""
    return {
        unwrapped_path(name): tensor.detach()[..., :size].cpu().clone()
        for name, tensor in peft_internals.base_of(model).state_dict(keep_vars=True).items()
        if any(tensor is bias for bias in biases) and not (tensor.requires_grad or tensor.is_meta or is_sharded(tensor))
    }


def finish_each_save(model: Any, extras: SaveExtras, undo: Undo, *, saves_only_rows: bool) -> None:
    """Wrap this one model's `save_pretrained`, so that it also writes `extras`."""
    undo.remember(model)
    if peft_internals.base_of(model) is not model and saves_only_rows and "save_pretrained" not in vars(model):
        # Seeing a changed vocab_size, PEFT would save both matrices whole.
        vars(model)["save_pretrained"] = partial(type(model).save_pretrained, model, save_embedding_layers=False)
    if KEY not in vars(model):
        if hasattr(type(model), "get_adapter_state_dict"):
            wrap_method(model, "get_adapter_state_dict", partial(_adapter_tensors, saves_only_rows), undo)
        wrap_method(model, "save_pretrained", partial(_save, model), undo)
    vars(model)[KEY] = extras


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


def _adapter_tensors(
    only_rows: bool, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> dict[str, torch.Tensor]:
    """After `add_adapter`, transformers saves these itself, and fails on those that tied layers share."""
    tensors = original(*args, **kwargs).items()
    return {key: value.clone() for key, value in tensors if not (only_rows and "token_adapter.base_layer" in key)}


def _save(model: Any, save: Callable[..., object], save_directory: Any, *args: Any, **kwargs: Any) -> object:
    result = save(save_directory, *args, **kwargs)
    extras: SaveExtras = vars(model)[KEY]
    base, name, folder = peft_internals.base_of(model), peft_internals.active_adapter(model)[0], Path(save_directory)
    if name != "default" and (folder / name).is_dir():
        folder /= name
    if not kwargs.get("is_main_process", True) or not (folder / "adapter_config.json").is_file():
        return result
    if biases := extras["biases"]:
        names = {f"base_model.model.{key}": unwrapped_path(key) for key in base.state_dict()}
        _add_tensors(folder, {key: biases[plain].clone() for key, plain in names.items() if plain in biases})
    if extras["saves_base"]:
        _save_base(base, folder)
    elif extras["outgrew_base"]:
        (folder / "HOW_TO_LOAD.md").write_text(HOW_TO_LOAD, encoding="utf-8")
        if extras["resize_is_wrong"]:
            _stop_auto_loading(base, folder / "adapter_config.json")
    return result


def _stop_auto_loading(base: PreTrainedModel, path: Path) -> None:
    """Make `AutoPeftModel` fail, since its resize would overwrite Flan-T5's head and put Whisper's new rows last.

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
    if getattr(base, "is_quantized", False):
        for name, layer in base.named_modules():
            if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear:
                state[f"{unwrapped_path(name)}.weight"] = dequantize_module_weight(layer).to(base.dtype)
    plain.load_state_dict({name: state[name] for name in plain.state_dict()}, assign=True)
    plain.save_pretrained(folder)
