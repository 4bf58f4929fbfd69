"""Whether to fit, and what to say of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from ..._utils.messages import message
from ...data.corpus import Corpus
from ...errors import VocabExtenderError
from ...options import AnyModel
from ...planning.context import Context
from ...planning.learning_sample import learning_sample
from ...planning.plan import PlanData
from ...tokenizer.view import TokenizerView
from ..rows import Rows
from .devices import accelerator, half_size, is_on_cpu, place_for
from .run import NothingToFitError, fit_rows
from .tasks import Task, is_causal

MOST_CPU_PARAMETERS = 2e9  # Beyond that, a fit on a CPU takes hours, so the user must ask for it.
MEAN = "Each new token's embedding starts as the mean of some old tokens' embeddings."
CODES = "Numbered codes start as the mean of all embeddings. With descriptions, the model learns them sooner."
OR_MEAN = "Or pass init='mean', which leaves the model much worse until it is trained for long."


def start_rows(plan: PlanData, context: Context, still_working: Callable[[], object]) -> Rows | None:
    """The rows to use in place of the means of their pieces, if any, and how rows start. The model is as it was."""
    model, view, options = context.model, context.view, context.options
    if model is None or plan.rows is None:
        return None
    init, start = options["init"], plan.rows.start
    shorten_text = any(entry.compressed and entry.tokens[-1].id in start for entry in plan.rows.rounds if entry.tokens)
    has_pieces = {bool(token.pieces) for token in plan.rows.tokens if token.id in start}
    rows = Rows([], {}, " ".join(text for kind, text in ((True, MEAN), (False, CODES)) if kind in has_pieces))
    if start and (init == "fitted" or (init is None and shorten_text and is_causal(model))):
        if init is None:
            check_default_can_fit(model)
        try:
            rows = _fitted(model, plan, view, context.corpus, still_working)
        except NothingToFitError:
            if not plan.replacement:  # A checkpoint brings its own rows. Only a reference model needs ours.
                raise
    elif init is None and shorten_text and _can_fit(model, view):
        rows = Rows([], {}, message(f"{MEAN} init='fitted' would fit them to your text, which takes longer."))
    if plan.rows.num_kept:
        kept = f"The model already had rows for {plan.rows.num_kept:,} new tokens. They may be trained, and were kept."
        rows = replace(
            rows, description=message("{start} {kept}", start=rows.description, kept=kept) if rows.description else kept
        )
    return rows


def start_teachers_rows(plan: PlanData, context: Context, still_working: Callable[[], object]) -> Rows | None:
    """The same. A teacher does not train, so means will do for tokens that the text does not hold."""
    try:
        return start_rows(plan, context, still_working)
    except NothingToFitError:
        return None
    except VocabExtenderError as error:
        raise VocabExtenderError(f"The teacher needs rows for the student's new tokens. {error}") from error


def check_default_can_fit(model: AnyModel) -> None:
    parameters = model.num_parameters()
    if parameters <= MOST_CPU_PARAMETERS or not is_on_cpu(model) or place_for(model):
        return
    cause = f"The GPU has {found[1] / 1e9:.1f} GB free" if (found := accelerator()) else "There is no GPU"
    text = (
        f"The rows for compress= must be fitted, which for {parameters / 1e9:.1f} billion parameters takes hours on a "
        f"CPU. {cause}. {{fits}} Pass init='fitted' to wait for the CPU. {OR_MEAN}"
    )
    raise VocabExtenderError(message(text, fits=_what_fits(model)))


def _can_fit(model: AnyModel, view: TokenizerView) -> bool:
    try:
        return bool(Task.of(model, view))
    except VocabExtenderError:
        return False


def _fitted(
    model: AnyModel, plan: PlanData, view: TokenizerView, corpus: Corpus | None, still_working: Callable[[], object]
) -> Rows:
    texts = learning_sample(corpus, plan.before).texts
    if not texts:
        raise VocabExtenderError(message(f"There is no text to fit the rows to. Pass the dataset. {OR_MEAN}"))
    try:
        return fit_rows(model, plan, view, texts, still_working)
    except VocabExtenderError:
        raise
    except Exception as error:  # A model can fail in any way on inputs that it was not made for.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "MPS backend out of memory" in str(error):
            problem = f"Fitting the rows ran out of memory. {_what_fits(model)}"
        else:
            problem = f"The rows cannot be fitted, since running the model on text raised {error!r:.200}."
        raise VocabExtenderError(message("{problem} " + OR_MEAN, problem=problem)) from error


def _what_fits(model: AnyModel) -> str:
    size = half_size(model) / 1e9
    return (
        f"Beside 2 GB for the steps, the weights need {size:.1f} GB in bfloat16, or about {size / 3:.1f} GB in 4 bits. "
        "Load the model in that way, or over several GPUs with device_map='auto'."
    )
