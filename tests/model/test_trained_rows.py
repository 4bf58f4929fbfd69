"""A row that may be trained stays, also where the model has lost its record."""

import pytest
import torch
from helpers import LOSSY, SMOL, T5, in_examples, load, make_model, make_tokenizer
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSeq2SeqLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from vocab_extender import VocabExtenderWarning, extend

pytestmark = pytest.mark.filterwarnings("ignore:compress=")


def train(model, tokenizer, text, rate=1e-2):
    ids = tokenizer(text, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()


def assert_all_rows_stay(texts, tokenizer, model, **options):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.warns(VocabExtenderWarning, match="kept as they are"):
        extension = extend(texts, tokenizer, model, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "may be trained, and were kept" in " ".join(str(extension).split())


@pytest.mark.downloads
def test_t5_with_lora_merged_by_stock_peft_keeps_its_rows(tmp_path):
    tokenizer, model = load(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM"))
    extend(["a{b}"], tokenizer, model)
    train(model, tokenizer, "a{b}")
    for part in model, tokenizer:
        part.save_pretrained(tmp_path)
    merged = AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path).merge_and_unload()
    assert_all_rows_stay(["a{b}"], AutoTokenizer.from_pretrained(tmp_path), merged)


@pytest.mark.downloads
def test_a_merged_model_whose_height_is_a_multiple_of_64_keeps_its_rows(tmp_path):
    tokenizer = load(SMOL)
    texts = in_examples(" ".join(chr(0x4E00 + index) + chr(0x5E00 + index) for index in range(400)))
    make_model(tokenizer, tied=True).save_pretrained(tmp_path / "base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), LoraConfig(task_type="CAUSAL_LM"))
    assert len(extend(texts, tokenizer, model, compress=512, init="mean").new_tokens) == 512
    train(model, tokenizer, texts[0][:60])
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "adapter")
    merged = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    assert_all_rows_stay(texts, tokenizer, merged, compress=512)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("rate", [1e-2, 1e-4])
def test_rows_that_were_resized_with_padding_and_trained_stay(tokenizer, tied, rate):
    model = make_model(tokenizer, tied)
    extend(LOSSY, tokenizer)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    train(model, tokenizer, " ".join(LOSSY), rate)
    assert_all_rows_stay(LOSSY, tokenizer, model)


@pytest.mark.downloads
def test_t5s_spare_rows_stay_once_a_tokenizer_has_had_ids_for_them():
    tokenizer, model = load(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    extend(["a{b}"], tokenizer)
    train(model, tokenizer, "a{b}")
    assert_all_rows_stay(["a{b}"], tokenizer, model)


@pytest.mark.filterwarnings("error::vocab_extender.VocabExtenderWarning")
@pytest.mark.parametrize("blank", ["resized", "padded", "zeros"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_whose_values_show_no_training_are_started(blank, dtype):
    alone, together = make_tokenizer("bpe"), make_tokenizer("bpe")
    late, expected = make_model(alone).to(dtype), make_model(together).to(dtype)
    size = len(alone)
    extend(LOSSY, together, expected)
    extend(LOSSY, alone)
    late.resize_token_embeddings(len(alone), pad_to_multiple_of=64 if blank == "padded" else None)
    for layer in (late.get_input_embeddings(), late.lm_head) if blank == "zeros" else ():
        layer.weight.data[size:] = 0
    extend(None, alone, late)
    assert torch.equal(late.lm_head.weight[: len(alone)], expected.lm_head.weight)
