"""Giving a model the rows that its tokenizer's record calls for."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import VocabExtenderError
from ..report.results import NewToken
from . import adapter
from .starting_rows import starting_rows
from .tensors import Layers, find_layers, input_height, plain_layers

KEY = "vocab_extender"
VERSION = 1
PADDING = 64  # Published matrices with spare rows are padded to a multiple of this.
UNUSED_SPECIALS = 4  # Some published tokenizers list a special token or two that their model has no row for.

Rounds = Sequence[Sequence[NewToken]]


def digest_of(tokens: Sequence[NewToken]) -> str:
    """Identifies what the new ids mean."""
    return hashlib.sha256(json.dumps([(token.id, token.text) for token in tokens]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class ModelEdit:
    """Grown copies of the model's tables. Making one changes nothing, and may fail. Applying it may not."""

    model: Any
    tokens: Sequence[NewToken]
    layers: Layers | None = None
    grown: Sequence[torch.Tensor] = ()
    num_new_parameters: int = 0

    def apply(self) -> None:
        if not self.tokens:
            return
        if self.layers is not None:
            for table, data in zip(self.layers.tables, self.grown, strict=True):
                _replace_data(table.tensor, data)
            _declare_height(self.model, self.layers, len(self.grown[0]))
        setattr(
            self.model.config,
            KEY,
            {"version": VERSION, "tokens": len(self.tokens), "digest": digest_of(self.tokens)},
        )
        if adapter.has_adapter(self.model):
            adapter.train_rows(self.model, [token.id for token in self.tokens])
        elif self.layers is not None and not all(t.tensor.requires_grad for t in self.layers.tables if t.axis == 0):
            warn_frozen()


def warn_frozen() -> None:
    warnings.warn(
        "The model's embeddings are frozen, so the rows of the new tokens cannot train. Call "
        "model.get_input_embeddings().requires_grad_(True), and the same for an untied output layer.",
        stacklevel=2,
    )


def prepare_growth(model: Any, rounds: Rounds, old_size: int) -> ModelEdit:
    """Check that the model fits the record, and compute the missing rows. The tokenizer had `old_size` until now."""
    tokens = [token for entry in rounds for token in entry]
    height = input_height(model)
    done = _tokens_with_rows(model, rounds, height, old_size)
    missing = set(tokens[done:])
    pending = [part for entry in rounds if (part := [token for token in entry if token in missing])]
    if tokens or not 0 < old_size - height <= UNUSED_SPECIALS:
        _check_size(height, pending, max(old_size, *(token.id + 1 for token in tokens), 0))
    if tokens and adapter.has_adapter(model):
        adapter.check(model, growing=bool(pending))
    if not pending:
        return ModelEdit(model, tokens)
    layers = find_layers(model)
    with torch.no_grad():
        grown = [_grown(table.tensor, table.axis, table.feeds_output, pending) for table in layers.tables]
    added = sum(new.numel() - table.tensor.numel() for table, new in zip(layers.tables, grown, strict=True))
    return ModelEdit(model, tokens, layers, grown, added)


def _tokens_with_rows(model: Any, rounds: Rounds, height: int, old_size: int) -> int:
    """How many of the recorded tokens have rows. Size alone cannot tell, since T5 has 28 spare ones."""
    tokens = [token for entry in rounds for token in entry]
    record = getattr(model.config, KEY, None) or {"version": VERSION, "tokens": 0, "digest": digest_of([])}
    if record["version"] > VERSION:
        raise VocabExtenderError(
            f"The model's extension record has format {record['version']}, and this release reads up to {VERSION}. "
            "Upgrade vocab-extender."
        )
    done = record["tokens"]
    if record["digest"] != digest_of(tokens[:done]):
        raise VocabExtenderError(
            f"The model has rows for {done:,} new tokens, and with this tokenizer and data those ids would mean other "
            "tokens. Load the tokenizer that was saved with the model."
        )
    # Stock PEFT resizes a base model and merges trained rows into it, and leaves no record of that.
    count = sum(token.id < height for token in tokens)
    resized = height == old_size or any(entry[-1].id + 1 == height < old_size for entry in rounds if entry)
    if count > done and resized and height % PADDING and _look_trained(model, tokens[done].id):
        warnings.warn(
            f"The model was already resized for {count - done:,} of the tokenizer's new tokens. Those rows may be "
            "trained, so they are kept as they are.",
            stacklevel=2,
        )
        return count
    return done


def _look_trained(model: Any, start: int) -> bool:
    """Whether the rows from `start` on differ from the old rows' mean, where a stock resize leaves them."""
    weight = plain_layers(model.get_input_embeddings())[0].weight.detach()
    if weight.is_meta or type(weight) is not torch.Tensor or len(weight) <= start:
        return True
    distance = (weight[start:].float() - weight[:start].mean(dim=0, dtype=torch.float32)).norm(dim=1).max()
    return bool(distance > 0.02 * weight[:start][-1000:].float().norm(dim=1).mean())


def _check_size(height: int, pending: Rounds, vocabulary_size: int) -> None:
    new_ids = {token.id for entry in pending for token in entry}
    needed = vocabulary_size - len(new_ids)
    if any(index not in new_ids for index in range(height, vocabulary_size)):
        raise VocabExtenderError(
            f"The model does not match its tokenizer: it has {height:,} rows for {needed:,} tokens. Load both from the "
            "same place. If you added tokens yourself, call model.resize_token_embeddings(len(tokenizer)) first."
        )
    if height - vocabulary_size > max(1024, height // 25):
        raise VocabExtenderError(
            f"The model does not match its tokenizer: it has {height:,} rows for only {needed:,} tokens, and new "
            "tokens would overwrite trained rows. Load both from the same place."
        )


def _grown(tensor: torch.Tensor, axis: int, feeds_output: bool, pending: Rounds) -> torch.Tensor:
    old = tensor.detach().movedim(axis, 0)
    table = old.new_zeros(max(len(old), pending[-1][-1].id + 1), *old.shape[1:])
    table[: len(old)] = old
    matrix = table.view(len(table), -1)
    for tokens in pending:
        matrix[tokens[0].id : tokens[-1].id + 1] = starting_rows(matrix, tokens, feeds_output)
    return table.movedim(0, axis).contiguous()


def _replace_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Keeping the object keeps ties, hooks, `requires_grad` and an optimizer's hold on it."""
    tensor.grad = None
    # Autograd remembers the shape while any old graph lives, and forgets it only on a change of type.
    tensor.data = torch.empty(0, dtype=torch.complex64)
    tensor.data = data


def _declare_height(model: nn.Module, layers: Layers, height: int) -> None:
    for layer in layers.inputs + layers.outputs:
        setattr(layer, "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features", height)
    configs: list[Any] = [module.config for module in model.modules() if hasattr(module, "config")]
    configs += [config.get_text_config() for config in configs if hasattr(config, "get_text_config")]
    for owner in [*model.modules(), *configs]:
        for name in "vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input":
            if getattr(owner, "__dict__", {}).get(name) == layers.height:
                setattr(owner, name, height)
