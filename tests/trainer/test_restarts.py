from pathlib import Path

import pytest
import torch
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_model, make_tokenizer, make_trainer, python
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender import VocabExtender, VocabExtenderError

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


def build(folder, texts=LOSSY + CLEAN, tokenizer=None, model=None, args=SAVING, **more):
    tokenizer = tokenizer or make_tokenizer("bpe")
    train = Dataset.from_dict({"text": texts}).map(lambda row: tokenizer(row["text"]))
    model = None if "model_init" in more else model or make_model(tokenizer)
    return make_trainer(folder, tokenizer, model, train, VocabExtender(), args, eval_dataset=train, **more)


@pytest.mark.slow
def test_resuming_in_a_new_process_ends_with_the_same_weights(tmp_path):
    build(tmp_path / "whole").train()
    script = f"""
from trainer.test_restarts import build
build({str(tmp_path / "resumed")!r}).train({str(tmp_path / "whole/checkpoint-2")!r})
"""
    python("-c", script, cwd=Path(__file__).parents[1])
    whole, resumed = (load_file(tmp_path / run / "checkpoint-4/model.safetensors") for run in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("texts", [["the ø"], ["ø å æ þ ð"], CLEAN], ids=["other size", "same size", "no loss"])
@pytest.mark.heavy
def test_a_checkpoint_whose_ids_mean_other_tokens_is_refused_untouched(tmp_path, texts):
    build(tmp_path).train()
    files = {path: path.read_bytes() for path in tmp_path.glob("checkpoint-*/*")}
    trainer = build(tmp_path, texts)
    with pytest.raises(VocabExtenderError, match="would mean other tokens"):
        trainer.train(resume_from_checkpoint=True)
    assert trainer.state.global_step == 0 and all(path.read_bytes() == data for path, data in files.items())


@pytest.mark.heavy
def test_model_init_and_a_search_get_the_rows_each_time(tmp_path):
    models = []

    def model_init(trial):
        models.append(make_model(make_tokenizer("bpe")))
        return models[-1]

    trainer = build(tmp_path, model_init=model_init, args={})
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-2)},
        n_trials=2,
        backend="optuna",
    )
    assert best.objective > 0
    assert [len(model.lm_head.weight) for model in models] == [len(make_tokenizer("bpe")) + 5] * 3


@pytest.mark.heavy
def test_the_best_model_is_loaded_at_the_end(tmp_path):
    trainer = build(
        tmp_path,
        args=SAVING
        | {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "load_best_model_at_end": True,
            "greater_is_better": True,
        },
    )
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert torch.equal(
        trainer.model.lm_head.weight, load_file(tmp_path / "checkpoint-2/model.safetensors")["lm_head.weight"]
    )


def test_a_users_optimizer_trains_the_new_rows_even_after_it_has_stepped(tmp_path):
    model = make_model(make_tokenizer("bpe"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    model(torch.tensor([[3, 4]]), labels=torch.tensor([[3, 4]])).loss.backward()
    optimizer.step()
    trainer = build(tmp_path, model=model, optimizers=(optimizer, None))
    start = model.lm_head.weight[-1].clone()
    trainer.train()
    assert not torch.equal(model.lm_head.weight[-1], start)


def test_an_optimizer_without_the_embeddings_is_refused(tmp_path):
    model = make_model(make_tokenizer("bpe"))
    with pytest.raises(VocabExtenderError, match="optimizer does not hold"):
        build(tmp_path, model=model, optimizers=(torch.optim.SGD(model.model.layers.parameters()), None))


@pytest.mark.heavy
def test_a_second_round_on_new_data_keeps_the_first_rounds_rows(tmp_path):
    build(tmp_path).train()
    saved = tmp_path / "checkpoint-4"
    tokenizer, model = AutoTokenizer.from_pretrained(saved), AutoModelForCausalLM.from_pretrained(saved)
    trained = model.lm_head.weight.clone()
    trainer = build(tmp_path / "again", ["ø ž"] * 4, tokenizer, model)
    assert len(model.lm_head.weight) == len(trained) + 1 and torch.equal(model.lm_head.weight[:-1], trained)
    assert trainer.train().global_step == 4
