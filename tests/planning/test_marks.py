"""What a normalizer erases or decoding alters, and `keep_marks`."""

import copy
import json
import unicodedata

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import (
    BERT,
    CLEAN,
    GPT2,
    LOSSY,
    MINILM,
    T5,
    XLMR,
    ids,
    in_examples,
    load,
    make_model,
    make_tokenizer,
    make_trainer,
    round_trip,
    shared,
    snapshot,
)
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import BertWordPieceTokenizer, Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from vocab_extender import Plan, VocabExtender, VocabExtenderError, audit, extend, propose

texts = st.lists(st.text("abmAéáàãïÉ\u0301\u0941क서 ,", min_size=1, max_size=12), min_size=1, max_size=5)


def uncased(family="wordpiece"):
    tokenizer = make_tokenizer(family)
    steps = normalizers.Sequence([normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()])
    tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer() if family == "wordpiece" else steps
    return tokenizer


def qwen2(tokenizer):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=len(tokenizer), **sizes))


def marks_of(text):
    return {c for c in unicodedata.normalize("NFD", text) if unicodedata.category(c) == "Mn"}


def test_the_audit_counts_words_that_become_the_same_apart_from_case():
    report = audit(["ma má, Ma mà", "café CAFÉ dog Dog", ""], uncased())
    assert (report.num_rows_with_loss, report.num_rows_with_erasure) == (0, 2) and "2 of 3 rows lose" in str(report)
    assert report.metrics()["erasure_rate"] == 4 / 8 and report.erased_words == {"ma": ("ma", "mà", "má")}
    assert "No text is lost" not in str(report) and "50.00% of the words" in str(report) and "keep_marks" in str(report)
    assert "No text is lost" in str(audit(["dog Dog"], uncased()))


@pytest.mark.parametrize("family", ["wordpiece", "unigram", "bpe"])
@given(train=texts, unseen=texts)
def test_marks_come_back_and_other_text_keeps_its_ids_and_stays_whole(family, train, unseen):
    old, tokenizer = uncased(family), uncased(family)
    extension = extend(train, tokenizer, keep_marks=True, min_word_count=1)
    kept = marks_of("".join(train))
    assert extension.after.num_rows_with_loss == extension.after.erasure_rate == 0
    assert all(marks_of(round_trip(tokenizer, text)) == marks_of(text) for text in train)
    for text in (text for text in [*unseen, *CLEAN] if old.unk_token_id not in ids(old, text)):
        assert tokenizer.unk_token_id not in ids(tokenizer, text)
        assert marks_of(text) & kept or ids(tokenizer, text) == ids(old, text)
    before = snapshot(tokenizer)
    assert not extend(train, tokenizer, keep_marks=True, min_word_count=1).new_tokens and snapshot(tokenizer) == before


def test_a_plan_keeps_marks_and_a_later_round_keeps_more(tmp_path):
    propose(["má"], uncased(), keep_marks=True).save(tmp_path / "plan.json")
    tokenizer, plan = uncased(), Plan.load(tmp_path / "plan.json")
    assert plan.apply(tokenizer).new_tokens and not plan.apply(tokenizer).new_tokens
    extend(["mà"], tokenizer, keep_marks=True)
    assert len({tuple(ids(tokenizer, word)) for word in ("ma", "má", "mà", "mã")}) == 3


def test_the_callback_renews_ids_that_lacked_the_marks(tmp_path):
    tokenizer, raw = uncased(), Dataset.from_dict({"text": ["ma má", "mà the dog"]})
    stale, later = (data.map(lambda example: tokenizer(example["text"])) for data in (raw, raw.select([0])))
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), stale, VocabExtender(keep_marks=True))
    assert trainer.train_dataset[:]["input_ids"] == tokenizer(raw[:]["text"]).input_ids != stale[:]["input_ids"]
    assert trainer.evaluate(later)["eval_loss"] == trainer.evaluate(trainer.train_dataset.select([0]))["eval_loss"]


@pytest.mark.downloads
def test_bert_keeps_four_words_apart_after_loading_and_leaves_others_alone(tmp_path):
    tokenizer, words = load(BERT), ["ma", "má", "mà", "mã", "कुल", "कल"]
    extend([" ".join(words)], tokenizer, keep_marks=True)
    for part in tokenizer, transformers.BertConfig():
        part.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded(words, words) == tokenizer(words, words) and len({tuple(ids(loaded, word)) for word in words}) == 6
    assert loaded("naïve 서울") == shared(BERT)("naïve 서울")


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore:compress=")
def test_a_byte_level_tokenizer_learns_whole_words_with_their_vowel_signs(tmp_path):
    tokenizer = load(GPT2)
    extend(in_examples("किताब पढ़ो"), tokenizer, keep_marks=True, compress=50)
    extend(in_examples("กิน"), tokenizer, keep_marks=True, compress=50)
    for part in tokenizer, transformers.GPT2Config():
        part.save_pretrained(tmp_path)
    loaded, other = AutoTokenizer.from_pretrained(tmp_path), "It's 12 nai\u0308ve  dogs!\n"
    assert [len(ids(loaded, text)) for text in ("किताब पढ़ो", "กิน")] == [2, 1] and loaded(other) == shared(GPT2)(other)


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 keeps the saved pre-tokenizer")
def test_the_default_leaves_alone_and_reports_what_would_not_load():
    tokenizer = uncased("bytes")
    model, before = qwen2(tokenizer), snapshot(tokenizer)
    extension = extend(["ma má mà"], tokenizer, model)
    assert snapshot(tokenizer) == before and "would undo the change" in extension.decisions[0]
    assert extension.after.metrics()["row_coverage"] == 0


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 keeps the saved pre-tokenizer")
def test_it_is_refused_where_the_saved_tokenizer_would_load_with_other_ids():
    tokenizer = make_tokenizer("bytes")
    split = pre_tokenizers.Split(Regex(r" ?\p{L}+|."), "isolated")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    model, before = qwen2(tokenizer), snapshot(tokenizer)
    with pytest.raises(VocabExtenderError, match="would load with other ids"):
        extend(["किताब"], tokenizer, model, keep_marks=True)
    assert snapshot(tokenizer) == before


@pytest.mark.downloads
def test_spaces_that_decoding_removes_get_a_finding():
    report = audit(["find . -name a"], shared(T5))
    assert "clean_up_tokenization_spaces=False" in report.findings[0].message and "No text is lost" not in str(report)
    assert not audit(["find . -name a"], shared(GPT2)).findings


@pytest.mark.downloads
def test_named_words_keep_their_own_marks_in_any_case():
    tokenizer = load(BERT)
    assert not extend(None, tokenizer, tokens=["má", "mà", "việt nam"], keep_marks=True).skipped
    encoded = [ids(tokenizer, text) for text in ("ma", "Má", "mà", "Việt Nam")]
    assert all(len(one) == 1 for one in encoded) and len({one[0] for one in encoded}) == 4


@pytest.mark.downloads
def test_a_prefix_space_survives(tmp_path):
    old, tokenizer = (AutoTokenizer.from_pretrained(GPT2, add_prefix_space=True) for _ in range(2))
    extend(in_examples("किताब"), tokenizer, keep_marks=True, compress=3)
    tokenizer.save_pretrained(tmp_path)
    loaded, texts = AutoTokenizer.from_pretrained(tmp_path), ["hello you", " hello", "  a\nb", "\tc<|endoftext|>d", ""]
    assert loaded(texts).input_ids == old(texts).input_ids and round_trip(loaded, "किताब").strip() == "किताब"
    assert (
        len(ids(loaded, "किताब")) < len(ids(old, "किताब"))
        and len(loaded.backend_tokenizer.pre_tokenizer.pre_tokenize_str("किताब")) == 1
    )


VIETNAMESE = ["bán nhà", "bàn nhà", "thé cát sát ón thè mát", "thẻ dóg"]


@pytest.mark.parametrize("family", ["wordpiece", "unigram", "bpe"])
@pytest.mark.parametrize("tied", [False, True])
def test_by_default_the_text_is_no_longer_and_the_model_starts_as_it_was(family, tied):
    old, tokenizer = uncased(family), uncased(family)
    model = make_model(tokenizer, tied)
    stock, extension = copy.deepcopy(model), extend(VIETNAMESE, tokenizer, model)
    assert "are kept" in extension.decisions[0] and extension.metrics()["row_coverage_before"] == 0
    assert extension.metrics()["row_coverage_after"] == 1 and "keep_marks=False" in str(extension)
    for text in VIETNAMESE:
        was, now = ids(old, text), ids(tokenizer, text)
        assert was != now == ids(tokenizer, unicodedata.normalize("NFD", text)) and round_trip(tokenizer, text) == text
        assert torch.equal(stock.model(torch.tensor([was]))[0], model.model(torch.tensor([now]))[0])


@pytest.mark.downloads
def test_a_bare_callback_keeps_vietnamese_words_apart(tmp_path):
    tokenizer = load(MINILM)
    train = Dataset.from_dict({"text": VIETNAMESE[:2]}).map(lambda example: tokenizer(example["text"]))
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, VocabExtender())
    first, second = trainer.train_dataset[:]["input_ids"]
    assert first != second and len(first) == len(train[0]["input_ids"]) and tokenizer.tokenize("bán") == ["bán"]


@pytest.mark.parametrize(
    "texts",
    [["the café", "a naïve dog", *CLEAN[:3]], ["à la dog", *(f"a {text}" for text in CLEAN[:3] * 20)]],
    ids=["short", "a word that merges"],
)
def test_english_with_a_few_loanwords_is_left_alone(texts):
    tokenizer = uncased()
    before, extension = snapshot(tokenizer), extend(texts, tokenizer)
    assert snapshot(tokenizer) == before and extension.before.metrics()["row_coverage"] == 1
    assert "few words" in extension.decisions[0] and "No text is lost" not in str(extension.before)


def test_a_tokenizer_that_erases_nothing_keeps_its_steps(tokenizer):
    assert not extend(VIETNAMESE, tokenizer).decisions
    assert not any("pipeline" in entry for entry in tokenizer.init_kwargs["vocab_extender"]["rounds"])


def test_the_default_changes_nothing_in_a_tokenizer_that_was_extended_before():
    tokenizer = uncased()
    extend(["🦊"], tokenizer)
    before, extension = snapshot(tokenizer), extend(VIETNAMESE, tokenizer)
    assert snapshot(tokenizer) == before and "extended before" in extension.decisions[0]
    assert extend(VIETNAMESE, tokenizer, keep_marks=True).after.num_rows_with_erasure == 0


@pytest.mark.parametrize("texts", [VIETNAMESE, VIETNAMESE + LOSSY], ids=["no tokens", "some tokens"])
@pytest.mark.heavy
def test_a_run_that_began_without_its_marks_is_resumed_without_them(texts, tmp_path):
    def build(**options):
        tokenizer = uncased()
        train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
        args = {"save_strategy": "steps", "save_steps": 2}
        return make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, VocabExtender(**options), args)

    first, resumed = build(keep_marks=False), build()
    first.train()
    assert len(resumed.processing_class) > len(first.processing_class)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.train_dataset[:] == first.train_dataset[:]
    assert resumed.processing_class(texts).input_ids == first.processing_class(texts).input_ids
    torch.testing.assert_close(resumed.model.state_dict(), first.model.state_dict())


def test_a_script_whose_ids_cannot_be_made_again_goes_on_and_is_told(tmp_path):
    tokenizer, callback = uncased(), VocabExtender()
    train = Dataset.from_dict({"text": VIETNAMESE}).map(lambda example: tokenizer(f"the {example['text']}"))
    with pytest.warns(UserWarning, match="still erased.*preprocess="):
        trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, callback)
    assert trainer.train_dataset is train and callback.extension.after.metrics()["row_coverage"] == 0


def test_an_excluded_text_gets_no_spelling_and_nor_do_its_parts():
    tokenizer = uncased()
    assert "thé" in {token.text for token in propose(VIETNAMESE, tokenizer).new_tokens}
    assert "thé" not in {token.text for token in propose(VIETNAMESE, tokenizer, exclude="thé").new_tokens}
    assert "thé" not in {token.text for token in propose(VIETNAMESE, tokenizer, exclude="thé cát").new_tokens}


def test_examples_with_loss_and_with_erasure_are_each_counted_once():
    texts = [f"{'🦊 ' * (number % 2)}{'má mà' if number % 3 else 'ma'}" for number in range(6000)]
    assert audit(texts[:60], uncased()).metrics()["row_coverage"] == pytest.approx(1 / 6)
    assert audit(texts, uncased()).metrics()["row_coverage"] == pytest.approx(1 / 6, abs=0.04)


@pytest.mark.downloads
def test_symbols_that_are_flattened_get_a_finding_and_can_be_kept():
    tokenizer, report = load(T5), audit(["x² and Acme™"], shared(T5))
    assert "SUPERSCRIPT TWO" in report.findings[0].message and "TRADE MARK" in report.findings[0].message
    assert "No text is lost" not in str(report) and "No text is lost" in str(audit(["x² and Acme™"], shared(GPT2)))
    assert "normalized" not in repr(extend(["x² and Acme™"], tokenizer, tokens=["²", "™"]).after.findings)
    assert round_trip(tokenizer, "x² and Acme™") == "x² and Acme™"


@pytest.mark.downloads
@pytest.mark.parametrize("text", ["find . -name x", "find . -exec ls {} ; it 's ok ?"])
def test_plain_decode_gives_the_spaces_back_after_loading(text, tmp_path):
    tokenizer = load(T5)
    assert "decoding" not in repr(extend([text], tokenizer).after.findings)
    tokenizer.save_pretrained(tmp_path)
    for result in tokenizer, AutoTokenizer.from_pretrained(tmp_path):
        assert result.decode(result(text).input_ids, skip_special_tokens=True) == text


@pytest.mark.downloads
@pytest.mark.parametrize("name", [T5, XLMR])
def test_the_second_of_two_separate_marks_is_kept(name):
    tokenizer, text = load(name), "tiếng tiệng tiêng Việt"
    extension = extend([unicodedata.normalize("NFD", text)], tokenizer)
    assert [extension.metrics()[f"row_coverage_{when}"] for when in ("before", "after")] == [0, 1]
    assert round_trip(tokenizer, unicodedata.normalize("NFD", text)) == round_trip(tokenizer, text) == text
    assert not propose([text, "किताब مُحَمَّد"], shared(name)).decisions


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("Tiếng Việt có dấu: bán nhà, bàn", "NHÀ Ấy bền, ệ"),
        ("Příliš žluťoučký kůň", "Ženy ňadra Óda"),
        ("कुल कल किताब हिंदी", "कुंती लिखा"),
        ("กิน ข้าว ที่ นี่", "น้ิ ขี่"),
        ("কোন কৌশল বন্ধু", "লোক মৌ কে"),
        ("கொடு போ பால்", "தொ கோல்"),
    ],
    ids=["Vietnamese", "Czech", "Hindi", "Thai", "Bengali", "Tamil"],
)
def test_the_word_list_and_the_flags_give_our_ids_on_text_with_the_train_texts_marks(train, held_out, tmp_path):
    tokenizer, texts = load(MINILM), [train, held_out, "Plain text, 我去."]
    assert extend([train], tokenizer, keep_marks=True).after.num_rows_with_loss == 0
    tokenizer.save_pretrained(tmp_path)
    expected = [ids(tokenizer, text) for text in texts]
    assert expected == [ids(tokenizer, unicodedata.normalize("NFD", text)) for text in texts]
    assert expected == [ids(transformers.BertTokenizer.from_pretrained(tmp_path), text) for text in texts]
    flags = json.loads((tmp_path / "tokenizer_config.json").read_bytes())
    plain = BertWordPieceTokenizer(
        str(tmp_path / "vocab.txt"), lowercase=flags["do_lower_case"], strip_accents=flags["strip_accents"]
    )
    assert expected == [plain.encode(text, add_special_tokens=False).ids for text in texts]
    assert tokenizer.unk_token_id not in expected[0]
