"""The steps of `extend` on a Trainer, with its eval sets, stale ids and ranks. And the fewer of `audit_only`."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer

from ..apply import check_can_extend, stage_with_rows, view_and_model
from ..auditing.build_report import report_of
from ..auditing.counts import Counts
from ..auditing.scan import scan
from ..embeddings.layers import text_model
from ..embeddings.rows import Rows
from ..errors import VocabExtenderError, warn
from ..finishing import Note, read_note
from ..fitting.start import start_teachers_rows
from ..options import AnyModel, Options, changes_clean_text
from ..plan import PlanData, RowPlan
from ..planning.defaults import KEEP_NOTHING
from ..planning.given_plan import audits_around, measured_on, part_not_applied
from ..planning.planner import choose, empty_plan
from ..planning.train_text import without_learning
from ..ranks import Ranks
from ..report.private import save_beside_weights
from ..report.results import Extension, Report
from ..report.summary import headline
from ..retokenize.tokenized_set import Setting, TokenizedSet
from ..tokenizer.view import TokenizerView
from ..undo import all_or_nothing
from ..untrained import untrained_uses, with_finding
from .followers import bring_along
from .link import Link
from .trainer_sets import own_sets, replace_sets, tokenizer_of

STILL_ERASED = "Marks or white space that the text needs are still erased, since the ids cannot be made again."


def extend_trainer(trainer: Trainer, link: Link, of_checkpoint: PlanData | None = None) -> None:
    """`of_checkpoint` is the plan that gives an extended Trainer a checkpoint's tokens in place of its own."""
    request, ranks = link.request, _ranks_of(trainer)
    with all_or_nothing() as undo, ranks.together():
        view, model = view_and_model(tokenizer_of(trainer), trainer.model)
        note = None if request.plan or of_checkpoint else read_note(view)
        options = _options(trainer, link, note)
        given = of_checkpoint or (request.plan and part_not_applied(request.plan, view, options))
        changes_all = given.changes_tokenizer if given else changes_clean_text(options)
        sets = _open_sets(trainer, link, view, options, None if changes_all else note)
        corpus = sets["train"].corpus if "train" in sets else None
        if "train" in sets and corpus is None:
            sets["train"].check_without_text(changes_all, note.extension.after if note else None)
        check_can_extend(view, model, corpus, options, given)

        counts = {name: scan(item.corpus, view, options, ranks) for name, item in sets.items()}
        seen = counts["train"] if "train" in sets else scan(None, view, options)
        if given:
            plan = measured_on(given, seen, corpus, view, options, ranks)
        else:
            plan = choose(seen, corpus, view, options, model, ranks)
        ranks.require_same(plan.edit, "The processes chose different tokens. Is the segmenter deterministic?")
        try:
            evals = _proven(plan, sets, counts, view, options, ranks)
        except VocabExtenderError as error:
            if given or changes_all or not plan.changes_clean_text:
                raise
            # Only a default wanted all the ids to change, and that must not stop a script that ran before.
            plan = replace(choose(seen, corpus, view, options | KEEP_NOTHING, model, ranks), decisions=(STILL_ERASED,))
            evals = _proven(plan, sets, counts, view, options, ranks)
            warn(f"{STILL_ERASED} The cause: {error}")
        stored = sets["train"].stored if "train" in sets else None
        staged = stage_with_rows(plan, view, model, corpus, options, ranks, stored.uses if stored else None)
        plan = staged.plan

        def start_teacher(teacher: AnyModel, rows: RowPlan) -> Rows | None:
            if note and note.has_mean_rows and not plan.changes_tokenizer:  # So `extend` gave the student means.
                return None
            return ranks.on_first(
                partial(start_teachers_rows, teacher, replace(plan, rows=rows), view, corpus, options)
            )

        undo.remember(link)
        with bring_along(trainer, link, staged, start_teacher, undo):
            ranks.gather(None)
            staged.commit(undo)
        replace_sets(trainer, link, sets, plan, staged.extension.fingerprint, undo)
        link.other_splits_lose_text = bool(note and note.other_splits_lose_text and not plan.changes_tokenizer)
        link.has_mean_rows = staged.has_mean_rows or bool(note and note.has_mean_rows)
        ranks.gather(None)  # Nothing is published until every rank has come this far.

        extension = replace(staged.extension, evals=evals)
        if of_checkpoint and link.extension:
            extension = replace(extension, before=link.extension.before, evals=link.extension.evals)
            _publish(trainer, link, plan, extension, "vocab-extender: the run goes on with the checkpoint's tokens.")
        elif note and not plan.changes_tokenizer:
            if found := plan.before.untrained_tokens:  # The stored ids show those of a template, too.
                note = replace(
                    note,
                    extension=replace(note.extension, before=replace(note.extension.before, untrained_tokens=found)),
                )
            _publish_note(trainer, link, plan, note, evals)
        else:
            _publish(trainer, link, plan, extension)


def _proven(
    plan: PlanData,
    sets: dict[str, TokenizedSet],
    counts: dict[str, Counts],
    view: TokenizerView,
    options: Options,
    ranks: Ranks,
) -> dict[str, tuple[Report, Report]]:
    """The eval sets' audits before and after the plan, once it is sure that each set's stale ids can be rebuilt."""
    evals = {}
    for name, item in sets.items():
        if name != "train" and item.corpus:
            evals[name] = audits_around(plan, counts[name], item.corpus, view, options, ranks)
        if "train" in sets and sets["train"].predates_extension:  # Then an UNK in the other sets is likely old too.
            item.setting = replace(item.setting, other_splits_lose_text=False)
        item.prove(plan, counts[name], evals[name][0] if name in evals else plan.before)
    return evals


def audit_trainer(trainer: Trainer, link: Link) -> None:
    ranks = _ranks_of(trainer)
    with ranks.together():
        view, options = TokenizerView(tokenizer_of(trainer)), link.request.options
        note = read_note(view)
        sets = _open_sets(trainer, link, view, options, note)
        corpora = {name: item.corpus for name, item in sets.items() if item.corpus}
        corpus = corpora.pop("train", None)
        if "train" in sets and corpus is None and note is None:
            sets["train"].warn_not_audited()
        plan = empty_plan(scan(corpus, view, options, ranks), corpus, view, options)
        if corpus:
            plan = replace(
                plan, before=_with_untrained(plan.before, text_model(trainer.model), view, sets["train"], ranks)
            )
        reports = {name: report_of(scan(item, view, options, ranks), view) for name, item in corpora.items()}
        evals = {name: (report, report) for name, report in reports.items()}
        if note and corpus is None:
            _publish_note(trainer, link, plan, note, evals)
        else:
            extension = Extension((), (), plan.before, plan.after, view.fingerprint, evals=evals, subject=plan.subject)
            _publish(trainer, link, plan, extension)


def _with_untrained(report: Report, model: AnyModel, view: TokenizerView, train: TokenizedSet, ranks: Ranks) -> Report:
    stored_uses, options = train.stored.uses if train.stored else None, train.setting.options
    try:
        return with_finding(report, view, untrained_uses(model, view, train.corpus, options, ranks, stored_uses)[1])
    except VocabExtenderError:  # An audit needs no model that we can read.
        return report


def _ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.accelerator.process_index, trainer.accelerator.num_processes)


def _options(trainer: Trainer, link: Link, note: Note | None) -> Options:
    options = link.request.options
    if note and options["max_rows"] is None:
        options = options | {"max_rows": note.max_rows}
    return options if trainer.train_dataset is not None else without_learning(options)


def _open_sets(
    trainer: Trainer, link: Link, view: TokenizerView, options: Options, follows: Note | None
) -> dict[str, TokenizedSet]:
    """`follows` is the note of an `extend` that has chosen the tokens already."""
    if trainer.model_wrapped is not trainer.model:
        raise VocabExtenderError("This Trainer has already wrapped its model. Attach before the first train().")
    request, lose_text = link.request, follows is not None and follows.other_splits_lose_text
    setting = Setting(view, options, request.preprocess, request.audit_only, follows is not None, lose_text)
    sets = own_sets(trainer, request.dataset, request.eval_dataset, setting)
    _ranks_of(trainer).require_same(
        [view.fingerprint, *(item.identity() for item in sets.values())],
        "The processes hold different tokenizers or data. Give each the same whole dataset, not a shard.",
    )
    return sets


def _publish_note(trainer: Trainer, link: Link, plan: PlanData, note: Note, evals: Any) -> None:
    extension = replace(note.extension, evals=evals, subject=plan.subject)
    line = f"vocab-extender: the Trainer goes on with the {len(extension.new_tokens):,} new tokens of extend."
    _publish(trainer, link, plan, extension, line)


def _publish(trainer: Trainer, link: Link, plan: PlanData, extension: Extension, line: str = "") -> None:
    """Write the report, and print `line` or else the summary. What cannot be written is only a warning."""
    if not (extension.before.num_rows or extension.evals or extension.before.untrained_tokens):
        return
    link.extension = extension
    if not trainer.is_world_process_zero():
        return
    shown, folder = plan.shareable(extension), Path(str(trainer.args.output_dir))
    trains = trainer.train_dataset is not None
    only_audits = link.request.audit_only and trains
    try:
        if trains or not (folder / "vocab_report.json").exists():  # An evaluation must not replace a training's report.
            save_beside_weights(shown, folder, audit_only=only_audits)
    except VocabExtenderError as error:
        warn(f"The report was not saved, and callback.extension holds it. {error}")
    if line:
        text = line
    elif only_audits:
        text = str(shown.before)
    elif (
        shown.new_tokens
        or shown.before.metrics()["row_coverage"] < 1
        or shown.start
        or shown.before.untrained_tokens
        or not trains
    ):
        text = str(shown)
    else:
        text = f"vocab-extender: {headline(shown.before.to_dict())}, and there are no tokens to add."
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
