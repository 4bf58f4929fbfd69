"""Proposing, reviewing, saving and applying."""

import json
import pickle
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import (
    BERT,
    CLEAN,
    FAMILIES,
    GPT2,
    LOSSY,
    T5,
    VARIANTS,
    ids,
    in_examples,
    load,
    make_model,
    make_tokenizer,
    make_trainer,
    python,
    snapshot,
)
from tokenizers import normalizers
from transformers import AutoTokenizer

from vocab_extender import Plan, VocabExtender, VocabExtenderError, extend, propose

TEXTS = (LOSSY + CLEAN) * 3
OPTIONS = {"tokens": ["zorb", "lazy dog", "\n"], "compress": 4, "min_word_count": 2}


@pytest.mark.slow
def test_a_plan_applied_in_a_new_process_gives_the_files_that_extend_gives(tmp_path):
    for variant in VARIANTS:
        tokenizer = make_tokenizer(variant)
        for part in tokenizer, make_model(tokenizer):
            part.save_pretrained(tmp_path / variant / "base")
        propose(TEXTS, tokenizer, **OPTIONS).save(tmp_path / variant / "plan.json")
    script = f"""
import pathlib, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
from vocab_extender import Plan, extend
for folder in pathlib.Path().iterdir():
    parts = AutoTokenizer.from_pretrained(folder / "base"), AutoModelForCausalLM.from_pretrained(folder / "base")
    if sys.argv[1] == "applied":
        assert Plan.load(folder / "plan.json").apply(*parts, dataset={TEXTS!r}, init="mean").new_tokens
    else:
        extend({TEXTS!r}, *parts, init="mean", **{OPTIONS!r})  # A fit could take tokens back.
    for part in parts:
        part.save_pretrained(folder / sys.argv[1])
"""
    for way in "applied", "extended":
        python("-c", script, way, cwd=tmp_path)
    for folder in tmp_path.iterdir():
        applied, extended = (
            {p.name: p.read_bytes() for p in (folder / way).iterdir()} for way in ("applied", "extended")
        )
        assert applied == extended and {"tokenizer.json", "model.safetensors"} <= applied.keys()


def test_proposing_changes_nothing_and_the_plan_survives_saving_and_pickling(tokenizer, tmp_path):
    before = snapshot(tokenizer)
    plan = propose(TEXTS, tokenizer, **OPTIONS)
    assert snapshot(tokenizer) == before
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == pickle.loads(pickle.dumps(plan)) == plan
    extension = Plan.load(tmp_path / "plan.json").apply(tokenizer)
    assert extension.new_tokens == plan.new_tokens
    assert (extension.before.num_rows_with_loss, extension.after.num_rows_with_loss) == (12, 0)


def test_a_tokenizer_that_has_the_plan_is_left_alone_and_its_model_is_caught_up(tokenizer, tmp_path):
    plan, early, late = propose(TEXTS, tokenizer, **OPTIONS), make_model(tokenizer), make_model(tokenizer)
    plan.apply(tokenizer, early, init="mean")
    extend(["ø"], tokenizer, early)
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    expected = snapshot(loaded, early)
    assert not plan.apply(loaded, late, init="mean").new_tokens
    assert snapshot(loaded, late) == expected


@pytest.mark.downloads
@pytest.mark.parametrize("name", [BERT, T5, GPT2])
def test_a_plan_fits_a_published_tokenizer_after_saving_and_loading_it(name, tmp_path):
    tokenizer = load(name)
    plan = propose(["a{b} 🦊"], tokenizer, tokens="zorb")
    tokenizer.save_pretrained(tmp_path)
    assert plan.apply(AutoTokenizer.from_pretrained(tmp_path)).new_tokens == plan.new_tokens != ()


def test_the_file_quotes_no_example(tmp_path):
    texts = ["Mira Novak owes ž", "key " + "s3cret" * 20, "Řehořová called"]
    plan = propose(texts, make_tokenizer("wordpiece"))
    plan.save(tmp_path / "plan.json")
    saved = (tmp_path / "plan.json").read_text("utf-8")
    assert "s3cret" in plan.skipped[0].text and "Novak" in plan.before.lost_words
    assert not any(word in saved for word in ("Mira", "Novak", "owes", "s3cret", "ehoř", "called"))


def with_pad(tokenizer):
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})


def lowercasing(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()


@pytest.mark.parametrize(
    ("family", "change", "says"),
    [
        ("unigram", None, "That one had"),
        ("bpe", with_pad, "That one had"),
        ("bpe", lambda tokenizer: extend(["ø å æ þ ð"], tokenizer), "That one had"),
        ("bpe", lowercasing, "normalizer"),
    ],
)
def test_a_plan_for_another_tokenizer_is_refused(tokenizer, change, says):
    plan = propose(LOSSY, make_tokenizer("bpe"))
    if change:
        change(tokenizer)
    model = make_model(make_tokenizer("bpe"))
    before = snapshot(tokenizer, model)
    with pytest.raises(VocabExtenderError, match=f"made for another tokenizer.*{says}"):
        plan.apply(tokenizer, model)
    assert snapshot(tokenizer, model) == before


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda text: text[:200], "damaged: it is not valid JSON"),
        (lambda text: "", "damaged"),
        (lambda text: text.replace("ž", "ø"), "damaged: it was changed.*exclude="),
        (lambda text: text.replace('"plan": {', '"other": {'), "damaged"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3', 1), "format 3.*Upgrade"),
        (lambda text: "[]", "not a plan"),
        (lambda text: json.dumps(json.loads(text)["plan"]["before"]), "not a plan"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, spoil, says):
    path = tmp_path / "plan.json"
    propose(LOSSY, make_tokenizer("bpe")).save(path)
    path.write_text(spoil(path.read_text("utf-8")), "utf-8")
    with pytest.raises(VocabExtenderError, match=says):
        Plan.load(path)
    with pytest.raises(VocabExtenderError, match="Cannot read the plan"):
        Plan.load(tmp_path / "missing.json")


def test_a_file_that_an_editor_only_laid_out_anew_still_loads(tmp_path):
    path, plan = tmp_path / "plan.json", propose(LOSSY, make_tokenizer("unigram"))
    plan.save(path)
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert Plan.load(path) == plan


def test_a_printed_plan_shows_readable_tokens_with_counts_and_gains():
    old = make_tokenizer("wordpiece")
    plan = propose(in_examples("the žluť zorb", 12), old, tokens="zorb")
    lines = [line.split() for line in str(plan).splitlines()]
    assert ["ž", "12", "no", "longer", "lost", "##ž"] in lines
    assert ["žluť", "12", "lost", "word", "->", "1", "token", "žluť"] in lines
    assert ["zorb", "12", str(len(ids(old, "zorb"))), "tokens", "->", "1", "zorb"] in lines
    assert "7 tokens would be added" in plan._repr_html_()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.filterwarnings("ignore:compress=")
def test_no_new_token_holds_excluded_text(variant):
    tokenizer, texts = make_tokenizer(variant), in_examples("a🦊 🦊🦊 žluť ñandu abcabc", 12)
    plan = propose(texts, tokenizer, exclude=["🦊", "žluť", "bca"], tokens=["x🦊", "zorb"], compress=60)
    plan.apply(tokenizer)
    surfaces = {token.surface or "" for token in plan.new_tokens}
    assert "ñandu" in surfaces and not any(text in surface for surface in surfaces for text in ("🦊", "žluť", "bca"))
    assert [item.text for item in plan.skipped][:4] == ["🦊", "žluť", "bca", "x🦊"]
    assert plan.after.lost_characters == ({} if variant == "fallback" else {"🦊": 36})


@pytest.mark.downloads
def test_excluded_text_is_matched_as_the_normalizer_leaves_it():
    plan = propose(in_examples("Nice🦊 day"), load(BERT), exclude="NICE🦊")
    assert {token.surface for token in plan.new_tokens} == {"🦊"}
    assert propose(None, load(BERT), tokens=["rustacean", "zorbcat"], exclude=["ř", "zorb cat"]).new_tokens[1]


def test_a_list_is_added_with_no_dataset(tokenizer):
    model = make_model(tokenizer)
    extension = extend(None, tokenizer, model, tokens=["zorb", "喺"])
    assert len(ids(tokenizer, "zorb")) == 1 and model.config.vocab_size == len(tokenizer)
    assert extension.before.num_rows == 0 and "new tokens" in str(extension) and "zorb" in extension._repr_html_()
    with pytest.raises(VocabExtenderError, match="dataset is None"):
        extend(None, tokenizer, compress=5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_surface_is_plain_text_that_another_tokenizer_takes(variant):
    tokens = propose(["the žluť"] * 10, make_tokenizer(variant), tokens=["žluť", "zorb", "lazy dog"]).new_tokens
    surfaces = {token.surface for token in tokens}
    assert {"zorb", "lazy dog", "žluť"} <= surfaces and (None in surfaces) == (variant == "bytes")
    assert all(surface in "žluť zorb lazy dog ß" and surface == surface.strip() for surface in surfaces - {None})
    for family in FAMILIES:
        other = make_tokenizer(family)
        extend(None, other, tokens=surfaces - {None})
        assert len(ids(other, "žluť")) == 1


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("form", [str, Path, Plan.load])
def test_the_callback_takes_a_plan_and_renews_the_ids_for_it(tmp_path, form, applied):
    tokenizer = make_tokenizer("bpe")
    model, plan = make_model(tokenizer), propose(TEXTS, tokenizer, tokens="liquor", exclude="ñ")
    plan.save(tmp_path / "plan.json")
    train = Dataset.from_dict({"text": [*TEXTS, "ø"]}).map(lambda example: tokenizer(example["text"]))
    if applied:
        plan.apply(tokenizer)
    callback = VocabExtender(plan=form(tmp_path / "plan.json"))
    trainer = make_trainer(tmp_path, tokenizer, model, train, callback)
    assert model.config.vocab_size == len(tokenizer) == plan.new_tokens[-1].id + 1
    assert trainer.train_dataset["input_ids"] == tokenizer([*TEXTS, "ø"]).input_ids
    assert callback.extension.after.lost_characters == {"ñ": 3, "ø": 1}


def test_options_that_a_plan_would_ignore_are_refused(tmp_path):
    tokenizer = make_tokenizer("bpe")
    callback = VocabExtender(plan=propose(LOSSY, tokenizer), compress=9)
    with pytest.raises(VocabExtenderError, match="compress would do nothing"):
        make_trainer(tmp_path, tokenizer, make_model(tokenizer), Dataset.from_dict({"text": LOSSY}), callback)
