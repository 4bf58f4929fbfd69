"""The eight guarantees, over each family of tokenizer."""

import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from helpers import (
    CLEAN,
    FAMILIES,
    LOSSY,
    VARIANTS,
    WITHOUT_US,
    ids,
    make_model,
    make_tokenizer,
    python,
    round_trip,
    snapshot,
)
from hypothesis import given
from hypothesis import strategies as st

from vocab_extender import VocabExtenderError, audit, extend, extend_and_tokenize

words = st.one_of(
    st.sampled_from(["the", "dog", "žluť", "aßb", "caßb", "ña,"]),
    st.text("abthe我去ßžñ喺嘅🦊", min_size=1, max_size=5),
)
corpora = st.lists(st.lists(words, min_size=1, max_size=5).map(" ".join), min_size=1, max_size=8)
each_variant = pytest.mark.parametrize("variant", VARIANTS)


def is_lossy(tokenizer, text):
    """Without our code: a text is whole if its characters come back."""
    return round_trip(tokenizer, text).replace(" ", "") != text.replace(" ", "")


@each_variant
@given(texts=corpora)
def test_the_audit_is_exact(variant, texts):
    tokenizer = make_tokenizer(variant)
    report = audit(texts, tokenizer, sample_size=None)
    encoded = [ids(tokenizer, text) for text in texts]
    assert report.num_rows_with_loss == sum(is_lossy(tokenizer, text) for text in texts)
    assert report.num_unk_tokens == sum(row.count(tokenizer.unk_token_id) for row in encoded)
    assert report.num_tokens == sum(map(len, encoded))
    if variant in ("unigram", "bpe", "dropping"):
        kept = "".join(tokenizer.decode(row, skip_special_tokens=True) for row in encoded)
        assert report.lost_characters == Counter("".join(texts).replace(" ", "")) - Counter(kept)


@each_variant
@given(
    texts=corpora,
    options=st.sampled_from([{}, {"min_word_count": 1}, {"tokens": ["thed", "ab"]}, {"compress": 5}]),
)
@pytest.mark.filterwarnings("ignore:compress=")
def test_nothing_stays_lost_and_text_comes_back(variant, texts, options):
    tokenizer = make_tokenizer(variant)
    extension = extend(texts * 2, tokenizer, **options)
    assert extension.after.num_rows_with_loss == 0
    normalizer = tokenizer.backend_tokenizer.normalizer
    for text in texts:
        if variant == "wordpiece":  # BERT's pre-tokenizer has always put spaces around Han and punctuation.
            split = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(text))
            assert round_trip(tokenizer, text) == " ".join(word for word, _ in split)
        else:
            assert round_trip(tokenizer, text) == text


@each_variant
@given(texts=corpora, unseen=corpora)
def test_what_worked_is_untouched(variant, texts, unseen):
    old, tokenizer = make_tokenizer(variant), make_tokenizer(variant)
    extension = extend(texts, tokenizer, min_word_count=1)
    assert old.get_vocab().items() <= tokenizer.get_vocab().items()
    assert [token.id for token in extension.new_tokens] == list(range(len(old), len(tokenizer)))
    for text in [*texts, *unseen, *CLEAN]:
        if not is_lossy(old, text):
            assert ids(tokenizer, text) == ids(old, text)


@pytest.mark.slow
def test_the_result_loads_without_this_package(tmp_path):
    for family in FAMILIES:
        tokenizer = make_tokenizer(family)
        model = make_model(tokenizer, tied=family == "bpe")
        extend(LOSSY, tokenizer, model, min_word_count=2, tokens=["lazy dog"])
        text = " ".join(LOSSY + CLEAN)
        tokenizer.save_pretrained(tmp_path / family)
        model.save_pretrained(tmp_path / family)
        encoded = tokenizer(text, return_tensors="pt").input_ids
        torch.save((text, encoded, model(encoded).logits), tmp_path / family / "expected.pt")
    script = """
import pathlib, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sorted(pathlib.Path().iterdir()):
    text, ids, logits = torch.load(folder / "expected.pt")
    assert torch.equal(AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids, ids)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, logits)
    print(folder)
"""
    assert python("-c", WITHOUT_US + script, cwd=tmp_path).split() == sorted(FAMILIES)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("spare", [0, 3, 100])
def test_the_model_keeps_what_it_knew(tokenizer, tied, spare):
    model = make_model(tokenizer, tied, spare=spare)
    size, inputs = len(tokenizer), torch.tensor([ids(tokenizer, CLEAN[0])])
    rows = [layer.weight[:size].clone() for layer in (model.get_input_embeddings(), model.lm_head)]
    logits = model(inputs).logits[..., :size]  # Its graph stays alive, as a user's might.
    extend(LOSSY, tokenizer, model)
    for layer, old in zip((model.get_input_embeddings(), model.lm_head), rows, strict=True):
        assert torch.equal(layer.weight[:size], old)
        assert len(layer.weight) == model.config.vocab_size == max(len(tokenizer), size + spare)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    torch.testing.assert_close(model(inputs).logits[..., :size], logits)
    new = torch.tensor([ids(tokenizer, LOSSY[0])])
    model(new, labels=new).loss.backward()
    assert model.lm_head.weight.grad[size : len(tokenizer)].any()


@pytest.mark.slow
def test_the_result_does_not_depend_on_the_hash_seed_or_process_count():
    script = """
import sys, datasets
from helpers import *
from vocab_extender import extend
for family in FAMILIES:
    tokenizer = make_tokenizer(family)
    model = make_model(tokenizer)
    data = datasets.Dataset.from_dict({"text": (LOSSY + CLEAN) * 9})
    result = extend(data, tokenizer, model, num_proc=int(sys.argv[1]), sample_size=7, tokens={"zz", "yy"}, compress=4)
    print(result.to_dict(), model.lm_head.weight.tolist())
"""
    runs = [python("-c", script, n, env=os.environ | {"PYTHONHASHSEED": n}, cwd=Path(__file__).parent) for n in "12"]
    assert runs[0] == runs[1] != ""


def test_the_global_random_state_is_left_alone(tokenizer):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model, data = make_model(tokenizer), Dataset.from_dict({"text": LOSSY})
    before = state()
    assert extend(data, tokenizer, model).new_tokens
    assert state() == before


@pytest.mark.parametrize("options", [{}, {"tokens": ["zorb", "lazy dog", "\n"]}, {"compress": 3}])
def test_a_second_run_adds_nothing_and_keeps_trained_rows(tokenizer, options):
    model = make_model(tokenizer)
    first = extend((LOSSY + CLEAN) * 3, tokenizer, model, **options)
    model.lm_head.weight.data[-1] = model.get_input_embeddings().weight.data[-1] = 7.0
    before = snapshot(tokenizer, model)
    second = extend((LOSSY + CLEAN) * 3, tokenizer, model, **options)
    assert first.new_tokens and not second.new_tokens
    assert second.fingerprint == first.fingerprint
    assert snapshot(tokenizer, model) == before


@pytest.mark.parametrize("tokens", [(), ("lazy dog", "\n")])
def test_an_error_leaves_everything_as_it_was(tokenizer, tokens):
    model = make_model(tokenizer)
    before = snapshot(tokenizer, model)

    def fail(batch):
        tokenizer(batch["text"], truncation=True, max_length=5)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        extend_and_tokenize(Dataset.from_dict({"text": LOSSY}), tokenizer, model, preprocess=fail, tokens=tokens)
    with pytest.raises(VocabExtenderError, match="does not match its tokenizer"):
        extend(LOSSY, tokenizer, make_model(tokenizer, spare=-5), tokens=tokens)
    assert snapshot(tokenizer, model) == before
