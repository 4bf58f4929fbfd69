"""Giving a model a row for each id of its tokenizer."""

from collections.abc import Sequence

import torch

from .._compat import replace_data
from ..config import AnyModel
from ..errors import VocabExtenderError, warn
from ..record import KEY, model_record, tokens_of
from ..report.results import NewToken
from ..undo import Undo
from .adapter import adapter_edit, check_adapter, has_adapter
from .configs import check_id_ranges, configs_of, named_ids, pooling_fixes, rows_after_vocabulary, suppressed_ids
from .frozen import FROZEN, AdapterWatch
from .layers import input_height
from .matching import Vocabulary, check_match, count_with_rows
from .rows import Rows, tensors_by_role
from .starting_rows import neutral_rows, padding_row, starting_rows
from .tensors import Layout, TokenTensor, layout_for


class ModelEdit:
    """Grown copies of a model's token tensors. Making one changes nothing."""

    def __init__(self, model: AnyModel, vocabulary: Vocabulary, *, trains: bool = True) -> None:
        check_match(model, vocabulary, final=True)
        self.model, self.tokens, self.trains = model, tokens_of(vocabulary.rounds), trains
        self.rounds = vocabulary.rounds
        missing = set(self.tokens[count_with_rows(model, vocabulary) :])
        pending = [part for entry in vocabulary.rounds if (part := [t for t in entry.tokens if t in missing])]
        self.layout = Layout([], [])
        height = max(input_height(model), vocabulary.size)
        padded = height + -height % (vocabulary.multiple or 1)
        if pending or padded > height:
            _check_ids_are_free(model, missing)
            self.layout = check_can_grow(model, vocabulary, padded if padded > height else vocabulary.size)
        elif lacks := max(vocabulary.size - input_height(model), 0):
            try:
                self.layout = check_can_grow(model, vocabulary, vocabulary.size)
            except VocabExtenderError as error:  # As published, such ids are unused, so the model may do without.
                warn(f"The tokenizer's last {lacks:,} ids have no rows, and the model will fail on them. {error}")
        tensors = self.layout.tensors
        self.suppressed = suppressed_ids(model, vocabulary.size, range(height, padded))
        self.new_ids = sorted(token.id for token in missing)
        ids = {token.id for token in self.tokens} | set(range(input_height(model), vocabulary.size) if tensors else ())
        self.adapter = adapter_edit(model, vocabulary, ids, tensors) if trains and has_adapter(model) else None
        first_new = self.tokens[0].id if self.tokens else 0
        own = rows_after_vocabulary(model) if tensors else 0
        self.grown = [(item.tensor, _grown(item, pending, vocabulary.size, first_new, own)) for item in tensors]
        self.num_new_parameters = sum(new.numel() - old.numel() for old, new in self.grown)
        matrices = (item.tensor for item in tensors if item.tensor is getattr(item.owner, "weight", None))
        if pending and trains and not self.adapter and not all(matrix.requires_grad for matrix in matrices):
            warn(FROZEN)

    def start_from(self, rows: Rows) -> None:
        """Take these rows for the tokens that have none yet, unless they are of another width."""
        wanted = set(self.new_ids)
        places = [place for place, index in enumerate(rows.ids) if index in wanted]
        for role, tensors in tensors_by_role(self.model).items():
            for data in (data for old, data in self.grown if any(old is tensor for tensor in tensors)):
                if role in rows.values and rows.values[role].shape[1:] == data.shape[1:]:
                    data[[rows.ids[place] for place in places]] = rows.values[role][places].to(data)

    def grow(self, undo: Undo) -> None:
        undo.remember(*self.model.modules(), *configs_of(self.model))
        for tensor, data in self.grown:
            replace_data(tensor, data, undo)
        for owner, name, value in self.layout.sizes:
            setattr(owner, name, value)

    def commit(self, undo: Undo) -> None:
        self.grow(undo)
        if self.suppressed is not None:
            undo.set(self.model.generation_config, "suppress_tokens", self.suppressed or None)
        if self.tokens:
            setattr(self.model.config, KEY, model_record(self.tokens))
        if self.adapter:
            self.adapter.commit(undo)
        elif self.new_ids and self.trains:
            AdapterWatch(self.model)


def check_can_grow(model: AnyModel, vocabulary: Vocabulary, size: int) -> Layout:
    """The model's layout for `size` ids, or the reason why it cannot have them."""
    if has_adapter(model):
        check_adapter(model, growing=True)
    check_id_ranges(model, size - 1)
    layout = layout_for(model, size)
    return Layout(layout.tensors, layout.sizes + pooling_fixes(model, vocabulary.end_id))


def _check_ids_are_free(model: AnyModel, tokens: set[NewToken]) -> None:
    named = named_ids(model)
    for index in sorted(named.keys() & {token.id for token in tokens}):
        raise VocabExtenderError(
            f"The tokenizer was extended without this model, and gave away id {index}, which is the model's "
            f"{named[index]}. Load the original tokenizer, and extend the two together."
        )


@torch.no_grad()
def _grown(
    item: TokenTensor, pending: Sequence[Sequence[NewToken]], size: int, first_new: int, own: int
) -> torch.Tensor:
    old = item.tensor.detach().movedim(item.axis, 0)
    new = old.new_zeros(item.length, *old.shape[1:])
    new[: len(old)] = old
    matrix = new.view(len(new), -1)
    taken = {token.id for tokens in pending for token in tokens}
    if others := [index for index in range(len(old), len(new)) if index not in taken]:
        matrix[others] = neutral_rows(matrix[: len(old)], others)
    if len(new) > max(size, len(old)) and matrix.is_floating_point():
        matrix[max(size, len(old)) :] = padding_row(matrix[: min(size, len(old))])
    if (own := min(own, len(new) - size)) > 0:
        new[-own:] = old[-own:]
    for tokens in pending:
        matrix[[token.id for token in tokens]] = starting_rows(matrix, tokens, item.feeds_output, first_new)
    return new.movedim(0, item.axis).contiguous()
