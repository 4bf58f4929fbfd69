"""What is added to published tokenizers, and how it then encodes."""

import pytest
from helpers import BERT, GPT2, MBERT, SMOL, T5, XLMR, ids, in_examples, load, make_tokenizer, round_trip, shared
from transformers import AutoTokenizer

from vocab_extender import VocabExtenderError, extend


def reloaded(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "text", "tokens"),
    [
        (T5, "mañana", ()),
        (T5, "a{x}<y Dvořák", ()),
        (XLMR, "搭𨋢上去", ()),
        (SMOL, "a\x04b", ()),
        (BERT, "nice🦊 day", ()),
        (GPT2, "smörgås", ["ö", "å"]),
        (GPT2, "in New York now", ["New York"]),
    ],
)
@pytest.mark.downloads
def test_the_text_itself_comes_back(name, text, tokens, tmp_path):
    tokenizer = load(name)
    extend([text], tokenizer, tokens=tokens)
    assert round_trip(tokenizer, text) == round_trip(reloaded(tokenizer, tmp_path), text) == text


@pytest.mark.parametrize(
    ("name", "tokens", "text", "expected"),
    [
        (BERT, ["ort"], "important", ["important"]),
        (BERT, ["zorb"], "zorbing", ["zorb", "##ing"]),
        (BERT, "C++", "in c++ and C++", ["in", "c++", "and", "c++"]),
        (BERT, "New York", "in new york, new yorker", ["in", "new york", ",", "new", "yorker"]),
        (GPT2, ["zorb"], "see zorb run", ["see", "Ġzorb", "Ġrun"]),
        (GPT2, ["zorb"], "zorb", ["zorb"]),
        (MBERT, ["演唱會"], "去看演唱會", ["去", "看", "演唱會"]),
        (T5, ["zorb"], "see zorb run", ["▁see", "▁zorb", "▁run"]),
        (T5, ["<sep>"], "the<sep>s <sep>", ["▁the", "<sep>", "s", "▁", "<sep>"]),
        (T5, ["\n"], "one\ntwo", ["▁one", "\n", "▁two"]),
        (XLMR, ["陳奕迅"], "我去看陳奕迅的", ["▁我", "去看", "陳奕迅", "的"]),
    ],
)
@pytest.mark.downloads
def test_a_requested_word_is_one_token(name, tokens, text, expected, tmp_path):
    tokenizer = load(name)
    extension = extend([text], tokenizer, tokens=tokens)
    for result in tokenizer, reloaded(tokenizer, tmp_path):
        assert result.convert_ids_to_tokens(ids(result, text)) == expected
    assert all(tokenizer.convert_ids_to_tokens(token.id) == token.text for token in extension.new_tokens)
    assert all(token.pieces and tokenizer.unk_token_id not in token.pieces for token in extension.new_tokens)


@pytest.mark.downloads
def test_two_spellings_of_one_normalized_word_make_one_token():
    tokenizer = load(BERT)
    (token,) = extend(["Zorb zorbing"], tokenizer, tokens=["Zorb", "zorb"], min_word_count=1).new_tokens
    assert (token.text, token.count, list(token.pieces)) == ("zorb", 2, ids(shared(BERT), "zorb"))
    assert round_trip(tokenizer, "zorbing") == "zorbing"


@pytest.mark.downloads
def test_a_phrase_that_was_added_before_is_a_token_already():
    tokenizer = load(BERT)
    extend(["the"], tokenizer, tokens="New York")
    assert "already" in extend(["the"], tokenizer, tokens="New York").skipped[0].reason


@pytest.mark.downloads
def test_spaces_beside_an_added_token_decode_as_the_docs_say():
    tokenizer = load(T5)
    extend(["one"], tokenizer, tokens=["\n"])
    assert round_trip(tokenizer, "one\ntwo") == round_trip(tokenizer, "one \n two") == "one\n two"


@pytest.mark.parametrize(
    ("name", "token", "reason"),
    [(BERT, "\ufe0f", "erases"), (BERT, "", "empty"), (BERT, "the", "already"), (GPT2, "ö-å", "decode")],
)
@pytest.mark.downloads
def test_a_token_that_cannot_work_is_skipped_with_its_reason(name, token, reason):
    tokenizer = load(name)
    extension = extend(["the"], tokenizer, tokens=[token])
    assert [(item.text, reason in item.reason) for item in extension.skipped] == [(token, True)]
    assert len(tokenizer) == len(shared(name))


@pytest.mark.downloads
def test_a_word_that_is_too_long_is_skipped():
    extension = extend(["a" * 101, "🦊"], load(BERT))
    assert [item.text for item in extension.skipped] == ["a" * 101]
    assert extension.after.causes == {"too_long": 1}


def test_the_replacement_character_gets_a_token_only_by_name():
    tokenizer = make_tokenizer("bpe")
    assert [item.text for item in extend(["a\ufffd"] * 20, tokenizer).skipped] == ["\ufffd"]
    assert [token.text for token in extend(["a\ufffd"], tokenizer, tokens="\ufffd").new_tokens] == ["\ufffd"]


def test_frequent_lost_words_become_tokens_without_their_punctuation(tokenizer):
    extend(
        [text for part in ("the žluť", "the žluť,", "the žluť. the ñab") for text in in_examples(part, 4)], tokenizer
    )
    assert len(ids(tokenizer, "the žluť")) == 2
    assert len(ids(tokenizer, "the žluť,")) == 3
    assert len(ids(tokenizer, "the ñab")) > 2


def test_max_words_takes_the_best_savings_and_never_caps_characters(tokenizer):
    extension = extend(in_examples("the ža", 12) + in_examples("the ñabcdef"), tokenizer, max_words=1)
    assert len(ids(tokenizer, "the ñabcdef")) == 2 < len(ids(tokenizer, "the ža"))
    assert extension.after.num_rows_with_loss == 0


def test_wordpiece_skips_a_word_that_would_change_a_clean_one():
    tokenizer = make_tokenizer("wordpiece")
    extension = extend(in_examples("caß"), tokenizer)
    assert [item.text for item in extension.skipped] == ["caß"]
    assert tokenizer.tokenize("caßb") == ["c", "##aßb"]


def test_a_requested_token_strands_no_character_even_in_unseen_text():
    tokenizer = make_tokenizer("wordpiece")
    extend(["the"], tokenizer, tokens=["ca"])
    assert tokenizer.tokenize("caßb") == ["ca", "##ß", "##b"]


@pytest.mark.downloads
def test_wordpiece_gets_only_the_forms_that_its_pre_tokenizer_can_produce():
    assert [token.text for token in extend(["喺 🦊"], load(BERT)).new_tokens] == ["喺", "🦊", "##🦊"]


@pytest.mark.downloads
def test_lost_characters_get_stand_ins():
    tokenizer = load(T5)
    tokens = extend(["ř 🦊"], tokenizer).new_tokens
    assert {token.text: tokenizer.decode(token.pieces) for token in tokens} == {"ř": "r", "🦊": "fox face"}
    tokenizer = load(MBERT)
    first, second = (tokenizer.convert_ids_to_tokens(t.pieces) for t in extend(["哋嚟"], tokenizer).new_tokens)
    assert first != second and all("\u4e00" <= piece <= "\u9fff" for piece in first + second)


def test_a_record_from_a_later_release_is_refused():
    tokenizer = make_tokenizer("bpe")
    tokenizer.init_kwargs["vocab_extender"] = {"version": 3}
    with pytest.raises(VocabExtenderError, match="Upgrade"):
        extend(["ž"], tokenizer)
