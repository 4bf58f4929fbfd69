"""What a model's configs say about ids: the vocabulary's size, ids with a meaning of their own, and the end of text."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from .._utils.compat import pools_at_highest_id
from ..errors import VocabExtenderError
from ..options import AnyModel
from ..tokenizer.record import shifted_ids
from ..tokenizer.whisper import listed_languages
from .layers import input_height, is_embedding, plain_input_layer

_NAMES_IDS = re.compile(r"_(id|ids|index|idx|token)$")
_TOKEN_FIELD = re.compile(
    r"(?!num_)(\w*token_(ids?|index|idx)(_\w+)?|\w+_(start|end)_id|(\w+_)?(bos|eos|pad|unk|mask|sep|cls|start|end)_token"
    r"|(bos|eos|pad|unk|mask)_(id|index)|\w*suppress_tokens|\w+_words_ids|forced_decoder_ids|sequence_bias|\w+_to_id"
    r"|\w*skiplist_ids)"
)
"""The settings that surely hold ids of tokens."""
_ID_FIELD = re.compile(r"\w+_ids?")
"""These may hold tokens, as `newline_id` does, or else layers, languages or sounds."""
LEAST_TOKEN_ID = 2048
"""In such a field, only a token has an id this high. A trim leaves a lower id in place, which is right either way."""
_OFFSET = re.compile(r"vocab_offset|(image|audio)_token_offset")
Field = tuple[object, str, Any]
"""An owner, the name of its attribute, and the value."""
POOL_AT_HIGHEST_ID = 2
"""As an `eos_token_id`, this tells CLIP and its relatives to pool at the highest id in the text."""


def configs_of(owner: nn.Module | PretrainedConfig) -> list[PretrainedConfig]:
    """Every config within a model or a config. Some models keep copies in their parts."""
    parts = owner.modules() if isinstance(owner, nn.Module) else [owner]
    inner = {id(v): v for part in parts for v in vars(part).values() if isinstance(v, PretrainedConfig)}
    found = {id(config): config for value in inner.values() for config in configs_of(value)}
    return [*([owner] if isinstance(owner, PretrainedConfig) else []), *found.values()]


def size_fields(model: AnyModel) -> set[tuple[str, int]]:
    """The names and values of the config fields that hold this vocabulary's size, and not that of audio or images."""
    layer = plain_input_layer(model)
    holders = [module for module in model.modules() if "config" in vars(module) and layer in module.modules()]
    nearest = vars(holders[-1].config) if holders else {}
    # Some count the rows without the matrix's padding, as Inkling's `unpadded_vocab_size` does.
    about_as_high = range(input_height(model) - input_height(model) // 25, input_height(model))
    nearest_sizes = {
        (name, value)
        for name, value in nearest.items()
        if "vocab_size" in name and type(value) is int
        if name.startswith(("vocab_size", "unpadded")) or value in about_as_high
    }
    heights = {input_height(model), nearest.get("vocab_size")}
    numbers = (
        (name, value) for config in configs_of(model) for name, value in vars(config).items() if type(value) is int
    )
    return nearest_sizes | {(name, value) for name, value in numbers if "vocab_size" in name and value in heights}


def named_ids(model: AnyModel) -> dict[int, str]:
    """The ids that the model gives a meaning of its own, such as BLIP's start token, each with its field."""
    configs: list[Any] = configs_of(model)
    if generation_config := getattr(model, "generation_config", None):
        configs.append(generation_config)
    return {
        index: name
        for config in configs
        for name, value in vars(config).items()
        if _NAMES_IDS.search(name)
        for index in (value if isinstance(value, list | tuple) else [value])
        if type(index) is int
    }


def size_after_trim(size: int, old_ids: Sequence[int], num_dropped: int) -> int:
    """The value of a config's size field after a trim. It may count the first ids only, or rows past the tokens."""
    return max(size - num_dropped, bisect_left(old_ids, size))


def vocabulary_size(model: AnyModel) -> int:
    """The rows for tokens. A class may keep more of its own after them."""
    return min(_size_in_config(model), input_height(model))


def _size_in_config(model: AnyModel) -> int:
    return max((value for _, value in size_fields(model)), default=input_height(model))


def config_ids(model: AnyModel, size: int) -> set[int]:
    """The ids that a trim must keep for the configs' sake."""
    return held_ids(_id_fields(model), size)


def held_ids(fields: Iterable[Field], size: int) -> set[int]:
    """The ids that `fields` name, but not the padding that is suppressed after a vocabulary of `size`."""
    found: set[int] = set()
    for _, name, value in fields:
        ids = _ids_in(name, value)
        found.update(index for index in ids if index < size or name != "suppress_tokens")
        if _ID_FIELD.fullmatch(name) and not _TOKEN_FIELD.fullmatch(name):
            # It may be no token's id, and so must not change. Keeping all lower ids sees to that.
            found.update(range(max((index for index in ids if index < LEAST_TOKEN_ID), default=0)))
    return found


def _ids_in(name: str, value: Any) -> list[int]:
    ids: list[int] = []

    def collect(index: int) -> int:
        ids.append(index)
        return index

    _map_ids(name, value, collect)
    return ids


def renumbered(fields: Iterable[Field], old_ids: Sequence[int | None], size: int) -> list[Field]:
    """The fields with their new values, once a vocabulary of `size` is renumbered. A new token has no old id."""
    new_ids = {old: new for new, old in enumerate(old_ids)}

    def new_id(index: int) -> int | None:
        return index - size + len(old_ids) if index >= size else new_ids.get(index)

    return [(owner, name, _map_ids(name, value, new_id)) for owner, name, value in fields]


def model_fields(model: AnyModel) -> list[Field]:
    """Each attribute of the configs and the modules that names ids."""
    fields, size = _id_fields(model), vocabulary_size(model)
    named = {index for _, _, index in fields if type(index) is int}
    for module in model.modules():  # Modules copy ids from their configs. Only a token matrix's padding is a token.
        if is_embedding(module) and len(module.get_parameter("weight")) < size:
            continue
        for name, value in vars(module).items():
            if type(value) is not int or value not in named:
                continue
            is_high_id = _ID_FIELD.fullmatch(name) and value >= LEAST_TOKEN_ID
            if name == "padding_idx" or _TOKEN_FIELD.fullmatch(name) or is_high_id:
                fields.append((module, name, value))
    return fields


def shifted_fields(fields: Iterable[Field], size: int, inserted: Mapping[int, str]) -> list[Field]:
    """The fields once these tokens stand among the `size` old ones. One among Whisper's languages is a language."""
    old_ids = {new: old for old, new in enumerate(shifted_ids(size, inserted))}
    fields = renumbered(fields, [old_ids.get(index) for index in range(size + len(inserted))], size)
    for languages in (value for _, name, value in fields if name == "lang_to_id"):
        for index, text in inserted.items():
            if index > min(languages.values()):
                languages[text] = index
                # `generate` takes a bare code only if transformers lists it, or if it is a key here.
                if (code := text.strip("<|>")) not in listed_languages():
                    languages[code] = index
    return fields


def id_attributes(owners: Iterable[object], size: int) -> list[Field]:
    """The attributes and buffers that hold ids of a vocabulary of `size`, or may."""
    return [
        (owner, name, value)
        for owner in owners
        for name, value in (vars(owner) | vars(owner).get("_buffers", {})).items()
        if _names_ids(name, value) or (_ID_FIELD.fullmatch(name) and _are_ids(value, size))
    ]


def _are_ids(value: object, size: int) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return all(type(index) is int and index < size for index in values)


def _id_fields(model: AnyModel) -> list[Field]:
    """The configs' fields that hold token ids. A config of another vocabulary, as of sounds, is left out."""
    sizes = {value for _, value in size_fields(model)}
    configs: list[Any] = [
        config for config in configs_of(model) if (vars(config).get("vocab_size") or 0) in {0, *sizes}
    ]
    configs += {id(c): c for part in model.modules() if (c := vars(part).get("generation_config")) is not None}.values()
    return id_attributes(configs, vocabulary_size(model))


def _names_ids(name: object, value: object) -> bool:
    if isinstance(name, str) and _TOKEN_FIELD.fullmatch(name):
        return value is not None
    return isinstance(value, dict) and any(_names_ids(*item) for item in value.items())


def _map_ids(name: str, value: Any, new_id: Callable[[int], int | None]) -> Any:
    """The value of a field with each id replaced. One that has no new id goes from its list."""
    if isinstance(value, dict) and not _TOKEN_FIELD.fullmatch(name):  # Settings for each task, and the like.
        return {key: _map_ids(key, item, new_id) if _names_ids(key, item) else item for key, item in value.items()}
    if name == "forced_decoder_ids":
        return [[place, _map_ids("token_id", index, new_id)] for place, index in value]
    if name == "sequence_bias":
        pairs = [
            (_map_ids("token_ids", ids, new_id), bias)
            for ids, bias in (value.items() if isinstance(value, dict) else value)
        ]
        return dict(pairs) if isinstance(value, dict) else list(map(list, pairs))
    if isinstance(value, dict):
        return {key: _map_ids(name, item, new_id) for key, item in value.items()}
    if torch.is_tensor(value) and value.dtype in (torch.int32, torch.int64):
        return value.new_tensor(_map_ids(name, value.tolist(), new_id))
    if isinstance(value, list | tuple):
        return type(value)(new for item in value if (new := _map_ids(name, item, new_id)) is not None)
    return new_id(value) if type(value) is int and value >= 0 else value


def rows_after_vocabulary(model: AnyModel) -> int:
    """How many rows the class keeps for itself and finds by `vocab_size`, so that they must move with it."""
    size = _size_in_config(model)
    return 0 if max(named_ids(model), default=0) >= size else max(input_height(model) - size, 0)


def check_id_ranges(model: AnyModel, highest_id: int) -> None:
    """Raise if ids up to `highest_id` reach those that the model keeps for images or sounds."""
    for config in configs_of(model):
        values = vars(config)
        offsets = [value for name, value in values.items() if _OFFSET.fullmatch(name) and type(value) is int and value]
        start = values["vocab_size"] if values.get("additional_vocab_size") else min(offsets, default=None)
        if start and highest_id >= start:
            raise VocabExtenderError(
                f"This model reads every id from {start:,} up as an image or a sound, so there is no place for new "
                "tokens. Load its text-only class, such as AutoModelForCausalLM gives for a text checkpoint."
            )


def pooling_fixes(model: AnyModel, end_id: int | None) -> list[tuple[object, str, object]]:
    """A model that finds the end of the text by its highest id would stop at a new token. Tell it the real id."""
    fixes: list[tuple[object, str, object]] = []
    for module in model.modules():
        if (
            pools_at_highest_id(type(module).forward)
            and vars(module).get("eos_token_id", POOL_AT_HIGHEST_ID) == POOL_AT_HIGHEST_ID
        ):
            if "eos_token_id" not in vars(module) or end_id in (None, POOL_AT_HIGHEST_ID):
                raise VocabExtenderError(
                    f"{type(module).__name__} takes the highest id in a text for its end, so it would ignore all that "
                    "follows a new token. Fine-tune this model with the tokens that it has."
                )
            fixes += [(module, "eos_token_id", end_id), (module.config, "eos_token_id", end_id)]
    return fixes
