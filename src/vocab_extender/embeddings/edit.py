"""Giving a model the rows that its tokenizer's record calls for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._compat import replace_data
from ..config import AnyModel
from ..errors import warn
from ..record import KEY, Round, model_record, tokens_of
from ..report.results import NewToken
from ..undo import Undo
from .adapter import AdapterEdit, check_adapter, has_adapter
from .matching import check_match, count_with_rows
from .starting_rows import starting_rows
from .tensors import Layers, TokenTensor, find_layers


class ModelEdit:
    """Grown copies of a model's token tensors. Making one changes nothing. Its tokenizer had `old_size` until now."""

    def __init__(self, model: AnyModel, rounds: Sequence[Round], old_size: int) -> None:
        self.model, self.tokens = model, tokens_of(rounds)
        size = max(old_size, *(token.id + 1 for token in self.tokens), 0)
        check_match(model, rounds, size, final=True)
        missing = set(self.tokens[count_with_rows(model, rounds, old_size) :])
        pending = [part for entry in rounds if (part := [token for token in entry.tokens if token in missing])]
        ids = [token.id for token in self.tokens]
        self.adapter = AdapterEdit(model, ids, growing=bool(pending)) if ids and has_adapter(model) else None
        self.layers = find_layers(model) if pending else None
        tensors = self.layers.tensors if self.layers else []
        self.grown = [(item.tensor, _grown(item, pending)) for item in tensors]
        self.num_new_parameters = sum(new.numel() - old.numel() for old, new in self.grown)
        if not self.adapter and not all(item.tensor.requires_grad for item in tensors if item.axis == 0):
            warn_frozen()

    def commit(self, undo: Undo) -> None:
        if not self.tokens:
            return
        modules: list[Any] = list(self.model.modules())
        configs = [module.config for module in modules if hasattr(module, "config")]
        configs += [config.get_text_config() for config in configs if hasattr(config, "get_text_config")]
        owners = {id(owner): owner for owner in modules + configs if hasattr(owner, "__dict__")}.values()
        undo.remember(*owners)
        for tensor, data in self.grown:
            replace_data(tensor, data, undo)
        if self.layers:
            _declare_height(list(owners), self.layers, len(self.grown[0][1]))
        setattr(self.model.config, KEY, model_record(self.tokens))
        if self.adapter:
            self.adapter.commit(undo)


def check_can_grow(model: AnyModel) -> None:
    if has_adapter(model):
        check_adapter(model, growing=True)
    find_layers(model)


def warn_frozen() -> None:
    warn(
        "The model's embeddings are frozen, so the rows of the new tokens cannot train. Call "
        "model.get_input_embeddings().requires_grad_(True), and the same for an untied output layer."
    )


@torch.no_grad()
def _grown(item: TokenTensor, pending: Sequence[Sequence[NewToken]]) -> torch.Tensor:
    old = item.tensor.detach().movedim(item.axis, 0)
    new = old.new_zeros(max(len(old), pending[-1][-1].id + 1), *old.shape[1:])
    new[: len(old)] = old
    matrix = new.view(len(new), -1)
    for tokens in pending:
        matrix[tokens[0].id : tokens[-1].id + 1] = starting_rows(matrix, tokens, item.feeds_output)
    return new.movedim(0, item.axis).contiguous()


def _declare_height(owners: Sequence[object], layers: Layers, height: int) -> None:
    for layer in layers.inputs + layers.outputs:
        setattr(layer, "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features", height)
    for owner in owners:
        for name in "vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input":
            if vars(owner).get(name) == layers.height:
                setattr(owner, name, height)
