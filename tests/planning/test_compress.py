import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
from helpers import CLEAN, SMOL, VARIANTS, ids, in_examples, load, make_tokenizer, round_trip, shared
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from vocab_extender import extend
from vocab_extender.planning import compress, learning_sample
from vocab_extender.planning.merges import learn_merges
from vocab_extender.tokenizer.view import TokenizerView

generator = random.Random(0)
WORDS = ["".join(generator.choices("abcdefgh", k=generator.randint(3, 8))) for _ in range(60)]
TEXTS = [" ".join(generator.choices(WORDS, k=8)) for _ in range(200)]


def length(tokenizer, texts):
    return sum(len(ids(tokenizer, text)) for text in texts)


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_shortens_the_text_with_reachable_tokens_made_of_their_old_encoding(variant, tmp_path):
    old, tokenizer = make_tokenizer(variant), make_tokenizer(variant)
    repair = len(extend(TEXTS, old, max_words=0).new_tokens)
    extend(TEXTS, tokenizer, max_words=0)
    extension = extend(TEXTS, tokenizer, compress=40)
    learned = [token for token in extension.new_tokens if token.count]
    assert len(learned) == 40 and len(tokenizer) <= len(make_tokenizer(variant)) + repair + 41
    assert extension.after.num_tokens == length(tokenizer, TEXTS) < 0.8 * length(old, TEXTS)
    assert all(len(ids(tokenizer, text)) <= len(ids(old, text)) for text in CLEAN)

    used = {index for text in TEXTS for index in ids(tokenizer, text)}
    model = tokenizer.backend_tokenizer.model
    for token in learned:
        if variant != "affixes":  # There a token's spelling is not text that the model can be given.
            assert token.id in used or [t.id for t in model.tokenize(token.text)] == [token.id]
        spelt = "".join(old.convert_ids_to_tokens(token.pieces))
        assert spelt.replace("##", "") == token.text.replace("##", "")
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert [round_trip(loaded, text) for text in TEXTS] == TEXTS
    assert not extend(TEXTS, loaded, compress=40).new_tokens


def test_the_repair_is_not_capped_by_it(tokenizer):
    extension = extend([*TEXTS, "ž ñ 喺 🦊"], tokenizer, compress=1)
    assert extension.after.num_rows_with_loss == 0 and len(extension.new_tokens) >= 5


def test_byte_fallback_gets_whole_characters_and_words():
    tokenizer, texts = make_tokenizer("fallback"), ["睇演唱會", "演唱會 🦊", "去演唱會"] * 5
    tokens = {token.text: token for token in extend(texts, tokenizer, compress=7, min_word_count=1).new_tokens}
    assert len(tokens) == 7 and "演唱會" in tokenizer.tokenize("我演唱會")
    assert tokenizer.convert_ids_to_tokens(tokens["演"].pieces) == ["<0xE6>", "<0xBC>", "<0x94>"]
    assert [round_trip(tokenizer, text) for text in texts] == texts


@pytest.mark.downloads
def test_digits_special_tokens_and_the_chat_template_stay_as_they_were():
    tokenizer, chat = load(SMOL), [{"role": "user", "content": "hello"}]
    extension = extend(in_examples("<|im_start|>我哋 20242024<|im_end|>"), tokenizer, compress=3)
    assert len(extension.new_tokens) == 3
    assert ids(tokenizer, " 20242024") == ids(shared(SMOL), " 20242024")
    assert tokenizer.apply_chat_template(chat) == shared(SMOL).apply_chat_template(chat)


def test_a_small_corpus_adds_fewer_and_says_so(tokenizer):
    with pytest.warns(UserWarning, match="yields only"):
        extension = extend(in_examples("abcabc the"), tokenizer, compress=500)
    assert 0 < len(extension.new_tokens) < 10
    assert [item.text for item in extension.skipped] == ["compress=500"]
    assert not extend(in_examples("abcabc the"), tokenizer, compress=500).new_tokens


def test_new_text_gets_a_new_budget(tokenizer):
    extend(TEXTS[:100], tokenizer, compress=5)
    assert len(extend(TEXTS[100:], tokenizer, compress=5).new_tokens) == 5


def test_a_large_corpus_is_sampled(monkeypatch):
    monkeypatch.setattr(learning_sample, "SAMPLE_CHARACTERS", 2000)
    sizes = []
    monkeypatch.setattr(
        compress,
        "count_pre_tokens",
        lambda v, texts: sizes.append(len(texts)) or learning_sample.count_pre_tokens(v, texts),
    )
    assert len(extend(TEXTS, make_tokenizer("bpe"), compress=10).new_tokens) == 10
    assert 20 < sizes[0] < 60  # Of 200 rows of about 50 characters.


@given(words=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=9))
@settings(max_examples=200)
def test_each_merge_is_a_commonest_pair(words):
    texts = ["".join(map(chr, word)) for word in words]
    ids = np.array([index for word in words for index in word])
    joinable = np.array([place < len(word) - 1 for word in words for place in range(len(word))])
    for new, (left, right, count) in enumerate(
        learn_merges(ids, joinable, np.full(len(ids), 2), 3, lambda *_: True), 3
    ):
        pairs = {text[i : i + 2] for text in texts for i in range(len(text) - 1)}
        counts = {pair: 2 * sum(text.count(pair) for text in texts) for pair in pairs}
        assert count == counts[chr(left) + chr(right)] == max(counts.values())
        texts = [text.replace(chr(left) + chr(right), chr(new)) for text in texts]
    assert all(len(text) == 1 for text in texts)


@given(texts=st.lists(st.text("ab the's 12\n\t\x1c\x85é我哋🦊，!", min_size=1, max_size=20), min_size=1, max_size=5))
@pytest.mark.downloads
def test_the_quick_byte_level_route_gives_the_tokenizers_own_words_and_ids(texts):
    view = TokenizerView(shared(SMOL))
    texts = [*texts, "a<|im_end|> b"]
    words = learning_sample.count_pre_tokens(view, texts)
    assert words == Counter(word for words in view.pre_tokens(texts) for word in words)
    quick = learning_sample.encode_byte_level(view.family.vocabulary, smol_editor(), list(words))
    assert [part.tolist() for part in quick] == [
        part.tolist() for part in learning_sample.encode_words(view.family.vocabulary, words)
    ]


@cache
def smol_editor():
    return TokenizerView(shared(SMOL)).family.editor({})
