"""The model's part of a plan: whether it belongs to the tokenizer, and which of its rows must start."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

import torch

from .._utils.compat import is_sharded
from ..errors import VocabExtenderError, warn
from ..options import AnyModel, Options
from ..planning.plan import PlanData, Replacement, RowPlan
from ..tokenizer.family import RESERVED, Added
from ..tokenizer.record import Round, digest_of, first_tokens, inserted_ids, tokens_of
from ..tokenizer.view import TokenizerView
from ..tokenizer.whisper import NO_TIMES, START
from .configs import named_ids, vocabulary_size
from .layers import input_height
from .record import read_model_record, read_model_trim
from .rows import tensors_by_role
from .starting_rows import mean_row
from .untrained_rows import untrained_rows

MOST_WITHOUT_ROWS = 4  # Some published tokenizers have a token or two that their model has no row for.
UNTRAINED_DISTANCE = 1e-3  # Of a row's usual length. The noise of a stock resize is about 3e-5 of it.


def plan_rows(plan: PlanData, view: TokenizerView, model: AnyModel | None, options: Options) -> PlanData:
    """The plan with its `rows` for this model. Those of its own tokens start, and so do any that the model lacks."""
    if model is None:
        return plan
    plan = _around_reserved_ids(plan, named_ids(model))
    if plan.replacement and plan.replacement.old_ids:
        rows = _rows_for_trim(model, view, plan.replacement)
    elif plan.replacement:
        rows = _rows_for_checkpoint(model, view, plan.replacement)
    else:
        rows = rows_for(model, view, plan.rounds_after(view))
    return replace(plan, rows=replace(rows, multiple=options["pad_to_multiple_of"]))


def rows_for(model: AnyModel, view: TokenizerView, rounds: tuple[Round, ...]) -> RowPlan:
    """What gives the model a row for each token of `rounds`, of which `view` may lack the last."""
    rows = _base_row_plan(view, rounds)
    check_match(model, view, rounds, rows.size, final=True)
    unrecorded = ids_without_record(model, rounds)
    if inserted_ids(rounds):
        return replace(rows, start=unrecorded - _inserted_earlier(model, view, rounds, unrecorded))
    # An id that the tokenizer had before this plan may have been trained by code that leaves no record, such as PEFT's.
    height = input_height(model)
    existing = [token.id for token in tokens_of(view.rounds) if token.id in unrecorded and token.id < height]
    kept = set(existing) - _never_trained(model, existing) - _untrained_reused_ids(model, view, existing)
    named = named_ids(model)
    # A config may name a new marker whose row is trained, as the end of a text. It never names another new token.
    if clashes := (named.keys() & unrecorded) - (kept & rows.added_ids):
        index = min(clashes)
        raise VocabExtenderError(
            f"The tokenizer was extended without this model, and gave away id {index}, which is the model's "
            f"{named[index]}. Load the original tokenizer, and extend the two together."
        )
    if kept:
        warn(
            f"The model has no record of {len(kept):,} of the tokenizer's new tokens, but it has rows for them. Those "
            "may be trained, so they are kept as they are."
        )
    return replace(rows, start=unrecorded - kept, num_kept=len(kept))


def _inserted_earlier(
    model: AnyModel, view: TokenizerView, rounds: Sequence[Round], unrecorded: frozenset[int]
) -> frozenset[int]:
    """Whisper's unrecorded new ids that the model has rows for. Its configs show whether its ids have moved."""
    earlier = unrecorded.intersection(inserted_ids(rounds[: len(view.rounds)]))
    if not earlier or read_model_record(model.config)[0] or input_height(model) < view.size:
        return frozenset()
    no_times = getattr(getattr(model, "generation_config", None), "no_timestamps_token_id", view.added_ids[NO_TIMES])
    if (model.config.decoder_start_token_id, no_times) != (view.added_ids[START], view.added_ids[NO_TIMES]):
        raise VocabExtenderError(
            "The model was resized by other code, which put its new rows last. Whisper's go before its special "
            "tokens. Load the model again, and call extend(None, tokenizer, model) in place of resizing it."
        )
    return earlier


def ids_without_record(model: AnyModel, rounds: Sequence[Round]) -> frozenset[int]:
    """The ids of the new tokens that the model's record does not count."""
    return frozenset(token.id for token in tokens_of(rounds)[read_model_record(model.config)[0] :])


def check_match(model: AnyModel, view: TokenizerView, rounds: Sequence[Round], size: int, *, final: bool) -> None:
    """Refuse the model of another tokenizer. Until `final`, a plan may add a round."""
    tokens, height = tokens_of(rounds), input_height(model)
    recorded, digest = read_model_record(model.config)
    if (trim := read_model_trim(model.config)) != view.trim and (trim or height > size):
        raise VocabExtenderError(
            "The model and the tokenizer were not trimmed together, so their ids mean other tokens. Load both from "
            "the folder that you saved after the trim."
        )
    if (final or recorded <= len(tokens)) and digest != digest_of(first_tokens(rounds, recorded)):
        raise VocabExtenderError(
            f"The model has rows for {recorded:,} new tokens, and with this tokenizer and data those ids would mean "
            "other tokens. Load the tokenizer that was saved with the model."
        )
    unrecorded = ids_without_record(model, rounds)
    lacks_ordinary_rows = set(range(height, size)) - unrecorded - set(view.added_ids.values())
    if lacks_ordinary_rows and size - height - len(unrecorded) > MOST_WITHOUT_ROWS:
        raise VocabExtenderError(
            f"The model does not match its tokenizer: it has {height:,} rows for {size - len(unrecorded):,} tokens. "
            "Load both from the same place."
        )
    if height - size - max(recorded - len(tokens), 0) > max(1024, height // 25):
        raise VocabExtenderError(
            f"The model does not match its tokenizer: it has {height:,} rows for only {size:,} tokens, and new "
            "tokens would overwrite trained rows. Load both from the same place."
        )


def _base_row_plan(view: TokenizerView, rounds: tuple[Round, ...]) -> RowPlan:
    """A plan in which no row starts yet."""
    loaded_with = repr(view.wrapper.init_kwargs)
    return RowPlan(
        rounds,
        size=max([view.size, *(t.id + 1 for t in tokens_of(rounds))]) + len(inserted_ids(rounds[len(view.rounds) :])),
        start=frozenset(),
        end_id=view.wrapper.eos_token_id,
        trim=view.trim,
        added_ids=frozenset(view.added_ids.values()),
        late_ids=frozenset(index for text, index in view.added_ids.items() if text not in loaded_with),
    )


def _rows_for_trim(model: AnyModel, view: TokenizerView, replacement: Replacement) -> RowPlan:
    """A tokenizer's last ids may have no rows, and then still have none."""
    old_size = vocabulary_size(model)
    old_ids = tuple(index for index in replacement.old_ids if index < old_size)
    end_id = old_ids.index(view.wrapper.eos_token_id) if view.wrapper.eos_token_id in old_ids else None
    return RowPlan(
        replacement.rounds,
        size=len(old_ids),
        start=frozenset(),
        end_id=end_id,
        num_dropped=old_size - len(old_ids),
        old_ids=old_ids,
        trim=replacement.trim,
    )


def _rows_for_checkpoint(model: AnyModel, view: TokenizerView, replacement: Replacement) -> RowPlan:
    """The checkpoint will overwrite the values, so what counts is that the shapes become its own."""
    ours, theirs = (set(tokens_of(rounds)) for rounds in (view.rounds, replacement.rounds))
    first = min(
        entry.tokens[0].id for entry in (*view.rounds, *replacement.rounds) if set(entry.tokens) & (ours ^ theirs)
    )
    start = frozenset(token.id for token in theirs if token.id >= first)
    size, height = max(start, default=first - 1) + 1, input_height(model)
    wanted = replacement.height or (size if height == view.size else height)
    rows = _base_row_plan(view, replacement.rounds)
    return replace(
        rows,
        size=size,
        start=start,
        replaced_from=first,
        freed=range(size, view.size),
        num_dropped=max(height - wanted, 0),
    )


def _untrained_reused_ids(model: AnyModel, view: TokenizerView, ids: list[int]) -> set[int]:
    """The reused ids whose rows are still untrained. A code starts as the mean row, so its row shows nothing."""
    reused = {t.id for entry in view.rounds if entry.replaced for t in entry.tokens if t.pieces}.intersection(ids)
    return reused & untrained_rows(model, view.size, ()).inputs if reused else reused


def _never_trained(model: AnyModel, ids: list[int]) -> set[int]:
    """The ids whose rows, in every matrix, are zeros or the mean row, as `resize_token_embeddings` leaves them."""
    matrices = [t.detach() for tensors in tensors_by_role(model).values() for t in tensors if t.dim() == 2]
    if not ids or not matrices:
        return set()
    if any(m.is_meta or is_sharded(m) or not m.is_floating_point() or len(m) <= max(ids) for m in matrices):
        return set()
    is_blank = torch.ones(len(ids), dtype=torch.bool)
    for matrix in matrices:
        rows, mean = matrix[ids].float(), mean_row(matrix)
        usual_length = matrix[:: len(matrix) // 1000 + 1].float().norm(dim=1).mean()
        tolerance = UNTRAINED_DISTANCE * usual_length + torch.finfo(matrix.dtype).eps * mean.norm()
        is_blank &= (((rows - mean).norm(dim=1) <= tolerance) | ~rows.any(dim=1)).cpu()
    return {index for index, blank in zip(ids, is_blank.tolist(), strict=True) if blank}


def _around_reserved_ids(plan: PlanData, reserved: Container[int]) -> PlanData:
    """The plan with its tokens moved past the ids that the model keeps. Special tokens hold those places."""
    if plan.replacement or plan.edit.own_ids or not any(token.id in reserved for token in plan.new_tokens):
        return plan
    texts, scores, added = list(plan.edit.tokens), list(plan.edit.scores), list(plan.edit.added)
    first = index = plan.new_tokens[0].id
    tokens = []
    for token in plan.new_tokens:
        while index in reserved:
            added.append(Added(f"{RESERVED}{index}|>", special=True))
            texts.insert(index - first, added[-1].text)
            if scores:
                scores.insert(index - first, min(scores))
            index += 1
        tokens.append(replace(token, id=index))
        index += 1
    edit = replace(plan.edit, tokens=tuple(texts), scores=tuple(scores), added=tuple(added))
    return replace(plan, new_tokens=tuple(tokens), edit=edit)
