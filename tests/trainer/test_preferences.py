"""TRL's trainers that compare with a reference model or a second answer, and those that generate."""

import math

import pytest
import torch
from datasets import Dataset
from helpers import CLEAN, LOSSY, in_examples, make_args, make_model, make_tokenizer, make_trainer, snapshot
from packaging.version import Version
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, Trainer

from vocab_extender import VocabExtender, VocabExtenderError, extend

trl = pytest.importorskip("trl")
PAIRS = Dataset.from_dict({"prompt": [text + " ø" for text in CLEAN], "chosen": LOSSY, "rejected": CLEAN[::-1]})
TEXT = Dataset.from_dict({"text": LOSSY})
HINTS = Dataset.from_dict({"prompt": [text + " ø" for text in CLEAN], "privileged_context": LOSSY})
DPO_DROPS_TEXT = Version(trl.__version__) < Version("0.29")
KTO_CAN_REPEAT = Version(trl.__version__) >= Version("1.3")


def lora(task="CAUSAL_LM", **settings):
    return LoraConfig(task_type=task, r=2, target_modules=["q_proj"], **settings)


def classes(name):
    """The trainer and its config. TRL moves them in and out of `experimental`."""
    home = trl if hasattr(trl, f"{name}Trainer") else pytest.importorskip(f"trl.experimental.{name.lower()}")
    return getattr(home, f"{name}Trainer"), getattr(home, f"{name}Config")


def base(folder, tied=False, kind=AutoModelForCausalLM, **settings):
    tokenizer = make_tokenizer("bpe")
    make_model(tokenizer, tied).save_pretrained(folder / "base")
    return tokenizer, kind.from_pretrained(folder / "base", **settings)


def build(name, folder, tokenizer, model, data=PAIRS, callback=True, args=(), options=(), **more):
    settings = {"bf16": False, "gradient_checkpointing": False, "logging_steps": 1, **dict(args)}
    if name in ("GRPO", "RLOO", "SDFT", "SDPO"):
        settings |= {"num_generations": 2, "max_completion_length": 4}
        tokenizer.model_input_names = ["input_ids", "attention_mask"]  # Old releases pass all of them to `generate`.
    if name in ("GRPO", "RLOO", "SDPO"):
        more["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
    if name in ("GRPO", "RLOO"):
        settings["beta"] = 0.1
        data = data.select_columns("chosen").rename_column("chosen", "prompt")
    if name == "DPO" and DPO_DROPS_TEXT:
        options = {"dataset": data, **dict(options)}
    trainer, config = classes(name)
    return trainer(
        model=model,
        args=make_args(folder, config, **settings),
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
@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward", "GRPO", "RLOO", "ORPO", "CPO"])
@pytest.mark.heavy
def test_it_gets_fresh_ids_and_trains_the_new_rows(name, peft, tmp_path):
    reward = {"kind": AutoModelForSequenceClassification, "num_labels": 1} if name == "Reward" else {}
    tokenizer, model = base(tmp_path, **reward)
    config = lora("SEQ_CLS" if reward else "CAUSAL_LM") if peft else None
    if name == "KTO" and not KTO_CAN_REPEAT:
        with pytest.raises(VocabExtenderError, match=r"(?s)KTOTrainer needs .*extend\(raw_dataset"):
            build(name, tmp_path, *base(tmp_path), peft_config=config)
        extend(PAIRS, tokenizer, model)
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
@pytest.mark.heavy
def test_dpo_starts_at_ln_2_however_it_gets_its_reference(way, tmp_path):
    tokenizer, model = base(tmp_path)
    if way == "extended first":
        extend(PAIRS, tokenizer, model)
        model.lm_head.weight.data[-1] += 1
    more = {"ref_model": base(tmp_path)[1]} if way == "given" else {}
    args = {"precompute_ref_log_probs": way == "precomputed"}
    trainer = build("DPO", tmp_path, tokenizer, model, callback=way != "attached", args=args, **more)
    if way == "attached":
        VocabExtender(PAIRS if DPO_DROPS_TEXT else None).attach(trainer)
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
@pytest.mark.heavy
def test_a_run_that_takes_over_a_checkpoints_tokens_has_the_same_reference(peft, tmp_path):
    texts = in_examples("zorb blick", 40) + in_examples("flib quux", 12)
    data = Dataset.from_dict({"prompt": texts, "chosen": texts[::-1], "rejected": texts[1:] + texts[:1]})
    args = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (
        build("DPO", tmp_path, *base(tmp_path), data, args=args, options=options, peft_config=lora() if peft else None)
        for options in ({"dataset": data, "compress": 12, "min_word_count": count} for count in (2, 20))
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
@pytest.mark.heavy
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
    assert (row(model, index) != start).any()
    if "ref" in model.peft_config:  # Before TRL 0.29, the reference is the model without its adapter.
        assert first == pytest.approx(math.log(2), abs=1e-4)
    assert ("ref" in model.peft_config) == (name == "DPO" and not DPO_DROPS_TEXT)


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


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("name", ["ORPO", "CPO"])
@pytest.mark.heavy
def test_chats_without_a_prompt_column_give_the_losses_of_a_run_that_was_extended_first(name, raw, tmp_path):
    def chats(answers):
        turns = zip(PAIRS["prompt"], answers, strict=True)
        return [[{"role": "user", "content": ask}, {"role": "assistant", "content": say}] for ask, say in turns]

    data = Dataset.from_dict({"chosen": chats(LOSSY), "rejected": chats(CLEAN)})
    tokenizer, model = base(tmp_path)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    options = {"dataset": data, "eval_dataset": data} if raw else {}
    ours = build(name, tmp_path, tokenizer, model, data, options=options, eval_dataset=data)
    ours.save_model(tmp_path / "twin")
    twin = [kind.from_pretrained(tmp_path / "twin") for kind in (AutoTokenizer, AutoModelForCausalLM)]
    twin = build(name, tmp_path, *twin, data, callback=False, eval_dataset=data)
    assert ours.eval_dataset[:] == twin.eval_dataset[:]
    assert tokenizer.unk_token_id not in [i for ids in ours.train_dataset["chosen_input_ids"] for i in ids]
    assert losses(ours) == pytest.approx(losses(twin))


def test_answers_that_dpo_has_dropped_are_asked_for(tmp_path):
    data = Dataset.from_dict({"prompt": CLEAN, "chosen": LOSSY, "rejected": CLEAN})
    tokenizer, model = base(tmp_path)
    if DPO_DROPS_TEXT:
        with pytest.raises(VocabExtenderError, match=r"VocabExtender\(dataset="):
            build("DPO", tmp_path, tokenizer, model, data, options={"dataset": None})
    build("DPO", tmp_path, tokenizer, model, data)
    assert "ž" in tokenizer.get_vocab()


def test_log_probabilities_from_before_the_extension_are_refused(tmp_path):
    trainer = build("DPO", tmp_path, *base(tmp_path), callback=False, args={"precompute_ref_log_probs": True})
    trainer.get_train_dataloader()  # Old releases compute them here.
    with pytest.raises(VocabExtenderError, match="reference log-probabilities"):
        VocabExtender(PAIRS).attach(trainer)


def test_a_preparation_with_an_unknown_argument_is_not_called(tmp_path):
    class Later(Trainer):
        _tag_names = ("trl", "dpo")

        def _prepare_dataset(self, dataset, processing_class, args, novelty, dataset_name):
            raise AssertionError

    tokenizer, model = base(tmp_path)
    data = PAIRS.map(lambda example: {"chosen_ids": tokenizer("a " + example["chosen"] + " a").input_ids})
    with pytest.raises(VocabExtenderError, match=r"TRL 0\.24 to"):
        Later(model, make_args(tmp_path), train_dataset=data, processing_class=tokenizer, callbacks=[VocabExtender()])


@pytest.mark.parametrize("way", ["base", "ema", "live", "attached", "base with LoRA", "live with LoRA"])
@pytest.mark.parametrize("name", ["SDFT", "SDPO"])
def test_a_model_that_teaches_itself_starts_as_its_teacher_and_trains(name, way, tmp_path):
    tokenizer, model = base(tmp_path)
    args = {"teacher_model_kind": way.split()[0].replace("attached", "ema")}
    args |= {"include_environment_feedback": True} if name == "SDPO" else {}
    config = lora() if "LoRA" in way else None
    trainer = build(name, tmp_path, tokenizer, model, HINTS, way != "attached", args, peft_config=config)
    if way == "attached":
        VocabExtender().attach(trainer)
    ids = [tokenizer.get_vocab()[text] for text in "øž"]  # The second is only in the teacher's prompts.
    torch.testing.assert_close(trainer.teacher_model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    start = row(trainer.model, ids[0])
    assert all(map(math.isfinite, losses(trainer))) and (row(trainer.model, ids[0]) != start).any()


@pytest.mark.parametrize("attached", [False, True])
def test_a_moving_average_of_an_adapter_with_rows_is_refused(attached, tmp_path):
    tokenizer, model = base(tmp_path)
    before, args = snapshot(tokenizer), {"teacher_model_kind": "ema"}
    with pytest.raises(VocabExtenderError, match="teacher_model_kind to 'base' or 'live'"):
        trainer = build("SDPO", tmp_path, tokenizer, model, HINTS, not attached, args, peft_config=lora())
        VocabExtender().attach(trainer)
    assert snapshot(tokenizer) == before


VLLM = {"use_vllm": True, "vllm_mode": "colocate"}


def extended_and_saved(folder, tied):
    tokenizer, model = base(folder, tied)
    extend(PAIRS, tokenizer, model)
    model.save_pretrained(folder / "extended")
    return tokenizer, AutoModelForCausalLM.from_pretrained(folder / "extended")


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_vllm_is_refused_a_model_that_is_smaller_on_disk(name, extended, tmp_path):
    tokenizer, model = base(tmp_path)
    if extended:
        extend(PAIRS, tokenizer, model)
    before = snapshot(tokenizer), len(model.lm_head.weight)
    with pytest.raises(VocabExtenderError, match="Extend and save it first"):
        build(name, tmp_path, tokenizer, model, args=VLLM)
    assert (snapshot(tokenizer), len(model.lm_head.weight)) == before


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_vllm_is_refused_an_adapter_with_single_rows(name, tied, tmp_path):
    advice = r"modules_to_save=\['embed_tokens', 'lm_head'\]" + " and ensure_weight_tying=True" * tied + " in"
    with pytest.raises(VocabExtenderError, match=rf"^TRL cannot send.*{advice}"):
        build(name, tmp_path, *extended_and_saved(tmp_path, tied), args=VLLM, peft_config=lora())


def test_single_rows_stop_a_run_with_vllm_before_its_first_step_without_the_callback_too(tmp_path):
    tokenizer, model = base(tmp_path)
    extend(PAIRS, tokenizer, model := get_peft_model(model, lora()))
    trainer = build("GRPO", tmp_path, tokenizer, model, callback=False)
    trainer.args.use_vllm = True  # Any earlier, and TRL would start it.
    with pytest.raises(VocabExtenderError, match="TRL cannot send"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
@pytest.mark.heavy
def test_the_advised_adapter_sends_vllm_the_trained_model(name, tied, tmp_path):
    """vLLM needs a GPU, so a stock model takes its place, and is given what TRL would send."""
    sync = pytest.importorskip("trl.generation.vllm_generation")
    config = lora(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=tied)
    tokenizer, model = extended_and_saved(tmp_path, tied)
    trainer = build(name, tmp_path, tokenizer, model, peft_config=config)
    ids = torch.tensor([tokenizer(" ".join(LOSSY)).input_ids])
    start = row(model, tokenizer.get_vocab()["ž"])
    trainer.train()
    assert (row(model, tokenizer.get_vocab()["ž"]) != start).any()
    trainer.args.use_vllm, trainer.args.vllm_mode = True, "colocate"
    trainer.remove_callback(VocabExtender)
    trainer.model_wrapped = trainer.model
    VocabExtender().attach(trainer)  # It is not refused.

    server = {"lora_config": {"max_lora_rank": 8, "max_loras": 2}, "parallel_config": {"data_parallel_size": 1}}
    assert not sync.select_adapter_sync(server, trainer.model, max_staleness=0)  # That would leave the layers out.
    sender = object.__new__(sync.VLLMGeneration)
    sender.model, sender._dist = trainer.model, sync.DistributedBackend(trainer.accelerator)
    sent, served = dict(sender._iter_named_params()), AutoModelForCausalLM.from_pretrained(tmp_path / "extended")
    assert sent.keys() == dict(served.named_parameters()).keys()
    served.load_state_dict(sent, strict=False)
    torch.testing.assert_close(served(ids).logits, trainer.model.eval()(ids).logits, atol=1e-4, rtol=0)
