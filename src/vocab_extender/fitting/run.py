"""One fit from beginning to end: the model is borrowed, measured, fitted until it is good enough, and put back."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from .._peft import switch_rows_off
from ..embeddings.edit import ModelEdit
from ..embeddings.layers import is_tied
from ..embeddings.rows import Rows
from ..embeddings.starting_rows import mean_row
from ..errors import VocabExtenderError
from ..messages import message
from ..options import AnyModel
from ..plan import PlanData, RowPlan
from ..progress import Progress
from ..record import SPELT
from ..tokenizer.edit import state_before
from ..tokenizer.view import TokenizerView
from ..undo import Undo
from .fit import BATCH_TOKENS, Fit
from .frozen_model import FrozenModel
from .measure import bits_per_byte, hold_out, ids_of
from .tasks import Task
from .text import Text, with_some_cut

MOST_CHARACTERS = 3_000_000  # Encoding and sorting more would take longer than a short fit.
TOKENS_FOR_EACH_ROW = 75  # The length of a full fit, between the next two bounds.
LEAST_FULL_TOKENS, MOST_TOKENS = 25_000, 2_000_000
MEASURED_FULL_TOKENS = 150_000  # A fit that is measured stops when it no longer gains, so it may be given longer.
MOST_PASSES = 4  # Over a small corpus, which the rows would otherwise learn by heart.
STEPS_BETWEEN_CHECKS = 30  # Or a quarter of the steps so far, if that is more.
LEAST_GAIN = 0.003  # From one check to the next.
KNOWN_TEXTS, KNOWN_LENGTH = 32, 24
WIDENING = 1.6  # Means of pieces lie closer together than old rows do, so they start this much further apart.
Values = dict[str, torch.Tensor]


class NothingToFitError(VocabExtenderError):
    """The text holds none of the new tokens."""


def fit_rows(
    model: AnyModel,
    plan: PlanData,
    view: TokenizerView,
    task: Task,
    texts: list[str],
    limit: int | None,
    still_working: Callable[[], object],
) -> Rows:
    """The default has a `limit` on its tokens, and also stops when the model is as good as it was."""
    assert plan.rows is not None
    new, new_ids, is_measured = plan.preview(view), sorted(plan.rows.start), task.kind == "causal"
    tokens = [token for token in plan.rows.tokens if token.id in plan.rows.start]
    texts, held_out = texts[:: sum(map(len, texts)) // MOST_CHARACTERS + 1], list[str]()
    if is_measured and len(set(texts)) > 1:
        texts, held_out = hold_out(texts, new, {token.id for token in tokens if token.basis not in SPELT})
    edit, encoded = ModelEdit(model, plan.rows, trains=False), ids_of(new, texts)
    size = max(len(data) for _, data in edit.grown)
    text = Text(with_some_cut(encoded, tokens, new) if is_measured else encoded, new_ids, size, new)
    if not text.counts[new_ids].any():
        raise NothingToFitError(
            message("No new token occurs in the text, so there is nothing to fit. Pass init='mean'.")
        )
    full = max(TOKENS_FOR_EACH_ROW * len(new_ids), MEASURED_FULL_TOKENS if held_out else LEAST_FULL_TOKENS)
    steps = max(min(full, limit or MOST_TOKENS, MOST_TOKENS, MOST_PASSES * int(text.counts.sum())) // BATCH_TOKENS, 1)

    # A model is too large to copy. So it is grown and frozen for the length of the fit, and then put back.
    with Undo() as undo, torch.inference_mode(False), torch.enable_grad():
        edit.grow(undo)
        if plan.replacement:  # An adapter still holds the rows of the tokens that go.
            switch_rows_off(model, undo)
        frozen = FrozenModel(model, new_ids, undo)
        outputs = _first_output_rows(frozen.outputs, plan.rows)
        inputs = outputs if is_tied(model) else frozen.inputs[new_ids].float().to(outputs.device)
        fit = Fit(frozen, task, text, inputs, outputs, lambda ids: ids_of(new, [new.encoder.decode(ids, False)])[0])
        progress = undo.enter_context(closing(Progress("Fitting rows", steps)))

        def train(first: int, last: int, remark: str = "") -> None:
            if not first:
                progress.restart()
            for step in range(first + 1, last + 1):
                fit.step()
                progress.show(step, remark)
                still_working()

        if held_out:
            old = _without(view, plan.rows.start)
            values, steps, measures = _until_good(fit, train, steps, held_out, old, new, stops_when_even=bool(limit))
        else:
            train(0, steps)
            values, measures = fit.rows(), {}
        values = {role: rows.cpu() for role, rows in values.items()}
    if not all(rows.isfinite().all() for rows in values.values()):
        raise VocabExtenderError("Fitting gave rows that are not finite. Load the model in float32 or bfloat16.")
    description = f"The new rows were fitted on {steps * BATCH_TOKENS:,} tokens, with the model frozen."
    if limit and measures:
        description += " init='fitted' goes on until they no longer gain."
    return Rows(new_ids, values, message(description), measures)


def _without(view: TokenizerView, ids: frozenset[int]) -> TokenizerView:
    """The tokenizer as it was before it had any of these ids."""
    for number, entry in enumerate(view.rounds):
        if any(token.id in ids for token in entry.tokens):
            return view.replaced(state_before(view, number))
    return view


def _until_good(
    fit: Fit,
    train: Callable[[int, int, str], None],
    most_steps: int,
    held_out: list[str],
    old: TokenizerView,
    new: TokenizerView,
    *,
    stops_when_even: bool,
) -> tuple[Values, int, dict[str, float]]:
    """The best rows, the steps that they took, and the figures for the `Extension`."""
    measure = partial(bits_per_byte, fit.model, fit.task.marker)
    written = fit.model.sample(fit.task.marker, KNOWN_TEXTS, KNOWN_LENGTH)[:, 1:].tolist()
    known = [text.replace("\ufffd", "") for text in old.encoder.decode_batch(written)]
    before = measure(old, held_out, None)
    best, best_score, best_step, step, remark = fit.rows(), float("inf"), 0, 0, ""
    while step < most_steps:
        last = min(step + max(STEPS_BETWEEN_CHECKS, step // 4), most_steps)
        train(step, last, remark)
        step, score, earlier = last, measure(new, held_out, fit.rows()), best_score
        remark = f"Bits per byte: {score:.3f}, and {before:.3f} before."
        if not score >= best_score:
            best, best_score, best_step = fit.rows(), score, step
        if (stops_when_even and score <= before) or not score < earlier * (1 - LEAST_GAIN):
            break
    figures = {
        "bits_per_byte_before": before,
        "bits_per_byte_after": best_score,
        "known_bits_per_byte_before": measure(old, known, None),
        "known_bits_per_byte_after": measure(new, known, best),
    }
    return best, best_step, {name: round(value, 4) for name, value in figures.items()}


def _first_output_rows(matrix: torch.Tensor, plan: RowPlan) -> torch.Tensor:
    """Calibration sets how likely a token is, so a spelt one can start from the plain mean, spread out a little."""
    tokens = [token for token in plan.tokens if token.id in plan.start]
    rows = matrix[[token.id for token in tokens]].float()
    if spelt := [place for place, token in enumerate(tokens) if token.basis == "spelling"]:
        means = 2 * rows[spelt] - mean_row(matrix[: plan.first_ids[0]])  # They were moved halfway to the mean row.
        rows[spelt] = means.mean(dim=0) + WIDENING * (means - means.mean(dim=0))
    return rows
