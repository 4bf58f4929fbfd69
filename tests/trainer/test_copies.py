"""A Trainer that holds the callback can be copied and pickled."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from accelerate.state import GradientState
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_model, make_tokenizer, make_trainer
from peft import LoraConfig, get_peft_model

from vocab_extender import VocabExtender, VocabExtenderError


def model_init():
    return make_model(make_tokenizer("bpe"))


def build(folder, kind, callback):
    tokenizer, model = make_tokenizer("bpe"), None if kind == "model_init" else model_init()
    if kind == "lora":
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    train = Dataset.from_dict({"text": LOSSY + CLEAN}).map(lambda example: tokenizer(example["text"]))
    return make_trainer(folder, tokenizer, model, train, callback, model_init=model_init if model is None else None)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
@pytest.mark.parametrize("kind", ["plain", "lora", "model_init"])
def test_the_copy_trains_saves_and_guards_its_own_model(tmp_path, kind, duplicate):
    GradientState._reset_state()  # Earlier runs leave weak references there, which stop any pickling.
    original = build(tmp_path, kind, VocabExtender())
    start = original.model.get_output_embeddings().weight.detach().clone()
    other = duplicate(original)
    other.train()
    assert (other.model.get_output_embeddings().weight[-1] != start[-1]).any()
    assert other.state.log_history[0]["vocab/new_tokens"] == 5
    assert torch.equal(original.model.get_output_embeddings().weight, start) and not original.state.log_history

    saved = []
    for trainer, folder in (original, tmp_path / "a"), (other, tmp_path / "b"):
        trainer.save_model(folder)
        saved.append(next(folder.glob("*.safetensors")).read_bytes())
    assert saved[0] != saved[1]
    with pytest.raises(VocabExtenderError, match="would mean other tokens"):
        other.train(str(tmp_path))


def test_the_callback_keeps_no_model_alive(tmp_path):
    callback = VocabExtender()
    model = weakref.ref(build(tmp_path, "plain", callback).model)
    gc.collect()
    assert model() is None and callback.extension.new_tokens
