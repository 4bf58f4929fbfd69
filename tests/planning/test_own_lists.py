"""Lists that people bring themselves: terms, markers and codes, with or without descriptions."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import (
    BERT,
    CLEAN,
    GPT2,
    MINILM,
    SMOL,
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
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from vocab_extender import Plan, VocabExtender, VocabExtenderError, extend, propose, trim

letters = st.text("abthe", min_size=1, max_size=4)
signs = st.sampled_from([".", ",", "!", ". ", " "])


@pytest.mark.parametrize("variant", VARIANTS)
@given(start=letters, sign=signs, end=letters, shape=st.sampled_from(["{0}{1}{2}", "{1}{2}", "{0}{1}"]), more=letters)
def test_a_named_term_is_one_token_and_never_breaks_a_longer_word(variant, start, sign, end, shape, more):
    old, tokenizer, term = make_tokenizer(variant), make_tokenizer(variant), shape.format(start, sign, end).strip()
    extension = extend(None, tokenizer, tokens=term)
    if term not in tokenizer.get_added_vocab():
        return  # In the vocabulary, it is a piece like any other.
    (token,) = extension.new_tokens
    assert all(token.id in ids(tokenizer, text) for text in (term, f"a {term} a", f"a, {term}, a"))
    longer = [more + term] * term[0].isalpha() + [term + more] * term[-1].isalpha()
    assert all(ids(tokenizer, text) == ids(old, text) for text in longer if text.count(term) == 1)


@pytest.mark.downloads
@pytest.mark.parametrize("name", [MINILM, GPT2])
def test_terms_with_signs_leave_longer_words_alone(name):
    tokenizer, terms = load(name), [".NET", "C#", "C++", "--force"]
    new = {token.id for token in extend(None, tokenizer, tokens=terms).new_tokens}
    texts = ["www.netflix.com", "www.NETflix.com", "music#", "ABC#", "--forced"]
    assert tokenizer(texts) == load(name)(texts)
    assert len(new) == 4 and new <= set(ids(tokenizer, "use .NET, (C#) or C++ with --force."))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("option", ["tokens", "special_tokens"])
@given(names=st.lists(st.text("abT-_1ж", min_size=1, max_size=5), min_size=1, max_size=5, unique=True), glue=letters)
def test_markers_have_one_id_each_in_the_order_given(variant, option, names, glue):
    tokenizer, markers = make_tokenizer(variant), [f"<{name}>" for name in names]
    options = {"tokens": ["thebat"]} | {option: markers}
    options["tokens"] = [*options["tokens"][:1], "hatbet", *options["tokens"][1:]]
    extension = extend(in_examples(" ".join(markers), 12), tokenizer, compress=0, **options)
    first = tokenizer.convert_tokens_to_ids(markers[0])
    assert tokenizer.convert_tokens_to_ids(markers) == list(range(first, first + len(markers)))
    for index, marker in enumerate(markers, first):
        assert [token.id for token in extension.new_tokens if marker in token.text] == [index]
        for text in marker, f"a {marker} a", f"{glue}{marker}{glue}", f",{marker}.":
            assert index in ids(tokenizer, text)
    before = snapshot(tokenizer)
    assert not extend(None, tokenizer, **options).new_tokens and snapshot(tokenizer) == before


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore:compress=")
@pytest.mark.parametrize("name", [T5, XLMR, BERT, GPT2])
def test_a_placeholder_has_one_id_after_loading_and_after_compress(name, tmp_path):
    tokenizer, prompt = load(name), "a photo of <Mug-toy> on a desk"
    (token,) = extend(None, tokenizer, tokens=["<Mug-toy>"]).new_tokens
    extend(in_examples(prompt, 30), tokenizer, compress=20)
    tokenizer.save_pretrained(tmp_path)
    loaded = type(load(name)).from_pretrained(tmp_path)
    assert loaded.convert_tokens_to_ids("<Mug-toy>") == token.id and token.id in ids(loaded, prompt)
    assert round_trip(loaded, prompt) == prompt


@pytest.mark.downloads
def test_a_phrase_stays_when_a_text_encoders_tokenizer_is_loaded_by_its_old_class(tmp_path):
    """A diffusers pipeline notes the class when it is built, and loads with that."""
    tokenizer = load(T5)
    noted, config = type(tokenizer), transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    (token,) = extend(None, tokenizer, transformers.T5EncoderModel(config), tokens=["red mug"]).new_tokens
    tokenizer.save_pretrained(tmp_path)
    prompts = ["a red mug on a desk", "red mug, blue", "a tired mugger"]
    assert noted.from_pretrained(tmp_path)(prompts) == tokenizer(prompts)
    assert [token.id in encoded for encoded in tokenizer(prompts).input_ids] == [True, True, False]


@pytest.mark.parametrize("tied", [True, False])
def test_a_row_starts_from_its_description_or_as_a_copy(tokenizer, tied):
    model, old = make_model(tokenizer, tied), ids(tokenizer, "the lazy dog")
    old = [index for index in old if tokenizer.convert_ids_to_tokens(index) != "▁"]
    inputs, outputs = model.get_input_embeddings().weight.clone(), model.get_output_embeddings().weight.clone()
    extend(None, tokenizer, model, tokens={"<a>": "the lazy dog", "<b>": 7}, special_tokens={"<|c|>": "</s>"})
    a, _, c = tokenizer.convert_tokens_to_ids(["<a>", "<b>", "<|c|>"])
    new_inputs, new_outputs = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    halfway = (outputs[old].mean(0) + outputs.mean(0)) / 2
    torch.testing.assert_close(new_outputs[a], halfway)
    torch.testing.assert_close(new_inputs[a], halfway if tied else inputs[old].mean(0))
    end = tokenizer.eos_token_id
    assert torch.equal(new_inputs[c], inputs[end]) and torch.equal(new_outputs[c], outputs[end])


def test_each_form_of_a_word_starts_from_its_description_also_through_a_plan_file(tmp_path):
    tokenizer = make_tokenizer("unigram")
    model, the = make_model(tokenizer), tokenizer.convert_tokens_to_ids("▁the")
    propose(None, tokenizer, tokens={"zorb": "▁the", "🦊": "the"}).save(tmp_path / "plan.json")
    tokens = Plan.load(tmp_path / "plan.json").apply(tokenizer, model).new_tokens
    rows = model.get_input_embeddings().weight
    assert [token.text for token in tokens] == ["▁zorb", "zorb", "🦊"]
    assert all(torch.equal(rows[token.id], rows[the]) for token in tokens)


def test_numbered_codes_start_as_the_mean_row_and_numbered_names_from_their_spelling():
    tokenizer = make_tokenizer("fallback")
    model = make_model(tokenizer)
    mean = model.get_input_embeddings().weight.mean(0).detach()
    codes, names = ["<code_1>", *(f"item {number}" for number in range(100))], ["<lazy>", "il1", "il2"]
    tokens = extend(None, tokenizer, model, tokens=[*codes, *names]).new_tokens
    is_mean = {t.surface: torch.allclose(model.get_input_embeddings().weight[t.id], mean, atol=1e-7) for t in tokens}
    assert all(is_mean[code] for code in codes) and not any(is_mean[name] for name in names)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"tokens": ["fine", "▁ሰላም"]}, "▁ሰላም.*compress="),
        ({"tokens": ["Ġcat"]}, "Ġcat.*compress="),
        ({"tokens": ["##ing"]}, "##ing.*compress="),
        ({"tokens": "am.model"}, "am.model.*compress="),
        ({"tokens": Path("am.model")}, "compress="),
        ({"tokens": make_tokenizer("bpe")}, "compress="),
        ({"tokens": make_tokenizer("bpe").get_vocab()}, "compress="),
        ({"special_tokens": {"pad_token": "<pad2>"}}, re.escape("['<pad2>']. Then set tokenizer.pad_token = '<pad2>'")),
        ({"special_tokens": {"additional_special_tokens": ["<a>", "<b>"]}}, re.escape("special_tokens=['<a>', '<b>']")),
        ({"tokens": {"<a>": "the", "<b>": " "}}, "description of '<b>' is empty"),
        ({"special_tokens": {"<b>": "the 🦊"}}, "loses some of 'the 🦊', which describes '<b>'"),
    ],
)
def test_what_is_no_list_of_tokens_is_refused_and_nothing_changes(tokenizer, options, says):
    model = make_model(tokenizer)
    before = snapshot(tokenizer, model)
    with pytest.raises(VocabExtenderError, match=says):
        extend(None, tokenizer, model, **options)
    assert snapshot(tokenizer, model) == before


def test_words_that_only_look_like_pieces_or_files_are_added():
    tokenizer = make_tokenizer("fallback")
    names = {"Ġgantija": None, "self.model": None, "###": None, "##Task": "the job", "access_token": "a box"}
    assert {token.surface for token in extend(None, tokenizer, tokens=names).new_tokens} >= names.keys()


def chemistry(letters="CBO()"):
    """As ChemBERTa's: a byte-level BPE without merges and without a token for a space."""
    vocab = {token: index for index, token in enumerate(["<pad>", "</s>", *letters, "Cl", "Br", "[C@H]", "[nH]"])}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>"), vocab


@pytest.mark.parametrize("letters", ["CBO()", "CBO()lr"])
def test_a_name_that_no_text_reached_gets_its_old_id(letters, tmp_path):
    tokenizer, vocab = chemistry(letters)
    model = make_model(tokenizer)
    weights = snapshot(tokenizer, model)[2]
    extension = extend(None, tokenizer, model, tokens=["Cl", "Br", "[nH]"])
    tokenizer.save_pretrained(tmp_path)
    expected = [vocab[token] for token in ("C", "Cl", "(", "Br", ")", "[nH]")]
    assert ids(AutoTokenizer.from_pretrained(tmp_path), "CCl(Br)[nH]") == expected
    assert not extension.new_tokens and not extension.skipped and snapshot(tokenizer, model)[2] == weights


def test_the_default_uses_an_old_token_that_holds_the_lost_text():
    tokenizer, vocab = chemistry()
    model = make_model(tokenizer)
    extension = extend(["C[C@H](O)Cl", "CN"], tokenizer, model)
    assert ids(tokenizer, "C[C@H](O)Cl") == [vocab[token] for token in ("C", "[C@H]", "(", "O", ")", "Cl")]
    assert [token.text for token in extension.new_tokens] == ["N"] and extension.after.num_rows_with_loss == 0
    trim(["C[C@H](O)Cl", "CN"], tokenizer, model, size=len(tokenizer))
    assert round_trip(tokenizer, "N[C@H]") == "N[C@H]"


@pytest.mark.parametrize(("letters", "options"), [("CBO()", {}), ("CBO()lr", {"tokens": "Cl"})])
def test_ids_from_before_an_old_token_was_reached_are_renewed(letters, options, tmp_path):
    tokenizer, vocab = chemistry(letters)
    model, texts = make_model(tokenizer), ["COC(O)Cl", "OCC(C)OC", "C(O)BOCCl"] * 4
    train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    extend(texts, tokenizer, model, **options)
    trainer = make_trainer(tmp_path, tokenizer, model, train, VocabExtender())
    assert list(trainer.train_dataset["input_ids"]) == tokenizer(texts).input_ids
    assert vocab["Cl"] in trainer.train_dataset[0]["input_ids"]


@pytest.mark.downloads
def test_berts_placeholder_can_be_named_and_keeps_its_id():
    tokenizer = load(BERT)
    assert not extend(None, tokenizer, tokens=["[unused5]"]).new_tokens
    assert ids(tokenizer, "a[unused5]") == [1037, 6] and tokenizer(CLEAN) == load(BERT)(CLEAN)


@pytest.mark.downloads
def test_thousands_of_codes_get_the_ids_of_stock_add_tokens(tmp_path):
    ours, stock, codes = load(SMOL), load(SMOL), [f"<code_{number}>" for number in range(2000)]
    extend(None, ours, tokens=codes)
    stock.add_tokens(codes)
    ours.save_pretrained(tmp_path)
    text = "say <code_7><code_1999> now"
    assert AutoTokenizer.from_pretrained(tmp_path)(text) == stock(text)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["vocab_extender"]["version"] == 1
