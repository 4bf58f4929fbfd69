"""Small inputs on published tokenizers, each with what the audit must say."""

import pytest
from helpers import BERT, GPT2, MBERT, SMOL, T5, XLMR, load, make_tokenizer, shared
from tokenizers import Tokenizer, models, pre_tokenizers

from vocab_extender import audit


def messages(report, code):
    return " ".join(finding.message for finding in report.findings if finding.code == code)


@pytest.mark.parametrize(
    ("name", "text", "characters", "words", "unk_tokens", "cause"),
    [
        (BERT, "nice🦊 day", "🦊", ["nice🦊"], 1, "unknown"),
        (MBERT, "“Hi” — it’s…", "“”—’…", list("“”—’…"), 5, "unknown"),
        (BERT, "a" * 101, "", ["a" * 101], 1, "too_long"),
        (T5, "a{b}~c", "{}~", ["a{b}~c"], 2, "unknown"),
        (T5, "r\u030c", "ř", ["ř"], 1, "unknown"),
        (T5, "½", "\u2044", ["1\u20442"], 1, "unknown"),
        (XLMR, "搭𨋢𠝹紙", "𨋢𠝹", ["𨋢𠝹"], 1, "unknown"),
        (SMOL, "a\x04b", "\x04", ["\x04"], 0, "dropped"),
    ],
)
@pytest.mark.downloads
def test_loss_is_found(name, text, characters, words, unk_tokens, cause):
    report = audit([text], shared(name))
    assert report.num_rows_with_loss == 1
    assert report.lost_characters == dict.fromkeys(characters, 1)
    assert sorted(report.lost_words) == sorted(words)
    assert report.num_unk_tokens == unk_tokens == shared(name)(text).input_ids.count(shared(name).unk_token_id)
    assert list(report.causes) == [cause]
    assert messages(report, cause)


@pytest.mark.downloads
def test_only_the_syllables_without_a_piece_in_their_position_are_lost():
    vocab = shared(MBERT).get_vocab()
    missing = {piece[-1] for piece in ("똠", "##얌", "##꿍") if piece not in vocab}
    report = audit(["똠얌꿍 맛있다"], shared(MBERT))
    assert set(report.lost_characters) == missing != set()
    assert list(report.lost_words) == ["똠얌꿍"]


def test_bpe_without_an_unk_token_drops_text():
    report = audit(["the fžx"], make_tokenizer("dropping"))
    assert (report.causes, report.lost_words, report.num_unk_tokens) == ({"dropped": 1}, {"fžx": 1}, 0)
    assert "no unk_token" in messages(report, "dropped")


@pytest.mark.parametrize(
    ("name", "text", "code", "says"),
    [
        (GPT2, "a<|endoftext|>b", "unknown", None),
        (BERT, "a" * 100, "too_long", None),
        (T5, "the <unk> sat", "unk_marker", "<unk>"),
        (BERT, "the [UNK] sat", "unk_marker", "[UNK]"),
        (T5, "one\ntwo", "normalized", "LINE FEED"),
        (BERT, "कुल कल", "normalized", "DEVANAGARI VOWEL SIGN U"),
        (BERT, "café", "normalized", "E WITH ACUTE"),
        (MBERT, "café कुल", "normalized", None),
        (GPT2, "one\ntwo\tcafé", "normalized", None),
        (XLMR, "می\u200cروم", "normalized", "ZERO WIDTH NON-JOINER"),
        (GPT2, "caf\ufffd", "replacement_character", "encoding"),
        (GPT2, "café it’s 你好".encode().decode("cp1252"), "misdecoded", "places: 4"),
        (GPT2, "« café\u00a0» à la “mère”… São João", "misdecoded", None),
        (SMOL, "我哋今日去睇演唱會", "fragmented", "compress="),
        (SMOL, "We are going to the concert today.", "fragmented", None),
    ],
)
@pytest.mark.downloads
def test_what_is_no_loss_gets_at_most_a_finding(name, text, code, says):
    report = audit([text], shared(name))
    assert (report.num_rows_with_loss, report.num_unk_tokens, report.causes) == (0, 0, {})
    assert says in messages(report, code) if says else not messages(report, code)


@pytest.mark.parametrize("name", [BERT, T5])
@pytest.mark.downloads
def test_truncation_and_padding_that_were_left_on_hide_nothing(name):
    tokenizer = load(name)
    tokenizer("left on", truncation=True, padding="max_length", max_length=512)
    report = audit(["the " * 600 + "🦊", "the"], tokenizer)
    assert report.lost_characters == {"🦊": 1}
    assert report.num_tokens in (602, 603)
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 512


@pytest.mark.downloads
def test_a_script_that_is_not_covered_gets_advice():
    assert "Ethiopic" in messages(audit(["ሰላም ለዓለም"], shared(MBERT)), "script_not_covered")
    assert not messages(audit(["我哋今日去演唱會"], shared(MBERT)), "script_not_covered")


@pytest.mark.parametrize(
    "model",
    [
        models.Unigram([("a", -1.0), ("b", -1.0)], None, False),
        models.WordPiece({"a": 0, "b": 1, "##b": 2}, unk_token="[UNK]"),
        models.BPE({"a": 0, "b": 1}, [], unk_token="[UNK]"),
    ],
)
def test_a_model_that_would_raise_on_unknown_text_is_audited(model):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assert audit(["ab", "az"], tokenizer).lost_words == {"az": 1}


def test_dropout_is_off_for_the_audit_and_stays_on_for_the_user():
    tokenizer = Tokenizer(models.BPE({"a": 0, "aa": 1}, [("a", "a")], dropout=0.9))
    assert audit(["aa"] * 50, tokenizer).num_tokens == 50
    assert tokenizer.model.dropout == pytest.approx(0.9)


@pytest.mark.downloads
def test_examples_mark_the_lost_text_even_deep_in_a_long_row():
    report = audit(["fine", "word " * 5000 + "a{b} end"], shared(T5))
    (example,) = report.examples
    assert example.row == 1
    assert [example.text[start:end] for start, end in example.spans] == ["{", "}"]


@pytest.mark.downloads
def test_the_curve_counts_rows_made_whole_commonest_character_first():
    report = audit(["{", "{ {", "{ ~", "^ ~", "fine"], shared(T5))
    assert report.repair_curve == ((1, 2), (2, 3), (3, 4))


@pytest.mark.downloads
def test_fragmentation_counts_words_and_split_characters():
    tokenizer = shared(GPT2)
    cost = len(tokenizer.tokenize(" 哋哋"))
    fragmentation = audit(["the 哋哋"] * 2, tokenizer).fragmentation
    assert fragmentation.tokens_per_word == (1 + cost) / 2
    assert fragmentation.byte_split_rate == 2 / 6
    assert fragmentation.costliest_words == {"哋哋": 2 * cost}


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("text", "marked"),
    [
        ("\x01\x02abc{d", "{"),
        ("a\x01 \x02\x03b} c", "}"),
        ("\x01" * 9 + "ab ~", "~"),
        ("ar\u030cb", "r\u030c"),
        ("a ½", "½"),
    ],
)
def test_an_example_marks_just_what_is_lost(text, marked):
    (example,) = audit([text], shared(T5)).examples
    assert [example.text[start:end] for start, end in example.spans] == [marked]
