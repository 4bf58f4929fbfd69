"""The callback's one job: audit a Trainer's data, extend its tokenizer and model, and renew its ids."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..apply import applied, growth_for
from ..auditing.build_report import report_of
from ..auditing.counts import Counts
from ..auditing.sample import Sample
from ..auditing.scan import scan
from ..corpus.split import splits_of, train_split
from ..errors import VocabExtenderError
from ..planning.planner import Plan, make_plan, unchanged
from ..ranks import Ranks
from ..report.results import Extension
from ..retokenize.tokenized_set import Feed, Setting


def extend_trainer(setting: Setting, dataset: Any, eval_dataset: Any, ranks: Ranks) -> tuple[Plan, Extension | None]:
    trainer, view, options = setting.trainer, setting.view, setting.options
    if trainer.train_dataset is None:
        raise VocabExtenderError("The Trainer has no train_dataset to learn from. Pass one, or leave the callback out.")
    if splits_of(trainer.train_dataset) is not None:
        raise VocabExtenderError("train_dataset is a dict of splits. Pass one of them, such as dataset['train'].")
    train = Feed("train_dataset", trainer.train_dataset, None if dataset is None else train_split(dataset), setting)
    evals = _eval_feeds(setting, eval_dataset)
    feeds = {"train": train, **evals}
    ranks.require_same(
        [view.fingerprint, *(feed.identity() for feed in feeds.values())],
        "The processes hold different tokenizers or data. Give each the same whole dataset: the Trainer shares it out.",
    )
    scans = {key: scan(f.source, f.columns(), view, options, ranks) for key, f in feeds.items() if f.source}

    if train.source is None:
        if not setting.audit_only and (train.holds_unk or options.changes_clean_text):
            raise train.no_text()
        warnings.warn(
            "train_dataset holds no text, so it was not audited. Pass VocabExtender(dataset=...).",
            stacklevel=2,
        )
        plan = unchanged(view, Counts(Sample(None)))
        if not setting.audit_only:
            growth_for(trainer.model, plan).apply()
        return plan, None
    if setting.audit_only:
        plan = unchanged(view, scans["train"])
    else:
        plan = make_plan(train.source, view, scans["train"], options, ranks)
        ranks.require_same(
            plan.new.fingerprint, "The processes chose different tokens. Is the segmenter deterministic?"
        )
        for key, feed in feeds.items():
            feed.prove(scans.get(key), plan)
            ranks.gather(None)

    reports = {}
    for key, feed in evals.items():
        if feed.source is not None:
            before = after = report_of(scans[key], view)
            if plan.changes_tokenizer:
                repaired = None if options.changes_clean_text else scans[key]
                after = report_of(
                    scan(feed.source, list(scans[key].columns), plan.new, options, ranks, repaired), plan.new
                )
            reports[key] = before, after
    with applied(plan, None if setting.audit_only else trainer.model) as extension:
        ranks.gather(None)
        datasets = {key: feed.rebuilt(plan) for key, feed in feeds.items()}
        ranks.gather(None)  # Until here, a failure on any rank undoes the change on all.
    trainer.train_dataset = datasets.pop("train")
    if any(datasets[key] is not evals[key].dataset for key in datasets):
        named = trainer.eval_dataset
        if isinstance(named, Mapping):
            trainer.eval_dataset = type(named)({name: datasets.get(f"eval_{name}", named[name]) for name in named})  # type: ignore[call-arg]
        else:
            trainer.eval_dataset = datasets["eval"]
    return plan, replace(extension, evals=reports)


def _eval_feeds(setting: Setting, raw: Any) -> dict[str, Feed]:
    held = setting.trainer.eval_dataset
    if raw is not None and (held is None or isinstance(held, Mapping) != isinstance(raw, Mapping)):
        raise VocabExtenderError(
            "VocabExtender(eval_dataset=...) is the text behind the Trainer's eval_dataset, so it must have the same "
            "form: one dataset, or a dict with the same names."
        )
    if isinstance(held, Mapping):
        sets = {f"eval_{name}": (f"eval_dataset[{name!r}]", item, (raw or {}).get(name)) for name, item in held.items()}
    else:
        sets = {} if held is None else {"eval": ("eval_dataset", held, raw)}
    return {
        key: Feed(*entry, setting) for key, entry in sets.items() if not hasattr(entry[1], "__len__") or len(entry[1])
    }
