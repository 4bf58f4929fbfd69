"""What a script built with Whisper's old ids before they moved: its collator, and its own generation config."""

from typing import Any

from .._utils.undo import Undo
from ..model.configs import id_attributes, shifted_fields
from ..tokenizer.record import inserted_ids, shifted_ids
from ..tokenizer.view import TokenizerView
from ..tokenizer.whisper import END, NO_TIMES, START

MEANINGS = {"decoder_start_token_id": START, "no_timestamps_token_id": NO_TIMES, "eos_token_id": END}


def move_settings(trainer: Any, view: TokenizerView, undo: Undo) -> None:
    """`view` is of the extended tokenizer. `Seq2SeqTrainer` gives its config to the model after our callback."""
    _move(trainer.data_collator, view, undo)
    if getattr(trainer.args, "generation_config", None) is not None:
        undo.set(trainer.args, "generation_config", trainer.load_generation_config(trainer.args.generation_config))
        _move(trainer.args.generation_config, view, undo)


def _move(owner: object, view: TokenizerView, undo: Undo) -> None:
    """Move the ids in `owner`'s attributes. Those in `MEANINGS` tell which extensions it has missed."""
    values = getattr(owner, "__dict__", {})
    known = {values[name]: view.added_ids[text] for name, text in MEANINGS.items() if type(values.get(name)) is int}
    for number in reversed(range(len(view.rounds) + 1)):
        missed = inserted_ids(view.rounds[number:])
        size = view.size - len(missed)
        new_ids = shifted_ids(size, missed)
        if all(old < size and new_ids[old] == now for old, now in known.items()):
            if missed:
                texts = {index: str(view.backend.id_to_token(index)) for index in missed}
                for _, name, value in shifted_fields(id_attributes([owner], size), size, texts):
                    undo.set(owner, name, value)
            return
