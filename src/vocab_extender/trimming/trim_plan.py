"""A trim as a plan: a whole new vocabulary, and the old id that each of its ids continues."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .._utils.messages import message
from ..auditing.counts import Counts, sum_counts
from ..auditing.framing import id_counts
from ..data.corpus import Corpus
from ..errors import VocabExtenderError, warn
from ..model.adapter import has_adapter
from ..model.configs import check_id_ranges, config_ids, vocabulary_size
from ..model.row_plan import check_match, ids_without_record
from ..model.tensors import layout_for
from ..options import AnyModel, Options
from ..planning.plan import PlanData, Replacement
from ..planning.planner import empty_plan
from ..report.summary import TRIMMABLE
from ..results import Finding, Report
from ..tokenizer.record import Trim, moved_round
from ..tokenizer.renumbering import renumbered_json
from ..tokenizer.view import TokenizerView
from .choice import LEAST_HELD_OUT_TOKENS, Choice, TrimRequest, choose_kept
from .prompts import prompt_texts

SAMPLED_EXAMPLES = 10_000
CHECKED_TEXTS = 300
WORTH_TRIMMING = 0.25  # Of a model's parameters.
Scans = Sequence[tuple[Corpus, Counts]]
"""A scan of each split, made with `count_ids=True`."""


def check_can_trim(view: TokenizerView, model: AnyModel) -> None:
    if view.wrapper is None or view.has_python:
        raise VocabExtenderError(
            "Trimming needs a transformers tokenizer that is backed by `tokenizers` and has no Python components. "
            "Load one that has a tokenizer.json."
        )
    if has_adapter(model):
        raise VocabExtenderError(
            "A model with an adapter cannot be trimmed. Merge it first, with merge_and_unload() or "
            "`vocab-extender export --format merged`."
        )
    if ids_without_record(model, view.rounds):
        raise VocabExtenderError(
            "The tokenizer has new tokens that the model has no record of. Call extend(None, tokenizer, model) first."
        )
    check_match(model, view, view.rounds, view.size, final=True)
    check_id_ranges(model, 1 << 62)
    layout_for(model, 0)


def choice_for(
    view: TokenizerView, model: AnyModel, scans: Scans, request: TrimRequest, prompts: Sequence[str] = ()
) -> Choice:
    """Choose the ids that stay. Those that the model's configs and prompts need are added to the `request`."""
    uses = sum_counts(*(id_counts(view, *pair) for pair in scans))
    sample = [text for _, counts in scans for text in counts.sample.first(SAMPLED_EXAMPLES)]
    texts = [*request.texts, *prompt_texts(view, model, prompts, [corpus for corpus, _ in scans])]
    ids = config_ids(model, view.size) | request.ids
    return choose_kept(view, uses, sample, TrimRequest(request.size, texts, ids))


def plan_trim(choice: Choice, view: TokenizerView, model: AnyModel, counts: Counts, options: Options) -> PlanData:
    plan = empty_plan(Counts.of_nothing(), None, view, options)
    if len(choice.old_ids) == view.size:
        return plan
    if choice.num_exposed:
        warn(
            f"Tokens that stay only because a few examples use them: {choice.num_exposed:,}. There is no room to hide "
            "them among others. If such text is private, leave it out of the data, or do not publish the tokenizer."
        )
    # The model may keep rows past the tokenizer's last for ids of its own, such as BLIP's start token.
    beyond = sorted(i for i in config_ids(model, view.size) if view.size <= i < vocabulary_size(model))
    new_ids = {old: new for new, old in enumerate(choice.old_ids)}
    digest = hashlib.sha256(repr((view.trim, choice.old_ids)).encode()).hexdigest()[:16]
    replacement = Replacement(
        renumbered_json(view, choice.old_ids),
        tuple(moved_round(entry, new_ids) for entry in view.rounds),
        None,
        (*choice.old_ids, *beyond),
        Trim(digest, view.trim.original_size if view.trim else view.size),
    )
    plan = replace(plan, replacement=replacement)
    _check_pieces(view, plan.preview(view), new_ids, counts.sample.first(CHECKED_TEXTS))
    return plan


def with_trim_finding(report: Report, view: TokenizerView, model: AnyModel, scans: Scans) -> Report:
    """The report, with a finding if trimming would remove much of the model."""
    try:
        check_can_trim(view, model)
        total = sum(parameter.numel() for parameter in model.parameters())
        share = sum(item.tensor.numel() for item in layout_for(model, 0).tensors) / total
        choice = choice_for(view, model, scans, TrimRequest()) if share >= WORTH_TRIMMING else None
    except VocabExtenderError:
        return report
    if choice is None or choice.num_held_out_tokens < LEAST_HELD_OUT_TOKENS:
        return report
    if (removed := share * (1 - len(choice.old_ids) / view.size)) < WORTH_TRIMMING:
        return report
    text = (
        f"Trimming would keep {len(choice.old_ids):,} of {view.size:,} tokens, and remove {removed:.0%} of the model's "
        f"parameters. Unseen text like this would be about {choice.growth:.1%} longer."
    )
    estimates = {"trim_tokens": len(choice.old_ids), "trim_share": removed, "trim_growth": choice.growth}
    findings = (*report.findings, Finding(TRIMMABLE, text))
    return replace(report, findings=findings, estimates={**report.estimates, **estimates})


def _check_pieces(old: TokenizerView, new: TokenizerView, new_ids: Mapping[int, int], texts: Sequence[str]) -> None:
    """The choice is built to leave the data's pieces alone. This checks it on `texts`."""
    encodings = (view.encode(view.encoder, texts, ids_only=True) for view in (old, new))
    for text, was, now in zip(texts, *encodings, strict=True):
        # A long example's sample ends inside a word, whose tokens the data may not have.
        if set(was.ids) <= new_ids.keys() and [new_ids[index] for index in was.ids] != now.ids:
            problem = (
                "Trimming this tokenizer would change the pieces of {text!r}. Name its words in keep=, and please "
                "report the tokenizer and the text."
            )
            raise VocabExtenderError(message(problem, text=text[:40]))
