"""Python components, alphabets that a trainer cut off, and segmenters."""

import re
import sys

import pytest
from datasets import Dataset
from helpers import MBERT, XLMR, ids, in_examples, load, make_tokenizer, round_trip, shared
from tokenizers import SentencePieceBPETokenizer, decoders, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from vocab_extender import VocabExtenderError, audit, extend

HAN = [chr(point) for point in range(0x4E00, 0x4E00 + 1200)]
CORPUS = ["".join(HAN[start : start + 4]) for start in range(0, 1000, 4)] * 5 + [HAN[0] + "".join(HAN[1000:1002])] * 3
CORPUS += ["".join(HAN[start : start + 2]) for start in range(1002, 1200, 2)]


class Fours:
    calls = 0

    def pre_tokenize(self, text):
        Fours.calls += 1
        text.split(lambda _, part: [part[i : min(i + 4, len(str(part)))] for i in range(0, len(str(part)), 4)])


class Rewrite:
    def normalize(self, text):
        text.replace("ab", "ž")

    def decode_chain(self, tokens):
        return tokens


def trained(**settings):
    tokenizer = SentencePieceBPETokenizer()
    tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Fours())
    tokenizer.decoder = decoders.Decoder.custom(Rewrite())
    tokenizer.train_from_iterator(CORPUS, min_frequency=5, show_progress=False, **settings)
    return tokenizer


def alphabet_finding(report):
    return next((finding.message for finding in report.findings if finding.code == "alphabet_limit"), None)


@pytest.mark.downloads
def test_a_cut_alphabet_is_explained_and_retraining_as_told_ends_the_loss():
    message = alphabet_finding(audit(CORPUS, trained()))
    assert "holds 1,000 characters" in message and "needs 1,200" in message
    limit = int(re.search(r"Retrain with limit_alphabet=(\d+)", message)[1])
    assert audit(CORPUS, trained(limit_alphabet=limit)).num_rows_with_loss == 0
    assert "holds 1,002" in alphabet_finding(audit(CORPUS, trained(limit_alphabet=1002)))
    assert alphabet_finding(audit(CORPUS, shared(MBERT))) is None


def test_a_python_pre_tokenizers_word_becomes_one_token_and_the_components_stay():
    tokenizer, name = trained(), HAN[0] + "".join(HAN[1000:1002])
    old = tokenizer.get_vocab()
    extend(CORPUS, tokenizer, min_word_count=1, tokens=["巢", "a phrase"])
    text = "".join(HAN[:4]) + name
    assert tokenizer.encode(text).tokens == [text[:4], name]
    assert tokenizer.decode(tokenizer.encode(text + "巢").ids) == text + "巢"
    assert old.items() <= tokenizer.get_vocab().items()


def test_workers_give_the_same_report_with_python_components():
    tokenizer, dataset = trained(), Dataset.from_dict({"text": CORPUS})
    expected = audit(dataset, tokenizer).to_dict()
    assert audit(dataset, tokenizer, num_proc=2).to_dict() == expected


def test_repeated_rows_are_segmented_once_and_clean_rows_not_again_after_the_repair():
    tokenizer = trained()
    clean = [a + b for a in HAN[:60] for b in HAN[:60]]
    Fours.calls = 0
    extend(Dataset.from_dict({"text": [*clean * 2, HAN[-1]]}), tokenizer, sample_size=10)
    assert len(clean) < Fours.calls < 1.1 * len(clean)


def test_a_python_normalizer_that_looks_at_context_is_audited_exactly():
    tokenizer = make_tokenizer("bpe")
    tokenizer.backend_tokenizer.normalizer = normalizers.Normalizer.custom(Rewrite())
    assert audit(["a b"] * 50 + ["cab"], tokenizer, sample_size=1).lost_words == {"cž": 1}


@pytest.mark.parametrize("name", [MBERT, XLMR])
@pytest.mark.downloads
def test_a_segmenters_lost_word_becomes_one_token_without_needing_it_later(name, tmp_path):
    tokenizer, seen = load(name), []

    def segmenter(text):
        seen.append(text)
        return re.findall("搭𨋢|.", text)

    extension = extend([*in_examples("我去搭𨋢上去 今日"), "今日上去"], tokenizer, segmenter=segmenter)
    assert extension.before.lost_words == {"搭𨋢": 10} and extension.before.lost_characters == {"𨋢": 10}
    assert set(seen) == {"我去搭𨋢上去"}
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert "搭𨋢" in loaded.tokenize("我去搭𨋢上去")
    assert ids(loaded, "今日搭車上去") == ids(shared(name), "今日搭車上去")
    assert round_trip(loaded, "我去搭𨋢上去").replace(" ", "" if name == MBERT else " ") == "我去搭𨋢上去"


@pytest.mark.parametrize(
    ("segmenter", "text", "word"), [("cantonese", "我哋今日\u3000去剪\uece1嗎", "我哋"), ("jieba", "他很邋遢", "邋遢")]
)
@pytest.mark.downloads
def test_the_named_segmenters_give_real_words(segmenter, text, word):
    assert word in audit([text], shared(MBERT), segmenter=segmenter).lost_words


@pytest.mark.parametrize(
    ("segmenter", "says"), [(lambda text: 1 / 0, "failed on row 1"), (lambda text: ["x"], "row 1 .* 'x'")]
)
def test_a_faulty_segmenter_is_reported_with_its_row(segmenter, says):
    with pytest.raises(VocabExtenderError, match=says):
        audit(["the", "我喺"], make_tokenizer("bpe"), segmenter=segmenter)


def test_a_missing_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "rjieba", None)
    with pytest.raises(VocabExtenderError, match="pip install rjieba"):
        audit(["the"], make_tokenizer("bpe"), segmenter="jieba")
