"""First how likely each new token is, in closed form. Then some steps on the rows alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import nn
from transformers.utils.logging import tqdm

from .frozen_model import FrozenModel
from .tasks import Batch, Task
from .text import Text

BATCH_TOKENS = 256  # Small, since a short fit gains more from many steps than from exact ones.
CALIBRATION_BATCHES = 6  # Enough states to set one likelihood for each token.
HIDING_FACTOR = 4  # A masked task scores only a quarter of its tokens, so it needs this many times the batches.
RIDGE = 10.0  # Times the median variance of the states. Calibration then moves rows only along their large directions.
# The model writes some text itself, in which the new tokens are kept unlikely. That protects what it knew.
WRITTEN_TEXTS, WRITTEN_LENGTH = 64, 20  # In one round. Short, since sampling goes token by token.
STEPS_FOR_EACH_ROUND, MOST_ROUNDS = 100, 8  # A longer fit could learn a small sample by heart, so it gets more.
WRITTEN_STATES = 512  # Of those, scored in each step.
WRITTEN_MARGIN = 8.0  # How much lower, in nats, calibration makes the new tokens score there.
OUTPUT_RATE = 0.16  # About how far one step moves a score.
INPUT_RATE = 0.05  # Of an entry's usual size.
SHARED_RATE = 0.28  # Of those rates, for the move that like tokens share. It gets the gradients of many, so it is less.
WARM_UP_STEPS = 4  # Adam's first steps are all of full size, whatever the gradient.
FULL_RATE_STEPS = 60  # A longer fit takes smaller steps, by the fourth root of its length.
SHORTLIST = 2048  # The old tokens that are scored in a step. Scoring all would take much of its time.


@dataclass
class Fit:
    """`inputs` and `outputs` are the new rows as they start. If they are one tensor, the head is tied."""

    model: FrozenModel
    task: Task
    text: Text
    inputs: torch.Tensor
    outputs: torch.Tensor

    def run(self, tokens: int, retokenize: Callable[[list[int]], list[int]]) -> dict[str, torch.Tensor]:
        """Train on about `tokens` tokens. `retokenize` gives the new encoding of old ids."""
        self.tied = self.inputs is self.outputs
        self.bias = self.model.bias[self.model.new_ids].float()
        steps, batches = max(tokens // BATCH_TOKENS, 1), self._batches()
        is_causal = self.task.kind == "causal"
        first_batches = list(islice(batches, CALIBRATION_BATCHES * (1 if is_causal else HIDING_FACTOR)))
        rounds = min(steps // STEPS_FOR_EACH_ROUND + 1, MOST_ROUNDS) if is_causal else 0
        with torch.no_grad():
            self.model.measure_scale(first_batches[0].inputs)
            self.written = torch.cat([self.outputs[:0], *(self._written_states(retokenize) for _ in range(rounds))])
            self.written_totals = self.model.old_scores(self.written)[0] if len(self.written) else self.written[:, 0]
            for _ in range(1 + self.tied):  # A tied row is an input too, so moving it moves the states.
                self._calibrate(first_batches)
        self._train(tqdm(islice(batches, steps), total=steps, desc="Fitting rows", unit=" steps"), steps)
        return {"input": self.inputs.cpu(), "output": self.outputs.cpu()}

    def _batches(self) -> Iterator[Batch]:
        generator = np.random.default_rng(0)
        return (self.task.batch(self.text, *batch, generator) for batch in self.text.batches(BATCH_TOKENS, 0))

    def _states(self, batch: Batch) -> torch.Tensor:
        return self.model.states(batch.inputs)[torch.from_numpy(batch.asked)]

    def _written_states(self, retokenize: Callable[[list[int]], list[int]]) -> torch.Tensor:
        """The states in text that the model writes itself, as far as the new tokens leave that text as it is."""
        ids = self.model.sample(self.task.marker, WRITTEN_TEXTS, WRITTEN_LENGTH)
        ends = [
            np.isin([*retokenize(row[1:]), self.text.new_ids[0]], self.text.new_ids).argmax() for row in ids.tolist()
        ]
        places = torch.arange(ids.shape[1])
        kept = places < torch.tensor(ends)[:, None]
        # Read without its beginning, the same text gives other states, at no cost in sampling.
        half = WRITTEN_LENGTH // 2
        later = self.model.states({"input_ids": torch.cat([ids[:, :1], ids[:, half + 1 :]], dim=1)})[:, 1:]
        return torch.cat([self.model.states({"input_ids": ids})[kept], later[kept[:, half + 1 :]]])

    def _calibrate(self, batches: list[Batch]) -> None:
        """Move the output rows so that each new token is as likely as its count says, by ridge least squares."""
        self.model.rows = self.inputs
        states = torch.cat([self._states(batch) for batch in batches])
        totals, self.mass = self.model.old_scores(states)
        new = torch.from_numpy(self.text.counts[self.text.new_ids]).to(states)
        odds = ((new + 0.5) / max(self.text.counts.sum() - float(new.sum()), 1)).log()
        some = slice(None, None, len(self.written) // len(states) + 1)
        wanted = torch.cat([totals, self.written_totals[some] - WRITTEN_MARGIN])[:, None] + odds
        states = torch.cat([states, self.written[some]])
        misses = wanted - self.model.scores(states, self.outputs, self.bias)
        covariance = (states.T @ states).cpu().double() / len(states)
        variances, axes = (part.to(states) for part in torch.linalg.eigh(covariance))
        usual = variances[variances > 1e-6 * variances.max()].median()
        self.outputs += (misses.T @ states / len(states)) @ (axes / (variances + RIDGE * usual)) @ axes.T
        # The states share a few large directions, along which a small step would act as a large bias.
        self.whitening = (axes * (variances.clamp(min=0) + usual).rsqrt()) @ axes.T / len(axes) ** 0.5

    def _train(self, batches: Iterator[Batch], steps: int) -> None:
        model, features = self.model, self.text.features().to(self.outputs)
        moves = [_Move(self.outputs, features, self.whitening * OUTPUT_RATE)]
        if not self.tied:
            usual_size = model.inputs[:: len(model.inputs) // 999 + 1].float().std()
            moves.append(_Move(self.inputs, features, INPUT_RATE * usual_size))
        optimizer = torch.optim.Adam([p for move in moves for p in move.parameters()], lr=1, betas=(0.9, 0.99))
        # Only the old tokens that the model or the text favours are scored, and those that a batch asks for.
        mass = self.mass.cpu().numpy()
        favour = mass / mass.sum() + self.text.counts[: len(mass)] / self.text.counts.sum()
        shortlist = np.argsort(-favour, kind="stable")[:SHORTLIST]
        for step, batch in enumerate(batches):
            schedule = min((step + 1) / WARM_UP_STEPS, 1, 2 * (1 - step / steps))  # It falls in the second half.
            optimizer.param_groups[0]["lr"] = min(FULL_RATE_STEPS / steps, 1) ** 0.25 * schedule
            outputs = moves[0]()
            model.rows = outputs if self.tied else moves[1]()
            old = np.setdiff1d(np.union1d(shortlist, batch.labels), self.text.new_ids)
            columns = np.zeros(self.text.size, np.int64)
            columns[np.concatenate([old, self.text.new_ids])] = np.arange(len(old) + len(outputs))
            rows = torch.cat([model.outputs[old].float(), outputs])
            bias = torch.cat([model.bias[old].float(), self.bias])
            scores = model.scores(self._states(batch), rows, bias).log_softmax(dim=1)
            labels = torch.from_numpy(columns[batch.labels]).to(scores.device)
            weights = torch.from_numpy(batch.weights).float().to(scores.device)
            loss = -(scores.gather(1, labels) * weights).sum() / len(scores)
            if len(self.written):
                some = torch.randperm(len(self.written))[:WRITTEN_STATES]
                new_totals = model.scores(self.written[some], outputs, self.bias).logsumexp(dim=1)
                odds = new_totals - self.written_totals[some]
                loss = loss + nn.functional.softplus(odds + 1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        self.outputs, self.inputs = moves[0]().detach(), moves[-1]().detach()


class _Move(nn.Module):
    """Rows as their start, a move of their own, and a move that like tokens share, both in the given units."""

    def __init__(self, start: torch.Tensor, features: torch.Tensor, unit: torch.Tensor) -> None:
        super().__init__()
        self.start, self.features, self.unit = start, features.to(start) * SHARED_RATE, unit.to(start)
        self.alone = nn.Parameter(torch.zeros_like(start))
        self.shared = nn.Parameter(start.new_zeros(features.shape[1], start.shape[1]))

    def forward(self) -> torch.Tensor:
        move = self.alone + self.features @ self.shared
        return self.start + (move @ self.unit if self.unit.dim() else move * self.unit)
