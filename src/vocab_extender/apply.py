"""From a plan to the user's objects. `stage` prepares the change on the side, and `Staged.commit` assigns it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .auditing.scan import scan
from .corpus.corpus import Corpus
from .corpus.split import Split
from .embeddings.edit import ModelEdit, check_can_grow
from .embeddings.layers import text_model
from .embeddings.matching import check_match, plan_rows
from .embeddings.rows import Rows
from .embeddings.static import StaticModel
from .errors import VocabExtenderError
from .fitting.start import most_default_tokens, start_rows
from .fitting.tasks import Task, is_causal
from .options import AnyModel, AnyTokenizer, Options
from .plan import PlanData
from .planning.planner import choose
from .ranks import ONE_PROCESS, Ranks
from .record import read_model_record, tokens_of
from .report.results import Extension
from .tokenizer.edit import TokenizerEdit, tokenizer_edit
from .tokenizer.python_tokenizers import check_extendable
from .tokenizer.reloading import loaded_wrongly
from .tokenizer.view import TokenizerView
from .undo import Undo
from .untrained import plan_untrained

FIRST_EXAMPLES = 500


@dataclass(frozen=True)
class Staged:
    """A plan that is ready to be committed, and the `extension` that it will then be."""

    plan: PlanData
    extension: Extension
    tokenizer: TokenizerEdit
    model: ModelEdit | None
    rows: Rows | None

    @property
    def has_mean_rows(self) -> bool:
        return bool(self.plan.rows and self.plan.rows.start and self.rows and not self.rows.values)

    def commit(self, undo: Undo) -> None:
        self.tokenizer.commit(undo)
        if self.model is not None:
            self.model.commit(undo)


def stage(plan: PlanData, view: TokenizerView, model: AnyModel | None, rows: Rows | None) -> Staged:
    config = None if model is None else model.config
    renumbering = (plan.replacement.trim, plan.replacement.old_ids) if plan.replacement else ()
    tokenizer = tokenizer_edit(view, plan.preview(view), plan.rounds_after(view), plan.excluded, config, *renumbering)
    tokenizer = replace(tokenizer, exact_decoding=plan.exact_decoding)
    model_edit = None if model is None or plan.rows is None else ModelEdit(model, plan.rows, rows)
    extension = Extension(
        plan.new_tokens,
        plan.skipped,
        replace(plan.before, subject=plan.subject),
        replace(plan.after, subject=plan.subject),
        tokenizer.new.fingerprint,
        num_new_parameters=model_edit.num_new_parameters if model_edit else 0,
        start=rows.description if rows else "",
        compression_curve=plan.compression_curve,
        num_held_back=plan.num_held_back,
        decisions=plan.decisions,
        restarted=plan.restarted,
        subject=plan.subject,
    )
    figures: Any = rows.figures if rows else {}
    return Staged(plan, replace(extension, **figures), tokenizer, model_edit, rows)


def stage_with_rows(
    plan: PlanData,
    view: TokenizerView,
    model: AnyModel | None,
    corpus: Corpus | None,
    options: Options,
    ranks: Ranks = ONE_PROCESS,
    stored_uses: Callable[[], np.ndarray] | None = None,
) -> Staged:
    """The steps between choosing the tokens and the commit, as `extend` spells them out."""
    plan = plan_rows(plan, view, model, options)
    plan = plan_untrained(plan, view, model, corpus, options, ranks, stored_uses)
    # One rank fits for all, since two GPUs need not round alike.
    return stage(plan, view, model, ranks.on_first(partial(start_rows, model, plan, view, corpus, options)))


def view_and_model(tokenizer: AnyTokenizer, model: Any) -> tuple[TokenizerView, AnyModel | None]:
    """The tokenizer's view and the model that reads its ids. Two that do not belong together are refused."""
    model = text_model(model)
    if isinstance(model, StaticModel) and tokenizer is model.module.tokenizer:
        tokenizer = model.wrapped_tokenizer()
    view = TokenizerView(tokenizer)
    if model is not None and view.wrapper is not None:
        check_match(model, view, view.rounds, view.size, final=False)
    return view, model


def check_can_extend(
    view: TokenizerView, model: AnyModel | None, corpus: Corpus | None, options: Options, given: PlanData | None = None
) -> None:
    """Refuse what can be refused before the scan."""
    if problem := loaded_wrongly(view):
        raise VocabExtenderError(problem)
    if view.is_mirror:
        check_extendable(view.wrapper, given.options if given else options)
    if view.wrapper is None and (model is not None or (given.options if given else options)["compress"]):
        raise VocabExtenderError(
            f"A bare {type(view.tokenizer).__name__} has nowhere to keep the record that "
            f"{'compress=' if model is None else 'a model'} needs. Wrap it for transformers first:\n"
            "    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.to_str()))\n"
            "Python components cannot be copied: set stock ones in their place for that line, and then put yours "
            "on tokenizer.backend_tokenizer."
        )
    if options["compress"] and corpus is None and given is None:
        raise VocabExtenderError("compress= learns from text, and the dataset is None. Pass one.")
    if model is None:
        if options["init"] == "fitted":
            raise VocabExtenderError("init='fitted' fits a model's rows, and there is no model. Pass one.")
        return
    if options["init"] == "fitted":
        Task.of(model, view)
    if options["init"] is None and options["compress"] and not view.rounds and is_causal(model):
        most_default_tokens(model)
    try:
        check_can_grow(model, view.size + 1, view.wrapper.eos_token_id)
    except VocabExtenderError:
        # Such a model is fine while it needs no rows, as when it was extended and saved before it was sharded.
        may_have_rows = read_model_record(model.config)[0] > len(tokens_of(view.rounds))
        if not may_have_rows and (given.new_tokens if given else _surely_adds_tokens(view, model, corpus, options)):
            raise


def _surely_adds_tokens(view: TokenizerView, model: AnyModel, corpus: Corpus | None, options: Options) -> bool:
    """Judged by the first examples, so that a model that cannot grow is refused without a long scan."""
    if options["compress"] and not view.rounds:
        return True
    options = options | {"compress": 0, "num_proc": None, "segmenter": None}
    limit = min(options["max_rows"] or FIRST_EXAMPLES, FIRST_EXAMPLES)
    first = corpus and Corpus(Split(corpus.split.dataset, limit), corpus.columns)
    return bool(choose(scan(first, view, options), first, view, options, model).new_tokens)
