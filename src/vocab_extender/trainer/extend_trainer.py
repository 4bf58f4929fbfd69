"""Extending or only auditing a Trainer, with its eval sets, its stale ids and its ranks."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import Trainer

from .._utils.peft_internals import rows_to_float32
from .._utils.ranks import Ranks
from .._utils.undo import all_or_nothing
from ..auditing.build_report import report_of
from ..auditing.scan import scan
from ..errors import VocabExtenderError, warn
from ..extending.finish import Note, may_lose_text, read_note, record_text, unks_left
from ..extending.prepare import prepare
from ..extending.stage import Staged, view_and_model
from ..extending.untrained_tokens import untrained_uses, with_finding
from ..model.fitting.start import start_teachers_rows
from ..model.layers import text_model
from ..model.outer_modules import prompts_of
from ..model.rows import Rows
from ..options import AnyModel, Options, changes_clean_text
from ..planning.context import Context
from ..planning.defaults import KEEP_NOTHING
from ..planning.given_plan import audits_around
from ..planning.plan import PlanData, RowPlan
from ..planning.planner import empty_plan
from ..planning.train_text import without_learning
from ..report.private import save_beside_weights
from ..report.summary import headline
from ..results import Extension, Report
from ..retokenize.history import History
from ..retokenize.tokenized_set import SharedSettings, StaleIds, TokenizedSet
from ..retokenize.without_text import KnownFacts
from ..tokenizer.record import read_last_text
from ..tokenizer.view import TokenizerView
from .attachment import Attachment
from .dependents import sync_dependents
from .trainer_sets import own_sets, replace_sets, tokenizer_of

STILL_ERASED = "Marks or white space that the text needs are still erased, since the ids cannot be made again."
Audits = dict[str, tuple[Report, Report]]
"""The reports on each eval set, before and after."""


def extend_trainer(trainer: Trainer, attachment: Attachment, checkpoint_plan: PlanData | None = None) -> None:
    """`checkpoint_plan` is the plan that gives an extended Trainer a checkpoint's tokens in place of its own."""
    given, ranks = checkpoint_plan or attachment.request.plan, _ranks_of(trainer)
    with all_or_nothing() as undo, ranks.together():
        view, model = view_and_model(tokenizer_of(trainer), trainer.model)
        note = None if given else read_note(view)
        options = _options(trainer, attachment)
        sets = _open_sets(trainer, attachment, view, options)
        train = sets.get("train")
        corpus = train.corpus if train else None
        stored_uses = train.stored.uses if train and train.stored.columns else None
        context = Context(view, model, corpus, options, ranks, stored_uses, prompts=prompts_of(trainer.model))
        others = [item.corpus.split.dataset for item in sets.values() if item.corpus and item is not train]
        staged, evals = _prepared(replace(context, other_splits=others), given, sets)
        plan = staged.plan
        if train and not corpus and not note:
            train.warn_not_audited()

        def start_teacher(teacher: AnyModel, rows: RowPlan) -> Rows | None:
            return ranks.on_first(
                partial(start_teachers_rows, replace(plan, rows=rows), replace(context, model=teacher))
            )

        undo.remember(attachment)
        with sync_dependents(trainer, attachment, staged, start_teacher, undo):
            ranks.barrier()
            staged.commit(undo)
        rows_to_float32(trainer.model, trainer, undo)
        if corpus and plan.edit:
            record_text(staged, options, undo, others_lose=any(may_lose_text(a, options) for _, a in evals.values()))
        attachment.compressed |= {**(note.compressed if note else {}), **plan.compressed}
        attachment.train_was_stale |= bool(train and train.is_stale)
        replace_sets(trainer, attachment, sets, plan, undo)
        attachment.has_mean_rows = staged.has_mean_rows or bool(note and note.has_mean_rows)
        ranks.barrier()  # Nothing is published until every rank has come this far.

        extension, line = replace(staged.extension, evals=evals), ""
        if checkpoint_plan and attachment.extension:
            extension = replace(extension, before=attachment.extension.before, evals=attachment.extension.evals)
            line = "vocab-extender: the run goes on with the checkpoint's tokens."
        elif note and not plan.changes_tokenizer:
            extension, line = _merged_with_note(note, extension)
        _publish(trainer, attachment, plan, _with_stored_unks(extension, sets), line)


def _prepared(context: Context, given: PlanData | None, sets: dict[str, TokenizedSet]) -> tuple[Staged, Audits]:
    """The staged extension and the eval sets' audits. It raises if a set's stale ids could not be made again."""
    evals: Audits = {}
    plans: list[PlanData] = []

    def prove_sets(plan: PlanData) -> None:
        plans.append(plan)
        evals.update(_check_stale_ids(plan, sets, context))

    try:
        return prepare(context, given, prove_sets), evals
    except StaleIds as error:
        if given or changes_clean_text(context.options) or not plans[0].changes_clean_text:
            raise
        # Only a default wanted all the ids to change, and that must not stop a script that ran before.
        staged = prepare(replace(context, options=context.options | KEEP_NOTHING), None, prove_sets)
        warn(f"{STILL_ERASED} The cause: {error}")
        return replace(staged, plan=replace(staged.plan, decisions=(STILL_ERASED,))), evals


def _check_stale_ids(plan: PlanData, sets: dict[str, TokenizedSet], context: Context) -> Audits:
    view, options, evals = context.view, context.options, {}
    last = read_last_text(view.wrapper.init_kwargs)
    for name, item in sets.items():
        loses_text = last.others_lose
        if item.is_train:
            left = unks_left(plan.after, options) if item.corpus else (last.unk_tokens, last.unk_rate)
            loses_text = item.stored.lose_no_more(*left)
        elif item.corpus:
            evals[name] = audits_around(plan, replace(context, corpus=item.corpus))
            loses_text = may_lose_text(evals[name][1], options)
        item.prove(plan, KnownFacts(item.name, loses_text, "train" in sets and sets["train"].is_stale))
        if item.is_train and not item.corpus:
            item.check_without_text()
    return evals


def _with_stored_unks(extension: Extension, sets: dict[str, TokenizedSet]) -> Extension:
    """The figures must be those of the ids that training will see, and not only of the text."""
    if "train" in sets and extension.after.num_rows:
        extension = replace(extension, after=sets["train"].with_stored_unks(extension.after))
    evals = {name: (before, sets[name].with_stored_unks(after)) for name, (before, after) in extension.evals.items()}
    return replace(extension, evals=evals)


def _merged_with_note(note: Note, now: Extension) -> tuple[Extension, str]:
    """What `extend` found, with what only the Trainer shows: its eval sets, and the untrained tokens of a template."""
    before = note.extension.before
    before = replace(before, untrained_tokens=now.before.untrained_tokens or before.untrained_tokens)
    after = now.after if now.after.num_rows else note.extension.after
    line = f"vocab-extender: the Trainer goes on with the {len(note.extension.new_tokens):,} new tokens of extend."
    return replace(note.extension, before=before, after=after, evals=now.evals, subject=now.subject), line


def audit_trainer(trainer: Trainer, attachment: Attachment) -> None:
    ranks = _ranks_of(trainer)
    with ranks.together():
        view, options = TokenizerView(tokenizer_of(trainer)), attachment.request.options
        note = read_note(view)
        sets = _open_sets(trainer, attachment, view, options)
        corpora = {name: item.corpus for name, item in sets.items() if item.corpus}
        corpus = corpora.pop("train", None)
        if "train" in sets and corpus is None and note is None:
            sets["train"].warn_not_audited()
        plan = empty_plan(scan(corpus, view, options, ranks), corpus, view, options)
        if corpus:
            before = _with_untrained(plan.before, text_model(trainer.model), view, sets["train"], ranks)
            plan = replace(plan, before=before)
        reports = {name: report_of(scan(item, view, options, ranks), view) for name, item in corpora.items()}
        evals = {name: (report, report) for name, report in reports.items()}
        extension = Extension((), (), plan.before, plan.after, view.fingerprint, evals=evals, subject=plan.subject)
        extension = replace(extension, num_tokens_before=view.size, num_tokens_after=view.size)
        line = ""
        if note and corpus is None:
            extension, line = _merged_with_note(note, extension)
        extension = _with_stored_unks(extension, sets)
        if not line:  # Nothing changes, so what is fed is also the state before.
            evals = {name: (after, after) for name, (_, after) in extension.evals.items()}
            fed = {name: getattr(extension.after, name) for name in ("num_rows_with_loss", "num_unk_tokens")}
            extension = replace(extension, before=replace(extension.before, **fed), evals=evals)
        _publish(trainer, attachment, plan, extension, line)


def _with_untrained(report: Report, model: AnyModel, view: TokenizerView, train: TokenizedSet, ranks: Ranks) -> Report:
    stored_uses = train.stored.uses if train.stored.columns else None
    try:
        _, used = untrained_uses(model, Context(view, model, train.corpus, train.setting.options, ranks, stored_uses))
        return with_finding(report, view, used)
    except VocabExtenderError:  # An audit needs no model that we can read.
        return report


def _ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.accelerator.process_index, trainer.accelerator.num_processes)


def _options(trainer: Trainer, attachment: Attachment) -> Options:
    if trainer.train_dataset is not None:
        return attachment.request.options
    if trainer.eval_dataset is not None:
        warn(
            "The Trainer has no train_dataset, so no tokens were learned. That is right for a run that only evaluates."
        )
    return without_learning(attachment.request.options)


def _open_sets(
    trainer: Trainer, attachment: Attachment, view: TokenizerView, options: Options
) -> dict[str, TokenizedSet]:
    if trainer.model_wrapped is not trainer.model:
        raise VocabExtenderError("This Trainer has already wrapped its model. Attach before the first train().")
    request = attachment.request
    setting = SharedSettings(History(view), options, request.preprocess, audit_only=request.audit_only)
    sets = own_sets(trainer, request.dataset, request.eval_dataset, setting)
    _ranks_of(trainer).require_same(
        [view.fingerprint, *(item.identity() for item in sets.values())],
        "The processes hold different tokenizers or data. Give each the same whole dataset, not a shard.",
    )
    return sets


def _publish(trainer: Trainer, attachment: Attachment, plan: PlanData, extension: Extension, line: str = "") -> None:
    """Write the report, and print `line` or else the summary. What cannot be written is only a warning."""
    if not (extension.before.num_rows or extension.evals or extension.before.untrained_tokens):
        return
    attachment.extension = extension
    if not trainer.is_world_process_zero():
        return
    shown, folder = plan.shareable(extension), Path(str(trainer.args.output_dir))
    trains = trainer.train_dataset is not None
    only_audits = attachment.request.audit_only and extension.before.num_rows > 0
    try:
        if trains or not (folder / "vocab_report.json").exists():  # An evaluation must not replace a training's report.
            save_beside_weights(shown, folder, audit_only=only_audits)
    except VocabExtenderError as error:
        warn(f"The report was not saved, and callback.extension holds it. {error}")
    is_clean = all(report.metrics().get("row_coverage") == 1 for report in (shown.before, shown.after))
    if line:
        text = line
    elif only_audits:
        text = str(shown.before)
    elif shown.new_tokens or shown.start or shown.before.untrained_tokens or not is_clean:
        text = str(shown)
    else:
        text = f"vocab-extender: {headline(shown.before.to_dict())}, and there are no tokens to add."
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
