"""Files that earlier releases saved keep opening. released/format-1 was written by commit 4eec415."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_model, make_tokenizer, make_trainer, round_trip, snapshot
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from vocab_extender import VocabExtender, VocabExtenderError, extend

FILES = Path(__file__).parent / "released/format-1"


def test_a_tokenizers_record_still_gives_a_model_its_rows_and_stops_a_second_run(family):
    saved, model = PreTrainedTokenizerFast.from_pretrained(FILES / family), make_model(make_tokenizer(family))
    record = json.loads((FILES / family / "tokenizer_config.json").read_bytes())["vocab_extender"]
    before, old = snapshot(saved), model.get_input_embeddings().weight.detach().clone()
    assert not extend((LOSSY + CLEAN) * 3, saved, model, tokens=["zorb", "lazy dog"], compress=3).new_tokens
    assert snapshot(saved) == before and round_trip(saved, "ø žluť") == "ø žluť"
    rows = model.get_input_embeddings().weight
    phrase = next(token for token in record["rounds"][0]["tokens"] if token["text"] == "lazy dog")
    assert len(rows) == len(saved)
    torch.testing.assert_close(rows[phrase["id"]], old[list(map(int, phrase["pieces"].split()))].mean(0))
    extend(["å"], saved)
    assert saved.init_kwargs["vocab_extender"]["rounds"][:2] == record["rounds"]


def test_a_models_record_still_protects_its_trained_rows():
    model = AutoModelForCausalLM.from_pretrained(FILES / "checkpoint-2")
    trained = model.lm_head.weight.clone()
    with pytest.raises(VocabExtenderError, match="would mean other tokens"):
        extend(["ø"], make_tokenizer("bpe"), model)
    extend(["ø"], PreTrainedTokenizerFast.from_pretrained(FILES / "checkpoint-2"), model)
    assert torch.equal(model.lm_head.weight[:-1], trained)


def build(folder, texts):
    tokenizer, callback = make_tokenizer("bpe"), VocabExtender()
    train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    return make_trainer(folder, tokenizer, make_model(tokenizer, tied=True), train, callback), callback


def test_a_checkpoint_still_resumes_with_its_own_tokens_only(tmp_path):
    assert build(tmp_path, LOSSY + CLEAN)[0].train(str(FILES / "checkpoint-2")).global_step == 3
    with pytest.raises(VocabExtenderError, match="would mean other tokens"):
        build(tmp_path, ["ø"])[0].train(str(FILES / "checkpoint-2"))


def test_a_report_keeps_every_key_and_value(tmp_path):
    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items() if key not in corrected)
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    corrected = {"tokens_per_word", "findings"}  # They once counted pre-tokens as words.
    saved = json.loads((FILES / "vocab_report.json").read_bytes())
    del saved["fingerprint"]  # A cache key, which follows the version of `tokenizers`.
    assert within(saved, build(tmp_path, LOSSY + CLEAN)[1].extension.to_dict())
