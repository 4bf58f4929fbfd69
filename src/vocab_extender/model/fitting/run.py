"""One fit from beginning to end: the model is borrowed, fitted until it no longer gains, measured, and put back."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import torch

from ..._utils.messages import message
from ..._utils.peft_internals import switch_rows_off
from ..._utils.progress import Progress
from ..._utils.undo import Undo
from ...errors import VocabExtenderError
from ...options import AnyModel
from ...planning.plan import PlanData, RowPlan
from ...tokenizer.edit import state_before
from ...tokenizer.record import SPELLED_BASES
from ...tokenizer.view import TokenizerView
from ..edit import ModelEdit
from ..layers import is_tied
from ..rows import Rows
from ..starting_rows import mean_row
from .fit import BATCH_TOKENS, Fit
from .frozen_model import FrozenModel, TrialRows
from .measure import bits_of, encode_ids, hold_out, per_byte
from .take_back import Trial, processes_cannot_agree, tokens_to_take_back
from .tasks import Task
from .text import Text, with_some_cut

MOST_CHARACTERS = 3_000_000  # Encoding and sorting more would take longer than a short fit.
TOKENS_FOR_EACH_ROW = 75  # The length of a fit, between the next bounds.
LEAST_TOKENS, MOST_TOKENS = 25_000, 2_000_000
LEAST_MEASURED_TOKENS = 150_000  # A fit that is measured stops when it no longer gains, so it may be given longer.
MOST_PASSES = 4  # Over a small corpus, which the rows would otherwise learn by heart.
STEPS_BETWEEN_CHECKS = 40  # Or half of the steps so far, if that is more.
LEAST_GAIN = 0.002  # From one check to the next.
KNOWN_TEXTS, KNOWN_LENGTH = 32, 24
NONE_TAKEN_BACK = (
    "No token was taken back, since the processes could not agree on which. Create the Accelerator or the "
    "TrainingArguments before you extend."
)


class NothingToFitError(VocabExtenderError):
    """The text holds none of the new tokens."""


def fit_rows(
    model: AnyModel, plan: PlanData, view: TokenizerView, texts: list[str], still_working: Callable[[], object]
) -> Rows:
    """The fitted rows of the plan's tokens. For a causal model, also what was measured and which tokens do not pay."""
    assert plan.rows is not None
    task, new, new_ids = Task.of(model, view), plan.preview(view), sorted(plan.rows.start)
    tokens = [token for token in plan.rows.tokens if token.id in plan.rows.start]
    texts, held_out = texts[:: sum(map(len, texts)) // MOST_CHARACTERS + 1], None
    if task.kind == "causal":
        texts, held_out = hold_out(texts, new)
    edit, encoded = ModelEdit(model, plan.rows, trains=False), encode_ids(new, texts)
    size = max(len(data) for _, data in edit.grown)
    text = Text(with_some_cut(encoded, tokens, new) if task.kind == "causal" else encoded, new_ids, size, new)
    if not text.counts[new_ids].any():
        raise NothingToFitError(
            message("No new token occurs in the text, so there is nothing to fit. Pass init='mean'.")
        )
    wanted = max(TOKENS_FOR_EACH_ROW * len(new_ids), LEAST_MEASURED_TOKENS if held_out else LEAST_TOKENS)
    steps = max(min(wanted, MOST_TOKENS, MOST_PASSES * int(text.counts.sum())) // BATCH_TOKENS, 1)

    # A model is too large to copy. So it is grown and frozen for the length of the fit, and then put back.
    with Undo() as undo, torch.inference_mode(False), torch.enable_grad():
        edit.grow(undo)
        if plan.replacement:  # An adapter still holds the rows of the tokens that go.
            switch_rows_off(model, undo)
        frozen = FrozenModel(model, new_ids, undo)
        outputs = _first_output_rows(frozen.outputs, plan.rows)
        inputs = outputs if is_tied(model) else frozen.inputs[new_ids].float().to(outputs.device)
        fit = Fit(frozen, task, text, inputs, outputs, lambda ids: encode_ids(new, [new.encoder.decode(ids, False)])[0])
        checked = held_out.validation[::2] if held_out else []
        rows, steps = _fit_while_it_gains(fit, steps, checked, new, still_working)
        if not (rows.inputs.isfinite().all() and rows.outputs.isfinite().all()):
            raise VocabExtenderError("Fitting gave rows that are not finite. Load the model in float32 or bfloat16.")
        description = f"The new rows were fitted on {steps * BATCH_TOKENS:,} tokens, with the model frozen."
        result = Rows(new_ids, {"input": rows.inputs.cpu(), "output": rows.outputs.cpu()}, description)
        if held_out is None:
            return replace(result, figures={"unmeasured": task.kind == "causal"})
        trial = Trial(frozen, task.marker, rows, plan, view, still_working)
        gone = tokens_to_take_back(trial, held_out, text.counts)
        # Against the old tokenizer, a passage with lost text is no fair test, since that one leaves the text unsaid.
        repairs = {token.id for token in tokens if token.basis not in SPELLED_BASES}
        pairs = zip(held_out.test, encode_ids(new, held_out.test), strict=True)
        fair = [passage for passage, ids in pairs if repairs.isdisjoint(ids)] or held_out.test
        figures = _figures(trial, _without(view, plan.rows.start), fair, gone)
    if plan.optional and processes_cannot_agree():
        description += f" {NONE_TAKEN_BACK}"
    return replace(result, description=description, figures=figures, taken_back=gone)


def _fit_while_it_gains(
    fit: Fit, most_steps: int, passages: list[str], view: TokenizerView, still_working: Callable[[], object]
) -> tuple[TrialRows, int]:
    """The best rows, and the steps that they took. Without `passages` to measure on, it takes all the steps."""
    best, best_bits, best_step = fit.rows(), float("inf"), 0
    encoded, next_check, remark = encode_ids(view, passages), STEPS_BETWEEN_CHECKS, ""
    with closing(Progress("Fitting rows", most_steps)) as progress:
        for step in range(1, most_steps + 1):
            fit.step()
            progress.show(step, remark)
            still_working()
            if not passages or step < min(next_check, most_steps):
                continue
            bits = sum(each.sum() for each in bits_of(fit.model, fit.task.marker, encoded, fit.rows()))
            has_gained = bits < best_bits * (1 - LEAST_GAIN)
            if not bits >= best_bits:  # Rows that are not finite are kept, so that they are refused.
                best, best_bits, best_step = fit.rows(), bits, step
            if not has_gained:
                break
            next_check = step + max(STEPS_BETWEEN_CHECKS, step // 2)
            remark = f"Bits per byte: {per_byte(bits, passages):.3f}."
    return (best, best_step) if passages else (fit.rows(), most_steps)


def _figures(trial: Trial, old: TokenizerView, test: list[str], gone: tuple[str, ...]) -> dict[str, float]:
    """For the `Extension`: the bits per byte of the user's text and of the model's own, before and after."""
    new_ids = trial.model.new_ids.tolist()
    before, after = trial.bits_of_ids(encode_ids(old, test), new_ids), trial.bits(test, gone)
    figures = {
        "bits_per_byte_before": per_byte(sum(each.sum() for each in before), test),
        "bits_per_byte_after": per_byte(sum(each.sum() for each in after), test),
    }
    # A text's first token pays for the choice of language, which the fit is right to change. So it is not counted.
    written = trial.model.sample(trial.first, KNOWN_TEXTS, KNOWN_LENGTH)[:, 1:].tolist()
    texts = [text.replace("\ufffd", "") for text in old.encoder.decode_batch(written)]
    pairs = zip(texts, encode_ids(old, texts), trial.encoded(texts, gone), strict=True)
    known = [text for text, was, now in pairs if was[:1] == now[:1]]
    encoded = encode_ids(old, known)
    counted = old.encoder.decode_batch([ids[1:] for ids in encoded])
    before, after = trial.bits_of_ids(encoded, new_ids), trial.bits(known, gone)
    return figures | {
        "known_bits_per_byte_before": per_byte(sum(each[1:].sum() for each in before), counted),
        "known_bits_per_byte_after": per_byte(sum(each[1:].sum() for each in after), counted),
    }


def _without(view: TokenizerView, ids: frozenset[int]) -> TokenizerView:
    """The tokenizer as it was before it had any of these ids."""
    for number, entry in enumerate(view.rounds):
        if any(token.id in ids for token in entry.tokens):
            return view.preview_json(state_before(view, number))
    return view


def _first_output_rows(matrix: torch.Tensor, plan: RowPlan) -> torch.Tensor:
    """Calibration sets how likely a token is, so a spelt one can start from the plain mean of its pieces."""
    tokens = sorted((token for token in plan.tokens if token.id in plan.start), key=lambda token: token.id)
    rows = matrix[[token.id for token in tokens]].float()
    if spelt := [place for place, token in enumerate(tokens) if token.basis == "spelling"]:
        rows[spelt] = 2 * rows[spelt] - mean_row(matrix[: plan.first_ids[0]])  # They were moved halfway to that.
    return rows
