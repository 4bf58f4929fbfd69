"""Running a model whose new rows are being tried, as far as its head."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._utils.peft_internals import is_wrapped
from ..._utils.undo import Undo
from ..layers import input_layer, is_embedding, plain_layers
from ..starting_rows import mean_row
from .devices import borrow, quick_arithmetic, quick_attention

MOST_GRADIENT = 2.0  # At one position, against the usual. A few are twenty times that, and would drown the rest.
TOP_K = 200  # Sampled text is varied, but does not wander into the tail of the vocabulary.
SCORED_STATES, SCORED_ROWS = 512, 8192  # At a time, so that no float32 copy of the whole head is made.


@dataclass(frozen=True)
class TrialRows:
    """Values for all the new rows. The model cannot write the ids that are `left_out`."""

    inputs: torch.Tensor
    outputs: torch.Tensor
    left_out: Sequence[int] = ()


class _AtTheHead(Exception):
    """Ends a forward pass, since the scores of all the old tokens would take much of its time."""


class FrozenModel:
    """Until `undo` runs, `model` is frozen. It must have room for `new_ids` already."""

    def __init__(self, model: Any, new_ids: list[int], undo: Undo) -> None:
        borrow(model, undo)
        self.model, self.head, layer = model, model.get_output_embeddings(), input_layer(model)
        matrix = plain_layers(layer)[-1].weight
        self.device = matrix.device
        undo.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        head = plain_layers(self.head)[-1]
        self.outputs = (self.head if is_wrapped(self.head) else head).weight.detach()
        self.inputs = matrix.detach()
        self.bias = torch.zeros(len(self.outputs)).to(self.outputs) if head.bias is None else head.bias.detach()
        self.centre = mean_row(self.outputs)
        self.new_ids = torch.tensor(new_ids, device=self.outputs.device)
        self.rows = self.inputs[new_ids].float()
        self.places = torch.full((len(matrix),), -1, device=self.device)
        self.places[new_ids] = torch.arange(len(new_ids), device=self.device)
        self.scale, self.cap = 1.0, getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        twins = (part for part in model.modules() if is_embedding(part) and part.weight is matrix)
        for reader in {layer, *(part for part in twins if part not in set(layer.modules()))}:
            undo.callback(reader.register_forward_hook(self._with_new_rows).remove)

    def measure_scale(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Some models multiply their head's scores by a constant. One whole pass shows it."""
        raw: list[torch.Tensor] = []
        with (
            torch.no_grad(),
            self.head.register_forward_hook(lambda _, __, output: raw.append(output[:1, -1:].float())),
        ):
            final = self.run({name: value[:1] for name, value in inputs.items()}).logits[:1, -1:].float()
        ratio = float((final.cpu() / raw[-1].cpu()).nanmedian())
        self.scale = 1.0 if self.cap else ratio

    @torch.no_grad()
    def sample(self, first: int, count: int, length: int) -> torch.Tensor:
        """Text that the model writes with its old tokens. It is drawn on the CPU, with the same seed on any device."""
        ids, cached = torch.full((count, 1), first), dict[str, Any]()
        for _ in range(length):
            output = self.run({"input_ids": ids[:, -1:] if cached else ids}, use_cache=True, **cached)
            cached = {name: value for name, value in output.items() if name in ("cache", "past_key_values")}
            scores = output.logits[:, -1].float()
            scores[:, [first, *self.new_ids.tolist()]] = -torch.inf
            best = scores.topk(min(TOP_K, scores.shape[1]))
            drawn = best.values.softmax(dim=1).cpu().multinomial(1)
            ids = torch.cat([ids, best.indices.cpu().gather(1, drawn)], dim=1)
        return ids

    def run(self, inputs: Mapping[str, torch.Tensor], **settings: object) -> Any:
        with quick_arithmetic(self.device), quick_attention(self.device):
            return self.model(**{name: value.to(self.device) for name, value in inputs.items()}, **settings)

    def states(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """What the head is given at each position, times the model's constant."""
        found = []

        def stop(_: nn.Module, arguments: tuple[torch.Tensor]) -> None:
            found.append(arguments[0])
            raise _AtTheHead

        with self.head.register_forward_pre_hook(stop), suppress(_AtTheHead):
            self.run(inputs)
        return found[0].float().to(self.outputs.device) * self.scale

    def scores(self, states: torch.Tensor, rows: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        # All rows share a large part, beside which bfloat16 would round their differences away.
        with quick_arithmetic(states.device):
            differences = states @ (rows - self.centre).T
        scores = differences + (states @ self.centre)[:, None] + bias * self.scale
        return self.cap * (scores / self.cap).tanh() if self.cap else scores

    def all_scores(self, states: torch.Tensor, new: TrialRows | None) -> torch.Tensor:
        """Without `new` rows, the new tokens cannot be written."""
        blocks = zip(self.outputs.split(SCORED_ROWS), self.bias.split(SCORED_ROWS), strict=True)
        scores = torch.cat([self.scores(states, rows.float(), bias) for rows, bias in blocks], dim=1)
        if new is None:
            scores[:, self.new_ids] = -torch.inf
        else:
            scores[:, self.new_ids] = self.scores(states, new.outputs, self.bias[self.new_ids])
            scores[:, list(new.left_out)] = -torch.inf
        return scores

    def old_scores(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """At each state the log-sum of the old tokens' scores, and for each old token its summed probability."""
        totals, mass = [], torch.zeros(len(self.outputs), device=states.device)
        for part in states.split(SCORED_STATES):
            scores = self.all_scores(part, None)
            totals.append(scores.logsumexp(dim=1))
            mass += (scores - totals[-1][:, None]).exp_().sum(dim=0)
        return torch.cat(totals), mass

    def _with_new_rows(self, layer: nn.Module, arguments: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        places = self.places.to(output.device)[arguments[0].to(output.device)]
        scale = getattr(plain_layers(layer)[0], "embed_scale", 1)
        rows = nn.functional.embedding(places.clamp(min=0), self.rows.to(output.device)) * scale
        if rows.requires_grad:
            rows.register_hook(_clipped)
        return torch.where(places[..., None] >= 0, rows.to(output.dtype), output)


def _clipped(gradient: torch.Tensor) -> torch.Tensor:
    norms = gradient.norm(dim=-1, keepdim=True)
    limit = MOST_GRADIENT * norms[norms > 0].log().mean().exp()
    return torch.where(norms > limit, gradient * (limit / norms), gradient)
