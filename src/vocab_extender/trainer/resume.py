"""Resuming with the checkpoint's own tokens. No callback event comes early enough, or is told its path."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig, Trainer
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from .._utils.characters import marks_of
from .._utils.compat import wrap_method
from .._utils.peft_internals import active_adapter
from .._utils.undo import Undo, all_or_nothing
from ..auditing.scan import scan
from ..errors import VocabExtenderError
from ..model.adapter import has_adapter, hold_rows
from ..model.layers import text_model
from ..planning.plan import PlanData, Replacement
from ..planning.planner import empty_plan
from ..tokenizer.record import KEY, Round, budgets_of, digest_of, read_rounds, read_trim, same_compression, tokens_of
from ..tokenizer.view import TokenizerView
from .attachment import Attachment
from .extend_trainer import extend_trainer
from .optimizer import update_optimizer
from .trainer_sets import tokenizer_of


def watch_checkpoints(trainer: Trainer, attachment: Attachment, undo: Undo) -> None:
    wrap_method(trainer, "train", partial(_train, trainer, attachment), undo, pickles=True)


def _train(
    trainer: Trainer,
    attachment: Attachment,
    train: Callable[..., TrainOutput],
    resume_from_checkpoint: str | bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> TrainOutput:
    folder: Any = resume_from_checkpoint
    if folder is True:
        output = str(trainer.args.output_dir)
        folder = get_last_checkpoint(output) if Path(output).is_dir() else None
    if folder and Path(folder).is_dir():
        _follow_checkpoint(trainer, attachment, folder)
    return train(resume_from_checkpoint, *args, **kwargs)


def _follow_checkpoint(trainer: Trainer, attachment: Attachment, checkpoint: str) -> None:
    """Give the Trainer the checkpoint's tokens and trainable rows, or raise if it cannot have them."""
    folder, view = Path(checkpoint), TokenizerView(tokenizer_of(trainer))
    _check_same_trim(folder, view)
    if _digest_in(folder) != digest_of(attachment.tokens):
        if (plan := _plan_of_checkpoint(folder, view, attachment)) is None:
            raise VocabExtenderError(
                f"The checkpoint {checkpoint} was trained with other new tokens than this run's data and options give, "
                "so its ids would mean other tokens. Resume with the same data and options. If they are the same, or "
                "to start a new run on new data, load the model and the tokenizer from the checkpoint."
            )
        try:
            extend_trainer(trainer, attachment, plan)
        except VocabExtenderError as error:
            raise VocabExtenderError(
                f"The checkpoint {checkpoint} has tokens of its own, and this Trainer cannot take them over. Load the "
                f"model and the tokenizer from the checkpoint, and resume with those. ({error})"
            ) from error
        vars(attachment.callback)["extension"] = attachment.extension
    if (path := folder / "adapter_config.json").is_file():
        _hold_the_same_rows(trainer, _read(path).get("trainable_token_indices") or {})


def _check_same_trim(folder: Path, view: TokenizerView) -> None:
    records = [_state_in(folder), *(_read(folder / name).get(KEY) for name in ("tokenizer_config.json", "config.json"))]
    if next(filter(None, map(read_trim, records)), None) != view.trim:
        raise VocabExtenderError(
            f"The checkpoint {folder} is from before or after another trim than this run's, so its ids would mean "
            "other tokens. Load the model and the tokenizer from the checkpoint, or start a new run."
        )


def _hold_the_same_rows(trainer: Trainer, saved: object) -> None:
    """The checkpoint's adapter and optimizer fit only its own rows, and an earlier release trained no old ones."""
    model = text_model(trainer.model)
    held = getattr(active_adapter(model)[1], "trainable_token_indices", None) if has_adapter(model) else None
    if not isinstance(held, dict) or not isinstance(saved, dict) or saved == held or not saved.keys() <= held.keys():
        return
    with all_or_nothing() as undo:
        undo.remember(*model.modules(), active_adapter(model)[1])
        parameters = dict(model.named_parameters())
        hold_rows(model, saved, undo)
        if trainer.optimizer is not None:
            update_optimizer(trainer.optimizer, model, parameters, undo)


def _plan_of_checkpoint(folder: Path, view: TokenizerView, attachment: Attachment) -> PlanData | None:
    """The plan to take over its tokens, if they were learned from this run's data, as by another release or fit."""
    if not (folder / "tokenizer.json").is_file() or view.has_python:
        return None
    saved = (folder / "tokenizer.json").read_text("utf-8")
    rounds, theirs = read_rounds(_read(folder / "tokenizer_config.json")), view.preview_json(saved)
    if any(entry.replaced or entry.inserted for entry in (*rounds, *view.rounds)):  # Only the last rows can go.
        return None
    first = min(token.id for token in (*tokens_of(rounds), *attachment.tokens))
    same_base = all(theirs.backend.id_to_token(index) == view.backend.id_to_token(index) for index in range(first))
    if not same_base or _digest_in(folder) != digest_of(tokens_of(rounds)):
        return None
    their_characters, characters = _lost_characters(rounds, theirs), _lost_characters(view.rounds, view)
    if view.cuts_long_words and not theirs.cuts_long_words:  # What is lost in a long phrase shows only once it is cut.
        characters &= their_characters
    # Where a fit took back every token, the tokenizer has no record of the budget.
    their_budgets = budgets_of(rounds) | _state_in(folder).get("compressed", {})
    same_budgets = same_compression(their_budgets, budgets_of(view.rounds) | attachment.compressed)
    if their_characters != characters or _special_tokens(theirs) != _special_tokens(view) or not same_budgets:
        return None
    has_config = (folder / "config.json").is_file()
    height = (
        AutoConfig.from_pretrained(folder).get_text_config().vocab_size
        if has_config
        else _state_in(folder).get("height")
    )
    plan = empty_plan(scan(None, view, attachment.request.options), None, view, attachment.request.options)
    tokens = tuple(replace(token, surface=theirs.surface(token.text)) for token in tokens_of(rounds))
    return replace(plan, new_tokens=tokens, replacement=Replacement(saved, rounds, height))


def _lost_characters(rounds: Sequence[Round], view: TokenizerView) -> set[str]:
    """The characters that the data lost. Any release gives them tokens, whatever else it chooses."""
    surfaces = {view.surface(t.text) or "" for t in tokens_of(rounds) if t.basis != "spelling" and t.count}
    # Whether marks and white space are kept, and in which tokens, differs between releases.
    return {text for text in surfaces if len(text) == 1 and not marks_of(text) and not text.isspace()}


def _special_tokens(view: TokenizerView) -> set[str]:
    return {token.content for token in view.added if token.special}


def _state_in(folder: Path) -> dict[str, Any]:
    return _read(folder / "trainer_state.json").get("stateful_callbacks", {}).get(KEY) or {}


def _digest_in(folder: Path) -> str:
    kept = _state_in(folder)
    return kept["digest"] if kept else digest_of(tokens_of(read_rounds(_read(folder / "tokenizer_config.json"))))


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
