"""LoRA, alone and through TRL."""

import pytest
import torch
from datasets import Dataset
from helpers import (
    CLEAN,
    LOSSY,
    SMOL,
    WITHOUT_US,
    load,
    make_args,
    make_model,
    make_tokenizer,
    make_trainer,
    python,
)
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from vocab_extender import VocabExtender, VocabExtenderError, extend

LOAD = """
import sys, torch
from peft import AutoPeftModelForCausalLM
for folder in sys.argv[1:]:
    ids, logits = torch.load(f"{folder}/expected.pt")
    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model(ids).logits, logits)
    torch.testing.assert_close(model.merge_and_unload()(ids).logits, logits, atol=1e-3, rtol=1e-3)
    print("same")
"""


def lora(**settings):
    return LoraConfig(task_type="CAUSAL_LM", r=2, **{"target_modules": ["q_proj"]} | settings)


def base_model(tokenizer, folder, tied=False, spare=0):
    make_model(tokenizer, tied, spare=spare).save_pretrained(folder / "base")
    return AutoModelForCausalLM.from_pretrained(folder / "base")


def rows(model):
    return [layer.weight.detach().clone() for layer in (model.get_input_embeddings(), model.get_output_embeddings())]


def tokenized(tokenizer):
    return Dataset.from_dict({"text": LOSSY}).map(lambda row: tokenizer(row["text"]))


def save_with_logits(trainer, folder, text):
    trainer.save_model(folder)
    ids = trainer.processing_class(text, return_tensors="pt").input_ids
    torch.save((ids, trainer.model.eval()(ids).logits.detach()), folder / "expected.pt")


@pytest.mark.slow
def test_only_the_new_rows_train_and_stock_peft_loads_them(tmp_path):
    folders = []
    for tied, order, spare in [
        (t, o, s) for t in (True, False) for o, s in (("before", 0), ("after", 0), ("before", 20))
    ]:
        folder, tokenizer = tmp_path / f"{tied}-{order}-{spare}", make_tokenizer("bpe")
        model, size = base_model(tokenizer, folder, tied, spare), len(tokenizer)
        if order == "after":
            extend(LOSSY, tokenizer, model)
        model = get_peft_model(model, lora())
        trainer = make_trainer(folder, tokenizer, model, tokenized(tokenizer), VocabExtender())
        start = rows(model)
        trainer.train()
        for old, new in zip(start, rows(model), strict=True):
            assert (old != new).any(dim=1).nonzero().flatten().tolist() == list(range(size, len(tokenizer)))
        save_with_logits(trainer, folder / "adapter", " ".join(LOSSY))
        assert max(map(len, load_file(folder / "adapter/adapter_model.safetensors").values())) < size
        folders.append(folder / "adapter")
    assert python("-c", WITHOUT_US + LOAD, *folders).split() == ["same"] * 6


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.heavy
def test_a_second_round_keeps_what_the_adapter_learned(tmp_path, tied):
    tokenizer = make_tokenizer("bpe")
    model = get_peft_model(base_model(tokenizer, tmp_path, tied), lora())
    make_trainer(tmp_path, tokenizer, model, tokenized(tokenizer), VocabExtender()).train()
    trained = rows(model)
    (token,) = extend(["ø"], tokenizer, model).new_tokens
    assert all(torch.equal(new[:-1], old) for old, new in zip(trained, rows(model), strict=True))
    assert all(indices[-1] == token.id for indices in model.active_peft_config.trainable_token_indices.values())


@pytest.mark.heavy
def test_a_resumed_adapter_with_a_users_optimizer_ends_the_same(tmp_path):
    def run(checkpoint):
        tokenizer = make_tokenizer("bpe")
        torch.manual_seed(0)
        model = get_peft_model(base_model(tokenizer, tmp_path), lora())
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
        args = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
        trainer = make_trainer(
            tmp_path,
            tokenizer,
            model,
            tokenized(tokenizer),
            VocabExtender(),
            args,
            optimizers=(optimizer, None),
        )
        start = rows(model)
        trainer.train(checkpoint)
        assert not torch.equal(start[1], rows(model)[1])
        return rows(model)

    torch.testing.assert_close(run(None), run(str(tmp_path / "checkpoint-2")), rtol=0, atol=0)


def test_rows_that_the_user_added_are_still_saved(tmp_path):
    tokenizer = make_tokenizer("bpe")
    model = base_model(tokenizer, tmp_path)
    tokenizer.add_tokens(["<sep>"])
    model.resize_token_embeddings(len(tokenizer)).weight.data[-1] = 1.0
    model = get_peft_model(model, lora())
    extend(LOSSY, tokenizer, model)
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(rows(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), rows(model))


def test_layers_that_are_saved_whole_grow_too(tmp_path):
    tokenizer = make_tokenizer("bpe")
    model = get_peft_model(base_model(tokenizer, tmp_path), lora(modules_to_save=["embed_tokens", "lm_head"]))
    trainer = make_trainer(tmp_path, tokenizer, model, tokenized(tokenizer), VocabExtender())
    start = rows(model)
    trainer.train()
    assert all(
        len(new) == len(tokenizer) and (old[-1] != new[-1]).any() for old, new in zip(start, rows(model), strict=True)
    )


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (lora(target_modules=["embed_tokens"]), "target_modules"),
        (IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "modules_to_save"),
    ],
)
def test_an_adapter_that_cannot_hold_rows_is_refused(tmp_path, config, says):
    tokenizer = make_tokenizer("bpe")
    with pytest.raises(VocabExtenderError, match=says):
        extend(LOSSY, tokenizer, get_peft_model(base_model(tokenizer, tmp_path), config))
    assert "ž" not in tokenizer.get_vocab()


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_trains_one_set_of_rows_in_encoder_and_decoder(name):
    def wrapped(name):
        return get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(name), LoraConfig(task_type="SEQ_2_SEQ_LM"))

    tokenizer, model = load(name), wrapped(name)
    extend(["{}"], tokenizer, model)
    (delta,) = (p for key, p in model.named_parameters() if "trainable_tokens_delta" in key and "lm_head" not in key)
    for source, target in ("{", "a"), ("a", "{ a"):
        delta.grad = None
        model(**tokenizer(source, text_target=target, return_tensors="pt")).loss.backward()
        assert delta.grad[0].abs().max() > 10 * delta.grad[1].abs().max()


SETS = {
    "text": {"text": LOSSY + CLEAN},
    "completion": {"prompt": [text + " " for text in CLEAN], "completion": LOSSY},
    "chat": {
        "messages": [
            [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
            for a, b in zip(CLEAN, LOSSY, strict=True)
        ]
    },
}


def sft(folder, tokenizer, model, data, callback=None, peft_config=None, formatting_func=None, **args):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    trl = pytest.importorskip("trl")
    if not hasattr(trl.SFTConfig, "shuffle_dataset"):
        args.pop("shuffle_dataset", None)
    args = make_args(folder, trl.SFTConfig, bf16=False, gradient_checkpointing=False, **args)
    callbacks = [callback] if callback else None
    return trl.SFTTrainer(
        model,
        args,
        None,
        data,
        data,
        tokenizer,
        callbacks=callbacks,
        peft_config=peft_config,
        formatting_func=formatting_func,
    )


@pytest.mark.parametrize("peft", [False, True])
@pytest.mark.parametrize("kind", SETS)
@pytest.mark.heavy
def test_sft_gets_the_ids_and_masks_of_a_fresh_trainer(tmp_path, kind, peft):
    tokenizer, data = make_tokenizer("bpe"), Dataset.from_dict(SETS[kind])
    trainer = sft(tmp_path, tokenizer, base_model(tokenizer, tmp_path), data, VocabExtender(), lora() if peft else None)
    fresh = sft(tmp_path, tokenizer, make_model(tokenizer), data)
    assert trainer.train_dataset[:] == trainer.eval_dataset[:] == fresh.train_dataset[:]
    start, index = rows(trainer.model), tokenizer.convert_tokens_to_ids("ž")
    trainer.train()
    assert all((old[index] != new[index]).any() for old, new in zip(start, rows(trainer.model), strict=True))


@pytest.mark.parametrize("formatting", [None, lambda row: row["text"] + " ø"])
def test_sft_with_packing_works_from_the_raw_dataset_and_says_so_without_it(tmp_path, formatting):
    tokenizer, data = make_tokenizer("bpe"), Dataset.from_dict(SETS["text"])
    settings = {"packing": True, "max_length": 48, "shuffle_dataset": True, "formatting_func": formatting}
    with pytest.raises(VocabExtenderError, match=r"(?s)dataset=.*extend\(raw_dataset"):
        sft(tmp_path, tokenizer, make_model(tokenizer), data, VocabExtender(), **settings)
    trainer = sft(tmp_path, tokenizer, make_model(tokenizer), data, VocabExtender(data, eval_dataset=data), **settings)
    assert (
        trainer.train_dataset[:] == sft(tmp_path, tokenizer, make_model(tokenizer), data, **settings).train_dataset[:]
    )
    assert all(tokenizer.unk_token_id not in row for row in trainer.train_dataset["input_ids"])


@pytest.mark.downloads
def test_lora_through_sft_on_smollm2_reloads_to_the_same_logits(tmp_path):
    tokenizer, model = load(SMOL), AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    chat = [{"role": "user", "content": "去邊度"}, {"role": "assistant", "content": "我哋去演唱會"}]
    callback = VocabExtender(tokens="演唱會", compress=3, init="mean")
    trl = pytest.importorskip("trl")
    args = make_args(tmp_path, trl.SFTConfig, bf16=False, max_steps=2, per_device_train_batch_size=1)
    trainer = trl.SFTTrainer(
        model,
        args,
        None,
        Dataset.from_dict({"messages": [chat] * 3}),
        None,
        tokenizer,
        callbacks=[callback],
        peft_config=lora(),
    )
    (start, _), first = rows(trainer.model), callback.extension.new_tokens[0].id
    trainer.train()
    moved = (rows(trainer.model)[0] != start).any(dim=1)
    assert moved[first:].all() and not moved[:first].any()
    save_with_logits(trainer, tmp_path / "adapter", "我哋去演唱會")
    assert python("-c", WITHOUT_US + LOAD, tmp_path / "adapter").split() == ["same"]


def test_a_model_with_its_adapter_merged_in_is_a_plain_model():
    tokenizer = make_tokenizer("bpe")
    model = get_peft_model(make_model(tokenizer), lora()).merge_and_unload()
    assert extend(LOSSY, tokenizer, model).new_tokens
    assert [len(matrix) for matrix in rows(model)] == [len(tokenizer)] * 2


def test_an_adapter_put_in_without_a_wrapper_holds_the_rows():
    tokenizer = make_tokenizer("bpe")
    model = inject_adapter_in_model(lora(), make_model(tokenizer))
    new_ids = [token.id for token in extend(LOSSY, tokenizer, model).new_tokens]
    assert model.peft_config["default"].trainable_token_indices["lm_head"][-len(new_ids) :] == new_ids
