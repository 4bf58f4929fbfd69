"""Some tokens' rows apart from any model, so that another copy of the model can start with the same ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress

import torch

from .._utils.compat import is_sharded
from .._utils.peft_internals import active_rows
from ..options import AnyModel
from .layers import input_layer, plain_layers


@dataclass(frozen=True)
class Rows:
    """`values` holds the rows of `ids` in the input matrix, the output matrix and the output bias, where they exist."""

    ids: list[int]
    values: dict[str, torch.Tensor]
    description: str = ""
    """How the rows start, for the summary."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """What a fit measured, under the names of the `Extension`'s fields."""
    taken_back: tuple[str, ...] = ()
    """The plan's optional tokens that it found not to pay."""

    def moved(self, new_ids: Mapping[int, int]) -> "Rows":
        """Only those rows that have a new id."""
        places = [place for place, index in enumerate(self.ids) if index in new_ids]
        values = {role: rows[places] for role, rows in self.values.items()}
        return replace(self, ids=[new_ids[self.ids[place]] for place in places], values=values)

    @classmethod
    def of(cls, model: AnyModel, ids: list[int]) -> "Rows":
        """The rows that the model computes with, which under an adapter are its trained ones."""
        tensors = {role: held[-1] for role, held in tensors_by_role(model).items()}
        values = {role: t.detach()[ids].cpu() for role, t in tensors.items() if len(t) > max(ids, default=0)}
        for role, layer in ("input", input_layer(model)), ("output", model.get_output_embeddings()):
            for held, trained in active_rows(layer):
                places, sources = (torch.tensor(ids, dtype=torch.long)[:, None] == torch.tensor(held)).nonzero().T
                values[role][places] = trained.detach().cpu()[sources].to(values[role])
        return cls(ids, values)


def moved_by_adapter(model: AnyModel) -> set[int]:
    """The ids whose rows an adapter has trained, while those of the base model stayed."""
    moved = set()
    for layer in input_layer(model), model.get_output_embeddings():
        for ids, trained in active_rows(layer):
            matrix = plain_layers(layer)[0].weight
            if not is_sharded(matrix):
                moved |= set(compress(ids, (trained.to(matrix) != matrix[ids]).any(dim=1).tolist()))
    return moved


def tensors_by_role(model: AnyModel) -> dict[str, list[torch.Tensor]]:
    """The tensors under `input`, `output` and `bias`. A role has several where PEFT keeps a copy of a layer."""
    head = model.get_output_embeddings()
    outputs = [] if head is None else plain_layers(head)
    found = {
        "input": [layer.weight for layer in plain_layers(input_layer(model))],
        "output": [layer.weight for layer in outputs],
        "bias": [layer.bias for layer in outputs if getattr(layer, "bias", None) is not None],
    }
    return {role: tensors for role, tensors in found.items() if tensors}
