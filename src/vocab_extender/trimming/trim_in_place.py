"""The steps of `trim`, which the call and the command share."""

from __future__ import annotations

from .._utils.garbage import without_collecting
from .._utils.messages import message
from .._utils.undo import Undo
from ..auditing.build_report import subject_of
from ..auditing.scan import scan_splits
from ..errors import warn
from ..extending.stage import stage_model, stage_tokenizer
from ..model.configs import config_ids
from ..model.outer_modules import outer_ids, syncing_outer_modules
from ..model.row_plan import plan_rows
from ..options import AnyModel, TextData
from ..planning.context import Context
from ..results import Trimming
from .choice import LEAST_HELD_OUT_TOKENS, TrimRequest
from .prompts import ending_texts, framing_ids, template_around
from .same_outputs import PROBED_TEXTS, check_same, probe_ids, probe_texts, states_of
from .trim_plan import check_can_trim, choice_for, plan_trim


@without_collecting()
def trim_in_place(dataset: TextData, context: Context, whole: object, request: TrimRequest, undo: Undo) -> Trimming:
    """`whole` is the user's object, which is the context's model or holds it. Every split of `dataset` is read."""
    view, model, options = context.view, context.model, context.options
    assert model is not None
    check_can_trim(view, model)
    scans = list(scan_splits(dataset, view, options, count_ids=True).values())
    texts = probe_texts(scans[0][1].sample.first(PROBED_TEXTS))
    held = outer_ids(whole, model, view) | framing_ids(whole, model, view, texts)
    before, after = template_around(whole, model, view)
    keep = [*request.texts, *ending_texts(after, [corpus for corpus, _ in scans])]
    choice = choice_for(view, model, scans, TrimRequest(request.size, keep, held), [*context.prompts, *before])
    if request.size is None and choice.num_held_out_tokens < LEAST_HELD_OUT_TOKENS:
        warn(message("There is too little text to tell which tokens unseen text will need. Pass more of it, or size=."))
    plan = plan_rows(plan_trim(choice, view, model, scans[0][1], options), view, model, options)
    staged = stage_model(stage_tokenizer(plan, view, model), model, None)

    old_ids = choice.old_ids
    probe = probe_ids(old_ids, {*view.added_ids.values(), *config_ids(model, view.size)})
    states = states_of(model, [old_ids[index] for index in probe])
    parameters, megabytes = _size_of(model)
    with syncing_outer_modules(whole, model, view, plan.rows, undo, texts):
        staged.commit(undo)
        check_same(model, states, probe)
    return Trimming(
        old_ids=old_ids,
        num_tokens_before=view.size,
        num_tokens_after=len(old_ids),
        num_parameters_before=parameters,
        num_parameters_after=_size_of(model)[0],
        megabytes_before=megabytes,
        megabytes_after=_size_of(model)[1],
        growth=choice.growth,
        growth_curve=choice.curve,
        fingerprint=staged.extension.fingerprint,
        subject=subject_of(view, dataset),
    )


def _size_of(model: AnyModel) -> tuple[int, float]:
    parameters = list(model.parameters())
    return sum(item.numel() for item in parameters), round(sum(item.nbytes for item in parameters) / 1e6, 3)
