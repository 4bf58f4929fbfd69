"""A checkpoint's weight files, and which of a model's tensors was loaded from which of theirs.

Loaders add prefixes, rename and tie, each release in its own way. So tensors are matched by value, and names only
decide between equal ones.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

Tensors = dict[str, torch.Tensor]
WEIGHTS = "model.safetensors"


def find_file(source: str, name: str) -> Path | None:
    """A file of a folder, or of a repository on the Hub."""
    try:
        found = cached_file(source, name)
    except OSError:
        return None
    return Path(found) if found else None


def read_shards(source: str, named: str | None = None) -> list[Tensors]:
    """The tensors in each of the files that transformers would load. A config may have `named` its own."""
    usual = [WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    for name in [named] if named else usual:
        if path := find_file(source, name):
            names = json.loads(path.read_bytes())["weight_map"].values() if name.endswith(".json") else [name]
            return [load_state_dict(str(cached_file(source, shard))) for shard in sorted(set(names))]
    raise FileNotFoundError(f"{source} has no {WEIGHTS} or pytorch_model.bin.")


def write_shards(shards: Iterable[Tensors], count: int, folder: Path) -> None:
    files, size = {}, 0
    for number, shard in enumerate(shards, 1):
        name = WEIGHTS if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
        storages = set()
        for key, tensor in shard.items():  # Tied tensors share their memory, which safetensors refuses.
            storage = tensor.untyped_storage().data_ptr()
            shard[key] = tensor.contiguous().clone() if storage in storages else tensor.contiguous()
            storages.add(storage)
            files[key], size = name, size + tensor.nbytes
        save_file(shard, folder / name, {"format": "pt"})
    if count > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def digest(tensor: torch.Tensor) -> tuple[object, ...]:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    return tensor.shape, tensor.dtype, zlib.crc32(data)


def keys_by_name(loaded: Mapping[str, torch.Tensor], stored: Tensors) -> dict[str, str]:
    """For each loaded tensor, the key of the stored one that it came from. One that was fused or split has none."""
    types, keys = defaultdict(set), defaultdict(list)
    for tensor in loaded.values():
        types[tensor.shape, tensor.is_floating_point()].add(tensor.dtype)
    for key, tensor in stored.items():
        for dtype in types[tensor.shape, tensor.is_floating_point()]:
            keys[digest(tensor.to(dtype))].append(key)
    equal = {name: keys[digest(tensor)] for name, tensor in loaded.items()}
    return {name: most_alike(name, found) for name, found in equal.items() if found}


def most_alike(name: str, others: list[str]) -> str:
    if name in others:
        return name
    return max(others, key=lambda other: SequenceMatcher(None, name.split("."), other.split(".")).ratio())
