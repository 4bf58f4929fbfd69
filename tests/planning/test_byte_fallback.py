"""`byte_fallback=True`: no text can be lost."""

import tempfile
from functools import cache

import pytest
import transformers
from datasets import Dataset
from helpers import (
    CLEAN,
    LOSSY,
    MINILM,
    T5,
    VARIANTS,
    ids,
    in_examples,
    load,
    make_model,
    make_tokenizer,
    make_trainer,
    shared,
    snapshot,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from vocab_extender import Plan, VocabExtender, VocabExtenderError, audit, extend, propose
from vocab_extender.tokenizer.view import TokenizerView


@cache
def reloaded(variant):
    tokenizer = make_tokenizer(variant) if variant in VARIANTS else load(variant)
    extend([*LOSSY, *in_examples("žluť")], tokenizer, byte_fallback=True, tokens=["zorb", "演唱會"])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        alone = Tokenizer.from_file(f"{folder}/tokenizer.json")
        alone.no_padding()
        alone.no_truncation()
        return AutoTokenizer.from_pretrained(folder), alone


def without_spaces(text):
    return "".join(text.replace("▁", " ").split())


@pytest.mark.parametrize("variant", [*VARIANTS, *(pytest.param(n, marks=pytest.mark.downloads) for n in (T5, MINILM))])
@given(text=st.text())
@example(text="<0x41> a<0xE9>")
@example(text="é" * 101 + " " + "🦊" * 300)
@example(text="a 演唱會 b")
@settings(max_examples=150)
def test_no_character_of_any_string_is_lost_after_loading(variant, text):
    auto, alone = reloaded(variant)
    encoded = alone.encode(text, add_special_tokens=False).ids
    assert ids(auto, text) == encoded and auto.unk_token_id not in encoded
    expected = TokenizerView(alone).normalize(text)
    assert without_spaces(auto.decode(encoded)) == without_spaces(alone.decode(encoded)) == without_spaces(expected)


@pytest.mark.parametrize("variant", VARIANTS)
@given(text=st.text("the dog我好é,", max_size=20))
def test_text_without_loss_keeps_its_ids(variant, text):
    old = make_tokenizer(variant)
    assert audit([text, "a"], old).num_rows_with_loss or ids(reloaded(variant)[0], text) == ids(old, text)


@pytest.mark.downloads
def test_minilm_keeps_a_currency_sign_that_it_never_saw():
    assert shared(MINILM).tokenize("50.000₫")[-1] == "[UNK]"
    auto, _ = reloaded(MINILM)
    assert auto.decode(ids(auto, "50.000₫")).endswith("000₫") and not audit(["50.000₫"], auto).num_rows_with_loss


@pytest.mark.parametrize("family", ["wordpiece", "unigram", "bpe"])
def test_the_rarest_characters_are_spelt_in_bytes_whose_rows_then_train(family, tmp_path):
    tokenizer, callback = make_tokenizer(family), VocabExtender(byte_fallback=True)
    train = Dataset.from_dict({"text": [*in_examples("ž"), "a 🦊"]}).map(lambda example: tokenizer(example["text"]))
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, callback)
    surfaces = {token.surface for token in callback.extension.new_tokens}
    assert "ž" in surfaces and "🦊" not in surfaces
    fox = trainer.train_dataset[-1]["input_ids"][-4:]
    before = trainer.model.get_input_embeddings().weight[fox[:3]].clone()
    trainer.train()
    assert (
        tokenizer.decode(fox) == "🦊" and (trainer.model.get_input_embeddings().weight[fox[:3]] != before).any(1).all()
    )
    again = make_trainer(tmp_path, tokenizer, trainer.model, train, VocabExtender(byte_fallback=True))
    assert again.train_dataset[:] == trainer.train_dataset[:] and len(tokenizer) == trainer.model.config.vocab_size


def test_it_follows_an_earlier_extension_and_comes_from_a_plan(tokenizer, tmp_path):
    model = make_model(tokenizer)
    extend(LOSSY, tokenizer, model)
    old, rows = tokenizer(LOSSY + CLEAN), model.lm_head.weight.tolist()
    propose(None, tokenizer, byte_fallback=True).save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").apply(tokenizer, model).new_tokens
    assert tokenizer(LOSSY + CLEAN) == old and model.lm_head.weight[: len(rows)].tolist() == rows
    before = snapshot(tokenizer, model)
    assert not Plan.load(tmp_path / "plan.json").apply(tokenizer, model).new_tokens
    assert not extend(["ø"], tokenizer, model, byte_fallback=True).new_tokens and snapshot(tokenizer, model) == before
    assert extend(["ø"], tokenizer, model, tokens="zørb").new_tokens and len(ids(tokenizer, "zørb")) == 1


@pytest.mark.downloads
def test_it_goes_together_with_kept_marks_and_white_space():
    text = "bán  nhà\n\tbàn ₫"
    for tokenizer in load(MINILM), load(T5):
        extend([text[:-1]], tokenizer, keep_whitespace=True, byte_fallback=True)
        assert tokenizer.decode(ids(tokenizer, text)) == text


def test_an_added_token_that_would_be_read_as_bytes_is_refused():
    tokenizer = make_tokenizer("wordpiece")
    tokenizer.add_tokens(["ñ"])
    with pytest.raises(VocabExtenderError, match="would be decoded as bytes"):
        extend(LOSSY, tokenizer, byte_fallback=True)


def test_the_audit_estimates_the_loss_in_unseen_text():
    texts = [*["a ž"] * 97, "喺", "嘅", "哋"]
    assert "about 2.96% of unseen rows" in audit(texts, make_tokenizer("bpe")).findings[0].message
    assert "unseen" not in audit(texts[:97], make_tokenizer("bpe")).findings[0].message


@pytest.mark.parametrize("first", [{}, {"byte_fallback": True}, {"keep_whitespace": True}])
def test_wordpiece_ends_the_same_in_any_order_and_a_second_run_adds_nothing(first):
    tokenizer, text = make_tokenizer("wordpiece"), "a\n    ž\tb"
    for options in first, {"byte_fallback": True, "keep_whitespace": True}:
        extend([text], tokenizer, **options)
    assert tokenizer.decode(ids(tokenizer, f"{text} ₫")) == f"{text} ₫"
    assert not extend([text], tokenizer, **options).new_tokens


@pytest.mark.downloads
@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 keeps the saved steps")
def test_berts_own_class_is_refused_since_it_cannot_read_the_bytes(tmp_path):
    reloaded(MINILM)[0].save_pretrained(tmp_path)
    with pytest.raises(VocabExtenderError, match=r"wrong class.*AutoTokenizer"):
        extend(["москва"], transformers.BertTokenizer.from_pretrained(tmp_path))
