"""Whether every token has a row. Only the shapes of the weights are read, and no model is built."""

import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open

from ..errors import VocabExtenderError
from ..tokenizer.record import inserted_ids, tokens_of
from .folder import Folder, Settings, reading, settings_in
from .result import CheckResult

SUBJECT = "Rows"
INPUT = re.compile(r"(?!.*(pos|type|relative|rel_|patch|lora_))(.*\.)?(\w*emb\w*|wte|shared)(\.base_layer)?\.weight")
OUTPUT = re.compile(r"(.*\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder)(\.base_layer)?\.weight")
GROW = "Call model.resize_token_embeddings(len(tokenizer)) and train, or add the tokens with vocab-extender extend."
Heights = dict[str, int]


def row_findings(folder: Folder) -> Iterator[CheckResult]:
    size = max(folder.view.backend.get_vocab().values()) + 1
    stated = vocab_size_in(folder.config)
    if folder.base is not None:
        yield _of_adapter(folder, size, stated)
        return
    heights = _heights(folder.path, "model.safetensors", "pytorch_model.bin")
    inputs, outputs = _matching(INPUT, heights), _matching(OUTPUT, heights)
    if not (inputs := inputs or outputs):
        lack = "No tensor is named like a matrix of tokens" if heights else "The folder has no weights"
        if stated is None:
            yield CheckResult("skipped", SUBJECT, f"{lack}.")
        elif stated < size:
            yield _too_short(folder, "The model of config.json", stated, size)
        else:
            yield CheckResult("note", SUBJECT, f"{lack}, but config.json has room for the {size:,} tokens.")
        return
    # Other tables hold sounds, entities or the like. A head may have its own vocabulary, whose size the config states.
    name = max(inputs, key=lambda key: (inputs[key] == stated, inputs[key]))
    sizes = {stated, *(value for key, value in folder.config.items() if "vocab_size" in key and type(value) is int)}
    matrices = {name: inputs[name]} | {key: height for key, height in outputs.items() if height not in sizes}
    if short := next((key for key, height in matrices.items() if height < size), None):
        yield _too_short(folder, short, matrices[short], size)
    elif stated is not None and stated not in (inputs | outputs).values():
        cause = "The config and the weights were not saved together."
        text = f"config.json has a vocab_size of {stated:,}, and {name} has {inputs[name]:,} rows."
        yield CheckResult("FAILED", SUBJECT, text, cause, f"Set vocab_size to {inputs[name]}, or save the model again.")
    else:
        yield CheckResult("ok", SUBJECT, f"{name} has {inputs[name]:,} rows for {size:,} tokens.")


def vocab_size_in(config: Settings) -> int | None:
    parts = (part for part in (config.get("text_config"), config, config.get("decoder")) if isinstance(part, dict))
    return next((part["vocab_size"] for part in parts if type(part.get("vocab_size")) is int), None)


def _of_adapter(folder: Folder, size: int, base_rows: int | None) -> CheckResult:
    if not (heights := _heights(folder.path, "adapter_model.safetensors", "adapter_model.bin")):
        raise VocabExtenderError(f"{folder.path} has an adapter's config and no weights. Save or copy it again.")
    if whole := _matching(INPUT, heights):
        name = max(whole, key=whole.__getitem__)
        if whole[name] < size:
            return _too_short(folder, name, whole[name], size)
        return CheckResult("ok", SUBJECT, f"The adapter holds {whole[name]:,} rows for {size:,} tokens.")
    if base_rows is None:
        return CheckResult("skipped", SUBJECT, f"The config of the base model, {folder.base}, was not found.")
    if size <= base_rows:
        return CheckResult("ok", SUBJECT, f"The base model has {base_rows:,} rows for {size:,} tokens.")
    trained = settings_in(folder.path, "adapter_config.json").get("trainable_token_indices") or []
    held = {index for ids in (trained.values() if isinstance(trained, dict) else [trained]) for index in ids}
    appended = range(base_rows + len(inserted_ids(folder.view.rounds)), size)  # Whisper's new rows go among the old.
    if not held.union(token.id for token in tokens_of(folder.view.rounds)).issuperset(appended):
        return _too_short(folder, "The base model", base_rows, size)
    text = f"The base model has {base_rows:,} rows, and the folder brings the other {size - base_rows:,}."
    return CheckResult("ok", SUBJECT, f"{text} To serve it, merge it with vocab-extender export.")


def _too_short(folder: Folder, name: str, height: int, size: int) -> CheckResult:
    first = next(token for index in range(height, size) if (token := folder.view.backend.id_to_token(index)))
    text = f"{name} has {height:,} rows for {size:,} tokens. The first token without a row is {first!r}."
    cause = "The matrix is too short: the tokenizer grew, and the model did not."
    return CheckResult("FAILED", SUBJECT, text, cause, GROW)


def _matching(pattern: re.Pattern[str], heights: Heights) -> Heights:
    return {name: height for name, height in heights.items() if pattern.fullmatch(name)}


def _heights(folder: Path, *names: str) -> Heights:
    """The height of each matrix in the first of these files that is there, whole or in shards."""
    for name in names:
        if (folder / name).exists():
            return _heights_in(folder / name)
        if index := settings_in(folder, f"{name}.index.json"):
            with reading(folder / f"{name}.index.json"):
                shards = sorted(set(index["weight_map"].values()))
            return {key: height for shard in shards for key, height in _heights_in(folder / shard).items()}
        if shard := next(folder.glob(name.replace(".", "-*-of-*.")), None):
            raise VocabExtenderError(f"{shard} has no {name}.index.json, so it is half written. Save or copy it again.")
    return {}


def _heights_in(path: Path) -> Heights:
    with reading(path):
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        else:
            import torch

            shapes = {name: tensor.shape for name, tensor in torch.load(path, "meta", weights_only=True).items()}
    return {name: shape[0] for name, shape in shapes.items() if len(shape) == 2}
