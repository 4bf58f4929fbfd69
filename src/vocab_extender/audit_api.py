"""The public `audit`. It stands apart from api.py so that it need not wait for torch."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Unpack

from .auditing.build_report import report_of, report_of_splits, subject_of
from .auditing.counts import Counts, sum_counts
from .auditing.framing import id_counts
from .auditing.scan import scan_splits
from .auditing.transcripts import count_too_long, decoder_limit, with_too_long
from .data.columns import label_columns
from .data.corpus import Corpus
from .data.split import splits_of
from .model.record import read_untrained
from .options import AnyModel, AnyTokenizer, AuditOptions, Options, TextData, resolve_options, takes
from .planning.refusals import refusals_for, with_refusals
from .report.syntax import own_options
from .results import Report
from .tokenizer.saved_files import warn_of_stale_files
from .tokenizer.view import TokenizerView


@takes(AuditOptions)
def audit(
    dataset: TextData, tokenizer: AnyTokenizer, model: AnyModel | None = None, **options: Unpack[AuditOptions]
) -> Report:
    """Find the text that `tokenizer` destroys in `dataset`, and change nothing.

    Args:
        dataset: A `datasets` object, or an iterable of strings or of dicts.
        tokenizer: A tokenizer of `transformers` or `tokenizers`, or a processor that holds one.
        model: The model that reads its ids, to find the tokens whose rows it never learned.
        **options

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> audit(["mañana", "today"], tokenizer).lost_words
    {'mañana': 1}
    """
    settings, view, splits = resolve_options(options), TokenizerView(tokenizer), splits_of(dataset)
    if model is not None:
        from .extending.stage import view_and_model

        view, model = view_and_model(tokenizer, model)
    else:
        warn_of_stale_files(view)
    scans = scan_splits(dataset, view, settings, count_ids=model is not None)
    for corpus, totals in scans.values() if settings["columns"] is None else ():
        totals.labels = label_columns(corpus.split, list(totals.columns))
    counts = {name: counts for name, (_, counts) in scans.items()}
    report = report_of_splits(counts, view) if splits else report_of(counts[""], view)
    if limit := decoder_limit(view, model):
        too_long = {name: count_too_long(corpus, view, limit) for name, (corpus, _) in scans.items()}
        parts = {name: with_too_long(part, too_long[name], limit) for name, part in report.splits.items()}
        report = with_too_long(replace(report, splits=parts), sum(too_long.values()), limit)
    if model is not None:
        report = _with_model(report, view, model, scans)
    check_model = None if model is None else partial(_check_model, view, model)
    report = with_refusals(report, refusals_for(report, view, model, check_model))
    return replace(report, options=own_options(settings), subject=subject_of(view, dataset))


def _check_model(view: TokenizerView, model: AnyModel, options: Options) -> None:
    from .extending.prepare import check_fit
    from .model.edit import check_can_grow

    if options["compress"]:
        check_fit(view, model, options)
    else:
        check_can_grow(model, view.size + 1, view.wrapper.eos_token_id)


def _with_model(
    report: Report, view: TokenizerView, model: AnyModel, scans: dict[str, tuple[Corpus, Counts]]
) -> Report:
    from .extending.untrained_tokens import in_use, untrained_in, with_finding
    from .trimming.trim_plan import with_trim_finding

    untrained = untrained_in(model, view)
    uses = {name: id_counts(view, *pair) for name, pair in scans.items()}
    splits = {name: with_finding(part, view, in_use(untrained, uses[name])) for name, part in report.splits.items()}
    used = in_use(untrained, sum_counts(*uses.values()))
    report = with_finding(replace(report, splits=splits), view, used)
    if unmarked := used.keys() - read_untrained(model.config):
        report = replace(report, estimates={**report.estimates, "untrained_to_mark": len(unmarked)})
    return with_trim_finding(report, view, model, list(scans.values()))
