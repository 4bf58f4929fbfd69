"""First how likely each new token is, in closed form. Then some steps on the rows alone."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice

import numpy as np
import torch
from torch import nn

from .devices import quick_arithmetic
from .frozen_model import FrozenModel, TrialRows
from .tasks import Task, TaskBatch
from .text import Text

BATCH_TOKENS = 256  # Small, since a short fit gains more from many steps than from exact ones.
CALIBRATION_BATCHES = 6  # Enough states to set one likelihood for each token.
HIDING_FACTOR = 4  # A masked task scores only a quarter of its tokens, so it needs this many times the batches.
RIDGE = 10.0  # Times the median variance of the states. Calibration then moves rows only along their large directions.
# The model writes some text itself, in which the new tokens are kept unlikely. That protects what it knew.
WRITTEN_TEXTS, WRITTEN_LENGTH = 64, 20  # In one round. Short, since sampling goes token by token.
STEPS_FOR_EACH_ROUND, MOST_ROUNDS = 150, 6  # A longer fit could learn a small sample by heart, so it gets more.
WRITTEN_STATES = 256  # Of those, scored in each step.
WRITTEN_MARGIN = 8.0  # How much lower, in nats, calibration makes the new tokens score there.
# After part of a character, a token that begins another one would write U+FFFD.
BROKEN_MARGIN = 9.0  # How much lower, in nats, those new tokens are to score there than the old ones.
BROKEN_WEIGHT = 0.5
BROKEN_STATES = 512  # The latest such states, which are scored in each step.
OUTPUT_RATE = 0.12  # About how far one step moves a score.
INPUT_RATE = 0.05  # Of an entry's usual size.
SHARED_RATE = 0.28  # Of those rates, for the move that like tokens share. It gets the gradients of many, so it is less.
WARM_UP_STEPS = 4  # Adam's first steps are all of full size, whatever the gradient.
FULL_RATE_STEPS = 30  # Later steps are smaller, by the fourth root of their number.
AVERAGED_SHARE = 0.12  # The result is a running mean over about this share of the steps, so a fit can stop at any one.
SHORTLIST = 2048  # The old tokens that are scored in a step. Scoring all would take much of its time.


class Fit:
    """`inputs` and `outputs` are the new rows as they start. If they are one tensor, the head is tied.

    `retokenize` gives the new encoding of old ids.
    """

    def __init__(
        self,
        model: FrozenModel,
        task: Task,
        text: Text,
        inputs: torch.Tensor,
        outputs: torch.Tensor,
        retokenize: Callable[[list[int]], list[int]],
    ) -> None:
        self.model, self.task, self.text, self.retokenize = model, task, text, retokenize
        self.inputs, self.outputs, self.tied = inputs, outputs, inputs is outputs
        self.bias, self.batches, self.num_steps = model.bias[model.new_ids].float(), self._batches(), 0
        self.written, self.written_totals = outputs[:0], outputs[:0, 0]
        self.inside, self.inside_totals = self.written, self.written_totals
        self.starters = torch.from_numpy(~text.continues[text.new_ids]).to(outputs.device)
        count = CALIBRATION_BATCHES * (1 if task.kind == "causal" else HIDING_FACTOR)
        first_batches = list(islice(self.batches, count))
        model.measure_scale(first_batches[0].inputs)
        self._write_more()
        for _ in range(1 + self.tied):  # A tied row is an input too, so moving it moves the states.
            self._calibrate(first_batches)

        features = text.features()
        self.moves = [_Move(outputs, features, self.whitening * OUTPUT_RATE)]
        if not self.tied:
            usual_size = model.inputs[:: len(model.inputs) // 999 + 1].float().std()
            self.moves.append(_Move(inputs, features, INPUT_RATE * usual_size))
        self.optimizer = torch.optim.Adam([p for move in self.moves for p in move.parameters()], betas=(0.7, 0.99))
        self.averages = deepcopy(self.moves)
        # Only the old tokens that the model or the text favours are scored, and those that a batch asks for.
        mass = self.mass.cpu().numpy()
        favour = mass / mass.sum() + text.counts[: len(mass)] / text.counts.sum()
        self.shortlist = np.argsort(-favour, kind="stable")[:SHORTLIST]

    @torch.no_grad()
    def rows(self) -> TrialRows:
        return TrialRows(inputs=self.averages[-1](), outputs=self.averages[0]())

    def step(self) -> None:
        self.num_steps = step = self.num_steps + 1
        if step % STEPS_FOR_EACH_ROUND == 0 and step < MOST_ROUNDS * STEPS_FOR_EACH_ROUND:
            self._write_more()
        self.optimizer.param_groups[0]["lr"] = min(step / WARM_UP_STEPS, 1, (FULL_RATE_STEPS / step) ** 0.25)
        rows, batch = [move() for move in self.moves], next(self.batches)
        self.model.rows = rows[-1]
        self.optimizer.zero_grad()
        loss = self._loss(self._states(batch), batch, rows[0])
        (loss + self._crowding(rows[0]) + self._breaking(rows[0])).backward()
        self.optimizer.step()
        with torch.no_grad():
            for average, move in zip(self.averages, self.moves, strict=True):
                for mean, latest in zip(average.parameters(), move.parameters(), strict=True):
                    mean.lerp_(latest, 1 / (1 + AVERAGED_SHARE * (step - 1)))

    def _loss(self, states: torch.Tensor, batch: TaskBatch, outputs: torch.Tensor) -> torch.Tensor:
        model, new_ids = self.model, self.text.new_ids
        old = np.setdiff1d(np.union1d(self.shortlist, batch.labels), new_ids)
        columns = np.zeros(self.text.size, np.int64)
        columns[np.concatenate([old, new_ids])] = np.arange(len(old) + len(outputs))
        old_scores = model.scores(states, model.outputs[old].float(), model.bias[old].float())
        is_inside = self._is_inside(batch)
        self.inside = torch.cat([self.inside, states[is_inside].detach()])[-BROKEN_STATES:]
        self.inside_totals = torch.cat([self.inside_totals, old_scores[is_inside].detach().logsumexp(dim=1)])[
            -BROKEN_STATES:
        ]
        scores = torch.cat([old_scores, model.scores(states, outputs, self.bias)], dim=1).log_softmax(dim=1)
        labels = torch.from_numpy(columns[batch.labels]).to(scores.device)
        weights = torch.from_numpy(batch.weights).float().to(scores.device)
        return -(scores.gather(1, labels) * weights).sum() / len(scores)

    def _is_inside(self, batch: TaskBatch) -> torch.Tensor:
        """A mask of the batch's states that follow part of a character."""
        share = (self.text.continues[batch.labels] * batch.weights).sum(axis=1) / batch.weights.sum(axis=1)
        return torch.from_numpy((share > 0.9) & (self.task.kind == "causal"))

    def _breaking(self, outputs: torch.Tensor) -> torch.Tensor | int:
        """How likely the new tokens are to cut a character short."""
        if not len(self.inside) or not self.starters.any():
            return 0
        scores = self.model.scores(self.inside, outputs[self.starters], self.bias[self.starters])
        return (
            BROKEN_WEIGHT * nn.functional.softplus(scores.logsumexp(dim=1) - self.inside_totals + BROKEN_MARGIN).mean()
        )

    def _crowding(self, outputs: torch.Tensor) -> torch.Tensor | int:
        """How much the new tokens push aside the old ones in the text that the model wrote."""
        if not len(self.written):
            return 0
        some = torch.randperm(len(self.written))[:WRITTEN_STATES]
        new_totals = self.model.scores(self.written[some], outputs, self.bias).logsumexp(dim=1)
        return nn.functional.softplus(new_totals - self.written_totals[some] + 1).mean()

    @torch.no_grad()
    def _write_more(self) -> None:
        if self.task.kind == "causal" and len(states := self._written_states()):
            self.written = torch.cat([self.written, states])
            self.written_totals = torch.cat([self.written_totals, self.model.old_scores(states)[0]])

    def _batches(self) -> Iterator[TaskBatch]:
        generator = np.random.default_rng(0)
        return (self.task.batch(self.text, *batch, generator) for batch in self.text.batches(BATCH_TOKENS, 0))

    def _states(self, batch: TaskBatch) -> torch.Tensor:
        return self.model.states(batch.inputs)[torch.from_numpy(batch.asked)]

    def _written_states(self) -> torch.Tensor:
        """The states in text that the model writes itself, as far as the new tokens leave that text as it is."""
        ids = self.model.sample(self.task.marker, WRITTEN_TEXTS, WRITTEN_LENGTH)
        ends = [
            np.isin([*self.retokenize(row[1:]), self.text.new_ids[0]], self.text.new_ids).argmax()
            for row in ids.tolist()
        ]
        places = torch.arange(ids.shape[1])
        kept = places < torch.tensor(ends)[:, None]
        # Read without its beginning, the same text gives other states, at no cost in sampling.
        half = WRITTEN_LENGTH // 2
        later = self.model.states({"input_ids": torch.cat([ids[:, :1], ids[:, half + 1 :]], dim=1)})[:, 1:]
        return torch.cat([self.model.states({"input_ids": ids})[kept], later[kept[:, half + 1 :]]])

    @torch.no_grad()
    def _calibrate(self, batches: list[TaskBatch]) -> None:
        """Move the output rows so that each new token is as likely as its count says, by ridge least squares."""
        self.model.rows = self.inputs
        states = torch.cat([self._states(batch) for batch in batches])
        totals, self.mass = self.model.old_scores(states)
        new = torch.from_numpy(self.text.counts[self.text.new_ids]).float().to(states.device)
        odds = ((new + 0.5) / max(self.text.counts.sum() - float(new.sum()), 1)).log()
        some = slice(None, None, len(self.written) // len(states) + 1)
        wanted = torch.cat([totals, self.written_totals[some] - WRITTEN_MARGIN])[:, None] + odds
        is_inside = torch.cat([self._is_inside(batch) for batch in batches]).to(states.device)
        wanted[: len(states)] -= BROKEN_MARGIN * (is_inside[:, None] & self.starters)
        states = torch.cat([states, self.written[some]])
        misses = wanted - self.model.scores(states, self.outputs, self.bias)
        covariance = (states.T @ states).cpu().double() / len(states)
        variances, axes = (part.float().to(states.device) for part in torch.linalg.eigh(covariance))
        usual = variances[variances > 1e-6 * variances.max()].median()
        self.outputs += (misses.T @ states / len(states)) @ (axes / (variances + RIDGE * usual)) @ axes.T
        # The states share a few large directions, along which a small step would act as a large bias.
        self.whitening = (axes * (variances.clamp(min=0) + usual).rsqrt()) @ axes.T / len(axes) ** 0.5


class _Move(nn.Module):
    """Rows as their start, a move of their own, and a move that like tokens share, both in the given units."""

    def __init__(self, start: torch.Tensor, features: torch.Tensor, unit: torch.Tensor) -> None:
        super().__init__()
        self.start, self.features, self.unit = start, features.to(start) * SHARED_RATE, unit.to(start)
        self.alone = nn.Parameter(torch.zeros_like(start))
        self.shared = nn.Parameter(start.new_zeros(features.shape[1], start.shape[1]))

    def forward(self) -> torch.Tensor:
        with quick_arithmetic(self.start.device):
            move = self.alone + self.features @ self.shared
            return self.start + (move @ self.unit if self.unit.dim() else move * self.unit)
