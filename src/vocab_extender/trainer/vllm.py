"""A trainer that generates with vLLM. That loads the model from disk, and is then sent each weight under its name."""

from contextlib import suppress
from typing import Any

from transformers import Trainer

from .._utils.peft_internals import NOT_FOR_VLLM, base_of, is_wrapped
from ..errors import VocabExtenderError
from ..model.edit import ModelEdit
from ..model.layers import is_tied


def check_vllm_follows(trainer: Trainer, edit: ModelEdit) -> None:
    """Refuse a committed `edit` that vLLM would not get."""
    args, model = trainer.args, edit.model
    # The asynchronous trainers always use it, and so have no switch.
    if not getattr(args, "use_vllm", hasattr(args, "vllm_server_base_url")):
        return
    problems = []
    # A server may have been started from any folder.
    if edit.plan.start or (getattr(args, "vllm_mode", None) == "colocate" and _has_other_size_on_disk(model)):
        problems.append(
            "vLLM loads the model from disk, where it has the old vocabulary. Extend and save it first, with "
            "`vocab-extender extend DATA --model NAME --output DIR`, then train from DIR."
        )
    if any(map(is_wrapped, model.modules())):
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        names = [path.rpartition(".")[2] for path, part in base_of(model).named_modules() if part in layers]
        tying = " and ensure_weight_tying=True" if is_tied(model) else ""
        problems.append(
            f"{NOT_FOR_VLLM} Train those "
            f"layers whole, with modules_to_save={names}{tying} in a new LoraConfig. If an adapter has trained the "
            "rows already, merge it with `vocab-extender export`, and train from that folder without this callback."
        )
    if problems:
        raise VocabExtenderError(" ".join(problems))


def _has_other_size_on_disk(model: Any) -> bool:
    with suppress(OSError, ValueError):
        saved = type(model.config).from_pretrained(model.name_or_path)
        return saved.get_text_config().vocab_size != model.config.get_text_config().vocab_size
    return False
