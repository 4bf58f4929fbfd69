"""TRL's trainers that compare with a reference model or a second answer."""

import math

import pytest
import torch
from datasets import Dataset
from helpers import CLEAN, LOSSY, in_examples, make_args, make_model, make_tokenizer, make_trainer, snapshot
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from vocab_extender import VocabExtender, VocabExtenderError, extend

trl = pytest.importorskip("trl")
PAIRS = Dataset.from_dict({"prompt": [text + " ø" for text in CLEAN], "chosen": LOSSY, "rejected": CLEAN[::-1]})
TEXT = Dataset.from_dict({"text": LOSSY})


def lora(task="CAUSAL_LM"):
    return LoraConfig(task_type=task, r=2, target_modules=["q_proj"])


def base(folder, tied=False, kind=AutoModelForCausalLM, **settings):
    tokenizer = make_tokenizer("bpe")
    make_model(tokenizer, tied).save_pretrained(folder / "base")
    return tokenizer, kind.from_pretrained(folder / "base", **settings)


def build(name, folder, tokenizer, model, data=PAIRS, callback=True, args=(), options=(), **more):
    settings = {"bf16": False, "gradient_checkpointing": False, "logging_steps": 1, **dict(args)}
    if name == "GRPO":
        settings |= {"beta": 0.1, "num_generations": 2, "max_completion_length": 4}
        more["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
        data = data.select_columns("chosen").rename_column("chosen", "prompt")
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=make_args(folder, getattr(trl, f"{name}Config"), **settings),
        train_dataset=data,
        processing_class=tokenizer,
        callbacks=[VocabExtender(**dict(options))] * callback,
        **more,
    )


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def row(model, index):
    return model.get_input_embeddings().weight[index].detach().clone()


@pytest.mark.parametrize("peft", [False, True])
@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward", "GRPO"])
def test_it_gets_fresh_ids_and_trains_the_new_rows(name, peft, tmp_path):
    reward = {"kind": AutoModelForSequenceClassification, "num_labels": 1} if name == "Reward" else {}
    tokenizer, model = base(tmp_path, **reward)
    config = lora("SEQ_CLS" if reward else "CAUSAL_LM") if peft else None
    trainer = build(name, tmp_path, tokenizer, model, peft_config=config)
    index = tokenizer.get_vocab()["ž"]
    start, reference = row(trainer.model, index), getattr(trainer, "ref_model", None)
    if reference is not None:
        torch.testing.assert_close(reference.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    fresh = build(name, tmp_path, tokenizer, base(tmp_path, **reward)[1], callback=False)
    assert trainer.train_dataset[:] == fresh.train_dataset[:]
    first = losses(trainer)[0]
    assert (row(trainer.model, index) != start).any()
    assert name != "DPO" or first == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("way", ["given", "precomputed", "extended first", "attached"])
def test_dpo_starts_at_ln_2_however_it_gets_its_reference(way, tmp_path):
    tokenizer, model = base(tmp_path)
    if way == "extended first":
        extend(PAIRS, tokenizer, model)
        model.lm_head.weight.data[-1] += 1
    more = {"ref_model": base(tmp_path)[1]} if way == "given" else {}
    args = {"precompute_ref_log_probs": way == "precomputed"}
    trainer = build("DPO", tmp_path, tokenizer, model, callback=way != "attached", args=args, **more)
    if way == "attached":
        VocabExtender().attach(trainer)
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-4) and "ref_model" not in vars(trl.DPOTrainer)


@pytest.mark.parametrize("data", [PAIRS, Dataset.from_dict({"prompt": CLEAN, "chosen": CLEAN, "rejected": CLEAN})])
def test_the_reference_gets_the_padding_and_the_restarted_rows_of_an_earlier_extend(data, tmp_path):
    tokenizer, model = base(tmp_path)
    for matrix in model.lm_head.weight, model.get_input_embeddings().weight:
        matrix.data[tokenizer("the").input_ids] = 0
    model.save_pretrained(tmp_path / "base")
    assert extend(data, tokenizer, model, pad_to_multiple_of=64 if data is PAIRS else None).restarted
    trainer = build("DPO", tmp_path, tokenizer, model, data)
    torch.testing.assert_close(trainer.ref_model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("peft", [False, True])
def test_a_run_that_takes_over_a_checkpoints_tokens_has_the_same_reference(peft, tmp_path):
    texts = in_examples("zorb blick", 40) + in_examples("flib quux", 12)
    data = Dataset.from_dict({"prompt": texts, "chosen": texts[::-1], "rejected": texts[1:] + texts[:1]})
    args = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (
        build("DPO", tmp_path, *base(tmp_path), data, args=args, options=options, peft_config=lora() if peft else None)
        for options in ({"compress": 12}, {"compress": 12, "min_word_count": 38})
    )
    assert len(resumed.processing_class) < len(whole.processing_class)
    last = losses(whole)[-1]
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.state.log_history[-2]["loss"] == pytest.approx(last, abs=1e-4)


def test_the_reference_does_not_move_with_the_adapters_rows(tmp_path):
    trainer = build("DPO", tmp_path, *base(tmp_path), peft_config=lora())
    start = trainer.model.lm_head.weight.clone()
    trainer.train()
    with trainer.model.disable_adapter():
        assert torch.equal(trainer.model.lm_head.weight, start)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_saved_adapter_goes_on_training(name, tied, tmp_path):
    earlier = build("SFT", tmp_path, *base(tmp_path, tied), TEXT, args={"max_steps": 8}, peft_config=lora())
    earlier.train()
    earlier.save_model(tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    trainer = build(name, tmp_path, tokenizer, model, TEXT if name == "SFT" else PAIRS)
    index = tokenizer.get_vocab()["ž"]
    start = row(model, index)
    assert torch.equal(start, row(earlier.model, index))
    first = losses(trainer)[0]
    assert (row(model, index) != start).any() and (name == "SFT" or first == pytest.approx(math.log(2), abs=1e-4))


def test_a_reference_of_another_tokenizer_is_refused_before_any_change(tmp_path):
    tokenizer, model = base(tmp_path)
    before = snapshot(tokenizer)
    with pytest.raises(VocabExtenderError, match="does not match"):
        build("DPO", tmp_path, tokenizer, model, ref_model=make_model(tokenizer, spare=-20))
    assert snapshot(tokenizer) == before


@pytest.mark.parametrize("place", ["resized", "spare rows", "no base"])
def test_a_tag_that_was_added_by_hand_trains_with_our_rows(place, tmp_path):
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer, spare=20 * (place == "spare rows"))
    if place != "no base":
        for part in model, tokenizer:
            part.save_pretrained(tmp_path / "base")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tag>"]})
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size))
    model, data = get_peft_model(model, lora()), TEXT.map(lambda example: tokenizer("<tag>" + example["text"]))
    callback = VocabExtender(preprocess=lambda batch: tokenizer(["<tag>" + text for text in batch["text"]]))
    trainer = make_trainer(tmp_path, tokenizer, model, data, callback)
    ids = tokenizer.convert_tokens_to_ids(["<tag>", "ž", "a"])
    start = row(model, ids)
    trainer.train()
    assert (row(model, ids) != start).any(dim=1).tolist() == [True, True, False]


@pytest.mark.parametrize("callback", [False, True])
def test_peft_config_after_extend_trains_the_rows_or_stops(callback, tmp_path):
    tokenizer, model = base(tmp_path)
    index = extend(TEXT, tokenizer, model).new_tokens[0].id
    trainer, start = build("SFT", tmp_path, tokenizer, model, TEXT, callback, peft_config=lora()), row(model, index)
    if callback:
        trainer.train()
        assert (row(trainer.model, index) != start).any()
    else:
        with pytest.raises(VocabExtenderError, match=r"callbacks=\[VocabExtender"):
            trainer.train()
