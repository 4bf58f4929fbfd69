"""From a plan to the user's objects. Staging prepares the change on the side, and `Staged.commit` assigns it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from .._utils.undo import Undo
from ..model.edit import ModelEdit
from ..model.layers import text_model
from ..model.row_plan import check_match
from ..model.rows import Rows
from ..model.static_encoder import StaticModel
from ..options import AnyModel, AnyTokenizer
from ..planning.plan import PlanData
from ..results import Extension
from ..tokenizer.edit import TokenizerEdit, tokenizer_edit
from ..tokenizer.record import with_end_of_turn
from ..tokenizer.saved_files import warn_of_stale_files
from ..tokenizer.view import TokenizerView


@dataclass(frozen=True)
class Staged:
    """A plan that is ready to be committed."""

    plan: PlanData
    tokenizer: TokenizerEdit
    model: ModelEdit | None = None
    rows: Rows | None = None

    @property
    def extension(self) -> Extension:
        """What it will be, once it is committed."""
        plan, figures = self.plan, dict[str, Any](self.rows.figures if self.rows else {})
        size = self.tokenizer.old.size + len(plan.edit.inserted_ids)
        return Extension(
            plan.new_tokens,
            plan.skipped,
            replace(plan.before, subject=plan.subject),
            replace(plan.after, subject=plan.subject),
            self.tokenizer.new.fingerprint,
            num_new_parameters=self.model.num_new_parameters if self.model else 0,
            start=self.rows.description if self.rows else "",
            compression_curve=plan.compression_curve,
            num_held_back=plan.num_held_back,
            num_taken_back=len(plan.taken_back),
            decisions=plan.decisions,
            restarted=plan.restarted,
            subject=plan.subject,
            num_tokens_before=self.tokenizer.old.size,
            num_tokens_after=max([size, *(token.id + 1 for token in plan.new_tokens)]),
            **figures,
        )

    @property
    def has_mean_rows(self) -> bool:
        return bool(self.plan.rows and self.plan.rows.start and self.rows and not self.rows.values)

    def commit(self, undo: Undo) -> None:
        self.tokenizer.commit(undo)
        if self.plan.end_of_turn:
            wrapper = self.tokenizer.old.wrapper
            undo.set(wrapper, "init_kwargs", with_end_of_turn(wrapper.init_kwargs, self.plan.end_of_turn))
        if self.model is not None:
            self.model.commit(undo)


def stage_tokenizer(plan: PlanData, view: TokenizerView, model: AnyModel | None) -> Staged:
    config = None if model is None else model.config
    renumbering = (plan.replacement.trim, plan.replacement.old_ids) if plan.replacement else ()
    tokenizer = tokenizer_edit(view, plan.preview(view), plan.rounds_after(view), plan.excluded, config, *renumbering)
    return Staged(plan, replace(tokenizer, exact_decoding=plan.exact_decoding))


def stage_model(staged: Staged, model: AnyModel | None, rows: Rows | None) -> Staged:
    if model is None or staged.plan.rows is None:
        return staged
    return replace(staged, model=ModelEdit(model, staged.plan.rows, rows), rows=rows)


def view_and_model(tokenizer: AnyTokenizer, model: Any) -> tuple[TokenizerView, AnyModel | None]:
    """The tokenizer's view and the model that reads its ids. Two that do not belong together are refused."""
    model = text_model(model)
    if isinstance(model, StaticModel) and tokenizer is model.module.tokenizer:
        tokenizer = model.wrapped_tokenizer()
    view = TokenizerView(tokenizer)
    warn_of_stale_files(view)
    if model is not None and view.wrapper is not None:
        check_match(model, view, view.rounds, view.size, final=False)
        view.model_writes = model.can_generate()
    return view, model
