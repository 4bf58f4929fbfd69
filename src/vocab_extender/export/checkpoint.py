"""A model together with the files that it was loaded from, so that it can be written back whole."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import VocabExtenderError
from ..model.configs import configs_of
from ..model.layers import input_height, input_layer, plain_layers
from .config_files import Settings, for_transformers_4, patched, write_settings
from .tying import T5_FAMILY, scales_output, untie
from .weight_files import Tensors, digest, find_file, keys_by_name, most_alike, read_shards, write_shards

GENERATION = "generation_config.json"


class Checkpoint:
    """Change `model` in place, and `save` writes the source's own tensors and settings with just those changes.

    Attributes:
        missing: The parameters that the source lacks. The loader initialized them at random, so they are not written.
        stored: The source's tensors, by their keys in its files.
        keys: For each of the model's tensors, the key in `stored` that it was loaded from.
        tables: The stored tensors that have an entry for each token, and that the model did not load.
        copies: For each of the `tables` that equals a loaded tensor, the key of that tensor.
    """

    def __init__(self, source: str, model_class: Any = None, dtype: str = "auto", **labels: int) -> None:
        """Load with `model_class`, or else with the class that the config names."""
        if find_file(source, "adapter_config.json"):
            raise VocabExtenderError(f"{source} holds an adapter. Merge it first, with `export --format merged`.")
        config = transformers.AutoConfig.from_pretrained(source)
        self.source, self.shards = source, read_shards(source, getattr(config, "transformers_weights", None))
        self.says_tied = self._saved_config().get("tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
        self.stored = {key: tensor for shard in self.shards for key, tensor in shard.items()}
        self._refuse([key for key, value in self.stored.items() if not torch.is_tensor(value)], "are not tensors")
        model_class = model_class or getattr(transformers, (config.architectures or ["AutoModel"])[0])
        self._load(model_class, dtype, **labels)
        if labels:  # They are a change to the source's config.
            self.before[0].update(id2label=config.id2label, label2id=config.label2id)
        self.sizes = self._vocab_sizes()
        self._find_unloaded_tables()

    def _load(self, model_class: Any, dtype: str, **settings: object) -> None:
        self.model, found = model_class.from_pretrained(
            self.source, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **settings
        )
        mismatched = [item if isinstance(item, str) else item[0] for item in found["mismatched_keys"]]
        self._refuse(mismatched, "have other shapes than its config says")
        state, self.missing = self.model.state_dict(), set(found["missing_keys"])
        self.keys = keys_by_name({name: state[name] for name in state.keys() - self.missing}, self.stored)
        self.digests = {name: digest(tensor) for name, tensor in state.items()}
        self.before = self._settings()
        # transformers 4 believes a config that says "tied", and drops a stored head that is not.
        head = next((n for n, part in self.model.named_modules() if part is self.model.get_output_embeddings()), None)
        dropped = f"{head}.weight" in self.stored.keys() - self.keys.values()
        if dropped and "tie_word_embeddings" not in settings and not scales_output(self.model):
            self._load(model_class, dtype, **settings, tie_word_embeddings=False)

    def _find_unloaded_tables(self) -> None:
        """Tensors with an entry for each token that this class does not load, such as the head of another task."""
        buffers = tuple(".".join(name.split(".")[-2:]) for name, _ in self.model.named_buffers())
        unloaded = [key for key in self.stored.keys() - self.keys.values() if not key.endswith(buffers)]
        self.tables = {key: self.stored[key] for key in unloaded if self._axes(key)}
        loaded = {digest(self.stored[key]): key for key in self.keys.values() if self._axes(key)}
        matrices = {key: digest(table) for key, table in self.tables.items() if table.dim() > 1}
        self.copies = {key: loaded[values] for key, values in matrices.items() if values in loaded}
        fields = (field for config in configs_of(self.model) for field in vars(config).items())
        ambiguous = any(value in self.sizes and "vocab" not in name and "token" not in name for name, value in fields)
        unclear = [
            key
            for key, table in self.tables.items()
            if ambiguous or len(self._axes(key)) > 1 or not table.is_floating_point()
        ]
        self._refuse(set(unclear) - self.copies.keys(), "seem to need entries for new tokens, and we cannot tell which")

    def _vocab_sizes(self) -> list[int]:
        """The vocabulary's size by the input matrix and by the config. Some classes keep more rows than that says."""
        height = input_height(self.model)
        return [height, getattr(self.model.config.get_text_config(), "vocab_size", height)]

    def _axes(self, key: str) -> list[int]:
        return [axis for axis, length in enumerate(self.stored[key].shape) if length in self.sizes]

    def _refuse(self, keys: Iterable[str], reason: str) -> None:
        if names := ", ".join(sorted(keys)):
            raise VocabExtenderError(
                f"{self.source} cannot be written back whole, since these entries {reason}: {names}. Correct or "
                "remove them in a copy of the checkpoint, and name that."
            )

    def renumber(self, old_ids: Sequence[int]) -> None:
        """After a trim, pick the same entries from the stored tensors, which may be unloaded or more precise."""
        state, sizes = self.model.state_dict(), dict(zip(self.sizes, self._vocab_sizes(), strict=True))
        resized = {
            key for name, key in self.keys.items() if name in state and state[name].shape != self.stored[key].shape
        }
        for key in resized | self.tables.keys():
            for axis in self._axes(key)[:1]:
                length = self.stored[key].shape[axis]
                ids = [index for index in old_ids if index < min(self.sizes)]
                ids += range(length - sizes[length] + len(ids), length)
                self.stored[key] = self.stored[key].index_select(axis, torch.tensor(ids))
        self.shards = [{key: self.stored[key] for key in shard} for shard in self.shards]
        self.tables = {key: self.stored[key] for key in self.tables.keys() & self.copies.keys()}
        self.sizes = self._vocab_sizes()

    def save(self, folder: Path, *, dtype: str | None = None, trained: bool = False) -> None:
        """`dtype` is for every floating-point tensor. Without it, only `trained` ones take the model's type."""
        untied = self.says_tied and untie(self.model, self.missing, may_rescale=trained)
        changed, added = self._changes(folder, untied)
        sizes = dict(zip(self.sizes, self._vocab_sizes(), strict=True))
        for key in self.tables.keys() - changed.keys():
            if key not in self.copies:
                (axis,) = self._axes(key)
                changed[key] = _grown(self.stored[key], axis, sizes[self.stored[key].shape[axis]])
            elif self.copies[key] in changed:
                changed[key] = changed[self.copies[key]]
        if not trained:
            changed = {key: _in_stored_type(tensor, self.stored[key]) for key, tensor in changed.items()}
        gone = {self.keys[name] for name in self.keys.keys() - self.model.state_dict().keys()}  # A quantizer's scales.
        # A head cannot be loaded beside tensors that are named as those of a bare base model.
        prefix = self.model.base_model_prefix
        renamed = {key: name for name, key in self.keys.items() if added and name == f"{prefix}.{key}"}
        shards = [
            {renamed.get(key, key): changed.get(key, tensor) for key, tensor in shard.items() if key not in gone}
            for shard in self.shards
        ]
        shards[-1] |= added
        write_shards((_cast(shard, dtype) for shard in shards), len(shards), folder)
        self._save_settings(folder, untied, trained)

    def _changes(self, folder: Path, untied: bool) -> tuple[Tensors, Tensors]:
        """New values for stored tensors, and the tensors that the source has no place for."""
        state = {name: value.cpu() for name, value in self.model.state_dict().items() if name not in self.missing}
        digests = {name: digest(tensor) for name, tensor in state.items()}
        modified = {name for name in state if digests[name] != self.digests.get(name)}
        names = defaultdict(list)
        for name in sorted(state.keys() & self.keys.keys()):
            names[self.keys[name]].append(name)
        untie_all = untied and self.model.config.model_type not in T5_FAMILY
        changed: Tensors = {}
        added: Tensors = {}
        for key, tied in names.items():
            main = most_alike(key, tied)
            if main in modified:
                changed[key] = state[main]
            added |= {
                name: state[name] for name in tied if name != main and (untie_all or digests[name] != digests[main])
            }
        if others := {name: state[name].clone() for name in modified - self.keys.keys()}:
            # Only transformers can undo its fusing of tensors, such as those of experts.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                self.model.save_pretrained(scratch, state_dict=others)
                others = {key: value.clone() for shard in read_shards(scratch) for key, value in shard.items()}
            prefixed = {key: f"{self.model.base_model_prefix}.{key}" for key in others}  # A base model drops it.
            others = {prefixed[key] if prefixed[key] in self.stored else key: value for key, value in others.items()}
            others |= self._cut_as_stored(others)
        changed |= {key: value for key, value in others.items() if key in self.stored}
        return changed, added | {key: value for key, value in others.items() if key not in self.stored}

    def _cut_as_stored(self, tensors: Tensors) -> Tensors:
        """Molmo 3 stores its input matrix in parts. transformers would cut the grown one in other places."""
        matrix = plain_layers(input_layer(self.model))[0].weight.detach().cpu()
        keys = [key for key, value in tensors.items() if value.shape != self.stored.get(key, value).shape]
        if len(keys) < 2 or sum(len(tensors[key]) for key in keys) != len(matrix):
            return {}
        keys.sort(key=lambda key: int((matrix == tensors[key][0]).all(dim=1).nonzero()[0]))
        lengths = [len(self.stored[key]) for key in keys[:-1]]
        return dict(zip(keys, matrix.split([*lengths, len(matrix) - sum(lengths)]), strict=True))

    def _settings(self) -> tuple[Settings, Settings]:
        generation = getattr(self.model, "generation_config", None)
        return self.model.config.to_dict(), generation.to_dict() if generation else {}

    def _saved_config(self) -> Settings:
        return json.loads(Path(str(find_file(self.source, "config.json"))).read_bytes())

    def _save_settings(self, folder: Path, untied: bool, trained: bool) -> None:
        whole, (config, generation) = self._saved_config(), self._settings()
        # A text-only class reads just its own part of the config of a vision-language model.
        parts = (part for part in (whole, *whole.values()) if isinstance(part, dict))
        saved = next((part for part in parts if part.get("model_type") == config["model_type"]), whole)
        new = patched(saved, self.before[0], config, self.model.config.attribute_map)
        saved.clear()
        saved |= new
        for part in whole, whole.get("text_config") or {}:
            if untied:
                part["tie_word_embeddings"] = False
                part.pop("scale_decoder_outputs", None)
            if trained:
                fields = part.keys() & {"dtype", "torch_dtype"} or ["dtype"]
                part |= dict.fromkeys(fields, str(self.model.dtype).removeprefix("torch."))
        if trained and saved is whole:
            whole["architectures"] = [type(self.model).__name__]
        whole.pop("transformers_weights", None)
        write_settings(for_transformers_4(whole), folder / "config.json")
        if path := find_file(self.source, GENERATION):
            write_settings(patched(json.loads(path.read_bytes()), self.before[1], generation, {}), folder / GENERATION)
        elif generation != self.before[1]:
            self.model.generation_config.to_json_file(folder / GENERATION)


def _grown(table: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """New entries are the mean of the old ones, so they are never the likeliest."""
    mean = table.float().mean(dim=axis, keepdim=True).to(table.dtype)
    return torch.cat([table, *[mean] * (length - table.shape[axis])], dim=axis)


def _in_stored_type(tensor: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    """The loader may have rounded. Entries that are still as it left them get their stored bits back."""
    if tensor.dtype == stored.dtype:
        return tensor
    result, old = tensor.to(stored.dtype), tuple(map(slice, stored.shape))
    result[old] = torch.where(tensor[old] == stored.to(tensor.dtype), stored, result[old])
    return result


def _cast(shard: Tensors, dtype: str | None) -> Tensors:
    if dtype is None:
        return shard
    return {
        key: value.to(getattr(torch, dtype)) if value.is_floating_point() else value for key, value in shard.items()
    }
