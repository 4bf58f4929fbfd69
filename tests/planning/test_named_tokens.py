"""`special_tokens=`, and `tokens=` in every position."""

import re

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import (
    BERT,
    CLEAN,
    GPT2,
    T5,
    VARIANTS,
    XLMR,
    ids,
    in_examples,
    load,
    make_model,
    make_tokenizer,
    make_trainer,
    round_trip,
    snapshot,
)
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender import VocabExtender, audit, extend

TAG = "<lazy_dog>"


@pytest.mark.parametrize("variant", VARIANTS)
@given(parts=st.lists(st.text("ab the,", max_size=6), min_size=2, max_size=4))
def test_a_marker_is_one_id_anywhere_and_other_text_keeps_its_ids(variant, parts):
    old, tokenizer = make_tokenizer(variant), make_tokenizer(variant)
    (token,) = extend(None, tokenizer, special_tokens=TAG).new_tokens
    encoded = ids(tokenizer, TAG.join(parts))
    assert encoded.count(token.id) == len(parts) - 1 and tokenizer.convert_tokens_to_ids(TAG) == token.id
    assert "lazy" not in tokenizer.decode(encoded, skip_special_tokens=True)
    assert set(tokenizer.all_special_tokens) == {TAG, *old.all_special_tokens}
    assert all(ids(tokenizer, text) == ids(old, text) for text in (*parts, *CLEAN))
    before = snapshot(tokenizer)
    assert not extend(None, tokenizer, special_tokens=TAG).new_tokens and snapshot(tokenizer) == before


def test_its_row_starts_from_its_words_and_trains_and_is_saved_under_lora(tmp_path):
    tokenizer = make_tokenizer("wordpiece")
    make_model(tokenizer).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    start = model.get_input_embeddings().weight[ids(tokenizer, "lazy dog")].mean(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    train = Dataset.from_dict({"text": [f"a {TAG} b"] * 4}).map(lambda example: tokenizer(example["text"]))
    trainer = make_trainer(tmp_path, tokenizer, model, train, VocabExtender(special_tokens=[TAG]))
    index = tokenizer.convert_tokens_to_ids(TAG)
    torch.testing.assert_close(model.get_input_embeddings().weight[index], start)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    row = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").get_input_embeddings().weight[index]
    assert torch.equal(row, model.get_input_embeddings().weight[index]) and not torch.allclose(row, start)
    assert TAG in AutoTokenizer.from_pretrained(tmp_path / "adapter").all_special_tokens


def test_one_that_is_empty_or_ordinary_text_is_skipped(tokenizer):
    before, wanted = snapshot(tokenizer), ["", " ", "the", "zorb", "lazy dog", ",", "</s>"]
    assert [item.text for item in extend(None, tokenizer, special_tokens=wanted).skipped] == wanted
    assert snapshot(tokenizer) == before


def test_an_added_token_can_be_made_special(tokenizer):
    tokenizer.add_tokens([TAG])
    assert not extend(None, tokenizer, special_tokens=TAG).new_tokens
    assert tokenizer.decode(ids(tokenizer, TAG), skip_special_tokens=True) == ""


def test_the_audit_points_out_markers_that_are_split():
    tokenizer = make_tokenizer("fallback")
    assert " tokens=['<tool_call>']" in str(audit(["a <tool_call> b"], tokenizer).findings)
    extend(None, tokenizer, special_tokens="<tool_call>")
    assert "special_tokens" not in str(audit(["a <tool_call> b"], tokenizer).findings)


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 builds these from files only")
@pytest.mark.parametrize("name", ["NllbTokenizer", "MBartTokenizer", "MBart50Tokenizer"])
def test_a_language_code_works_on_both_sides_and_after_loading(name, tmp_path):
    tokenizer = getattr(transformers, name)()
    (token,) = extend(None, tokenizer, special_tokens="xyz_Hant").new_tokens
    tokenizer.src_lang = tokenizer.tgt_lang = "xyz_Hant"
    tokenizer.save_pretrained(tmp_path)
    for result in tokenizer, AutoTokenizer.from_pretrained(tmp_path):
        result.src_lang = result.tgt_lang = "xyz_Hant"
        encoded = result("a", text_target="a")
        assert token.id in encoded.input_ids and token.id in encoded.labels


@pytest.mark.downloads
@pytest.mark.parametrize("name", [GPT2, XLMR, T5])
def test_published_tokenizers_keep_a_marker_after_loading(name, tmp_path):
    tokenizer, old = load(name), load(name)
    new = [token.id for token in extend(None, tokenizer, special_tokens=["<tool_call>", "yue_Hant"]).new_tokens]
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.convert_tokens_to_ids(["<tool_call>", "yue_Hant"]) == new and type(loaded) is type(old)
    assert loaded.decode(ids(loaded, "a<tool_call>"), skip_special_tokens=True) == "a"
    assert set(loaded.all_special_ids) == {*old.all_special_ids, *new}


@pytest.mark.parametrize("variant", VARIANTS)
@given(word=st.text("abthezq", min_size=2, max_size=9))
def test_a_named_word_is_one_token_in_each_place_or_skipped_says_so(variant, word):
    tokenizer = make_tokenizer(variant)
    extension = extend(["( ) - a( a- )a"], tokenizer, tokens=word)
    places = {"at the start": word, "after a space": f"a {word} a", "in brackets": f"a ({word})"}
    places["after a hyphen"] = f"a-{word}"
    pieces = {name: [tokenizer.decode([i]).strip() for i in ids(tokenizer, text)] for name, text in places.items()}
    said = " ".join(item.reason for item in extension.skipped)
    assert word in pieces["at the start"] or word in pieces["after a space"]
    assert [name for name in places if word not in pieces[name]] == [name for name in places if name in said]


@pytest.mark.downloads
@pytest.mark.parametrize("name", [T5, XLMR])
def test_words_and_phrases_are_one_token_and_keep_their_spaces(name, tmp_path):
    tokenizer, wanted = load(name), ["zorbamycin", "myocardial infarction", "vitamin B-12 (oral)"]
    assert (
        not extend(None, tokenizer, tokens=wanted[:2]).skipped
        and not extend(None, tokenizer, tokens=wanted).new_tokens[2:]
    )
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    for word in wanted:
        for text in word, f"after {word} he", f"({word})", f"anti-{word}.":
            assert round_trip(loaded, text) == text and word in [loaded.decode([i]).strip() for i in ids(loaded, text)]
    assert loaded("after  a myocardial\nscar ") == load(name)("after  a myocardial\nscar ")


def test_a_bracketed_word_is_one_id_beside_any_old_merge_on_llama():
    vocab = {token: index for index, token in enumerate(["<unk>", *"▁a.<>b", ".<", ">.", "▁<"])}
    backend = Tokenizer(models.BPE(vocab, [(".", "<"), (">", "."), ("▁", "<")], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    (token,) = extend(None, tokenizer, tokens="<ab>").new_tokens
    for text in "<ab>", "a.<ab>.", "a <ab> b", "<ab>b":
        assert token.id in ids(tokenizer, text) and round_trip(tokenizer, text) == text


@pytest.mark.downloads
@pytest.mark.parametrize("name", [T5, XLMR, BERT, GPT2])
def test_a_phrase_is_not_matched_inside_other_words(name):
    tokenizer, texts = load(name), ["the protein vitronectin", "Dan eggs", "an eggplant"]
    assert not extend(None, tokenizer, tokens=["in vitro", "an egg", "New York"]).skipped
    assert tokenizer(texts) == load(name)(texts)


@pytest.mark.downloads
def test_hundreds_of_phrases_each_match_whole_and_share_their_starts_in_the_pattern():
    words = [first + second for first in "abcdef" for second in ("nd", "ndy", "ox", "ir")]
    tokenizer, phrases = load(T5), [f"{first} {second}" for first in words for second in words]
    assert not extend(None, tokenizer, tokens=[*phrases, "and and and"]).skipped
    assert all(
        len(encoded) == 1 for encoded in tokenizer([*phrases, "and and and"], add_special_tokens=False).input_ids
    )
    assert tokenizer("and andrew") == load(T5)("and andrew")
    (pattern,) = re.findall('"Regex":"(.*?)"', tokenizer.backend_tokenizer.pre_tokenizer.__getstate__().decode())
    assert len(pattern) < sum(map(len, phrases)) and pattern.count("?<!") == 1


def test_a_named_word_that_the_repair_adds_is_not_reported_as_skipped():
    tokenizer = make_tokenizer("unigram")
    assert extend(in_examples("がっこう"), tokenizer, tokens="がっこう").skipped == ()
    assert tokenizer.tokenize("aがっこう")[-1] == "がっこう"
