"""The main job, through a real Trainer."""

import io
import json
import sys

import pytest
import torch
from datasets import Dataset
from helpers import CLEAN, LOSSY, in_examples, make_args, make_model, make_tokenizer, make_trainer, snapshot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import (
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
)

from vocab_extender import VocabExtender, VocabExtenderError

RAW = Dataset.from_dict({"text": LOSSY + CLEAN})


def tokenized(tokenizer, raw=RAW, **settings):
    return raw.map(lambda batch: tokenizer(batch["text"]), batched=True, **settings)


def test_batches_hold_the_new_ids_and_the_new_rows_move(tokenizer, tmp_path):
    model, callback, size = make_model(tokenizer), VocabExtender(), len(tokenizer)
    trainer = make_trainer(tmp_path, tokenizer, model, tokenized(tokenizer), callback)
    layers = model.get_input_embeddings(), model.lm_head
    start = [layer.weight.clone() for layer in layers]
    seen = set()
    layers[0].register_forward_pre_hook(lambda _, inputs: seen.update(inputs[0].flatten().tolist()))
    trainer.train()
    new = sorted(index for index in seen if index >= size)
    assert new and tokenizer.unk_token_id not in seen
    assert set(new) <= {token.id for token in callback.extension.new_tokens}
    for layer, old in zip(layers, start, strict=True):
        assert (layer.weight[new] != old[new]).any(dim=1).all()


def test_coverage_is_printed_logged_and_written(tmp_path, capsys):
    tokenizer = make_tokenizer("bpe")
    evals = {"a": tokenized(tokenizer, Dataset.from_dict({"text": ["ž", "ø"]})), "b": tokenized(tokenizer)}
    callback = VocabExtender()
    trainer = make_trainer(
        tmp_path,
        tokenizer,
        make_model(tokenizer),
        tokenized(tokenizer),
        callback,
        {"report_to": "tensorboard"},
        eval_dataset=evals,
    )
    assert "50.00% -> 100%" in capsys.readouterr().out
    assert trainer.eval_dataset["a"]["input_ids"] == tokenizer(["ž", "ø"]).input_ids
    trainer.train()
    logged = trainer.state.log_history[0]
    expected = {
        "vocab/row_coverage_before": 0.5,
        "vocab/row_coverage_after": 1,
        "vocab/unk_rate_after": 0,
        "vocab/eval_a_row_coverage_before": 0,
        "vocab/eval_a_row_coverage_after": 0.5,
        "vocab/new_tokens": 5,
    }
    assert expected.items() <= logged.items()
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    assert {name: events.Scalars(f"train/{name}")[0].value for name in expected} == expected
    assert json.loads((tmp_path / "vocab_report.json").read_bytes())["metrics"] == callback.extension.metrics()
    assert "5 new tokens" in (tmp_path / "vocab_report.html").read_text(encoding="utf-8")


def test_audit_only_reports_and_changes_nothing(tokenizer, tmp_path):
    model, train, callback = (
        make_model(tokenizer),
        tokenized(tokenizer),
        VocabExtender(audit_only=True, tokens="zorb"),
    )
    model.config.use_cache = False  # The Trainer itself sets this.
    before = snapshot(tokenizer, model)
    trainer = make_trainer(tmp_path, tokenizer, model, train, callback, eval_dataset=train)
    assert snapshot(tokenizer, model) == before and trainer.train_dataset is train
    assert not callback.extension.new_tokens and callback.extension.after == callback.extension.before
    trainer.train()
    keys = [key for key in trainer.state.log_history[0] if key.startswith("vocab/")]
    assert "vocab/eval_row_coverage_before" in keys and all(key.endswith("_before") for key in keys)


def test_no_loss_changes_nothing_even_if_the_recipe_is_unknown(tokenizer, tmp_path, recwarn):
    train = Dataset.from_dict({"text": CLEAN}).map(lambda row: tokenizer("the " + row["text"]))
    before = snapshot(tokenizer)
    assert make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, VocabExtender()).train_dataset is train
    assert snapshot(tokenizer) == before and not list(recwarn)


def test_seq2seq_targets_are_audited_and_renewed(tmp_path):
    tokenizer = make_tokenizer("unigram")
    raw = Dataset.from_dict({"translation": [{"en": a, "cs": b} for a, b in zip(CLEAN, LOSSY, strict=True)]})
    train = raw.map(lambda row: tokenizer(row["translation"]["en"], text_target=row["translation"]["cs"]))
    config = T5Config(
        vocab_size=len(tokenizer),
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=1,
    )
    trainer = Seq2SeqTrainer(
        T5ForConditionalGeneration(config),
        make_args(tmp_path, Seq2SeqTrainingArguments),
        DataCollatorForSeq2Seq(tokenizer),
        train,
        processing_class=tokenizer,
        callbacks=[VocabExtender()],
    )
    assert tokenizer.batch_decode(trainer.train_dataset[:]["labels"]) == LOSSY
    assert torch.isfinite(torch.tensor(trainer.train().training_loss))


@pytest.mark.heavy
def test_add_callback_points_to_attach_which_works(tokenizer, tmp_path):
    trainer, callback = (
        make_trainer(tmp_path, tokenizer, make_model(tokenizer), tokenized(tokenizer), None),
        VocabExtender(),
    )
    trainer.add_callback(callback)
    with pytest.raises(VocabExtenderError, match=r"\.attach\(trainer\)"):
        trainer.train()
    callback.attach(trainer)
    trainer.train()
    assert trainer.state.log_history[0]["vocab/row_coverage_after"] == 1
    assert trainer.train_dataset["input_ids"] == tokenizer(LOSSY + CLEAN).input_ids


def test_two_callbacks_are_refused_before_any_change(tokenizer, tmp_path):
    model, before = make_model(tokenizer), snapshot(tokenizer)
    callbacks, train = [VocabExtender(), VocabExtender(tokens="zorb")], tokenized(tokenizer)
    with pytest.raises(VocabExtenderError, match="two VocabExtender"):
        Trainer(model, make_args(tmp_path), train_dataset=train, processing_class=tokenizer, callbacks=callbacks)
    assert snapshot(tokenizer) == before


@pytest.mark.filterwarnings("ignore:The model's embeddings are frozen")
@pytest.mark.parametrize("early", [True, False])
def test_frozen_embeddings_stop_the_run(tmp_path, early):
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer)
    model.get_input_embeddings().requires_grad_(not early)
    with pytest.raises(VocabExtenderError, match="cannot train"):
        trainer = make_trainer(tmp_path, tokenizer, model, tokenized(tokenizer), VocabExtender())
        model.get_input_embeddings().requires_grad_(False)
        trainer.train()
    assert ("ž" in tokenizer.get_vocab()) != early


def test_a_trainer_without_a_tokenizer_is_refused(tokenizer, tmp_path):
    with pytest.raises(VocabExtenderError, match="processing_class"):
        make_trainer(tmp_path, None, make_model(tokenizer), tokenized(tokenizer), VocabExtender(), data_collator=None)


@pytest.mark.parametrize("audit_only", [False, True])
def test_the_report_beside_the_weights_quotes_no_example_and_no_rare_word(tmp_path, audit_only):
    tokenizer, callback = make_tokenizer("wordpiece"), VocabExtender(audit_only=audit_only)
    raw = Dataset.from_dict({"text": ["call mirabel dvořák", "key " + "secret" * 20, *in_examples("the žluť")]})
    data = tokenized(tokenizer, raw)
    make_trainer(tmp_path, tokenizer, make_model(tokenizer), data, callback, eval_dataset=data)
    callback.extension.save(tmp_path / "whole.json")
    assert all(word in (tmp_path / "whole.json").read_text("utf-8") for word in ("mirabel", "dvořák", "secret"))
    for name in "vocab_report.json", "vocab_report.html":
        saved = (tmp_path / name).read_text("utf-8")
        assert ("žluť" in saved) != audit_only and not any(word in saved for word in ("mirabel", "dvo", "secret"))


def test_the_summary_is_printed_to_a_stream_that_cannot_hold_its_characters(tmp_path, monkeypatch):
    tokenizer, output = make_tokenizer("bpe"), io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    make_trainer(tmp_path, tokenizer, make_model(tokenizer), tokenized(tokenizer), VocabExtender(audit_only=True))
    assert rb"\U0001f98a" in output.buffer.getvalue()


@pytest.mark.heavy
def test_one_callback_serves_two_trainers(tmp_path):
    callback, trainers = VocabExtender(), []
    for family in "bpe", "wordpiece":
        tokenizer, args = make_tokenizer(family), {"save_strategy": "steps", "save_steps": 2}
        trainers.append(make_trainer(tmp_path, tokenizer, make_model(tokenizer), tokenized(tokenizer), callback, args))
    trainers[0].train()
    assert trainers[0].train(str(tmp_path / "checkpoint-2")).global_step == 3
