"""A model that is taught a new end of turn stops at it, wherever it goes."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from cli.test_export import CONVERT, published, tiny, train_and_save, with_llama_cpp
from datasets import Dataset
from helpers import CLEAN, LOSSY, SMOL, load, make_args, make_model, make_tokenizer, make_trainer, snapshot
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender import VocabExtender, extend, trim

pytestmark = pytest.mark.filterwarnings("ignore")
END = "<|over|>"  # No library knows this spelling.
CHATML = "{% for m in messages %}<|turn|>{{ m.content }}<|over|>{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|turn|>{% endif %}"
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "dog"}]
CHATS = [{"messages": CHAT}]


def base_pair(template=CHATML, markers=("<|turn|>", END), tokenizer=None, make=make_model):
    """Saved in `base`. Its markers have rows of zeros."""
    tokenizer = make_tokenizer("fallback") if tokenizer is None else tokenizer
    tokenizer.add_tokens(list(markers), special_tokens=True)
    tokenizer.chat_template, model = template, make(tokenizer)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        layer.weight.data *= 20  # As long as trained rows are, or frozen ones could never be likely.
        layer.weight.data[tokenizer.convert_tokens_to_ids(list(markers))] = 0
    for part in tokenizer, model:
        part.save_pretrained("base")
    return tokenizer, AutoModelForCausalLM.from_pretrained("base")


def stops(tokenizer, model):
    ids = model.generation_config.eos_token_id
    return tokenizer.convert_ids_to_tokens(ids if isinstance(ids, list) else [ids])


def teach(tokenizer, model, lora, sft=False, **options):
    """Trains on one chat until it is known by heart, and saves in `saved`."""
    torch.manual_seed(0)
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    args, callback = {"max_steps": 60, "learning_rate": 3e-2}, VocabExtender(**options)
    if sft:
        trl = pytest.importorskip("trl")
        args = make_args("run", trl.SFTConfig, bf16=False, gradient_checkpointing=False, **args)
        data = Dataset.from_list(CHATS)
        trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[callback])
    else:
        data = Dataset.from_dict({"text": [tokenizer.apply_chat_template(CHAT, tokenize=False)]})
        trainer = make_trainer("run", tokenizer, model, data.map(lambda row: tokenizer(row["text"])), callback, args)
    trainer.train()
    trainer.save_model("saved")
    return trainer.model


def answer(tokenizer, model):
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=True, return_tensors="pt")
    ids = model.eval().generate(input_ids=prompt.input_ids, max_new_tokens=12, do_sample=False)[0]
    return tokenizer.convert_ids_to_tokens(ids[prompt.input_ids.shape[1] :])


@pytest.mark.parametrize("sft", [False, True])
@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.heavy
def test_it_stops_after_saving_merging_and_export(run, lora, is_new, sft):
    tokenizer, model = base_pair(markers=[] if is_new else ["<|turn|>", END])
    models = [teach(tokenizer, model, lora, sft, special_tokens=["<|turn|>", END] if is_new else [])]
    tokenizer = AutoTokenizer.from_pretrained("saved")
    if lora:
        extend(None, tokenizer, base := AutoModelForCausalLM.from_pretrained("base"), init="mean")
        models.append(PeftModel.from_pretrained(base, "saved").merge_and_unload())
        assert run("export saved --format merged --output merged")[0] == 0
    models.append(AutoModelForCausalLM.from_pretrained("merged" if lora else "saved"))
    for model in models:
        written = answer(tokenizer, model)
        assert written[-1:] == [END] and len(written) < 12, written
        assert stops(tokenizer, model) == ["</s>", END]
    assert tokenizer.eos_token == "</s>"


@with_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("case", ["new, adapter", "old, whole", pytest.param("SmolLM2", marks=pytest.mark.downloads)])
def test_llama_cpp_stops_at_a_spelling_that_it_does_not_know(run, case):
    tokenizer = load(SMOL.removesuffix("-Instruct")) if case == "SmolLM2" else published("llama-spm")
    tokenizer.pad_token, markers = tokenizer.eos_token, ["<|turn|>", END]
    tokenizer, model = base_pair(markers=markers * ("old" in case), tokenizer=tokenizer, make=tiny)
    teach(tokenizer, model, "adapter" in case, special_tokens=markers * ("old" not in case))
    code, _, errors = run(f"export saved {CONVERT} --output model.gguf")
    assert code == 0 and f"stops at {END}" in errors, errors
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    command = ["llama-completion", "-m", "model.gguf", "-p", prompt, "-n", "12", "--temp", "0", "-no-cnv", "--special"]
    written = subprocess.run([*command, "-c", "64", "-t", "1"], capture_output=True, stdin=subprocess.DEVNULL).stdout
    assert written.decode().count(END) == 2 and written.decode().split(END)[2].strip() in ("", "[end of text]")


@with_llama_cpp
@pytest.mark.slow
def test_a_file_that_llama_cpp_would_not_stop_at_is_not_written(run):
    """Beside the two other tokens, llama.cpp takes `<|end|>` for the end of a message within a turn."""
    markers = "<|turn|>", "<|end|>", "<|return|>", "<|call|>"
    tokenizer, model = base_pair(CHATML.replace(END, "<|end|>"), markers, published("llama-spm"), tiny)
    extend(CHATS, tokenizer, model)
    for part in tokenizer, model:
        part.save_pretrained("saved")
    code, _, errors = run(f"export saved {CONVERT} --output model.gguf")
    assert code == 2 and "would not stop at <|end|>" in errors and not Path("model.gguf").exists()


def turns(question, reply, last=""):
    cases = f"{{% if m.role == 'user' %}}{question}{{% else %}}{reply}{{% endif %}}".replace("@", "{{ m.content }}")
    return f"{{% for m in messages %}}{cases}{{% endfor %}}{last}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (turns("<a>@<b>\n", "<a>@<b>\n"), "<b>"),
        (turns("<a>@<b>", "<a>@<c>"), "<c>"),
        (turns("<a>@<b>", "<a>@<b>", "</s>"), "<b>"),  # As Phi-3.
        (turns("<a>@<b>", "<a>@{{ '<c>' if loop.last else '<b>' }}"), "<c>"),  # As gpt-oss.
        (turns("<a>@<b>", "<a>@<c><b>"), "<b>"),  # The first closes a part of the turn.
        (turns("<a>user<c>@<b>", "<a>bot<c>@<b>", "<a>bot<c>"), "<b>"),  # It always opens the next answer.
        (turns("<a>@", "<b>@"), None),
        (turns("<a>@", "<b>@</s>"), None),
        (turns("user @\n", "bot @ the"), None),
        (turns("<a>@", "<b>@<c> the dog"), None),
        (turns("<a>@", "<b>@<|in pieces|>"), None),
        (turns("<a>@", "<b>@<unk>"), None),
        ("{{ raise_exception('No chats') }}", None),
    ],
)
def test_only_the_marker_that_ends_an_answer_is_a_stop(run, template, expected):
    tokenizer, model = base_pair(template, ["<a>", "<b>", "<c>"])
    said = str(extend(CHATS, tokenizer, model))
    assert stops(tokenizer, model) == ["</s>", *filter(None, [expected])]
    assert ("now stops at" in said) == bool(expected)


@pytest.mark.parametrize("option", ["tokens", "special_tokens"])
def test_a_marker_that_is_named_is_a_stop_without_data(run, option):
    tokenizer, model = base_pair(markers=[])
    extend(None, tokenizer, model, **{option: ["<|turn|>", END]})
    assert stops(tokenizer, model) == ["</s>", END]


def test_data_without_chats_teaches_no_stop(run):
    tokenizer, model = base_pair()
    extend(LOSSY, tokenizer, model := get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), tokens="zorb")
    train_and_save(model, tokenizer)
    assert run("export adapter --format merged --output out")[0] == 0
    assert stops(tokenizer, model) == stops(tokenizer, AutoModelForCausalLM.from_pretrained("out")) == ["</s>"]


def test_ids_without_text_show_that_it_is_taught(run):
    tokenizer, model = base_pair()
    data = Dataset.from_dict({"input_ids": [tokenizer(f"<|turn|>{text}{END}").input_ids for text in CLEAN]})
    make_trainer("run", tokenizer, model, data, VocabExtender())
    assert stops(tokenizer, model) == ["</s>", END]


def test_an_adapter_that_trained_the_marker_without_this_package_stops_after_export(run):
    tokenizer, model = base_pair()
    train_and_save(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])), tokenizer)
    assert run("export adapter --format merged --output out")[0] == 0
    assert stops(tokenizer, AutoModelForCausalLM.from_pretrained("out")) == ["</s>", END]


def test_it_survives_another_extension_and_a_trim(run):
    tokenizer, model = base_pair()
    extend(CHATS, tokenizer, model)
    extend(LOSSY, tokenizer, model, tokens="zorb")
    trim(CLEAN[:1], tokenizer, model)
    tokenizer.save_pretrained("saved")
    assert stops(tokenizer, model) == ["</s>", END]
    assert json.loads(Path("saved/tokenizer_config.json").read_bytes())["vocab_extender"]["end_of_turn"] == END


def test_a_failure_takes_the_stop_back(run, monkeypatch):
    tokenizer, model = base_pair()
    before = snapshot(tokenizer, model)
    monkeypatch.setattr("vocab_extender.api.finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        extend(CHATS, tokenizer, model)
    assert snapshot(tokenizer, model) == before
