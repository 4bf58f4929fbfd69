"""Every tokenizer file that is saved agrees with the others."""

import json
from pathlib import Path

import pytest
from helpers import CLEAN, GPT2, LOSSY, T5, XLMR, ids, load, make_tokenizer
from transformers import AutoTokenizer

from vocab_extender import VocabExtenderWarning, extend

TEXTS = [*LOSSY, *CLEAN, "佢哋今日去邊度食嘢 a{b}"]


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore:compress=")
@pytest.mark.parametrize(("name", "file", "shift"), [(T5, "spiece.model", 0), (XLMR, "sentencepiece.bpe.model", 1)])
def test_sentencepiece_gives_our_ids_after_each_round(name, file, shift, tmp_path):
    sentencepiece, tokenizer = pytest.importorskip("sentencepiece"), load(name)
    for texts in TEXTS[:4], TEXTS:
        extend(texts * 3, tokenizer, compress=20, min_word_count=2)
        tokenizer.save_pretrained(tmp_path)
        model = sentencepiece.SentencePieceProcessor(str(tmp_path / file))
        assert [[index + shift for index in model.encode(text)] for text in texts] == [ids(tokenizer, t) for t in texts]
        tokenizer = AutoTokenizer.from_pretrained(tmp_path)


@pytest.mark.downloads
def test_sentencepiece_breaks_no_tie_in_another_way(tmp_path):
    texts, tokenizer = pytest.importorskip("pycantonese.data.ctcpc").SENTS[::100], load(T5)
    extend(texts, tokenizer, compress=1000)
    tokenizer.save_pretrained(tmp_path)
    model = pytest.importorskip("sentencepiece").SentencePieceProcessor(str(tmp_path / "spiece.model"))
    assert model.encode(list(texts)) == [ids(tokenizer, text) for text in texts]


@pytest.mark.downloads
def test_word_lists_in_a_folder_that_is_saved_over_are_renewed(tmp_path):
    tokenizer = load(GPT2)
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    extend(None, tokenizer, tokens="zorb")
    tokenizer.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "vocab.json").read_bytes()) == tokenizer.get_vocab()


def test_a_file_that_cannot_be_renewed_is_put_aside(tmp_path):
    tokenizer = make_tokenizer("bpe")
    extend(LOSSY, tokenizer)
    (tmp_path / "tekken.json").write_text("old")
    with pytest.warns(VocabExtenderWarning, match="tekken.json"):
        tokenizer.save_pretrained(tmp_path)
    assert [path.read_text() for path in Path(tmp_path).glob("tekken*")] == ["old"]
    assert not (tmp_path / "tekken.json").exists()
