"""Whether to fit, for how long, and what to say of it."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..corpus.corpus import Corpus
from ..embeddings.edit import ModelEdit
from ..embeddings.layers import input_layer, is_tied, plain_layers
from ..embeddings.rows import Rows
from ..embeddings.starting_rows import mean_row
from ..options import AnyModel, Options
from ..plan import PlanData, RowPlan
from ..planning.learning_sample import learning_sample
from ..tokenizer.view import TokenizerView
from ..undo import Undo
from .fit import Fit
from .frozen_model import FrozenModel
from .tasks import CannotFit, Task
from .text import Text

MOST_CHARACTERS = 3_000_000  # Encoding and sorting more would take longer than a short fit.
TOKENS_FOR_EACH_ROW = 75  # The length of a full fit, between the next two bounds.
LEAST_FULL_TOKENS, MOST_TOKENS = 25_000, 2_000_000
MOST_PASSES = 4  # Over a small corpus, which the rows would otherwise learn by heart.
# The default's tokens times parameters. It is work and not time, so that every run gives the same rows.
QUICK_WORK_ON_CPU, QUICK_WORK_ELSEWHERE = 2.2e12, 1e15
LEAST_PARAMETERS = 100_000_000  # In a smaller model, a step's time is mostly overhead.
LEAST_QUICK_TOKENS = 5000  # About twenty steps. The default does not fit at all on fewer.
WIDENING = 1.6  # Means of pieces lie closer together than old rows do, so they start this much further apart.
MEAN = "The new rows are the means of their pieces."


def start_rows(
    model: AnyModel | None, plan: PlanData, view: TokenizerView, corpus: Corpus | None, options: Options
) -> Rows | None:
    """The rows to use in place of the means of their pieces, if any, and how rows start. The model is as it was."""
    if model is None or plan.rows is None:
        return None
    init, start = options["init"], plan.rows.start
    shorten_text = any(entry.compressed and entry.tokens[-1].id in start for entry in plan.rows.rounds if entry.tokens)
    rows = Rows([], {}, MEAN if start else "")
    # A checkpoint brings its own values.
    if start and not plan.replacement and (init == "fitted" or (init is None and shorten_text)):
        try:
            texts = learning_sample(corpus, plan.before).texts
            rows = _fitted(model, plan.rows, plan.preview(view), texts, quick=init is None)
        except CannotFit as error:
            if init == "fitted":
                raise
            rows = Rows([], {}, f"{MEAN} They were not fitted: {error.cause}.")
    if plan.rows.num_kept:
        kept = f"The model already had rows for {plan.rows.num_kept:,} new tokens. They may be trained, and were kept."
        rows = replace(rows, description=f"{rows.description} {kept}".lstrip())
    return rows


def _fitted(model: AnyModel, plan: RowPlan, view: TokenizerView, texts: list[str], *, quick: bool) -> Rows:
    """`view` has the new tokens."""
    task, new_ids = Task.of(model, view), sorted(plan.start)
    if not texts:
        raise CannotFit("There is no text to fit the rows to", "Pass a dataset, or init='mean'.")
    on_cpu = plain_layers(input_layer(model))[0].weight.device.type == "cpu"
    parameters = max(sum(parameter.numel() for parameter in model.parameters()), LEAST_PARAMETERS)
    affordable = int((QUICK_WORK_ON_CPU if on_cpu else QUICK_WORK_ELSEWHERE) / parameters)
    if quick and (task.kind != "causal" or affordable < LEAST_QUICK_TOKENS):
        return Rows([], {}, f"{MEAN} init='fitted' would fit them to your text, which takes longer.")
    texts = texts[:: sum(map(len, texts)) // MOST_CHARACTERS + 1]
    edit = ModelEdit(model, plan, trains=False)
    size = max(len(data) for _, data in edit.grown)
    text = Text((encoding.ids for encoding in view.encode(view.encoder, texts, ids_only=True)), new_ids, size)
    if quick and text.counts.sum() < LEAST_QUICK_TOKENS:
        return Rows([], {}, f"{MEAN} There is too little text to fit them to.")
    if not text.counts[new_ids].any():
        raise CannotFit("No new token occurs in the text, so there is nothing to fit", "Pass init='mean'.")
    full = max(TOKENS_FOR_EACH_ROW * len(new_ids), LEAST_FULL_TOKENS)
    full = min(full, MOST_TOKENS, MOST_PASSES * int(text.counts.sum()))
    tokens = min(full, affordable) if quick else full
    try:
        values = _fit_in_borrowed_model(edit, view, task, text, tokens)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise CannotFit("Fitting the rows ran out of memory", "Free some, or pass init='mean'.") from error
    except Exception as error:  # A model can fail in any way on inputs that it was not made for.
        raise CannotFit(
            f"The model cannot run on text alone, and raised {error!r:.200}", "Pass init='mean'."
        ) from error
    if not all(matrix.isfinite().all() for matrix in values.values()):
        raise CannotFit("Fitting gave rows that are not finite", "Load the model in float32, or pass init='mean'.")
    more = f" init='fitted' would go on to {full:,}, and so predict your text better." if tokens < full else ""
    return Rows(new_ids, values, f"The new rows were fitted on {tokens:,} tokens, with the model frozen.{more}")


def _fit_in_borrowed_model(
    edit: ModelEdit, view: TokenizerView, task: Task, text: Text, tokens: int
) -> dict[str, torch.Tensor]:
    """A model is too large to copy. So it is grown and frozen for the length of the fit, and then put back."""

    def retokenize(ids: list[int]) -> list[int]:
        return next(view.encode(view.encoder, [view.encoder.decode(ids, False)], ids_only=True)).ids

    new_ids = sorted(edit.plan.start)
    gpus = list(range(torch.cuda.device_count())) if edit.grown[0][1].is_cuda else []
    with Undo() as undo, torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        for generator in torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus):
            generator.manual_seed(0)
        edit.grow(undo)
        model = FrozenModel(edit.model, new_ids, undo)
        outputs = _first_output_rows(model.outputs, edit.plan)
        inputs = outputs if is_tied(edit.model) else model.inputs[new_ids].float()
        return Fit(model, task, text, inputs, outputs).run(tokens, retokenize)


def _first_output_rows(matrix: torch.Tensor, plan: RowPlan) -> torch.Tensor:
    """Calibration sets how likely a token is, so a spelt one can start from the plain mean, spread out a little."""
    tokens = [token for token in plan.tokens if token.id in plan.start]
    rows = matrix[[token.id for token in tokens]].float()
    if spelt := [place for place, token in enumerate(tokens) if token.basis == "spelling"]:
        centre = mean_row(matrix[: tokens[0].id])
        means = 2 * rows[spelt] - centre  # They were moved halfway to it.
        rows[spelt] = means.mean(dim=0) + WIDENING * (means - means.mean(dim=0))
    return rows
