"""A plan that was made earlier, on the tokenizer and the text at hand."""

from dataclasses import replace

from ..auditing.build_report import report_of, subject_of
from ..auditing.scan import scan
from ..errors import VocabExtenderError
from ..options import Options
from ..results import Report
from ..tokenizer.components import from_json, steps_of
from ..tokenizer.family import VocabularyEdit
from ..tokenizer.view import TokenizerView
from .context import Context
from .plan import PlanData, token_options


def part_not_applied(plan: PlanData, view: TokenizerView, options: Options) -> PlanData:
    """The plan, or an empty one if the tokenizer has it already. Another tokenizer than the plan's is refused."""
    given, defaults = dict(token_options(options)), dict(token_options({}))
    if clashes := [name for name in given if given[name] != defaults[name] and given[name] is not False]:
        raise VocabExtenderError(
            f"A plan has its tokens chosen already, so {clashes[0]} would do nothing. Leave it out, or make a new "
            "plan with it."
        )
    plan = replace(plan, excluded=tuple(sorted({*plan.excluded, *view.excluded})), optional=VocabularyEdit())
    is_applied = _is_applied(plan, view)
    # The digest also covers the old tokens' ids and how text is cut, which the plan itself may have changed.
    changed_digest = is_applied and (plan.edit.pipeline or plan.edit.own_ids)
    same_start = view.digest(plan.old_size) == plan.old_digest or changed_digest
    if not same_start or not (is_applied or view.size == plan.old_size):
        cause = f"That one had {plan.old_size:,} tokens, and this one has {view.size:,}"
        if view.size == plan.old_size:
            cause = "This one has as many tokens, but they or its normalizer or pre-tokenizer differ"
        raise VocabExtenderError(
            f"The plan was made for another tokenizer. {cause}. Load the tokenizer as you did for the plan, with any "
            "tokens that you had added, or make a new plan."
        )
    if not is_applied:
        return plan
    # The rows of the named tokens may still be untrained in this model.
    named = token_options({"tokens": plan.options["tokens"], "special_tokens": plan.options["special_tokens"]})
    return replace(
        plan,
        new_tokens=(),
        compression_curve=(),
        decisions=(),
        before=plan.after,
        edit=VocabularyEdit(),
        options=named,
    )


def _is_applied(plan: PlanData, view: TokenizerView) -> bool:
    edit, added = plan.edit, {(token.content, token.special) for token in view.added}
    return (
        all((view.id_of(token) or 0) >= token.id for token in plan.new_tokens)
        and all((token.text, token.special) in added for token in edit.added)
        and all(steps_of(from_json(name, state)) == view.steps[name] for name, state in edit.pipeline)
        and (not edit.merges or set(edit.merges) <= set(map(tuple, view.family.spec["merges"])))
    )


def measured_on(plan: PlanData, context: Context) -> PlanData:
    """The plan with the audits of this corpus in place of its own."""
    corpus = context.corpus
    plan = replace(plan, subject=subject_of(context.view, corpus and corpus.split.dataset))
    if corpus is None:
        return plan
    before, after = audits_around(plan, context)
    return replace(plan, before=before, after=after)


def audits_around(plan: PlanData, context: Context) -> tuple[Report, Report]:
    """The reports on the corpus before and after the plan."""
    before, new = report_of(context.counts, context.view), plan.preview(context.view)
    if not plan.changes_tokenizer:
        return before, before
    repaired = None if plan.changes_clean_text else context.counts
    after = scan(context.corpus, new, context.options, context.ranks, repaired, title="Checking the result")
    return before, report_of(after, new)
