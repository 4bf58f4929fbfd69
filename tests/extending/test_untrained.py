"""Tokens that the model never learned."""

import json
import sys

import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict
from helpers import BERT, CLEAN, SMOL, T5, ids, load, make_model, make_tokenizer, make_trainer, snapshot
from peft import IA3Config, LoraConfig, get_peft_model

from vocab_extender import VocabExtender, VocabExtenderError, audit, extend, propose
from vocab_extender.cli.app import main

MARKERS = ["<|start|>", "<|end|>", "<|unused|>"]
CHATS = [{"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "dog"}]} for text in CLEAN]
TEXTS = [f"<|start|>{text}<|end|>" for text in CLEAN]


def pair(kind="copies", where=("input", "output"), tied=False):
    tokenizer = make_tokenizer("bpe")
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer.chat_template = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
    model, generator = make_model(tokenizer, tied), torch.Generator().manual_seed(0)
    for role in where:
        rows = getattr(model, f"get_{role}_embeddings")().weight.data[-3:]
        rows[:] = 0 if kind == "zeros" else rows[0] + 1e-4 * torch.randn(rows.shape, generator=generator)
    return tokenizer, model


def reloaded(folder, tokenizer, model):
    """An adapter's base model has a name, which shows that the markers were not added by hand."""
    for part in tokenizer, model:
        part.save_pretrained(folder / "base")
    return tokenizer, type(model).from_pretrained(folder / "base")


def trainer_for(folder, tokenizer, model, config=None, callback=VocabExtender, **args):
    torch.manual_seed(0)
    model = get_peft_model(model, config or LoraConfig(task_type="CAUSAL_LM"))
    data = Dataset.from_dict({"text": TEXTS}).map(lambda row: tokenizer(row["text"]))
    return make_trainer(folder, tokenizer, model, data, callback and callback(), args)


@pytest.mark.parametrize("kind", ["copies", "zeros"])
@pytest.mark.parametrize(("where", "tied"), [(["input"], True), (["input"], False), (["output"], False)])
def test_the_audit_counts_those_of_the_text_and_of_the_template(kind, where, tied):
    tokenizer, model = pair(kind, where, tied)
    report = audit(
        DatasetDict(a=Dataset.from_list(CHATS), b=Dataset.from_dict({"t": ["<|end|>"]})), tokenizer, model=model
    )
    assert report.untrained_tokens == {"<|end|>": 9, "<|start|>": 8}
    assert report.splits["b"].untrained_tokens == {"<|end|>": 1}
    assert report.findings[0].code == "untrained" and "No text is lost" not in str(report)
    assert audit(iter(TEXTS), tokenizer, model=model).untrained_tokens == {"<|end|>": 4, "<|start|>": 4}
    assert audit(CLEAN, tokenizer, model=model).untrained_tokens == audit(TEXTS, tokenizer).untrained_tokens == {}


def test_only_rows_of_zeros_start_again_and_only_once(tmp_path):
    tokenizer, model = pair("zeros", ["output"])
    old = [layer.weight.clone() for layer in (model.model.embed_tokens, model.lm_head)]
    extension = extend(CHATS, tokenizer, model)
    assert extension.restarted == ("<|start|>", "<|end|>") and "were zeros" in str(extension)
    assert torch.equal(model.model.embed_tokens.weight, old[0])
    assert (model.lm_head.weight != old[1]).any(dim=1).nonzero().flatten().tolist() == ids(
        tokenizer, "<|start|><|end|>"
    )
    model.lm_head.weight.data[-3:] = 0
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    assert not extend(CHATS, tokenizer, model).restarted and not model.lm_head.weight[-3:].any()


def test_near_copies_stay_bit_for_bit_until_they_train():
    tokenizer, model = pair()
    vocabulary, _, weights, _ = snapshot(tokenizer, model)
    assert "<|end|>" in str(extend(CHATS, tokenizer, model))
    assert snapshot(tokenizer, model)[::2] == (vocabulary, weights)


def test_a_failure_puts_restarted_rows_back(monkeypatch):
    tokenizer, model = pair("zeros")
    before = snapshot(tokenizer, model)
    monkeypatch.setattr("vocab_extender.api.finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        extend(CHATS, tokenizer, model)
    assert snapshot(tokenizer, model) == before


@pytest.mark.parametrize("kind", ["copies", "zeros"])
def test_they_train_under_lora_and_are_saved(kind, tmp_path):
    tokenizer, model = reloaded(tmp_path, *pair(kind))
    trainer = trainer_for(tmp_path, tokenizer, model)
    start = model.lm_head.weight.detach().clone()
    trainer.train()
    moved = (model.lm_head.weight != start).any(dim=1).nonzero().flatten().tolist()
    trainer.save_model(tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_bytes())["trainable_token_indices"]
    assert moved == saved["lm_head"] == saved["model.embed_tokens"] == ids(tokenizer, "<|start|><|end|>")
    assert audit(TEXTS, tokenizer, model=trainer.model).untrained_tokens == {}


def test_one_that_is_named_trains_though_the_text_lacks_it(tmp_path):
    tokenizer, model = reloaded(tmp_path, *pair())
    model = get_peft_model(model, LoraConfig())
    assert not extend(CLEAN, tokenizer, model, special_tokens="<|unused|>").skipped
    assert model.active_peft_config.trainable_token_indices["lm_head"] == ids(tokenizer, "<|unused|>")


def test_a_plan_that_only_names_one_starts_it_as_extend_does():
    tokenizer, model = pair("zeros")
    extension = propose(None, tokenizer, special_tokens="<|unused|>").apply(tokenizer, model)
    assert extension.restarted == ("<|unused|>",) and model.lm_head.weight[-1].any()


@pytest.mark.heavy
def test_a_run_that_did_not_train_them_resumes_as_it_was(tmp_path):
    args = {"save_strategy": "steps", "save_steps": 2}
    first = trainer_for(tmp_path, *pair(), callback=None, **args)
    first.train()
    second = trainer_for(tmp_path, *pair(), **args)
    second.train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())


def test_an_adapter_that_cannot_train_a_marker_is_stopped(tmp_path):
    with pytest.raises(VocabExtenderError, match="untrained tokens"):
        trainer_for(tmp_path, *pair(), IA3Config(target_modules=["q_proj"], feedforward_modules=[]))


def test_accented_copies_and_narrow_random_rows_are_not_flagged():
    tokenizer = make_tokenizer("wordpiece")
    tokenizer.backend_tokenizer.normalizer.strip_accents = True
    model = make_model(tokenizer)
    assert any(token.basis == "copy" for token in extend(["thé"], tokenizer, model, keep_marks=True).new_tokens)
    assert audit(["thé the"], tokenizer, model=model).untrained_tokens == {}
    model.model.embed_tokens.weight.data = model.lm_head.weight.data = torch.randn(len(tokenizer), 2)
    assert audit(CLEAN, tokenizer, model=model).untrained_tokens == {}


@pytest.mark.filterwarnings("ignore")
def test_the_command_names_them(tmp_path, monkeypatch, capsys):
    for part in pair():
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["vocab-extender", "audit", "chats.jsonl", "--model", "model", "--json"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert json.loads(capsys.readouterr().out)["untrained_tokens"] == {"<|end|>": 8, "<|start|>": 8}


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "kind", "marker", "flagged"),
    [
        (SMOL.removesuffix("-Instruct"), "CausalLM", "<|im_end|>", True),
        (SMOL, "CausalLM", "<|im_end|>", False),
        (BERT, "MaskedLM", "[unused5]", True),
        (T5, "Seq2SeqLM", "<extra_id_99>", True),
    ],
)
def test_published_models(name, kind, marker, flagged):
    tokenizer, model = load(name), getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
    tokenizer.add_special_tokens({"additional_special_tokens": [marker]})
    report = audit([*CLEAN[:3], f"On Wednesday, in 1926, {marker}"], tokenizer, model=model)
    assert report.untrained_tokens == ({marker: 1} if flagged else {})
