"""Each set-up of the manual's table trains, saves, reloads as the manual says and exports, with the same logits."""

import ast
import inspect
import re
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_args, make_model, make_tokenizer, make_trainer
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender import VocabExtender, VocabExtenderError, VocabExtenderWarning, extend
from vocab_extender._utils import peft_internals
from vocab_extender.cli.export import export_merged

TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
CHATS = [
    [{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in zip(CLEAN, LOSSY, strict=True)
]
PAIRS = {"prompt": [f"{text} " for text in CLEAN], "chosen": LOSSY, "rejected": CLEAN}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def lora(**settings):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | settings)


def saved(folder, tokenizer, model, **loading):
    for part in tokenizer, model:
        part.save_pretrained(folder / "base")
    return type(model).from_pretrained(folder / "base", **loading)


def llama(folder, tied=True, spare=0, **loading):
    tokenizer = make_tokenizer("bpe")
    tokenizer.chat_template = TEMPLATE
    return tokenizer, saved(folder, tokenizer, make_model(tokenizer, tied, spare=spare), **loading)


def plain(folder, tokenizer, model, **more):
    data = Dataset.from_dict({"text": LOSSY}).map(lambda row: tokenizer(row["text"], return_token_type_ids=False))
    return make_trainer(folder, tokenizer, model, data, VocabExtender(), **more)


def with_adapter(folder, config, tied=True, extend_first=False):
    tokenizer, model = llama(folder, tied)
    if extend_first:
        extend(LOSSY, tokenizer, model)
    return plain(folder, tokenizer, get_peft_model(model, config))


def added_adapter(folder):
    tokenizer, model = llama(folder)
    model.add_adapter(lora())
    return plain(folder, tokenizer, model)


def biased_head(folder, kind):
    if peft_internals.drops_bias():
        pytest.skip("This PEFT cannot load a head with a bias")
    tokenizer = make_tokenizer("bpe")
    model = kind(kind.config_class(vocab_size=len(tokenizer), **SIZES))
    model.get_output_embeddings().bias.data.normal_()
    config = lora(target_modules=["dense"], task_type=None)
    return plain(folder, tokenizer, get_peft_model(saved(folder, tokenizer, model), config))


def t5(folder, flan, **more):
    tokenizer, kind = make_tokenizer("bpe"), transformers.T5ForConditionalGeneration
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
    model = kind(
        transformers.T5Config(vocab_size=len(tokenizer), pad_token_id=1, tie_word_embeddings=not flan, **sizes)
    )
    if flan:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model = get_peft_model(
        saved(folder, tokenizer, model), lora(target_modules=["q"], task_type="SEQ_2_SEQ_LM", **more)
    )
    return plain(folder, tokenizer, model)


def qlora(folder):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    tokenizer = make_tokenizer("bpe")
    wide = transformers.LlamaConfig(vocab_size=len(tokenizer), **SIZES | {"hidden_size": 64, "intermediate_size": 64})
    model = saved(folder, tokenizer, transformers.LlamaForCausalLM(wide), quantization_config=config, device_map="cpu")
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # That kernel is for inference, and rounds in its own way.
            module.support_avx512bf16_for_cpu = False
    return plain(folder, tokenizer, get_peft_model(model, lora()))


def compiled(folder, first):
    tokenizer, model = llama(folder)
    model = get_peft_model(model, lora()) if first else model
    model = torch.compile(model, backend="eager", fullgraph=True) if first else model
    extend(LOSSY, tokenizer, model)
    model = model if first else torch.compile(model, backend="eager", fullgraph=True)
    batch = tokenizer(LOSSY[:1], return_tensors="pt", return_token_type_ids=False)
    model.train()(batch["input_ids"], labels=batch["input_ids"], use_cache=False).loss.backward()
    return plain(folder, tokenizer, model._orig_mod)


def of_trl(folder, name, data, peft=True, rename=False, more=dict, **settings):
    trl = pytest.importorskip("trl")
    if not hasattr(trl, f"{name}Trainer") or (name == "KTO" and not hasattr(trl.KTOTrainer, "_prepare_dataset")):
        pytest.skip("This TRL lacks the trainer, or test_preferences.py tests its refusal.")
    (tokenizer, model), kind = llama(folder), getattr(trl, f"{name}Trainer")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]  # Old releases pass all of them to `generate`.
    if rename:  # Unsloth runs a copy of the class's source under a new name.
        names = dict(vars(inspect.getmodule(kind)))
        exec(inspect.getsource(kind).replace(f"{name}Trainer", f"_Unsloth{name}Trainer"), names)
        kind = names[f"_Unsloth{name}Trainer"]
    args = make_args(folder, getattr(trl, f"{name}Config"), bf16=False, gradient_checkpointing=False, **settings)
    given = {"train_dataset": Dataset.from_dict(data), "processing_class": tokenizer, "callbacks": [VocabExtender()]}
    if name == "DPO" and hasattr(kind, "tokenize_row"):  # Before TRL 0.29, it drops the answers' text.
        given["callbacks"] = [VocabExtender(given["train_dataset"])]
    return kind(model=model, args=args, peft_config=lora() if peft else None, **given | more())


def cloned_template(folder):
    source = make_tokenizer("bpe")
    source.add_special_tokens({"eos_token": "<|end|>"})
    source.chat_template = TEMPLATE.replace("</s>", "<|end|>")
    source.save_pretrained(folder / "template")
    more = partial(dict, callbacks=[VocabExtender(special_tokens="<tool>")])
    return of_trl(folder, "SFT", {"messages": CHATS}, more=more, chat_template_path=str(folder / "template"))


def distilled(folder):
    more = partial(dict, teacher_model=make_model(make_tokenizer("bpe"), seed=1))
    return of_trl(folder, "Distillation", {"prompt": LOSSY}, more=more, max_completion_length=4)


def rewarded(folder):
    more = partial(dict, reward_funcs=lambda completions, **_: [float(len(text)) for text in completions])
    return of_trl(folder, "GRPO", {"prompt": LOSSY}, more=more, max_completion_length=4, num_generations=2)


SETUPS = {
    "`Trainer`": [lambda folder: plain(folder, *llama(folder))],
    "LoRA": [
        partial(with_adapter, config=lora(), tied=tied, extend_first=first)
        for tied, first in [(True, False), (False, False), (True, True)]
    ],
    "QLoRA": [qlora],
    "`add_adapter`": [added_adapter],
    "`modules_to_save`": [
        partial(with_adapter, config=lora(modules_to_save=names))
        for names in (["embed_tokens", "lm_head"], ["lm_head"], ["embed_tokens"])
    ],
    "A head with a bias": [
        partial(biased_head, kind=kind) for kind in (transformers.BertForMaskedLM, transformers.PhiForCausalLM)
    ],
    "T5 and Flan-T5": [partial(t5, flan=False), partial(t5, flan=True)],
    "`torch.compile`": [partial(compiled, first=False), partial(compiled, first=True)],
    "`SFTTrainer`": [partial(of_trl, name="SFT", data={"messages": CHATS}, peft=peft) for peft in (True, False)],
    "`chat_template_path`": [cloned_template],
    "`DPOTrainer`": [partial(of_trl, name="DPO", data=PAIRS, peft=peft) for peft in (True, False)],
    "`KTOTrainer`": [
        partial(of_trl, name="KTO", data={"prompt": PAIRS["prompt"], "completion": LOSSY, "label": [True, False] * 2})
    ],
    "`GRPOTrainer`": [rewarded],
    "`DistillationTrainer`": [distilled],
    "A renamed trainer": [
        partial(of_trl, name="SFT", data={"messages": CHATS}, rename=True),
        partial(of_trl, name="DPO", data=PAIRS, peft=False, rename=True),
    ],
}
ELSEWHERE = {"DDP", "sentence-transformers", "TRL's other trainers"}


@torch.no_grad()
def logits(model, tokenizer):
    ids = torch.tensor([tokenizer(" ".join(LOSSY)).input_ids])
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, **more).logits.float()


def assert_reloads_and_exports(folder, kind, expected, tolerance=1e-4, **loading):
    """`folder` holds what a run saved, which gave the `expected` logits."""
    tokenizer, models = AutoTokenizer.from_pretrained(folder), []
    if (folder / "adapter_config.json").exists():
        base = kind.from_pretrained(folder.with_name("base"), **loading)
        extend(None, tokenizer, base, init="mean")
        models.append(PeftModel.from_pretrained(base, folder))
        export_merged(folder, folder := folder.with_name("merged"), None, None, None, False)
    torch.testing.assert_close([logits(model, tokenizer) for model in models], [expected] * len(models))
    torch.testing.assert_close(logits(kind.from_pretrained(folder), tokenizer), expected, atol=tolerance, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [pytest.param(build, id=f"{name}-{i}") for name, builds in SETUPS.items() for i, build in enumerate(builds)],
)
def test_a_setup_trains_its_rows_and_gives_the_same_logits_after_loading_and_export(build, tmp_path):
    trainer = build(tmp_path)
    model, tokenizer = trainer.model, trainer.processing_class
    layer, index = model.get_input_embeddings(), torch.tensor([tokenizer.convert_tokens_to_ids("ž")])
    start = layer(index).detach()
    trainer.train()
    assert not torch.equal(model.get_input_embeddings()(index), start)
    trainer.save_model(tmp_path / "saved")
    kind = type(model.get_base_model() if isinstance(model, PeftModel) else model)
    expected = logits(model, tokenizer)
    if build is qlora:  # The export merges into the weights as they were before they were rounded.
        loading = {"quantization_config": model.config.quantization_config, "device_map": "cpu"}
        base = kind.from_pretrained(tmp_path / "base", **loading).dequantize().float()
        base.save_pretrained(tmp_path / "base")
    assert_reloads_and_exports(tmp_path / "saved", kind, expected)


@pytest.mark.parametrize("flan", [False, True])
def test_a_whole_copy_of_t5s_head_beside_single_rows_is_refused(flan, tmp_path):
    if flan and transformers.__version__ < "5":
        pytest.skip("There its config does not say that it is tied")
    with pytest.raises(VocabExtenderError, match="Empty modules_to_save"):
        t5(tmp_path, flan, modules_to_save=["lm_head"])


def test_the_manuals_table_has_these_setups():
    page = (Path(__file__).parents[2] / "docs/reference/training.md").read_text("utf-8")
    table = page.split("## Setups")[1].split("\n\n")[2]
    assert set(re.findall(r"^\| (.*?) \| Run \|", table, re.M)) == SETUPS.keys() | ELSEWHERE


@pytest.mark.parametrize("name", ["A head with a bias", "`add_adapter`", "`chat_template_path`"])
@pytest.mark.heavy
def test_stock_peft_loads_the_same_logits_and_the_folder_says_how_else(name, tmp_path):
    trainer = SETUPS[name][0](tmp_path)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    kind = type(trainer.model.get_base_model() if isinstance(trainer.model, PeftModel) else trainer.model)
    base, tokenizer = kind.from_pretrained(tmp_path / "base"), trainer.processing_class
    base.resize_token_embeddings(len(tokenizer))
    loaded = PeftModel.from_pretrained(base, tmp_path / "saved")
    torch.testing.assert_close(logits(loaded, tokenizer), logits(trainer.model, tokenizer))

    note, names = (tmp_path / "saved/HOW_TO_LOAD.md").read_text(), {"folder": tmp_path / "saved"}
    names["base_model"] = kind.from_pretrained(tmp_path / "base")
    exec(re.search("```python(.*)```", note, re.S)[1], names)
    torch.testing.assert_close(logits(names["model"], tokenizer), logits(trainer.model, tokenizer))


@pytest.mark.heavy
def test_the_advice_for_an_adapter_without_single_rows_works(tmp_path):
    config = partial(IA3Config, target_modules=["q_proj"], feedforward_modules=[], task_type="CAUSAL_LM")
    with pytest.raises(VocabExtenderError, match="modules_to_save") as error:
        with_adapter(tmp_path, config())
    names = ast.literal_eval(re.search(r"modules_to_save=(\[.*\])", str(error.value))[1])
    trainer = with_adapter(tmp_path, config(modules_to_save=names))
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert_reloads_and_exports(
        tmp_path / "saved", AutoModelForCausalLM, logits(trainer.model, trainer.processing_class)
    )


@pytest.mark.parametrize("spare", [0, 20])
def test_a_teacher_gets_rows_from_its_own_pieces(spare, tmp_path):
    tokenizer, student = llama(tmp_path, spare=spare)
    teacher, alone = (make_model(tokenizer, seed=1, spare=spare) for _ in range(2))
    extend(LOSSY, make_tokenizer("bpe"), alone)

    class Distiller(transformers.Trainer):
        def __init__(self, *args, teacher_model, **kwargs):
            super().__init__(*args, **kwargs)
            self.teacher = teacher_model

    data = Dataset.from_dict({"text": LOSSY})
    more = {"processing_class": tokenizer, "callbacks": [VocabExtender()], "teacher_model": teacher}
    Distiller(student, make_args(tmp_path), train_dataset=data, **more)
    torch.testing.assert_close(teacher.state_dict(), alone.state_dict())


def test_tags_that_are_added_as_the_audit_advises_reach_a_reward_function():
    from vocab_extender import audit

    tokenizer, text = make_tokenizer("fallback"), "<plan>sum</plan>4"
    (message,) = (finding.message for finding in audit([text], tokenizer).findings if finding.code == "split_markers")
    option, value = re.search(r"(\w+)=(\[.*\])", message).groups()
    extend([text], tokenizer, **{option: ast.literal_eval(value)})
    assert {"<plan>", "</plan>"} <= set(tokenizer.tokenize(text))
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text  # As TRL decodes.


def test_an_adapter_that_is_put_on_t5_after_extend_is_stopped_and_the_advice_works():
    tokenizer = make_tokenizer("bpe")
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(tokenizer), **sizes))
    extend(LOSSY, tokenizer, model)
    model, ids = get_peft_model(model, lora(target_modules=["q"], task_type="SEQ_2_SEQ_LM")), torch.tensor([[5, 6]])
    with pytest.raises(VocabExtenderError, match="put on after extend"):
        model(input_ids=ids, labels=ids)
    extend(None, tokenizer, model)
    model(input_ids=ids, labels=ids).loss.backward()


def test_an_adapter_that_trains_only_some_rows_after_extend_is_stopped_or_warned_of():
    def first_step(**settings):
        tokenizer, ids = make_tokenizer("bpe"), torch.tensor([[5, 6]])
        extend(LOSSY, tokenizer, model := make_model(tokenizer))
        get_peft_model(model, lora(**settings)).train()(input_ids=ids, labels=ids)

    with pytest.raises(VocabExtenderError, match="put on after extend"):
        first_step(trainable_token_indices=[1])
    with pytest.warns(VocabExtenderWarning, match="freezes the output layer's rows"):
        first_step(modules_to_save=["embed_tokens"])
    with warnings.catch_warnings(action="error", category=VocabExtenderWarning):
        first_step(modules_to_save=["embed_tokens", "lm_head"])


def test_rows_that_a_script_freezes_with_all_but_lora_stop_the_run(tmp_path):
    tokenizer = make_tokenizer("bpe")
    extend(LOSSY, tokenizer, model := get_peft_model(make_model(tokenizer), lora()))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    data = Dataset.from_dict({"text": LOSSY}).map(lambda row: tokenizer(row["text"]))
    with pytest.raises(VocabExtenderError, match="trainable_tokens in their names"):
        make_trainer(tmp_path, tokenizer, model, data, VocabExtender()).train()


@pytest.mark.filterwarnings("ignore")
def test_on_t5_it_is_the_embeddings_that_are_called_that_must_train():
    def first_step(name):
        tokenizer, ids = make_tokenizer("bpe"), torch.tensor([[5, 6]])
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(tokenizer), **sizes))
        extend(LOSSY, tokenizer, model)
        config = lora(target_modules=["q"], task_type="SEQ_2_SEQ_LM", modules_to_save=[name, "lm_head"])
        get_peft_model(model, config).train()(input_ids=ids, labels=ids).loss.backward()
        return [item.grad for item in model.encoder.embed_tokens.parameters() if item.grad is not None]

    assert first_step("embed_tokens")
    with pytest.raises(VocabExtenderError, match="put on after extend"):
        first_step("shared")
