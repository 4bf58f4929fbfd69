"""The one way from text to a change that is ready to commit. A dry run takes its first half."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._utils.messages import message, without_advice
from ..auditing.counts import sum_counts
from ..auditing.transcripts import count_too_long, decoder_limit, with_too_long
from ..data.columns import columns_to_audit
from ..data.corpus import Corpus
from ..data.split import Split, splits_of
from ..errors import VocabExtenderError
from ..model.configs import check_id_ranges, config_ids, configs_of, named_ids
from ..model.edit import check_can_grow
from ..model.fitting.start import check_default_can_fit, start_rows
from ..model.fitting.tasks import Task, is_causal
from ..model.outer_modules import prompts_of
from ..model.record import read_model_record
from ..model.row_plan import plan_rows
from ..options import AnyModel, AnyTokenizer, Options, TextData, descriptions_in
from ..planning.context import Context
from ..planning.descriptions import described
from ..planning.end_of_turn import plan_end_of_turn
from ..planning.excluded import check_can_compress
from ..planning.foreign_pieces import check_no_foreign_pieces
from ..planning.given_plan import measured_on, part_not_applied
from ..planning.plan import PlanData
from ..planning.planner import choose
from ..planning.refusals import check_tokenizer, refusals_for, with_refusals
from ..planning.reserved_ids import free_ids, in_reserved_ids
from ..planning.train_text import train_text, what_to_learn_from
from ..planning.whisper_ids import before_special_tokens
from ..tokenizer.family import VocabularyEdit
from ..tokenizer.record import tokens_of
from ..tokenizer.view import TokenizerView
from ..tokenizer.whisper import is_whisper
from .stage import Staged, stage_model, stage_tokenizer, view_and_model
from .untrained_tokens import plan_untrained

FIRST_EXAMPLES = 500


def context_for(dataset: TextData | None, tokenizer: AnyTokenizer, model: Any, options: Options) -> Context:
    view, inner = view_and_model(tokenizer, model)
    text, options = what_to_learn_from(dataset, options)
    corpus = train_text(text, options)
    return Context(view, inner, corpus, options, prompts=prompts_of(model), other_splits=other_splits_of(dataset))


def draft(context: Context, given: PlanData | None = None) -> Staged:
    """The first half: all that can be known without reading a weight. A `given` plan replaces choosing tokens."""
    return _staged(context, _chosen(context, given))


def prepare(
    context: Context, given: PlanData | None = None, check: Callable[[PlanData], None] = lambda _: None
) -> Staged:
    """Both halves. `check` may refuse the plan between them, before any time goes into a fit."""
    chosen = _chosen(context, given)
    staged = _with_old_rows(context, _staged(context, chosen), check)
    # One rank fits for all, since two GPUs need not round alike.
    rows = context.ranks.on_first(partial(start_rows, staged.plan, context))
    if rows and rows.taken_back:
        fewer = measured_on(chosen.without(rows.taken_back, context.view), context)
        fitted, staged = staged.plan.rows, _with_old_rows(context, _staged(context, fewer), check)
        assert fitted and staged.plan.rows
        ids = {token.text: token.id for token in staged.plan.rows.tokens}
        rows = rows.moved({token.id: ids[token.text] for token in fitted.tokens if token.text in ids})
    # Another model, such as a teacher, gets rows for the very same tokens.
    return stage_model(replace(staged, plan=replace(staged.plan, optional=VocabularyEdit())), context.model, rows)


def _chosen(context: Context, given: PlanData | None) -> PlanData:
    view, model, corpus, options = context.view, context.model, context.corpus, context.options
    if given and not given.replacement:
        given = part_not_applied(given, view, options)
    _check_before_scan(context, given)
    if given:
        plan = measured_on(given, context)
    else:
        plan = choose(context)
        if options["reuse_reserved"] and plan.new_tokens:
            plan = in_reserved_ids(plan, _free_ids(context))
        elif is_whisper(view) and plan.new_tokens:
            plan = before_special_tokens(plan, view)
    if corpus and (limit := decoder_limit(view, model)):
        plan = _with_long_transcripts(plan, corpus, view, limit)
    context.ranks.require_same(plan.edit, "The processes chose different tokens. Is the segmenter deterministic?")
    return plan


def _staged(context: Context, plan: PlanData) -> Staged:
    view, model, options = context.view, context.model, context.options
    refusals = refusals_for(plan.after, view, model)
    plan = replace(
        plan,
        before=with_refusals(plan.before, refusals),
        after=with_refusals(plan.after, refusals),
        decisions=tuple(without_advice(sentence, refusals) for sentence in plan.decisions),
    )
    return stage_tokenizer(plan_rows(plan, view, model, options), view, model)


def _with_old_rows(context: Context, staged: Staged, check: Callable[[PlanData], None]) -> Staged:
    """The plan with the old rows that must train, and the token at which the model must stop."""
    check(staged.plan)
    return replace(staged, plan=plan_end_of_turn(plan_untrained(staged.plan, context), context))


def check_fit(view: TokenizerView, model: AnyModel, options: Options) -> None:
    """Refuse a fit that these options call for and the model cannot have."""
    if options["init"] == "fitted":
        Task.of(model, view)
    if options["init"] is None and options["compress"] and not view.rounds and is_causal(model):
        check_default_can_fit(model)


def _check_before_scan(context: Context, given: PlanData | None) -> None:
    view, model, options = context.view, context.model, context.options
    check_tokenizer(view, given.options if given else options, has_model=model is not None)
    if given is None:
        check_can_compress(view, options)
        descriptions = descriptions_in(options)
        check_no_foreign_pieces(view, {name: descriptions[name] for name in options["tokens"]})
        described(view, descriptions)
    if options["compress"] and context.corpus is None and given is None:
        raise VocabExtenderError(message("compress= learns from text, and the dataset is None. Pass one."))
    if model is None:
        if options["init"] == "fitted":
            raise VocabExtenderError(message("init='fitted' fits a model's rows, and there is no model. Pass one."))
        return
    check_fit(view, model, options)
    if (given.options if given else options)["reuse_reserved"]:
        return
    try:
        if context.has_weights:
            check_can_grow(model, view.size + 1, view.wrapper.eos_token_id)
        else:
            check_id_ranges(model, view.size)
    except VocabExtenderError:
        # Such a model is fine while it needs no rows, as when it was extended and saved before it was sharded.
        may_have_rows = read_model_record(model.config)[0] > len(tokens_of(view.rounds))
        if not may_have_rows and (given.new_tokens if given else _surely_adds_tokens(context)):
            raise


def _with_long_transcripts(plan: PlanData, corpus: Corpus, view: TokenizerView, limit: int) -> PlanData:
    before, after = (count_too_long(corpus, version, limit) for version in (view, plan.preview(view)))
    change = f"Transcripts over the decoder's limit of {limit:,} tokens: {before:,} -> {after:,}."
    return replace(
        plan,
        before=with_too_long(plan.before, before, limit),
        after=with_too_long(plan.after, after, limit),
        decisions=(*plan.decisions, change) if before else plan.decisions,
    )


def _free_ids(context: Context) -> list[int]:
    view, model, corpus, options = context.view, context.model, context.corpus, context.options
    configs = [*configs_of(model), getattr(model, "generation_config", None)] if model else []
    held = {*named_ids(model), *config_ids(model, view.size)} if model else set()

    def uses(matching: TokenizerView) -> np.ndarray:
        found = [context.stored_uses() if context.stored_uses else np.zeros(0, np.int64)]
        for text in filter(None, [corpus, *(_all_text(split, options) for split in context.other_splits)]):
            found.append(context.count_ids(text, matching, "Looking for reserved tokens").uses)
        return sum_counts(*found)

    names = [*options["tokens"], *options["special_tokens"]]
    return free_ids(view, [*configs, *context.prompts, *names], held, uses)


def _all_text(data: TextData, options: Options) -> Corpus | None:
    with suppress(VocabExtenderError):  # It may be empty, or hold no text.
        split = Split(data, options["max_rows"])
        return Corpus(split, columns_to_audit(split, None))
    return None


def other_splits_of(dataset: TextData | None) -> list[TextData]:
    return [split for name, split in (splits_of(dataset) or {}).items() if name != "train"]


def _surely_adds_tokens(context: Context) -> bool:
    """Judged by the first examples, so that a model that cannot grow is refused without a long scan."""
    view, corpus = context.view, context.corpus
    if context.options["compress"] and not view.rounds:
        return True
    options = context.options | {"compress": 0, "num_proc": None, "segmenter": None}
    limit = min(options["max_rows"] or FIRST_EXAMPLES, FIRST_EXAMPLES)
    first = corpus and Corpus(Split(corpus.split.dataset, limit), corpus.columns)
    return bool(choose(Context(view, context.model, first, options)).new_tokens)
