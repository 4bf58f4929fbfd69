"""The steps of the `extend` and `trim` commands. Each frees its model and data on return, so their files close."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .._utils.undo import all_or_nothing
from ..export.checkpoint import Checkpoint
from ..extending.prepare import context_for, draft, prepare
from ..extending.stage import Staged, view_and_model
from ..model.outer_modules import syncing_outer_modules
from ..options import AnyModel, Options, resolve_options
from ..planning.context import Context
from ..planning.plan import PlanData
from ..report.private import save_beside_weights
from ..results import Extension, Trimming
from ..tokenizer.saved_files import save_tokenizer
from ..tokenizer.view import TokenizerView
from ..trimming.choice import TrimRequest
from ..trimming.trim_in_place import trim_in_place
from .models import (
    MODEL_COMPANIONS,
    avoid_fit_on_missing_weights,
    copy_companions,
    copy_missing,
    load_model,
    load_tokenizer,
    lora_advice,
    weightless_model,
)
from .module_files import ModuleFiles
from .output import writing
from .readers.dataset import heading_of, load_data
from .readers.flags import Reading


class Sources(NamedTuple):
    """What the command names. `plan` takes the place of choosing tokens."""

    data: list[str] | None
    tokenizer: str
    model: str | None
    plan: PlanData | None


class Outcome(NamedTuple):
    plan: PlanData
    extension: Extension
    advice: str = ""


def preview(sources: Sources, reading: Reading, options: Options) -> Outcome:
    """What would be added. This loads the model's config, and no weights."""
    model = weightless_model(ModuleFiles(sources.model).source()) if sources.model else None
    context = _context(sources, reading, model, options)
    staged = _with_heading(draft(replace(context, has_weights=False), sources.plan), sources)
    return Outcome(staged.plan, staged.extension)


def write_extended(sources: Sources, reading: Reading, options: Options, folder: Path, output: Path) -> Outcome:
    """Fill `folder`, which will become `output`."""
    files = ModuleFiles(sources.model) if sources.model else None
    checkpoint = load_model(files.source()) if files else None
    whole = files.around(checkpoint.model) if files and checkpoint else None
    if checkpoint:
        options = avoid_fit_on_missing_weights(options, checkpoint)
    context = _context(sources, reading, checkpoint.model if checkpoint else None, options)
    staged = _with_heading(prepare(context, sources.plan), sources)
    plan, view = staged.plan, context.view
    with all_or_nothing() as undo, syncing_outer_modules(whole, context.model, view, plan.rows, undo):
        staged.commit(undo)
    with writing(str(output)):
        _save(sources, view, checkpoint, whole, folder)
        save_beside_weights(plan.shareable(staged.extension), folder)
    must_train = plan.new_tokens or staged.extension.before.untrained_tokens
    return Outcome(plan, staged.extension, lora_advice(checkpoint) if checkpoint and must_train else "")


def write_trimmed(sources: Sources, reading: Reading, choices: dict[str, Any], folder: Path, output: Path) -> Trimming:
    files = ModuleFiles(str(sources.model))
    checkpoint = load_model(files.source())
    view, _ = view_and_model(load_tokenizer(_tokenizer_source(sources)), checkpoint.model)
    whole = files.around(checkpoint.model)
    dataset = load_data(sources.data or [], reading)
    context = Context(view, checkpoint.model, None, resolve_options(choices), prompts=files.prompts())
    request = TrimRequest(choices["size"], [*choices["keep"], *files.skipped_words()])
    with all_or_nothing() as undo:
        trimming = trim_in_place(dataset, context, whole, request, undo)
    trimming = replace(trimming, subject=heading_of(sources.tokenizer, sources.data))
    if trimming.num_tokens_after < trimming.num_tokens_before:
        checkpoint.renumber(trimming.old_ids)
    with writing(str(output)):
        _save(sources, view, checkpoint, whole, folder)
        for suffix in "json", "html":
            trimming.save(folder / f"vocab_report.{suffix}")
    return trimming


def _save(sources: Sources, view: TokenizerView, checkpoint: Checkpoint | None, whole: Any, folder: Path) -> None:
    files = ModuleFiles(sources.model) if sources.model else None
    inner = folder / files.inner if files else folder
    save_tokenizer(view.wrapper, inner)
    copy_companions(_tokenizer_source(sources), inner, of_model=False)
    if files and checkpoint:
        checkpoint.save(inner)
        copy_companions(files.source(), inner, of_model=False)
        copy_missing(files.source(), MODEL_COMPANIONS, inner)
        files.save(whole, folder)


def _tokenizer_source(sources: Sources) -> str:
    return ModuleFiles(sources.tokenizer).source() if sources.tokenizer == sources.model else sources.tokenizer


def _context(sources: Sources, reading: Reading, model: AnyModel | None, options: Options) -> Context:
    tokenizer = load_tokenizer(_tokenizer_source(sources))
    tokenizers = [] if options["compress"] else [tokenizer]  # Compression learns from text that is not lost, too.
    dataset = load_data(sources.data, reading, tokenizers) if sources.data else None
    context = context_for(dataset, tokenizer, model, options)
    return replace(context, prompts=ModuleFiles(sources.model).prompts()) if sources.model else context


def _with_heading(staged: Staged, sources: Sources) -> Staged:
    return replace(staged, plan=replace(staged.plan, subject=heading_of(sources.tokenizer, sources.data)))
