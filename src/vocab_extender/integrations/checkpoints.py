"""Keeping the model and the vocabulary in step through `model_init`, checkpoints and a user's optimizer."""

import json
import warnings
from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import get_last_checkpoint

from ..apply import growth_for
from ..embeddings.edit import digest_of
from ..embeddings.tensors import plain_layers
from ..errors import VocabExtenderError
from ..planning.planner import Plan
from ..record import KEY, Round, read_record


def vocabulary_digest(rounds: Sequence[Round]) -> str:
    return digest_of([token for entry in rounds for token in entry.tokens])


def grow_each_new_model(trainer: Any, plan: Plan) -> None:
    """`model_init` builds a fresh model for every `train()` and every trial of a search."""
    make = trainer.model_init

    @wraps(make)  # The Trainer counts the function's arguments.
    def model_init(*trial: Any) -> Any:
        model = make(*trial)
        growth_for(model, plan).apply()
        return model

    trainer.model_init = model_init


def guard_checkpoints(trainer: Any, digest: str) -> None:
    """Check a checkpoint before it is loaded. No callback event comes that early, or is told its path."""
    train = trainer.train

    @wraps(train)
    def guarded(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = Path(trainer.args.output_dir).is_dir() and get_last_checkpoint(trainer.args.output_dir)
        if folder and Path(folder).is_dir() and _digest_in(Path(folder)) != digest:
            raise VocabExtenderError(
                f"The checkpoint {folder} was trained with other new tokens than this run's data and options give, so "
                "its ids would mean other tokens. Resume with the same data and options. To go on with new data, "
                "load the model and the tokenizer from the checkpoint and start a new run."
            )
        return train(resume_from_checkpoint, *args, **kwargs)

    trainer.train = guarded


def _digest_in(checkpoint: Path) -> str:
    def read(name: str) -> dict[str, Any]:
        return json.loads((checkpoint / name).read_bytes()) if (checkpoint / name).is_file() else {}

    kept = read("trainer_state.json").get("stateful_callbacks", {}).get(KEY)
    return kept["digest"] if kept else vocabulary_digest(read_record(read("tokenizer_config.json")))


def update_optimizer(optimizer: torch.optim.Optimizer, model: Any, before: dict[str, torch.nn.Parameter]) -> None:
    """Give a user's optimizer the parameters that extending made, and room for the new rows in its state."""
    held = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if "trainable_tokens_delta" in name and id(parameter) not in held:
            group = held.get(id(before.get(name)), optimizer.param_groups[0])
            group["params"][:] = [*(old for old in group["params"] if old is not before.get(name)), parameter]
            optimizer.state.pop(before.get(name), None)  # type: ignore[arg-type]
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if torch.is_tensor(value) and value.dim() == parameter.dim() > 0 and len(value) < len(parameter):
                state[key] = torch.cat([value, value.new_zeros(len(parameter) - len(value), *value.shape[1:])])
    weight = plain_layers(model.get_input_embeddings())[0].weight
    if weight.requires_grad and id(weight) not in held:
        warnings.warn(
            "Your optimizer does not hold the embeddings, so the rows of the new tokens cannot train. Add "
            "model.get_input_embeddings().parameters() to it.",
            stacklevel=2,
        )
