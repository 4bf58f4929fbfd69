"""Some models compute with their ids, as by hashing them. Only running one shows that."""

import inspect
from collections.abc import Container, Sequence
from typing import Any

import torch

from .._utils.undo import Undo
from ..errors import VocabExtenderError
from ..model.layers import input_layer, plain_layers

PROBED_IDS = 12
PROBED_TEXTS, PROBED_CHARACTERS = 2, 100


def probe_texts(texts: Sequence[str]) -> list[str]:
    """The starts of `texts`, cut between words, so that their tokens are the data's."""
    starts = (text if len(text) <= PROBED_CHARACTERS else text[:PROBED_CHARACTERS].rpartition(" ")[0] for text in texts)
    return [start or "a" for start in starts] or ["a"]


def probe_ids(old_ids: Sequence[int], markers: Container[int]) -> list[int]:
    """The new ids of some ordinary tokens that move, from all over the vocabulary."""
    moved = [new for new, old in enumerate(old_ids) if new != old and old not in markers]
    return moved[:: -(len(moved) // PROBED_IDS + 1)]


@torch.no_grad()
def states_of(model: Any, ids: list[int]) -> list[torch.Tensor] | None:
    """The model's hidden states, or None if it cannot run on ids alone."""
    if not ids:
        return None
    batch = torch.tensor([ids], device=plain_layers(input_layer(model))[0].weight.device)
    inputs = {"input_ids": batch, "output_hidden_states": True}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = batch
    with Undo() as undo, torch.random.fork_rng(devices=[]):
        for module in model.modules():
            undo.set(module, "training", False)
        torch.default_generator.manual_seed(0)
        try:
            outputs = model(**inputs)
            return [value[-1].float().cpu() for name, value in outputs.items() if name.endswith("hidden_states")]
        except Exception:  # A model can fail in any way on inputs that it was not made for.
            return None


def check_same(model: Any, before: list[torch.Tensor] | None, new_ids: list[int]) -> None:
    if before is None:
        return
    after = states_of(model, new_ids)
    tolerance = max(10 * torch.finfo(next(model.parameters()).dtype).eps, 1e-4)
    if after is None or any((a - b).norm() > tolerance * b.norm() for a, b in zip(after, before, strict=True)):
        raise VocabExtenderError(
            f"This {type(model).__name__} computes with the order of its ids, and gives other results once they are "
            "renumbered. It cannot be trimmed."
        )
