"""What a tokenizer cannot take. The same checks refuse a call and keep a report from advising it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._utils.messages import message, without_advice
from ..auditing.erasure import NEEDS_MARKS
from ..auditing.findings import BUDGET
from ..errors import VocabExtenderError
from ..options import AnyModel, Options, TokenOptions, resolve_options
from ..results import Report
from ..tokenizer.components import replacing
from ..tokenizer.reloading import can_be_generic, wrong_class_message
from ..tokenizer.view import TokenizerView
from .defaults import survives_saving
from .excluded import check_can_compress

CHANGE_STEPS = "keep_marks", "keep_whitespace", "byte_fallback"
ADVISED: dict[str, dict[str, Any]] = {"extend": {}, "tokens": {"tokens": "<tag>"}, "compress": {"compress": BUDGET}}
ADVISED |= {name: {name: True} for name in CHANGE_STEPS}
"""All that a report can advise, each with options that stand for it."""


def check_tokenizer(view: TokenizerView, options: TokenOptions, *, has_model: bool) -> None:
    if problem := wrong_class_message(view):
        raise VocabExtenderError(problem)
    if view.is_mirror:
        _check_in_python(view, options)
    if view.has_python and options["reuse_reserved"]:
        problem = "The tokens of a tokenizer with parts in Python cannot be replaced. Leave out reuse_reserved=True."
        raise VocabExtenderError(message(problem))
    if view.wrapper is None and (has_model or options["compress"]):
        raise VocabExtenderError(
            f"A bare {type(view.tokenizer).__name__} has nowhere to keep the record that "
            f"{'a model' if has_model else 'compress='} needs. Wrap it for transformers first:\n"
            "    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.to_str()))\n"
            "Python components cannot be copied: set stock ones in their place for that line, and then put yours "
            "on tokenizer.backend_tokenizer."
        )


def _check_in_python(view: TokenizerView, options: TokenOptions) -> None:
    name = type(view.wrapper).__name__
    if options["keep_marks"] or options["keep_whitespace"] or options["byte_fallback"]:
        problem = f"A {name} cuts text in Python, which keep_marks=, keep_whitespace= and byte_fallback= cannot change."
        raise VocabExtenderError(message(problem))
    if options["compress"] and not view.can_hold_words:
        raise VocabExtenderError(
            message(f"A {name} splits words in Python, so it cannot learn longer tokens. Leave out compress=.")
        )
    if view.storage.problem:
        raise VocabExtenderError(view.storage.problem)


def refusals_for(
    report: Report, view: TokenizerView, model: AnyModel | None, check_model: Callable[[Options], None] | None = None
) -> dict[str, str]:
    """For each of `ADVISED` that would be refused, the reason."""
    refusals = {"model": "A bare tokenizer takes no model."} if view.wrapper is None else {}
    for name, options in ADVISED.items():
        try:
            check_tokenizer(view, resolve_options(options), has_model=False)
            check_can_compress(view, resolve_options(options))
            if check_model and name in ("extend", "compress"):
                check_model(resolve_options(options))
        except VocabExtenderError as error:
            refusals[name] = error.args[0]
    if "extend" in refusals:
        return refusals | dict.fromkeys(ADVISED, refusals["extend"])
    if not _can_change_steps(report, view, model):
        reason = "This tokenizer's steps cannot change: they are in Python, or transformers rebuilds them as it loads."
        # The other two change nothing in a vocabulary that has every byte.
        names = ["keep_marks"] if view.byte_level and view.lossless and not view.has_python else CHANGE_STEPS
        refusals = dict.fromkeys(names, reason) | refusals
    return refusals


def with_refusals(report: Report, refusals: Mapping[str, str]) -> Report:
    """The report without the advice that would be refused."""
    findings = (replace(item, message=without_advice(item.message, refusals)) for item in report.findings)
    columns = {name: with_refusals(part, refusals) for name, part in report.columns.items()}
    splits = {name: with_refusals(part, refusals) for name, part in report.splits.items()}
    return replace(report, findings=tuple(findings), refusals=refusals, columns=columns, splits=splits)


def _can_change_steps(report: Report, view: TokenizerView, model: AnyModel | None) -> bool:
    """Saving and loading takes longer than most audits. So it is tried only where the verdict depends on it."""
    if view.has_python or (view.wrapper is not None and not can_be_generic(view.wrapper)):
        return False
    parts = [report, *report.splits.values()]
    signs = {name for part in parts for name, value in part.estimates.items() if value}
    signs |= {finding.code for part in parts for finding in part.findings}
    if signs.isdisjoint({NEEDS_MARKS, "layout_to_keep", "compress_needs_marks", "needs_bytes"}):
        return True
    steps = view.steps | {"normalizer": [*view.steps["normalizer"], replacing("\uffff", "")]}
    return survives_saving(view, steps, model)
