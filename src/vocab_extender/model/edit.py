"""Giving a model the rows that a plan says."""

import torch

from .._utils.compat import replace_data
from .._utils.undo import Undo
from ..errors import VocabExtenderError, warn
from ..options import AnyModel
from ..planning.plan import RowPlan, stop_ids
from ..tokenizer.record import KEY, shifted_ids, with_trim
from .adapter import adapter_edit, check_adapter, has_adapter
from .configs import (
    check_id_ranges,
    configs_of,
    model_fields,
    pooling_fixes,
    renumbered,
    rows_after_vocabulary,
    shifted_fields,
    vocabulary_size,
)
from .frozen_rows import FROZEN, is_frozen, watch_for_adapter
from .layers import input_height
from .record import model_record, read_untrained
from .rows import Rows, tensors_by_role
from .starting_rows import mean_row, neutral_rows, padding_row, starting_rows
from .tensors import Layout, TokenTensor, layout_for
from .untrained_rows import empty_rows, is_readable


class ModelEdit:
    """Grown copies of a model's token tensors. Making one changes nothing.

    A row starts from `rows` if that has it, and else from its token's pieces.
    """

    def __init__(self, model: AnyModel, plan: RowPlan, rows: Rows | None = None, *, trains: bool = True) -> None:
        self.model, self.plan, self.trains = model, plan, trains
        old_height = input_height(model) - plan.num_dropped
        height = max(old_height + len(plan.inserted), plan.size)
        self.padding = range(height, height + -height % (plan.multiple or 1))
        self.reused_padding = _reused_padding(model, plan)
        self.layout = _layout(model, plan, self.padding)
        tensors = self.layout.tensors
        self.adapter = None
        if trains and has_adapter(model):
            appended = range(old_height + len(plan.inserted), plan.size) if tensors else ()
            ids = {token.id for token in plan.tokens}.union(appended)
            self.adapter = adapter_edit(model, plan, ids, tensors)
        num_trailing = rows_after_vocabulary(model) if tensors else 0
        if plan.old_ids:
            self.grown = [(item.tensor, _trimmed(item, plan)) for item in tensors]
        else:
            self.grown = [(item.tensor, _grown(item, plan, num_trailing)) for item in tensors]
        self.restarted = _restarted(model, plan.empty)
        self.num_new_parameters = sum(new.numel() - old.numel() for old, new in self.grown)
        if rows is not None:
            self._start_from(rows)
        if trains and not self.adapter:
            matrices = (item.tensor for item in tensors if item.tensor is getattr(item.owner, "weight", None))
            new_rows_are_frozen = plan.start and not all(matrix.requires_grad for matrix in matrices)
            if new_rows_are_frozen or (plan.untrained_markers and is_frozen(model)):
                warn(FROZEN)

    def _start_from(self, rows: Rows) -> None:
        """A reference model may be of another width than the one that `rows` come from. It then keeps the means."""
        places = [place for place, index in enumerate(rows.ids) if index in self.plan.start]
        for role, tensors in tensors_by_role(self.model).items():
            for data in (data for old, data in self.grown if any(old is tensor for tensor in tensors)):
                if role in rows.values and rows.values[role].shape[1:] == data.shape[1:]:
                    data[[rows.ids[place] for place in places]] = rows.values[role][places].to(data)

    def grow(self, undo: Undo) -> None:
        undo.remember(*self.model.modules(), *configs_of(self.model), *(owner for owner, _, _ in self.layout.sizes))
        for tensor, data in self.grown:
            replace_data(tensor, data, undo)
        for owner, name, value in self.layout.sizes:
            setattr(owner, name, value)

    def commit(self, undo: Undo) -> None:
        plan, config = self.plan, self.model.config
        self.grow(undo)
        if not plan.old_ids:
            self._suppress_padding(undo)
        if plan.stop_id is not None:
            stop_at(self.model, plan.stop_id, undo)
        for matrix, ids, values in self.restarted:
            undo.callback(matrix.data.__setitem__, ids, matrix.data[ids])
            matrix.data[ids] = values
        if plan.tokens or plan.untrained or plan.trim or hasattr(config, KEY):
            untrained = plan.untrained | read_untrained(config)
            if plan.old_ids:
                untrained = frozenset(new for new, old in enumerate(plan.old_ids) if old in untrained)
            elif plan.inserted:
                new_ids = shifted_ids(plan.size, plan.inserted)
                untrained = frozenset(new_ids[index] for index in untrained)
            setattr(config, KEY, with_trim(model_record(plan.tokens, untrained), plan.trim))
        if plan.old_ids:  # An adapter would name the model that this was loaded from as its base.
            config.name_or_path = vars(self.model)["name_or_path"] = ""
        if self.adapter:
            self.adapter.commit(undo)
        elif self.trains and (ids_to_train := plan.start | plan.untrained_markers):
            watch_for_adapter(self.model, ids_to_train)

    def _suppress_padding(self, undo: Undo) -> None:
        """Keep `generate` from writing the new padding, and let it write the tokens that replace earlier padding."""
        if (settings := getattr(self.model, "generation_config", None)) is None:
            return
        old = list(settings.suppress_tokens or ())
        new = [*(index for index in old if index not in self.reused_padding), *self.padding]
        if (plan := self.plan).replaced_from is not None and (plan.multiple or plan.freed.stop in old):
            new = [*(index for index in old if index < plan.replaced_from), *range(plan.size, self.padding.stop)]
        if new != old:
            undo.set(settings, "suppress_tokens", new or None)


def _reused_padding(model: AnyModel, plan: RowPlan) -> range:
    """The ids of tokens that take the place of earlier padding, which is the run of suppressed ids at the end."""
    if plan.inserted:  # The padding moves along, and stays padding.
        return range(0)
    suppressed = getattr(getattr(model, "generation_config", None), "suppress_tokens", None) or ()
    # Lower ids were never padding. If one is suppressed, such as GPT-2's end of text, that is the user's wish.
    lowest = min([plan.size, *plan.first_ids, *plan.start, *plan.late_ids])
    first = input_height(model)
    while first > lowest and first - 1 in suppressed:
        first -= 1
    return range(first, plan.size)


def stop_at(model: AnyModel, index: int, undo: Undo) -> None:
    """Make `generate` stop at this id too. The end of text stays what it is, since models also pad and pool by it."""
    settings = getattr(model, "generation_config", None)
    if settings is not None and index not in stop_ids(settings):
        undo.set(settings, "eos_token_id", [*stop_ids(settings), index])


def check_can_grow(model: AnyModel, size: int, end_id: int | None, num_dropped: int = 0) -> Layout:
    """The model's layout for `size` ids, or the reason why it cannot have them."""
    if has_adapter(model):
        check_adapter(model, growing=True)
    check_id_ranges(model, size - 1)
    layout = layout_for(model, size, num_dropped)
    return Layout(layout.tensors, layout.sizes + pooling_fixes(model, end_id))


def _restarted(model: AnyModel, ids: frozenset[int]) -> list[tuple[torch.Tensor, list[int], torch.Tensor]]:
    """For each matrix, those of `ids` whose rows are empty in it, and the rows that they get."""
    matrices = {id(t): t for tensors in tensors_by_role(model).values() for t in tensors if ids and is_readable(t)}
    found = ((matrix, sorted(ids & empty_rows(matrix))) for matrix in matrices.values())
    return [(matrix, empty, neutral_rows(matrix.detach(), empty)) for matrix, empty in found if empty]


def _layout(model: AnyModel, plan: RowPlan, padding: range) -> Layout:
    """The tensors and attributes that `plan` changes. `padding` ends at the new height, even if it is empty."""
    if plan.old_ids:
        layout = layout_for(model, 0, plan.num_dropped, plan.old_ids)
        fields = renumbered(model_fields(model), plan.old_ids, vocabulary_size(model))
        return Layout(layout.tensors, layout.sizes + fields)
    if plan.inserted:
        layout = check_can_grow(model, padding.stop, plan.end_id)
        texts = {token.id: token.text for token in plan.tokens if token.id in plan.start}
        return Layout(layout.tensors, layout.sizes + shifted_fields(model_fields(model), vocabulary_size(model), texts))
    if plan.start and not (padding or plan.num_dropped) and max(plan.start) < plan.first_ids[0]:  # Reserved ids.
        check_id_ranges(model, max(plan.start))
        return layout_for(model, plan.size)
    if plan.start or padding or plan.num_dropped or plan.freed:
        return check_can_grow(model, padding.stop if padding else plan.size, plan.end_id, plan.num_dropped)
    if (lacking := plan.size - input_height(model)) > 0:
        try:
            return check_can_grow(model, plan.size, plan.end_id)
        except VocabExtenderError as error:  # As published, such ids are unused, so the model may do without.
            warn(f"The tokenizer's last {lacking:,} ids have no rows, and the model will fail on them. {error}")
    return Layout([], [])


def _trimmed(item: TokenTensor, plan: RowPlan) -> torch.Tensor:
    """The tensor's rows for the kept ids, and then any that the class keeps after the vocabulary."""
    old, end = item.tensor.detach(), plan.size + plan.num_dropped
    ids = torch.tensor([*plan.old_ids, *range(end, end + item.length - plan.size)][: item.length], device=old.device)
    if (ids[: plan.size] >= old.shape[item.axis]).any() or item.length < plan.size:
        raise VocabExtenderError(
            "The model has a table for only its first tokens, so it computes with the order of its ids. It cannot be "
            "trimmed."
        )
    return old.index_select(item.axis, ids.clamp(max=old.shape[item.axis] - 1))


@torch.no_grad()
def _grown(item: TokenTensor, plan: RowPlan, num_trailing: int) -> torch.Tensor:
    """The tensor with its new rows. The last `num_trailing` rows are the class's own, and stay last."""
    old = item.tensor.detach().movedim(item.axis, 0)[: item.length]
    if plan.inserted:
        old = _with_gaps(old, plan.inserted)
    new = old.new_zeros(item.length, *old.shape[1:])
    new[: len(old)] = old
    matrix = new.view(len(new), -1)
    if others := [index for index in range(len(old), len(new)) if index not in plan.start]:
        matrix[others] = neutral_rows(matrix[: len(old)], others)
    if len(new) > max(plan.size, len(old)) and matrix.is_floating_point():
        matrix[max(plan.size, len(old)) :] = padding_row(matrix[: min(plan.size, len(old))])
    if plan.freed and matrix.is_floating_point():  # An adapter's checkpoint would not overwrite them.
        matrix[plan.freed.start : plan.freed.stop] = padding_row(matrix[: plan.replaced_from])
    if (num_trailing := min(num_trailing, len(new) - plan.size)) > 0:
        new[-num_trailing:] = old[-num_trailing:]
    for entry, size in zip(plan.rounds, plan.first_ids, strict=True):  # Pieces may be tokens of an earlier round.
        if tokens := [token for token in entry.tokens if token.id in plan.start]:
            known = matrix[: plan.size if entry.inserted else size]
            matrix[[token.id for token in tokens]] = starting_rows(known, tokens, item.feeds_output, plan.first_ids[0])
    return new.movedim(0, item.axis).contiguous()


def _with_gaps(old: torch.Tensor, ids: list[int]) -> torch.Tensor:
    """The old rows around these ids. Those get the mean row for now, which leaves the mean as it was."""
    result = mean_row(old).to(old.dtype).expand(len(old) + len(ids), *old.shape[1:]).clone()
    result[shifted_ids(len(old), ids)] = old
    return result
