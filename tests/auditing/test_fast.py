"""The fast path must count exactly what tokenizing every row counts."""

import json
from functools import cache

import pytest
from helpers import BERT, GPT2, MBERT, SMOL, T5, VARIANTS, XLMR, make_tokenizer, shared
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from vocab_extender import audit
from vocab_extender.auditing import counts, scanner
from vocab_extender.auditing.character_flags import flags_for
from vocab_extender.auditing.token_counts import count_tokens
from vocab_extender.data import batches
from vocab_extender.tokenizer.view import TokenizerView

BITS = [
    *["the", "dog", "aßb", "``", "##", *"abßÉéežİſﬁ½²ﷺ¨`=1"],
    *"\u0301\u030c\u0338\u0340\u093f\u0e33\u0600ｶﾞか\u3099ก",
    *"\u1100\u1161\u11a8가똠ㅏ我去喺𨋢𠝹\uf900，。“{},<",
    *["👩\u200d👩\u200d👧", "👍🏽", "🇭🇰", "❤\ufe0f", "🦊", "\u200d", "\u200b", "\ufeff", "\ufffd", "\xad"],
    *["\r\n", *"\0\x04\x1f\x7f\x85\t\n\xa0\u2003\u2028\u3000▁Ġ"],
    *[" "] * 12,
    *["a" * 49, "a" * 99, "a" * 101, "가" * 40],
    *["<unk>", "[UNK]", "[MASK]", "</s>", "<extra_id_0>", "＜unk＞", "x-y"],
]
rows = st.lists(st.lists(st.sampled_from(BITS), max_size=9).map("".join), min_size=10, max_size=30)
NORMALIZERS = {
    "none": lambda: None,
    "nfc": normalizers.NFC,
    "nfkc": normalizers.NFKC,
    "accents": lambda: normalizers.Sequence([normalizers.NFD(), normalizers.StripAccents()]),
    "lower": normalizers.Lowercase,
    "bert": normalizers.BertNormalizer,
    "precompiled": lambda: shared(T5).backend_tokenizer.normalizer,
}


def assert_paths_agree(texts, tokenizer):
    view = TokenizerView(tokenizer)
    assert count_tokens(view, texts * 2) == 2 * sum(len(view.encoder.encode(text)) for text in texts)
    # Padding with ASCII sends the same rows through the filter on bytes as well.
    for data in texts, [*texts, "the dog " * 10 * sum(not c.isascii() for c in "".join(texts))]:
        fast = audit(data, tokenizer, sample_size=1).to_dict()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scanner, "flags_for", lambda view: None)
            patch.setattr(TokenizerView, "lossless", False)
            assert fast == audit(data, tokenizer, sample_size=1).to_dict()


@cache
def with_normalizer(variant, name):
    backend = make_tokenizer(variant).backend_tokenizer
    backend.normalizer = NORMALIZERS[name]()
    return backend


@pytest.mark.downloads
@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
@given(texts=rows)
@settings(max_examples=40)
def test_the_paths_agree_for_each_family_and_normalizer(variant, name, texts):
    tokenizer = with_normalizer(variant, name)
    assert flags_for(TokenizerView(tokenizer)) is not None
    assert_paths_agree(texts, tokenizer)


@pytest.mark.parametrize("name", [BERT, MBERT, T5, XLMR, GPT2, SMOL])
@pytest.mark.downloads
@given(texts=rows)
@settings(max_examples=40)
def test_the_paths_agree_on_published_tokenizers(name, texts):
    assert flags_for(TokenizerView(shared(name))) is not None
    assert_paths_agree(texts, shared(name))


EDITS = [
    normalizers.Replace("``", "a"),
    normalizers.Replace("`", "ž"),
    normalizers.Replace("ž", "a"),
    normalizers.Replace("喺", ""),
    normalizers.Replace("{}", "b"),
    normalizers.Replace("a b", "ž"),
    normalizers.Replace(" ", "▁"),
    normalizers.Replace(Regex(" {2,}"), " "),
    normalizers.Replace(Regex(r"\s+"), " "),
    normalizers.Replace(Regex("a(?=b)"), "ž"),
    normalizers.Strip(),
    normalizers.Prepend("▁"),
    normalizers.Nmt(),
    normalizers.NFKD(),
    *(NORMALIZERS[name]() for name in ("nfc", "nfkc", "lower", "bert")),
]
SPLITS = [
    pre_tokenizers.BertPreTokenizer(),
    pre_tokenizers.Whitespace(),
    pre_tokenizers.WhitespaceSplit(),
    pre_tokenizers.Metaspace(),
    pre_tokenizers.Metaspace(prepend_scheme="first"),
    pre_tokenizers.Metaspace(split=False),
    pre_tokenizers.Punctuation(),
    pre_tokenizers.Digits(),
    pre_tokenizers.Split(Regex("a+ž"), "removed"),
    pre_tokenizers.UnicodeScripts(),
]
added_tokens = st.builds(
    AddedToken,
    st.sampled_from(["x-y", "喺我", "𨋢", "a b", "{a", "ž", "\n", "É", "，a", "dog"]),
    normalized=st.booleans(),
    single_word=st.booleans(),
    lstrip=st.booleans(),
)


@pytest.mark.parametrize("variant", ["wordpiece", "unigram", "bpe", "affixes"])
@given(
    texts=rows,
    edits=st.lists(st.sampled_from(EDITS), max_size=2),
    splits=st.none() | st.lists(st.sampled_from(SPLITS), max_size=2),
    added=st.lists(added_tokens, max_size=2),
)
@settings(max_examples=40)
@pytest.mark.heavy
def test_the_paths_agree_for_any_mix_of_stock_components(variant, texts, edits, splits, added):
    backend = make_tokenizer(variant).backend_tokenizer
    backend.normalizer = normalizers.Sequence(edits)
    if splits is not None:
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    # A token that normalizes to nothing makes `tokenizers` itself panic.
    backend.add_tokens([token for token in added if backend.normalizer.normalize_str(token.content).strip()])
    assert_paths_agree([*texts, "a b x-y 喺我喺 {a{} ``", "a" * 60 + "x-y" + "a" * 60], backend)


@pytest.mark.downloads
@pytest.mark.downloads
@pytest.mark.parametrize("name", [T5, XLMR])
def test_the_paths_agree_where_a_lost_sign_meets_a_script_without_spaces(name):
    assert_paths_agree([f"{a}{bit}{b}" for bit in BITS for a, b in [("𠝹", "a{🦊"), ("a{b", "𠝹。x")]], shared(name))


@pytest.mark.downloads
def test_the_paths_drop_the_same_words_past_the_cap(monkeypatch):
    monkeypatch.setattr(counts, "MAX_LOST_WORDS", 20)
    monkeypatch.setattr(batches, "BATCH_BYTES", 500)
    texts = [f"{chr(0x4E00 + n * n % 97)} <{n % 31} {{{n % 43}" for n in range(300)]
    assert audit(texts, shared(T5)).lost_words_truncated
    assert_paths_agree(texts, shared(T5))


def test_a_long_word_is_found_wherever_it_lies():
    for shift in range(0, 210, 7):
        texts = ["b" * min(shift, 100), "c " * (shift // 3) + "a" * 101, "a" * 100, "d"]
        assert audit(texts, make_tokenizer("wordpiece")).lost_words == {"a" * 101: 1}


@pytest.mark.downloads
def test_safe_text_is_not_tokenized(monkeypatch):
    given_texts = []
    count = scanner.PlainPath.count
    monkeypatch.setattr(scanner.PlainPath, "count", lambda s, t, tally: given_texts.extend(t) or count(s, t, tally))
    report = audit(["plain words here", "a{b} and <c> <d></s>", "搭 x"], shared(T5))
    assert report.num_rows_with_loss == 2
    assert given_texts == [" <d></s>"]


def test_unigram_settings_are_read_from_where_tokenizers_writes_them():
    spec = json.loads(make_tokenizer("unigram").backend_tokenizer.to_str())
    spec["model"] |= {"unk_id": 2, "byte_fallback": True}
    family = TokenizerView(Tokenizer.from_str(json.dumps(spec))).family
    assert (family.unk_token, family.byte_fallback) == ("</s>", True)
