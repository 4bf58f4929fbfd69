"""Refusing a checkpoint whose ids mean other tokens. No callback event comes early enough, or is told its path."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from .._compat import wrap_method
from ..errors import VocabExtenderError
from ..record import KEY, digest_of, read_rounds, tokens_of
from ..undo import Undo


def guard_checkpoints(trainer: Trainer, digest: str, undo: Undo) -> None:
    wrap_method(trainer, "train", partial(_train, trainer, digest), undo)


def _train(
    trainer: Trainer,
    digest: str,
    train: Callable[..., TrainOutput],
    resume_from_checkpoint: str | bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> TrainOutput:
    folder: Any
    folder, output = resume_from_checkpoint, str(trainer.args.output_dir)
    if folder is True:
        folder = Path(output).is_dir() and get_last_checkpoint(output)
    if folder and Path(folder).is_dir() and _digest_in(Path(folder)) != digest:
        raise VocabExtenderError(
            f"The checkpoint {folder} was trained with other new tokens than this run's data and options give, so "
            "its ids would mean other tokens. Resume with the same data and options. To go on with new data, "
            "load the model and the tokenizer from the checkpoint and start a new run."
        )
    return train(resume_from_checkpoint, *args, **kwargs)


def _digest_in(checkpoint: Path) -> str:
    def read(name: str) -> dict[str, Any]:
        return json.loads((checkpoint / name).read_bytes()) if (checkpoint / name).is_file() else {}

    kept = read("trainer_state.json").get("stateful_callbacks", {}).get(KEY)
    return kept["digest"] if kept else digest_of(tokens_of(read_rounds(read("tokenizer_config.json"))))
