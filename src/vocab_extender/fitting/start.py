"""Whether to fit, for how long, and what to say of it."""

from collections.abc import Callable, Sequence

import torch

from ..embeddings.edit import ModelEdit
from ..embeddings.layers import input_layer, is_tied, plain_layers
from ..embeddings.rows import Rows
from ..errors import VocabExtenderError
from ..tokenizer.view import TokenizerView
from ..undo import Undo
from .fit import Fit
from .frozen_model import FrozenModel
from .tasks import Task
from .text import Text

MOST_CHARACTERS = 3_000_000
WIDENING = 1.6
FULL_TOKENS_EACH, MOST_TOKENS, MOST_PASSES = 75, 2_000_000, 4
QUICK_WORK = {"cpu": 2.2e12, "other": 1e15}
"""Tokens times parameters that the default spends."""
LEAST_TOKENS = 5000
MEAN = "The new rows are the means of their pieces."


def fitted_rows(
    edit: ModelEdit, view: TokenizerView, texts: Callable[[], Sequence[str]] | None, init: str | None
) -> tuple[Rows | None, str]:
    """Rows to use in place of the edit's own, and a sentence on how the rows start. `view` has the new tokens."""
    compressed = any(entry.compressed and entry.tokens[-1].id in edit.new_ids for entry in edit.rounds if entry.tokens)
    if init == "mean" or (init is None and not compressed):
        return None, MEAN
    try:
        return _fit(edit, view, texts, quick=init is None)
    except VocabExtenderError as error:
        if init is None:
            return None, f"{MEAN} They were not fitted: {str(error).split('. ')[0]}."
        raise


def _fit(
    edit: ModelEdit, view: TokenizerView, texts: Callable[[], Sequence[str]] | None, *, quick: bool
) -> tuple[Rows | None, str]:
    task, model = Task.of(edit.model, view), edit.model
    if texts is None or not (sample := texts()):
        raise VocabExtenderError("There is no text to fit the rows to. Pass a dataset, or init='mean'.")
    matrix = plain_layers(input_layer(model))[0].weight
    work = max(sum(parameter.numel() for parameter in model.parameters()), 100_000_000)
    affordable = int(QUICK_WORK.get(matrix.device.type, QUICK_WORK["other"]) / work)
    if quick and (task.kind != "causal" or affordable < LEAST_TOKENS):
        return None, f"{MEAN} init='fitted' would fit them to your text, which takes longer."
    sample = sample[:: sum(map(len, sample)) // MOST_CHARACTERS + 1]
    size = max(len(data) for _, data in edit.grown)
    text = Text((e.ids for e in view.encode(view.encoder, sample, ids_only=True)), edit.new_ids, size)
    full = min(max(FULL_TOKENS_EACH * len(edit.new_ids), 25_000), MOST_TOKENS, MOST_PASSES * int(text.counts.sum()))
    if quick and text.counts.sum() < LEAST_TOKENS:
        return None, f"{MEAN} There is too little text to fit them to."
    if not text.counts[edit.new_ids].any():
        raise VocabExtenderError("No new token occurs in the text, so there is nothing to fit. Pass init='mean'.")
    tokens = min(full, affordable) if quick else full
    try:
        rows = _on_trial(edit, view, task, text, tokens)
    except Exception as error:  # A model can fail in any way on inputs that it was not made for.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise VocabExtenderError("Fitting the rows ran out of memory. Free some, or pass init='mean'.") from error
        raise VocabExtenderError(
            f"The model cannot run on text alone. Pass init='mean'. It raised {error!r:.200}"
        ) from error
    if not all(values.isfinite().all() for values in rows.values.values()):
        raise VocabExtenderError(
            "Fitting gave rows that are not finite. Load the model in float32, or pass init='mean'."
        )
    more = f" init='fitted' would go on to {full:,}, and so predict your text better." if tokens < full else ""
    return rows, f"The new rows were fitted on {tokens:,} tokens, with the model frozen.{more}"


def _on_trial(edit: ModelEdit, view: TokenizerView, task: Task, text: Text, tokens: int) -> Rows:
    def retokenize(ids: list[int]) -> list[int]:
        return next(view.encode(view.encoder, [view.encoder.decode(ids, False)], ids_only=True)).ids

    gpus = list(range(torch.cuda.device_count())) if edit.grown[0][1].is_cuda else []
    with Undo() as undo, torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        for generator in torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus):
            generator.manual_seed(0)
        edit.grow(undo)
        model = FrozenModel(edit.model, edit.new_ids, undo)
        outputs = _start(model.outputs, edit)
        inputs = outputs if is_tied(edit.model) else model.inputs[edit.new_ids].float()
        return Fit(model, task, text, inputs, outputs).run(tokens, retokenize)


def _start(matrix: torch.Tensor, edit: ModelEdit) -> torch.Tensor:
    """Calibration sets how likely a token is, so a spelt one can start from the plain mean, spread out a little."""
    rows, tokens = matrix[edit.new_ids].float(), {token.id: token for token in edit.tokens}
    if spelt := [place for place, index in enumerate(edit.new_ids) if tokens[index].basis == "spelling"]:
        centre = matrix[: edit.new_ids[0]].mean(dim=0, dtype=torch.float32)
        means = 2 * rows[spelt] - centre  # They were moved halfway to it.
        rows[spelt] = means.mean(dim=0) + WIDENING * (means - means.mean(dim=0))
    return rows
