"""`trim`, in Python and from the command."""

import copy
import json
import sys
from collections import Counter

import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict
from helpers import (
    BERT,
    CLEAN,
    GPT2,
    LOSSY,
    SMOL,
    T5,
    VARIANTS,
    WITHOUT_US,
    XLMR,
    ids,
    load,
    make_model,
    make_tokenizer,
    make_trainer,
    python,
    round_trip,
    shared,
    snapshot,
)
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender import VocabExtender, VocabExtenderError, audit, extend, trim
from vocab_extender.auditing.scan import scan_splits
from vocab_extender.cli.app import main
from vocab_extender.options import resolve_options
from vocab_extender.tokenizer.view import TokenizerView

pytestmark = pytest.mark.filterwarnings("ignore:There is too little text")
WORDS = sorted(set(" ".join(CLEAN + LOSSY).split()))
TEXT = ["the lazy fox jumps", "pack my quick box"] * 2


def pair(family="bpe", tied=False):
    tokenizer = make_tokenizer(family)
    return tokenizer, make_model(tokenizer, tied, spare=3)


def tokenized(tokenizer, texts=TEXT):
    return Dataset.from_dict({"text": texts}).map(lambda row: tokenizer(row["text"]))


@pytest.mark.parametrize("family", VARIANTS)
@given(*[st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map(" ".join), min_size=1, max_size=3)] * 2)
def test_the_data_keeps_its_pieces_and_logits_and_no_other_text_is_lost(family, texts, others):
    tokenizer, model = pair(family)
    old_tokenizer, old_model = copy.deepcopy((tokenizer, model))
    old_ids = list(trim(texts * 2, tokenizer, model).old_ids)
    assert len(tokenizer) == len(old_ids) == model.config.vocab_size < len(old_tokenizer)
    assert tokenizer.convert_ids_to_tokens(range(len(old_ids))) == old_tokenizer.convert_ids_to_tokens(old_ids)
    for text in (f"{text}[MASK]" for text in texts):
        assert tokenizer.tokenize(text) == old_tokenizer.tokenize(text)
        expected = old_model(torch.tensor([ids(old_tokenizer, text)])).logits[..., old_ids]
        torch.testing.assert_close(model(torch.tensor([ids(tokenizer, text)])).logits, expected)
    assert [round_trip(tokenizer, text) for text in others] == [round_trip(old_tokenizer, text) for text in others]


def test_every_split_the_template_and_what_is_named_stay(family):
    tokenizer, model = pair(family)
    tokenizer.chat_template = "{% for m in messages %}my {{ m.content }}{{ ' dozen' }}{% endfor %}"
    texts = ["the lazy", "a quick", "a jumps", "my dozen"]
    before = list(map(tokenizer.tokenize, texts))
    data = DatasetDict(train=Dataset.from_dict({"a": texts[:1] * 2}), test=Dataset.from_dict({"b": texts[1:2] * 2}))
    trim(data, tokenizer, model, keep="jumps")
    assert list(map(tokenizer.tokenize, texts)) == before and len(tokenizer.tokenize("a liquor")) > 2


def test_size_is_met_and_one_too_small_is_refused_with_the_smallest_that_works(family):
    tokenizer, model = pair(family)
    before = snapshot(tokenizer, model)
    with pytest.raises(VocabExtenderError, match="too small") as error:
        trim(TEXT, tokenizer, model, size=5)
    assert snapshot(tokenizer, model) == before
    least = int(str(error.value).rpartition("size=")[2].split()[0])
    for size in least, least + 7, len(tokenizer), 10_000:
        trimming = trim(TEXT, *pair(family), size=size)
        assert trimming.num_tokens_after == min(size, len(tokenizer))


def test_everything_that_names_an_id_follows(tmp_path):
    tokenizer, model = pair()
    jugs, liquor = (ids(tokenizer, word)[0] for word in ("jugs", "liquor"))
    tokenizer.pad_token = "[MASK]"
    tokenizer.backend_tokenizer.enable_padding(pad_id=tokenizer.pad_token_id, pad_token="[MASK]")
    model.config.update({"pad_token_id": tokenizer.pad_token_id, "eos_token_id": [2, jugs], "layer_idx": liquor})
    model.model.embed_tokens.padding_idx = tokenizer.pad_token_id
    settings = {
        "bad_words_ids": [[jugs, liquor]],
        "suppress_tokens": [liquor, len(tokenizer) + 1],
        "sequence_bias": [[[jugs], 2.0]],
    }
    vars(model.generation_config).update(settings)
    trim(TEXT, tokenizer, model)
    (new_jugs,), (new_liquor,), pad = ids(tokenizer, "jugs"), ids(tokenizer, "liquor"), tokenizer.pad_token_id
    assert new_jugs != jugs and new_liquor != liquor and model.config.layer_idx == liquor
    assert model.config.eos_token_id == [2, new_jugs]
    assert model.config.pad_token_id == model.model.embed_tokens.padding_idx == pad == len(tokenizer) - 1
    now = {name: getattr(model.generation_config, name) for name in settings}
    assert now == {
        "bad_words_ids": [[new_jugs, new_liquor]],
        "suppress_tokens": [new_liquor],
        "sequence_bias": [[[new_jugs], 2.0]],
    }


def test_extend_and_trim_work_in_either_order(family, tmp_path):
    tokenizer, model = pair(family)
    extend(LOSSY[:1], tokenizer, model)
    row = model.lm_head.weight[ids(tokenizer, "ž")].clone()
    trim(TEXT, tokenizer, model)
    for part in tokenizer, model:
        part.save_pretrained(tmp_path)
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert extend(LOSSY, tokenizer, model).after.num_rows_with_loss == 0
    assert torch.equal(model.lm_head.weight[ids(tokenizer, "ž")], row) and len(model.lm_head.weight) == len(tokenizer)
    trim(LOSSY, tokenizer, model)
    assert audit(LOSSY, tokenizer, model=model).num_rows_with_loss == 0


def hashing(model):
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: output + (inputs[0] % 7)[..., None])
    return model


@pytest.mark.parametrize(
    ("change", "says"),
    [(lambda model: get_peft_model(model, LoraConfig()), "Merge it first"), (hashing, "order of its ids")],
)
def test_a_model_that_cannot_be_trimmed_is_refused_and_nothing_changes(change, says):
    tokenizer, model = pair()
    model.generation_config.bos_token_id = tokenizer.mask_token_id
    model = change(model)
    before = snapshot(tokenizer, model)
    with pytest.raises(VocabExtenderError, match=says):
        trim(TEXT, tokenizer, model)
    assert snapshot(tokenizer, model) == before


@pytest.mark.heavy
def test_the_callback_refuses_what_is_from_before_the_trim(tmp_path):
    tokenizer, model = pair()
    model.save_pretrained(tmp_path / "base")
    model, stale = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tokenized(tokenizer, TEXT)
    make_trainer(
        tmp_path, tokenizer, copy.deepcopy(model), stale, None, {"save_strategy": "steps", "save_steps": 2}
    ).train()
    get_peft_model(copy.deepcopy(model), LoraConfig()).save_pretrained(tmp_path / "adapter")
    trim(TEXT, tokenizer, model)
    fresh = tokenized(tokenizer)

    def trainer(model=model, data=fresh, tokenizer=tokenizer):
        return make_trainer(
            tmp_path / "new", tokenizer, model, data, VocabExtender(), {"save_strategy": "steps", "save_steps": 2}
        )

    for attempt, says in [
        (lambda: trainer(data=stale), "before the trim"),
        (lambda: trainer(data=stale.remove_columns("text")), "before the trim"),
        (lambda: trainer().evaluate(stale), "before the trim"),
        (lambda: trainer().train(str(tmp_path / "checkpoint-2")), "another trim"),
        (lambda: trainer(PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "adapter")), "not the trimmed one"),
        (lambda: trainer(tokenizer=make_tokenizer("bpe")), "not trimmed together"),
    ]:
        with pytest.raises(VocabExtenderError, match=says):
            attempt()
    trainer().train()
    trainer().train(str(tmp_path / "new/checkpoint-2"))
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "new/checkpoint-2")
    trainer(get_peft_model(saved, LoraConfig(task_type="CAUSAL_LM"))).train()


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore:train_dataset holds no text")
@pytest.mark.parametrize("is_extended", [False, True])
def test_old_ids_are_refused_though_they_all_exist_and_spell_whole_words(tmp_path, is_extended):
    tokenizer, texts = load(BERT), ["please cancel my order", "my order is late today"] * 2
    model = make_model(tokenizer)
    if is_extended:
        extend([*texts, "🦊"], tokenizer, model)
    stale = tokenized(tokenizer, texts)
    trim(texts, tokenizer, model, size=29_000)
    assert max(map(max, stale["input_ids"])) < len(tokenizer)
    tokenizer.save_pretrained(tmp_path / "saved")  # As another process would get it.
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    for data in stale, stale.remove_columns("text"):
        with pytest.raises(VocabExtenderError, match="before the trim"):
            make_trainer(tmp_path, tokenizer, model, data, VocabExtender())
    make_trainer(tmp_path, tokenizer, model, tokenized(tokenizer, CLEAN[:3]).remove_columns("text"), VocabExtender())
    make_trainer(tmp_path, tokenizer, model, tokenized(tokenizer, texts), callback := VocabExtender())
    assert callback.extension.new_tokens == ()


def test_the_tokenizers_truncation_and_padding_stay():
    tokenizer, model = pair()
    tokenizer.backend_tokenizer.enable_truncation(7)
    tokenizer.backend_tokenizer.enable_padding(pad_id=1, length=9)
    for call in lambda: audit(TEXT, tokenizer, model=model), lambda: trim(TEXT, tokenizer, model):
        call()
        backend = tokenizer.backend_tokenizer
        assert (backend.truncation["max_length"], backend.padding["length"]) == (7, 9)


def test_a_model_is_not_trimmed_with_its_tokenizer_from_before_an_extension():
    tokenizer, model = pair()
    extend(LOSSY, tokenizer, model)
    with pytest.raises(VocabExtenderError, match="Load the tokenizer that was saved with the model"):
        trim(TEXT, make_tokenizer("bpe"), model)


@pytest.mark.downloads
def test_the_first_word_after_a_prompt_of_the_config_keeps_its_pieces():
    tokenizer, texts = load(GPT2), ["Unbelievable news", "Yesterday it rained"] * 2
    model, before = make_model(tokenizer), [tokenizer.tokenize(f"summarize: {text}") for text in texts]
    model.config.task_specific_params = {"summarization": {"prefix": "summarize: "}}
    with pytest.raises(VocabExtenderError, match="second pass"):
        trim(iter(texts), tokenizer, model)
    trim(texts, tokenizer, model)
    assert [tokenizer.tokenize(f"summarize: {text}") for text in texts] == before


@pytest.mark.downloads
def test_the_older_files_agree_after_a_trimmed_piece_is_added_again(tmp_path):
    tokenizer = load(T5)
    model = make_model(tokenizer)
    (tmp_path / "added_tokens.json").write_text('{"<extra_id_0>": 32099}')
    trim(TEXT, tokenizer, model)
    extend(None, tokenizer, model, tokens="house")
    tokenizer.save_pretrained(tmp_path)
    processor = pytest.importorskip("sentencepiece").SentencePieceProcessor(str(tmp_path / "spiece.model"))
    assert processor.encode("the house") == ids(tokenizer, "the house")
    assert json.loads((tmp_path / "added_tokens.json").read_bytes()) == {
        "<extra_id_0>": ids(tokenizer, "<extra_id_0>")[0]
    }


def test_an_adapter_may_name_the_new_tokens_by_their_ids_after_the_trim():
    tokenizer, model = pair(tied=True)
    tokens = [token.text for token in extend(LOSSY, tokenizer, model).new_tokens]
    trim(LOSSY, tokenizer, model)
    config, batch = LoraConfig(trainable_token_indices=tokenizer.convert_tokens_to_ids(tokens)), torch.tensor([[5, 6]])
    assert get_peft_model(model, config).train()(input_ids=batch, labels=batch).loss.requires_grad


def test_the_result_prints_and_saves(tmp_path):
    tokenizer, model = pair(tied=True)
    before = len(tokenizer), model.num_parameters()
    trimming = trim(TEXT, tokenizer, model)
    assert (trimming.num_tokens_before, trimming.num_parameters_before) == before
    assert trimming.megabytes_after == pytest.approx(4 * model.num_parameters() / 1e6, abs=1e-3)
    trimming.save(tmp_path / "a.json")
    trimming.save(tmp_path / "a.html")
    assert json.loads((tmp_path / "a.json").read_bytes())["old_ids"] == list(trimming.old_ids)
    assert all(f"{model.num_parameters():,}" in text for text in (str(trimming), (tmp_path / "a.html").read_text()))


@pytest.mark.filterwarnings("ignore")
def test_the_command_picks_from_tensors_that_the_class_does_not_load_too(tmp_path, monkeypatch):
    tokenizer = make_tokenizer("wordpiece")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForPreTraining(transformers.BertConfig(vocab_size=len(tokenizer), **sizes))
    model.cls.predictions.bias.data.normal_()
    for part in tokenizer, model:
        part.save_pretrained(tmp_path / "in")
    config = json.loads((tmp_path / "in/config.json").read_bytes())
    (tmp_path / "in/config.json").write_text(json.dumps(config | {"architectures": ["BertModel"], "dtype": "bfloat16"}))
    (tmp_path / "a.txt").write_text("the fox\nthe fox")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["vocab-extender", "trim", "a.txt", "--model", "in", "--output", "out", "--keep", "dog"]
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    old_ids = json.loads((tmp_path / "out/vocab_report.json").read_bytes())["old_ids"]
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    expected = {key: value[old_ids] if len(value) == len(tokenizer) else value for key, value in before.items()}
    torch.testing.assert_close(after, expected, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained("out").tokenize("dog sat")[:2] == ["dog", "s"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["num_proc", "dask"])
def test_several_processes_keep_the_same_tokens(way):
    data = Dataset.from_dict({"text": CLEAN[:3] * 5})
    if way == "dask":
        frame = pytest.importorskip("dask.dataframe").from_pandas(data.to_pandas(), npartitions=3)
    other = trim(frame, *pair()) if way == "dask" else trim(data, *pair(), num_proc=2)
    assert other.old_ids == trim(data, *pair()).old_ids


LOAD = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
print(json.dumps([len(tokenizer), tokenizer(sys.argv[2], sys.argv[2]).input_ids]))
"""


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.parametrize("name", [BERT, GPT2, SMOL, T5, XLMR])
def test_a_published_tokenizer_loads_without_us_and_its_sentencepiece_file_agrees(name, tmp_path):
    tokenizer, text = load(name), "Unbelievable tokenization, isn't it?"
    pieces, model = tokenizer.convert_ids_to_tokens(tokenizer(text, text).input_ids), make_model(tokenizer)
    trim([text] * 2, tokenizer, model)
    assert tokenizer.convert_ids_to_tokens(tokenizer(text, text).input_ids) == pieces
    tokenizer.save_pretrained(tmp_path)
    assert json.loads(python("-c", WITHOUT_US + LOAD, tmp_path, text)) == [
        len(tokenizer),
        tokenizer(text, text).input_ids,
    ]
    files = list(tmp_path.glob("*.model"))
    assert len(files) == (name in (T5, XLMR))
    for file in files:
        processor = pytest.importorskip("sentencepiece").SentencePieceProcessor(str(file))
        for other in text, "Some other words":
            assert [index + (name == XLMR) for index in processor.encode(other)] == ids(tokenizer, other)


@pytest.mark.downloads
def test_the_audit_says_when_trimming_would_remove_much():
    tokenizer, texts = load(BERT), [f"{CLEAN[index % 3]} {index}" for index in range(600)]
    model = make_model(tokenizer)
    (finding,) = (f for f in audit(texts, tokenizer, model=model).findings if f.code == "trimmable")
    assert f"keep {trim(texts, tokenizer, model).num_tokens_after:,} of 30,522" in finding.message
    assert "trimmable" not in str(audit(texts, tokenizer, model=model))


@pytest.mark.downloads
@pytest.mark.parametrize("name", [BERT, GPT2, SMOL, T5])
@given(
    st.lists(st.lists(st.sampled_from([*"ab's.,- \n\té我1", "the", "[MASK]", "<|endoftext|>", "</s>"])).map("".join))
)
def test_the_counts_of_ids_are_those_of_tokenizing_each_text(name, texts):
    texts = [*texts, "a"]
    ((_, counts),) = scan_splits(texts, TokenizerView(shared(name)), resolve_options({}), count_ids=True).values()
    expected = Counter(index for text in texts for index in ids(shared(name), text))
    assert {index: count for index, count in enumerate(counts.uses) if count} == expected
