"""`reuse_reserved=True`: new tokens in the place of placeholders."""

import json
from contextlib import nullcontext

import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict
from helpers import (
    BERT,
    CLEAN,
    WITHOUT_US,
    ids,
    load,
    make_model,
    make_tokenizer,
    make_trainer,
    python,
    round_trip,
    snapshot,
)
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender import Plan, VocabExtender, VocabExtenderError, extend, propose, trim

RESERVED = [f"<|reserved_special_token_{number}|>" for number in range(24)]
OPTIONS = {"tokens": {"<tag>": "the", "zorb": None}, "special_tokens": ["<|go|>"], "reuse_reserved": True}
TEXTS = ["the <tag> zorb <|go|> dog", "a fox 🦊 in a box", *CLEAN]


def with_reserved(family="bytes"):
    """As Llama 3 has them: special tokens above the vocabulary, with a real one among them."""
    tokenizer = make_tokenizer(family)
    tokenizer.add_special_tokens({"additional_special_tokens": [RESERVED[0], "<|eot_id|>", *RESERVED[1:]]})
    return tokenizer


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def test_the_model_keeps_its_shape_through_a_second_run_a_reload_and_a_trim(family, tmp_path):
    old, tokenizer = with_reserved(family), with_reserved(family)
    model = make_model(tokenizer)
    before, rows = shapes(model), model.get_input_embeddings().weight.clone()
    new = [token.id for token in extend(TEXTS, tokenizer, model, **OPTIONS).new_tokens]
    assert len(tokenizer) == len(old) and shapes(model) == before
    assert set(old.convert_ids_to_tokens(new)) <= set(RESERVED) and tokenizer(CLEAN) == old(CLEAN)
    changed = (model.get_input_embeddings().weight != rows).any(dim=1)
    assert changed.nonzero().flatten().tolist() == sorted(new)
    tag, go = tokenizer.convert_tokens_to_ids(["<tag>", "<|go|>"])
    assert go == tag + 1 and {tag, go} <= set(ids(tokenizer, TEXTS[0])) and round_trip(tokenizer, "🦊") == "🦊"
    assert go in tokenizer.all_special_ids and tag not in tokenizer.all_special_ids

    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    loaded, model = AutoTokenizer.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.get_vocab() == tokenizer.get_vocab() and loaded(TEXTS) == tokenizer(TEXTS)
    state = snapshot(loaded, model)
    assert not extend(TEXTS, loaded, model, **OPTIONS).new_tokens and snapshot(loaded, model) == state

    (appended,) = extend(None, loaded, model, tokens="<more>").new_tokens
    (reused,) = extend(None, loaded, model, tokens="<last>", reuse_reserved=True).new_tokens
    assert appended.id == len(old) == len(loaded) - 1 and reused.id not in new
    pieces = loaded.tokenize(f"{TEXTS[0]} <more><last>")
    with pytest.warns(match="too little text"):
        trim(TEXTS[:2], loaded, model)
    assert len(loaded) < len(old) and loaded.tokenize(f"{TEXTS[0]} <more><last>") == pieces


def test_a_slot_that_the_data_a_template_or_a_config_uses_is_not_taken():
    tokenizer = with_reserved()
    tokenizer.chat_template, tokenizer.pad_token = f"{{{{ '{RESERVED[0]}' }}}}", RESERVED[1]
    model = make_model(tokenizer)
    model.config.image_token_id, model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(RESERVED[2:4])
    model.config.audio_token, model.prompts = RESERVED[4], {"query": f"{RESERVED[5]} "}
    free = tokenizer.convert_tokens_to_ids(RESERVED[8])
    splits = {"train": [*CLEAN * 300, f"a{RESERVED[6]}"], "test": [RESERVED[7]]}
    data = DatasetDict({name: Dataset.from_dict({"text": texts}) for name, texts in splits.items()})
    extension = extend(data, tokenizer, model, tokens="<tag>", reuse_reserved=True)
    assert [token.id for token in extension.new_tokens] == [free]


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_model_that_is_caught_up_starts_the_row_unless_it_may_be_trained(is_trained):
    tokenizer = with_reserved()
    model, placeholders = make_model(tokenizer, tied=True), tokenizer.convert_tokens_to_ids(RESERVED)
    rows = model.get_input_embeddings().weight
    if not is_trained:
        rows.data[placeholders] = rows.data[placeholders[0]].clone()
    (token,) = extend(None, tokenizer, tokens={"<tag>": "</s>"}, reuse_reserved=True).new_tokens
    expected = rows[token.id if is_trained else tokenizer.eos_token_id].clone()
    with pytest.warns(match="may be trained") if is_trained else nullcontext():
        extend(None, tokenizer, model)
    assert rows[token.id].equal(expected)


def test_too_few_slots_are_refused_with_the_numbers():
    tokenizer = with_reserved()
    model = make_model(tokenizer)
    before = snapshot(tokenizer, model)
    with pytest.raises(VocabExtenderError, match=r"24 free reserved tokens.*needs 25"):
        extend(None, tokenizer, model, tokens=[f"<c{number}>" for number in range(25)], reuse_reserved=True)
    assert snapshot(tokenizer, model) == before


def test_an_error_after_the_commit_gives_the_placeholders_back(monkeypatch):
    tokenizer = with_reserved()
    model = make_model(tokenizer)
    before, special = snapshot(tokenizer, model), tokenizer.all_special_tokens
    monkeypatch.setattr("vocab_extender.api.finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        extend(TEXTS, tokenizer, model, **OPTIONS)
    assert snapshot(tokenizer, model) == before and tokenizer.all_special_tokens == special


def test_a_plan_takes_the_same_slots_and_can_be_applied_twice(tmp_path):
    direct, tokenizer = with_reserved(), with_reserved()
    direct_model, model = make_model(direct), make_model(tokenizer)
    extend(TEXTS, direct, direct_model, **OPTIONS)
    propose(TEXTS, tokenizer, model, **OPTIONS).save(tmp_path / "plan.json")
    for _ in range(2):
        Plan.load(tmp_path / "plan.json").apply(tokenizer, model)
        assert tokenizer.get_vocab() == direct.get_vocab()
        torch.testing.assert_close(model.state_dict(), direct_model.state_dict())


@pytest.mark.parametrize("extends_first", [False, True])
@pytest.mark.parametrize("tokenizes_first", [False, True])
def test_the_callback_renews_stale_ids_and_accepts_fresh_ones(extends_first, tokenizes_first, tmp_path):
    tokenizer, texts = with_reserved(), TEXTS * 3
    model, raw = make_model(tokenizer), Dataset.from_dict({"text": texts})
    stale = raw.map(lambda example: tokenizer(example["text"]))
    if extends_first:
        extend(raw, tokenizer, model, **OPTIONS)
    train = stale if tokenizes_first else raw.map(lambda example: tokenizer(example["text"]))
    trainer = make_trainer(tmp_path, tokenizer, model, train, VocabExtender(**OPTIONS))
    assert list(trainer.train_dataset["input_ids"]) == tokenizer(texts).input_ids != list(stale["input_ids"])


def test_without_text_fresh_ids_pass_and_stale_ones_are_refused(tmp_path):
    tokenizer, texts = with_reserved("fallback"), TEXTS * 3
    model, stale = make_model(tokenizer), Dataset.from_dict(tokenizer(texts))
    extend(texts, tokenizer, model, **OPTIONS)
    make_trainer(tmp_path, tokenizer, model, Dataset.from_dict(tokenizer(texts)), VocabExtender()).train()
    with pytest.raises(VocabExtenderError, match="tokenized before the extension"):
        make_trainer(tmp_path, tokenizer, model, stale, VocabExtender())


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_an_adapter_resumes_and_loads_onto_the_stock_base_with_stock_peft(tied, tmp_path):
    make_model(with_reserved(), tied).save_pretrained(tmp_path / "base")
    with_reserved().save_pretrained(tmp_path / "base")

    def trained(resume):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM"))
        train = Dataset.from_dict({"text": TEXTS * 2}).map(lambda example: tokenizer(example["text"]))
        args = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
        trainer = make_trainer(tmp_path, tokenizer, model, train, VocabExtender(**OPTIONS), args)
        start = model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids("<tag>")].clone()
        trainer.train(resume)
        trainer.save_model(tmp_path / "adapter")
        assert not torch.equal(model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids("<tag>")], start)
        return model.eval()(**tokenizer(TEXTS[0], return_tensors="pt", return_token_type_ids=False)).logits

    logits = trained(None)
    torch.testing.assert_close(trained(str(tmp_path / "checkpoint-2")), logits)
    script = f"""{WITHOUT_US}
import peft, transformers
model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "adapter")
encoded = transformers.AutoTokenizer.from_pretrained("adapter")({TEXTS[0]!r}, return_tensors="pt")
print(model(encoded.input_ids).logits.tolist())"""
    torch.testing.assert_close(torch.tensor(json.loads(python("-c", script, cwd=tmp_path).splitlines()[-1])), logits)
    assert not (tmp_path / "adapter/HOW_TO_LOAD.md").exists()


@pytest.mark.downloads
def test_bert_gives_its_unused_ids_and_its_word_list_follows(tmp_path):
    tokenizer = load(BERT)
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    model = transformers.BertForMaskedLM(config)
    before, text = shapes(model), "[E1] zorbamycin [/E1] in C++ [unused0]"
    extend([text], tokenizer, model, tokens=["[E1]", "[/E1]", "zorbamycin", "C++"], reuse_reserved=True)
    assert shapes(model) == before and len(tokenizer) == 30522
    assert tokenizer.convert_tokens_to_ids(["[unused0]", "[E1]", "[/E1]"]) == [1, 2, 3]
    assert max(ids(tokenizer, "[E1] zorbamycin [/E1] C++")) < 100
    tokenizer.save_pretrained(tmp_path)
    assert (tmp_path / "vocab.txt").read_text().splitlines()[1:4] == ["[unused0]", "[E1]", "[/E1]"]
    loaded = transformers.BertTokenizer.from_pretrained(tmp_path)
    assert loaded(text) == tokenizer(text) and len(loaded) == 30522

    codes = [f"<c{number}>" for number in range(200)]  # More than stand before [UNK].
    assert [t.id for t in extend(None, tokenizer, tokens=codes, reuse_reserved=True).new_tokens] == [*range(104, 304)]
