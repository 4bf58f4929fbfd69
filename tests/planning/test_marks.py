"""What a normalizer erases or decoding alters, and `keep_marks=True`."""

import unicodedata

import pytest
import transformers
from datasets import Dataset
from helpers import (
    BERT,
    CLEAN,
    GPT2,
    T5,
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
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from vocab_extender import Plan, VocabExtender, VocabExtenderError, audit, extend, propose

texts = st.lists(st.text("abmAéáàãïÉ\u0301\u0941क서 ,", min_size=1, max_size=12), min_size=1, max_size=5)


def uncased(family="wordpiece"):
    tokenizer = make_tokenizer(family)
    steps = normalizers.Sequence([normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()])
    tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer() if family == "wordpiece" else steps
    return tokenizer


def marks_of(text):
    return {c for c in unicodedata.normalize("NFD", text) if unicodedata.category(c) == "Mn"}


def test_the_audit_counts_words_that_become_the_same_apart_from_case():
    report = audit(["ma má, Ma mà", "café CAFÉ dog Dog"], uncased())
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
def test_it_is_refused_where_the_saved_tokenizer_would_load_with_other_ids():
    tokenizer = make_tokenizer("bytes")
    split = pre_tokenizers.Split(Regex(r" ?\p{L}+|."), "isolated")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=len(tokenizer), **sizes))
    before = snapshot(tokenizer)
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
