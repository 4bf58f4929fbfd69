"""Kept white space, phrases and bytes give the same ids wherever the folder is loaded."""

import json
import os
import pickle
import sys
from pathlib import Path

import pytest
import sentencepiece
import transformers
from helpers import T5, ids, load, make_tokenizer, python, shared
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from vocab_extender import extend

TOKENIZERS_1 = Path(sys.prefix, "tokenizers-1")
CODE = "def f(x):\n    if x:\n\t\treturn {'a': x}\n\n    return '␤␠'\n"
LAYOUTS = [
    CODE,
    "  a\r\nb \r\n\r\n    c\rd\fe \n f \t g  ",
    "\n\na ␤\n␠␠ b",
    *(f"a\n{' ' * length}b" for length in range(63)),
]
TEXTS = [*LAYOUTS, " a ", "a" + " " * 33 + "b", "a \u0301b", "␉ \ufdd0\ufdd2"]
TIES = ["-" * length for length in range(1, 40)]


def ids_in_tokenizers_1(folder, texts):
    if not TOKENIZERS_1.exists():
        pytest.skip("`make test` installs tokenizers 1.0")
    script = (
        "import json, sys, tokenizers; loaded = tokenizers.Tokenizer.from_file(sys.argv[1]).compile()\n"
        "print([list(loaded.encode(text, add_special_tokens=False).ids) for text in json.load(sys.stdin)])"
    )
    environment = os.environ | {"PYTHONPATH": str(TOKENIZERS_1)}
    return json.loads(python("-c", script, folder / "tokenizer.json", input=json.dumps(texts), env=environment))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    tokenizer, folder = load(T5), tmp_path_factory.mktemp("t5")
    assert "cannot serve" not in str(extend([CODE], tokenizer))
    for part in tokenizer, transformers.T5Config():
        part.save_pretrained(folder)
    return tokenizer, folder


@pytest.mark.downloads
@pytest.mark.parametrize("kind", ["AutoTokenizer", "T5TokenizerFast"])
def test_t5_on_code_loads_with_the_ids_that_it_had_in_memory(t5, kind):
    tokenizer, folder = t5
    texts = [*TEXTS, *TIES, "The <extra_id_0> a\n<extra_id_1>"]
    assert getattr(transformers, kind).from_pretrained(folder)(texts).input_ids == tokenizer(texts).input_ids


@pytest.mark.downloads
def test_no_score_moves_when_the_file_is_read(t5):
    tokenizer, folder = t5
    both = tokenizer.backend_tokenizer, Tokenizer.from_file(str(folder / "tokenizer.json"))
    held, loaded = (json.loads(backend.to_str())["model"]["vocab"] for backend in both)
    assert [pair for pair in zip(held, loaded, strict=True) if pair[0] != pair[1]] == []


@pytest.mark.downloads
def test_tokenizers_1_reads_t5_on_code(t5):
    tokenizer, folder = t5
    assert ids_in_tokenizers_1(folder, TEXTS + TIES) == [ids(tokenizer, text) for text in TEXTS + TIES]


@pytest.mark.downloads
def test_sentencepiece_reads_t5_on_code_also_after_a_second_extension(t5, tmp_path):
    again = AutoTokenizer.from_pretrained(t5[1])
    extend(["a 🦊"], again)
    again.save_pretrained(tmp_path)
    for tokenizer, folder in t5, (again, tmp_path):
        processor, texts = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model")), [*TEXTS, "a\n  🦊"]
        assert processor.encode(texts) == [ids(tokenizer, text) for text in texts]


@pytest.mark.downloads
def test_layout_comes_back_and_prose_keeps_its_ids(t5):
    loaded = AutoTokenizer.from_pretrained(t5[1])
    assert [loaded.decode(ids(loaded, text)) for text in LAYOUTS] == LAYOUTS
    prose = [" The <extra_id_0> sat. ", "a \u0301b", "No\xa0break\vhere", *TIES]
    assert loaded(prose).input_ids == shared(T5)(prose).input_ids


@pytest.mark.downloads
@given(parts=st.lists(st.sampled_from([*"a \n\t\f␤", "\r\n", "   ", "the"]), max_size=9))
@settings(max_examples=300)
def test_any_layout_between_two_words_comes_back(t5, parts):
    text = "".join(["a", *parts, "a"])
    assert t5[0].decode(ids(t5[0], text)) == text


@pytest.mark.downloads
def test_the_methods_of_t5s_class_stay(t5):
    for tokenizer in t5[0], pickle.loads(pickle.dumps(t5[0])):
        assert callable(tokenizer.get_sentinel_tokens)
        if transformers.__version__ < "5":  # In 5.27 the stock method raises.
            assert sorted(tokenizer.get_sentinel_token_ids()) == list(range(32000, 32100))


@pytest.mark.downloads
@pytest.mark.parametrize("keep_whitespace", [False, True])
def test_tokenizers_1_reads_a_phrase_on_t5_and_the_summary_names_who_does_not(keep_whitespace, tmp_path):
    tokenizer = load(T5)
    extension = extend([CODE], tokenizer, tokens=["heart attack"], keep_whitespace=keep_whitespace)
    assert "With its phrases, these cannot serve the tokenizer: T5Tokenizer" in extension.decisions[-1]
    texts = [*TEXTS, "a heart attack (heart attack)\nheart attacks <extra_id_0>b"]
    assert tokenizer.tokenize(texts[-1])[2] == "▁heart▁attack"
    tokenizer.save_pretrained(tmp_path)
    assert not (tmp_path / "spiece.model").exists()
    assert ids_in_tokenizers_1(tmp_path, texts) == [ids(tokenizer, text) for text in texts]


@pytest.mark.parametrize("family", ["unigram", "bpe", "wordpiece"])
@pytest.mark.parametrize("option", ["keep_whitespace", "byte_fallback"])
def test_tokenizers_1_gives_the_same_ids(family, option, tmp_path):
    tokenizer, texts = make_tokenizer(family), [*LAYOUTS, " a ", "a [MASK] b[MASK]c", "a\vb 🦊"]
    if family != "wordpiece":
        tokenizer.backend_tokenizer.normalizer = normalizers.Nmt()
    assert "tokenizers 1.0" not in str(extend([CODE], tokenizer, **{option: True}))
    tokenizer.save_pretrained(tmp_path)
    assert ids_in_tokenizers_1(tmp_path, texts) == [ids(tokenizer, text) for text in texts]


@pytest.mark.heavy
def test_wordpiece_in_bytes_cuts_text_where_bert_does_also_in_tokenizers_1(tmp_path):
    tokenizer, stock = make_tokenizer("wordpiece"), make_tokenizer("wordpiece").backend_tokenizer
    assert "transformers.js" in extend(["a 🦊"], tokenizer, byte_fallback=True).decisions[-1]
    tokenizer.save_pretrained(tmp_path)
    characters = [chr(point) for point in (*range(0x3100), *range(0xFE00, 0x12500))]
    texts = ["a".join(characters[start : start + 40]) for start in range(0, len(characters), 40)]
    for text in texts:
        words = stock.pre_tokenizer.pre_tokenize_str(stock.normalizer.normalize_str(text))
        assert len(set(tokenizer(text, add_special_tokens=False).word_ids())) == sum(
            -(-len(w) // 100) for w, _ in words
        )
    assert len(set(tokenizer("ж" * 201, add_special_tokens=False).word_ids())) == 3
    assert ids_in_tokenizers_1(tmp_path, texts) == [ids(tokenizer, text) for text in texts]


def test_tokens_that_the_user_adds_to_wordpiece_in_bytes_match_and_decode():
    tokenizer = make_tokenizer("wordpiece")
    extend(["a 🦊"], tokenizer, byte_fallback=True)
    tokenizer.add_tokens(["北京", "привет мир", transformers.AddedToken("covid", single_word=True)])
    assert ids(tokenizer, "a covid, covids")[1] == len(tokenizer) - 1 not in ids(tokenizer, "covids")
    assert tokenizer.decode(ids(tokenizer, "a привет мир 北京")).replace(" ", "") == "aприветмир北京"
    assert "tokenizers 1.0" in " ".join(extend(None, tokenizer, tokens="zorb").decisions)


def test_a_name_that_must_be_a_whole_word_keeps_wordpiece_in_bytes_from_tokenizers_1():
    tokenizer = make_tokenizer("wordpiece")
    extend(["a 🦊"], tokenizer, byte_fallback=True)
    assert "tokenizers 1.0" in " ".join(extend(None, tokenizer, tokens=["lazy dog"]).decisions)
    assert tokenizer.tokenize("«lazy dog»").count("lazy dog") == 1


@pytest.mark.parametrize(
    ("options", "runtime"), [({"tokens": "lazy dog"}, "transformers.js"), ({"keep_marks": True}, "llama.cpp")]
)
def test_the_summary_names_who_cannot_serve_a_byte_level_change(options, runtime):
    decisions = extend(["किताब पढ़ो"], make_tokenizer("bytes"), **options).decisions
    assert any("cannot serve" in sentence and runtime in sentence for sentence in decisions)
