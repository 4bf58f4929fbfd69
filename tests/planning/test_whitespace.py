"""`keep_whitespace`: line breaks, tabs and runs of spaces."""

from functools import cache

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import BERT, CLEAN, GPT2, T5, XLMR, ids, load, make_model, make_tokenizer, make_trainer, shared, snapshot
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from vocab_extender import VocabExtender, audit, extend, propose

PYTHON = "def f(x):\n    if x:\n        return {'a': x}\n\n    return 1\n"
YAML = "jobs:\n  test:\n    steps:\n      - run: make  # all\r\n"
MAKEFILE = "all: a b\n\tcc -o $@ $<\n"
CODE = ["import os\nx = 1", PYTHON, YAML, MAKEFILE, "name\tage\nbob\t3", "name,age\nbob,3", "| a | b |\n| 1 | 2 |"]
TEMPLATE = "<|user|>\nHello\n<|assistant|>\nHi</s>\n<context>\n{text}\n</context>\n[INST]"
MORE_CODE = ["Ann:\n  city: Rome\n  likes:\n    - tea", "log_level: info\nport: 80", "<a>\n  <b>c</b>\n</a>"]
PROSE = [
    "It rained all day.\n\nWe stayed in.  Nobody minded.",
    "Amanda: I baked cookies. Do you want some?\nJerry: Sure!",
    "    It was the best of times, it was the worst of times.\n    There were a king and a queen on the throne.",
    "Roses are red,\nviolets are blue;\nsugar is sweet",
    "question: who wrote it\ncontext: a short book\nanswer:",
    "\n    Summarize this.\n    Text: the cat sat\n    Summary:\n",
    "Which is a fruit?\noptions:\n  A: a pear\n  B: a chair\nanswer:",
    "Pick the colour(s):\n  - red\n  - green\n\t1. blue",
    "user: hi there\nagent: hello\nuser: where is my order?",
    "from here on\nclass was over",
    "It costs 1,000 dollars (or so).\nThat is a lot.",
]


def squeezing(family):
    """As T5's: all white space is one space."""
    tokenizer = make_tokenizer(family)
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Nmt(), normalizers.Replace(Regex(" {2,}"), " ")])
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return tokenizer


@cache
def keeping(family):
    tokenizer = squeezing(family)
    extend(["if a:\n    b \ue000\ufdd0\ufdd2"], tokenizer, tokens="lazy dog")
    return Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())


@pytest.mark.parametrize("family", ["unigram", "bpe"])
@given(
    parts=st.lists(st.sampled_from([*"ab \n\t\r\ue000\ufdd0\ufdd2", "   ", "the", "lazy dog", "[MASK]"]), max_size=9)
)
@example(parts=[" ", "a"])
@settings(max_examples=300)
def test_any_layout_comes_back_exactly(family, parts):
    tokenizer, text = keeping(family), "".join(parts)
    encoding = tokenizer.encode(text)
    if "[MASK]" in parts[1:] or "[MASK]" not in parts:  # The decoder takes a first token's space for its own.
        assert tokenizer.decode(encoding.ids, skip_special_tokens=False) == text
    assert all(0 <= start <= end <= len(text) for start, end in encoding.offsets)


@pytest.mark.parametrize("family", ["unigram", "bpe"])
def test_prose_keeps_its_ids_and_so_does_each_word_of_code(family):
    old, tokenizer = squeezing(family), keeping(family)
    assert [tokenizer.encode(text).ids for text in CLEAN[1:]] == [ids(old, text) for text in CLEAN[1:]]
    tokens = tokenizer.encode("the\n    the\nthe lazy dog").tokens
    assert tokens == ["▁the", "\n", "▁▁▁▁", "▁the", "\n", "▁the", "▁lazy▁dog"]


@pytest.mark.downloads
@pytest.mark.parametrize("text", [PYTHON, YAML, MAKEFILE])
def test_by_default_t5_gives_code_back_exactly_after_loading(text, tmp_path):
    tokenizer = load(T5)
    extension = extend([text], tokenizer)
    assert "White space is kept" in str(extension) and "No text is lost" in str(extension.after)
    assert [extension.metrics()[f"row_coverage_{when}"] for when in ("before", "after")] == [0, 1]
    for part in tokenizer, transformers.T5Config():
        part.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    for piece in text, text[3:].lstrip(" "), f"  {text}  ":
        assert loaded.decode(loaded(piece).input_ids, skip_special_tokens=True) == piece
    assert loaded("The cat, it sat.", "Yes!") == shared(T5)("The cat, it sat.", "Yes!")


@pytest.mark.parametrize("text", [*CODE, *MORE_CODE, *PROSE, TEMPLATE])
def test_only_code_config_and_tables_need_their_white_space(text):
    codes = {finding.code for finding in audit([text], squeezing("unigram")).findings}
    assert ("needs_whitespace" in codes) == (text in CODE + MORE_CODE)


@pytest.mark.downloads
@pytest.mark.parametrize("text", PROSE)
def test_prose_with_line_breaks_is_left_alone_and_not_called_whole(text):
    plan = propose([text], shared(T5))
    assert not plan.new_tokens and "prose" in plan.decisions[0] and plan.before.metrics()["row_coverage"] == 1
    assert "No text is lost" not in str(plan.before) and "whole" not in str(plan.before)


@pytest.mark.downloads
def test_a_newline_token_alone_is_not_called_whole_and_the_option_mends_it():
    tokenizer = load(T5)
    extension = extend([YAML], tokenizer, tokens=["\n", "\t"], keep_whitespace=False)
    assert extension.after.metrics()["row_coverage"] == 0 and "whole" not in str(audit([YAML], tokenizer))
    extend([YAML], tokenizer, keep_whitespace=True)
    assert tokenizer.decode(ids(tokenizer, YAML)) == YAML


@pytest.mark.downloads
@pytest.mark.parametrize("by_hand", [False, True])
def test_it_is_exact_beside_newlines_that_the_script_adds_itself(by_hand):
    tokenizer = load(T5)
    tokenizer.add_tokens(["\n", "\t", "{", "}"] if by_hand else [])
    extend([PYTHON, MAKEFILE], tokenizer, tokens=[] if by_hand else ["\n", "\t"])
    assert tokenizer.decode(ids(tokenizer, PYTHON + MAKEFILE)) == PYTHON + MAKEFILE


@pytest.mark.downloads
@pytest.mark.parametrize("name", [BERT, XLMR])
def test_an_encoder_gets_it_only_on_request(name, tmp_path):
    tokenizer, text = load(name), "if a\n    b\n\tc  d"
    assert "only reads" in extend([text], tokenizer).decisions[0] and len(tokenizer) == len(shared(name))
    assert "No text is lost" not in str(audit([text], tokenizer))
    extend([text], tokenizer, keep_whitespace=True)
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.decode(ids(loaded, text)) == text and loaded(CLEAN[0]) == shared(name)(CLEAN[0])


def test_a_model_that_cannot_write_counts_as_an_encoder():
    tokenizer = squeezing("unigram")
    assert not extend(["a\n  b\n    c"], tokenizer, make_model(tokenizer).model).new_tokens
    assert extend(["a\n  b\n    c"], tokenizer, make_model(tokenizer)).new_tokens


@pytest.mark.downloads
def test_a_tokenizer_that_keeps_its_white_space_needs_nothing():
    tokenizer = load(GPT2)
    before = snapshot(tokenizer)
    assert not extend(CODE, tokenizer, keep_whitespace=True).new_tokens and snapshot(tokenizer)[0] == before[0]


def test_the_callback_renews_all_ids_and_each_run_of_spaces_starts_apart(tmp_path):
    tokenizer, texts = squeezing("unigram"), ["a\n  b\n    c\n        d", "the dog"]
    train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, VocabExtender())
    assert tokenizer.batch_decode(trainer.train_dataset[:]["input_ids"]) == texts
    rows = trainer.model.lm_head.weight[tokenizer.convert_tokens_to_ids(["▁", "▁▁", "▁▁▁▁", "▁" * 8])]
    assert torch.corrcoef(rows).triu(1).max() < 0.9
    before = snapshot(tokenizer)
    assert not extend(texts, tokenizer, keep_whitespace=True).new_tokens and snapshot(tokenizer) == before


@pytest.mark.parametrize("make", [lambda: squeezing("unigram"), lambda: make_tokenizer("wordpiece")])
def test_excluded_white_space_gets_no_token(make):
    texts = {token.text for token in extend([MAKEFILE], make(), keep_whitespace=True, exclude="\t").new_tokens}
    assert "\n" in texts and "\t" not in texts


def test_phrases_that_were_cut_out_before_words_were_marked_can_still_keep_white_space():
    tokenizer, text = squeezing("unigram"), " the lazy dog\n  the fox "
    extend(None, tokenizer, tokens="lazy dog")
    words = pre_tokenizers.Split(Regex(r"(?:(?<!\w)lazy dog(?!\w)|\S)+"), "removed", invert=True)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace(split=False)])
    extend([text], tokenizer, tokens="the fox", keep_whitespace=True)
    assert {"▁lazy▁dog", "▁the▁fox"} <= set(tokenizer.tokenize(text)) and tokenizer.decode(ids(tokenizer, text)) == text
