"""What a model's configs say about ids: the vocabulary's size, ids with a meaning of their own, and the end of text."""

import re

from torch import nn
from transformers import PretrainedConfig

from .._compat import pools_at_highest_id
from ..errors import VocabExtenderError
from ..options import AnyModel
from .layers import input_height, input_layer, plain_layers

_NAMES_IDS = re.compile(r"_(id|ids|index|idx|token)$")
HIGHEST_ID = 2
"""As an `eos_token_id`, this tells CLIP and its relatives to pool at the highest id in the text."""


def configs_of(owner: nn.Module | PretrainedConfig) -> list[PretrainedConfig]:
    """Every config within a model or a config. Some models keep copies in their parts."""
    parts = owner.modules() if isinstance(owner, nn.Module) else [owner]
    inner = {id(v): v for part in parts for v in vars(part).values() if isinstance(v, PretrainedConfig)}
    found = {id(config): config for value in inner.values() for config in configs_of(value)}
    return [*([owner] if isinstance(owner, PretrainedConfig) else []), *found.values()]


def size_fields(model: AnyModel) -> set[tuple[str, int]]:
    """The names and values of the config fields that hold this vocabulary's size, and not that of audio or images."""
    layer = plain_layers(input_layer(model))[0]
    holders = [module for module in model.modules() if "config" in vars(module) and layer in module.modules()]
    nearest = vars(holders[-1].config) if holders else {}
    nearest_sizes = {
        (name, value) for name, value in nearest.items() if name.startswith("vocab_size") and type(value) is int
    }
    heights = {input_height(model), nearest.get("vocab_size")}
    numbers = (
        (name, value) for config in configs_of(model) for name, value in vars(config).items() if type(value) is int
    )
    return nearest_sizes | {(name, value) for name, value in numbers if "vocab_size" in name and value in heights}


def named_ids(model: AnyModel) -> dict[int, str]:
    """The ids that the model gives a meaning of its own, such as BLIP's start token, each with its field."""
    settings = [*configs_of(model), *filter(None, [getattr(model, "generation_config", None)])]
    return {
        index: name
        for config in settings
        for name, value in vars(config).items()
        if _NAMES_IDS.search(name)
        for index in (value if isinstance(value, list | tuple) else [value])
        if type(index) is int
    }


def rows_after_vocabulary(model: AnyModel) -> int:
    """How many rows the class keeps for itself and finds by `vocab_size`, so that they must move with it."""
    size = max((value for _, value in size_fields(model)), default=input_height(model))
    return 0 if max(named_ids(model), default=0) >= size else max(input_height(model) - size, 0)


def suppressed_ids(model: AnyModel, size: int, padding: range) -> list[int] | None:
    """What `generate` must not write once there are `size` tokens and this `padding`, or None for no change."""
    if (settings := getattr(model, "generation_config", None)) is None:
        return None
    old, index = list(settings.suppress_tokens or ()), input_height(model)
    while index - 1 in old:  # The earlier padding.
        index -= 1
    new = [*(other for other in old if not index <= other < size), *padding]
    return None if new == old else new


def check_id_ranges(model: AnyModel, highest_id: int) -> None:
    for config in configs_of(model):
        values = vars(config)
        start = values["vocab_size"] if values.get("additional_vocab_size") else values.get("vocab_offset")
        if start and highest_id >= start:
            raise VocabExtenderError(
                f"This model reads every id from {start:,} up as an image or a sound, so there is no place for new "
                "tokens. Load its text-only class, such as AutoModelForCausalLM gives for a text checkpoint."
            )


def pooling_fixes(model: AnyModel, end_id: int | None) -> list[tuple[object, str, object]]:
    """A model that finds the end of the text by its highest id would stop at a new token. Tell it the real id."""
    fixes: list[tuple[object, str, object]] = []
    for module in model.modules():
        if pools_at_highest_id(type(module).forward) and vars(module).get("eos_token_id", HIGHEST_ID) == HIGHEST_ID:
            if "eos_token_id" not in vars(module) or end_id in (None, HIGHEST_ID):
                raise VocabExtenderError(
                    f"{type(module).__name__} takes the highest id in a text for its end, so it would ignore all that "
                    "follows a new token. Fine-tune this model with the tokens that it has."
                )
            fixes += [(module, "eos_token_id", end_id), (module.config, "eos_token_id", end_id)]
    return fixes
