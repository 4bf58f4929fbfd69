"""A tokens file gives its words, or the reason why not."""

import json
from pathlib import Path

import pytest
from helpers import load, make_model, make_tokenizer
from transformers import AutoModel, AutoTokenizer

from vocab_extender.cli.readers.dataset import read_words

WORDS = ["quux", "Dvořák", "lazy dog"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("w.json", json.dumps(WORDS)),
        ("w.txt", json.dumps(WORDS, indent=1, ensure_ascii=False)),
        ("w.json", json.dumps(dict.fromkeys(WORDS, 12))),
        ("w.jsonl", "\n".join(map(json.dumps, WORDS))),
        ("w.tsv", "quux\t12\nDvořák\t3\nlazy dog\t1\n"),
        ("w.txt", "12\tquux\n3\tDvořák\n1\tlazy dog\n"),
        ("w.csv", 'word,count\r\nquux,12\r\nDvořák,3\r\n"lazy dog",1\r\n,\r\n'),
        ("w.csv", ";slovo;podíl\n0;quux;0,5\n1;Dvořák;0,3\n2;lazy dog;0,2\n"),
        ("w.csv", "word|count\nquux|12\nDvořák|3\nlazy dog|1\n"),
        ("w.csv", "quux,NA\nDvořák,3\nlazy dog,1\n"),
        ("w.txt", "\nquux\n\nDvořák\n\nlazy dog\n"),
        ("w.csv", "word\nquux\nDvořák\nlazy dog\n"),
        ("w.csv", "quux\nDvořák\nlazy dog\n"),
        ("w.csv", "0,1\nquux,12\nDvořák,3\nlazy dog,1\n"),
    ],
)
def test_a_list_or_a_table_gives_its_words(run, name, content):
    Path(name).write_text(content, encoding="utf-8", newline="")
    assert list(read_words(Path(name))) == WORDS


@pytest.mark.parametrize("header", ["", "token\n"])
@pytest.mark.parametrize(
    "words", [["iPhone 15", "Pixel 8", "Windows 11"], ["iPhone 15", "quux"], ["New York", "Los Angeles"]]
)
def test_a_cell_of_a_csv_is_one_token_whatever_it_ends_with(run, header, words):
    Path("w.csv").write_text(header + "\n".join(words))
    assert list(read_words(Path("w.csv"))) == words


def test_a_json_list_of_symbols_is_known_without_its_suffix(run):
    Path("w.txt").write_text(json.dumps(["🦊", "<b>"]))
    assert list(read_words(Path("w.txt"))) == ["🦊", "<b>"]


def test_words_with_brackets_or_numbers_stay_as_they_are(run):
    words = ["[zorb]", "quux 12", "{quux}"]
    Path("w.txt").write_text("\n".join(words))
    assert list(read_words(Path("w.txt"))) == words


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("w.txt", b"zorbamycin 12\nquux 3\n", "words with their counts"),
        ("w.txt", b"     12 zorbamycin\n      3 quux\n", "words with their counts"),
        ("w.txt", b"word,count\nzorbamycin,12\nquux,3\n", "words with their counts"),
        ("w.txt", b"My words\nquux\nzorb\nlazy dog\n", "could be a title"),
        ("w.txt", b"my list of words\nquux\nlazy dog\n", "could be a title"),
        ("w.txt", b"Slova\n\nquux\nzorb\n", "could be a title"),
        ("w.txt", "新词：\n你好\n我去".encode(), "could be a title"),
        ("w.txt", b"Tokens\nquux\nzorb\n", "could be a title"),
        ("w.csv", b"My words\nword\nquux\nzorb\n", "could be a title"),
        ("w.csv", b"My words,\nquux,1\nzorb,2\n", "could be a title"),
        ("w.txt", b"zorbamycin 0.53\nquux 0.2\n", "words with their counts"),
        ("w.txt", b"zorbamycin 12 n\nquux 3 nz\n", "words with their counts"),
        ("w.txt", b'[\n"quux",\n"zorb",\n]', "not valid JSON"),
        ("w.txt", b"['quux', 'zorb']", "line 1 is not valid JSON"),
        ("w.json", b'[{"word": "quux"}]', "no list of words"),
        ("w.json", rb'["\ud83d"]', "lone surrogate"),
        ("w.json", b"[]", "empty"),
        ("w.tsv", b"quux\tnoun\nzorb\tverb\n", "2 columns"),
        ("w.csv", b"My words\nquux;1\nzorb;2\n", "different numbers of cells"),
        ("w.txt", "café".encode("cp1252"), "it is not UTF-8 text. Save it as that"),
    ],
)
def test_any_other_file_gets_its_cause(run, name, content, says):
    Path(name).write_bytes(content)
    code, _, errors = run(f"extend --tokens-file {name} --encoding cp1252 --tokenizer tok --dry-run")
    assert code == 2 and says in errors


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_encoding_of_the_data_is_not_applied_to_the_words(run, encoding):
    Path("a.txt").write_text("café", encoding="cp1252")
    Path("w.txt").write_text("Dvořák", encoding=encoding)
    assert run("extend a.txt --encoding cp1252 --tokens-file w.txt --tokenizer tok --output out")[0] == 0
    tokens = AutoTokenizer.from_pretrained("out").tokenize("Dvořák é")
    assert tokens == ["▁Dvořák", "▁", "é"]


def test_a_json_object_describes_its_tokens(run):
    tokenizer = make_tokenizer("wordpiece")
    tokenizer.add_tokens(["[unused0]", "[unused1]"], special_tokens=True)
    model = make_model(tokenizer)
    for part in tokenizer, model:
        part.save_pretrained("base")
    Path("w.json").write_text('{"<a>": "dog", "<b>": null}')
    assert run("extend --model base --tokens-file w.json --reuse-reserved --output new")[0] == 0
    old, new = model.get_input_embeddings().weight, AutoModel.from_pretrained("new").get_input_embeddings().weight
    assert old.shape == new.shape and new[load("new").convert_tokens_to_ids("<a>")].equal(old[tokenizer.vocab["dog"]])
    assert run("check new")[0] == 0


@pytest.mark.parametrize("name", ["tokenizer.json", "vocab.json", "am.model"])
def test_another_tokenizers_file_is_answered_with_compress(run, name):
    other = make_tokenizer("bpe")
    other.save_pretrained("base")
    Path(name).write_text(json.dumps(other.vocab) if name == "vocab.json" else other.backend_tokenizer.to_str())
    code, _, errors = run(f"extend --tokenizer base --tokens-file {name} --output new")
    assert code == 2 and "--compress 2000" in errors and not Path("new").exists()
