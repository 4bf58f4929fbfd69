"""The tokens of the data whose rows the model never learned."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..auditing.counts import by_count
from ..auditing.framing import id_counts
from ..model.record import read_untrained
from ..model.rows import moved_by_adapter
from ..model.untrained_rows import Untrained, untrained_rows
from ..options import AnyModel
from ..planning.context import Context
from ..planning.plan import PlanData
from ..report.summary import UNTRAINED, untrained_message
from ..results import Finding, Report
from ..tokenizer.record import tokens_of
from ..tokenizer.view import TokenizerView


def untrained_in(model: AnyModel, view: TokenizerView) -> Untrained:
    """Those of the whole vocabulary that matter. Padding is never read, and the start of a text never written.

    UNK stands for lost text, which gets tokens of its own.
    """
    ours = {token.id for token in tokens_of(view.rounds)}
    found, wrapper = untrained_rows(model, view.size, ours), view.wrapper
    roles = "pad", "unk", "bos", "cls", "eos"
    pad, unk, bos, cls, eos = (getattr(wrapper, f"{role}_token_id", None) for role in roles)
    left_out = ours | moved_by_adapter(model) | ({pad, unk} - {eos})
    inputs, outputs = found.inputs - left_out, found.outputs - left_out - ({bos, cls} - {eos})
    return Untrained(inputs, outputs, found.empty & (inputs | outputs))


def in_use(untrained: Untrained, uses: np.ndarray) -> dict[int, int]:
    ids = sorted(untrained.inputs | untrained.outputs)
    return {index: int(uses[index]) for index in ids if index < len(uses) and uses[index]}


def with_finding(report: Report, view: TokenizerView, counts: Mapping[int, int]) -> Report:
    if not counts:
        return report
    tokens = by_count({str(view.backend.id_to_token(index)): count for index, count in counts.items()})
    finding = Finding(UNTRAINED, untrained_message(tokens))
    return replace(report, untrained_tokens=tokens, findings=(finding, *report.findings))


def untrained_uses(model: AnyModel, context: Context) -> tuple[Untrained, dict[int, int]]:
    """All the untrained ids, and how often the data uses those that it does."""
    view, corpus, ranks, stored_uses = context.view, context.corpus, context.ranks, context.stored_uses
    # FSDP's low-memory load leaves the other ranks without values.
    untrained = ranks.gather(untrained_in(model, view) if ranks.rank == 0 else Untrained())[0]
    if any(untrained) and stored_uses:
        return untrained, in_use(untrained, stored_uses())
    if any(untrained) and corpus:
        counts = context.count_ids(corpus, view, "Looking for untrained tokens")
        return untrained, in_use(untrained, id_counts(view, corpus, counts))
    return untrained, {}


def plan_untrained(plan: PlanData, context: Context) -> PlanData:
    """The plan with the untrained rows that its data uses, or that the user named."""
    view, model = context.view, context.model
    if model is None or plan.rows is None or plan.rows.inserted:  # Until the commit, the two number rows differently.
        return plan
    named = {*plan.options["tokens"], *plan.options["special_tokens"]}
    reached = {*view.added_ids, *plan.edit.revived}
    named_ids = {view.backend.token_to_id(text): text for text in named & reached}
    untrained, used = Untrained(), dict[int, int]()
    if context.corpus or context.stored_uses or named_ids:
        untrained, used = untrained_uses(model, context)
    asked = {index: text for index, text in named_ids.items() if index in untrained.inputs | untrained.outputs}
    used, recorded = dict.fromkeys(asked, 0) | used, read_untrained(model.config)
    rows = replace(plan.rows, untrained=recorded.union(used), empty=untrained.empty.intersection(used) - recorded)
    skipped = tuple(item for item in plan.skipped if item.text not in asked.values())
    restarted = tuple(str(view.backend.id_to_token(index)) for index in sorted(rows.empty))
    return replace(plan, rows=rows, skipped=skipped, restarted=restarted, before=with_finding(plan.before, view, used))
