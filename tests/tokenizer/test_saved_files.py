"""Every tokenizer file that is saved agrees with the others."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
from helpers import BERT, CLEAN, GPT2, LOSSY, T5, XLMR, ids, in_examples, load, make_model, make_tokenizer
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer
from transformers import AutoTokenizer

from vocab_extender import VocabExtenderWarning, audit, extend, trim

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


def from_word_lists(folder):
    """A tokenizer that has read no other file."""
    if (folder / "vocab.txt").exists():
        strip_accents = json.loads((folder / "tokenizer_config.json").read_bytes()).get("strip_accents")
        return BertWordPieceTokenizer(str(folder / "vocab.txt"), strip_accents=strip_accents)
    return ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore:compress=")
@pytest.mark.filterwarnings("ignore:There is too little text")
@pytest.mark.parametrize("name", [BERT, GPT2])
def test_a_new_folder_has_the_sources_word_lists_after_each_change(name, tmp_path):
    tokenizer = load(name)
    model = make_model(tokenizer, tied=True)
    changes = [
        lambda: extend(TEXTS * 3, tokenizer, model, compress=20, special_tokens="<tag>", init="mean"),
        lambda: extend(None, tokenizer, model, tokens="zorb"),
        lambda: trim([*TEXTS, "zorb"], tokenizer, model),
    ]
    for number, change in enumerate(changes):
        change()
        folder = tmp_path / str(number)
        assert all(Path(file).exists() for file in tokenizer.save_pretrained(folder))
        plain = from_word_lists(folder)
        for text in *TEXTS, "a zorb":
            assert plain.encode(text, add_special_tokens=False).ids == ids(tokenizer, text)
        tokenizer = AutoTokenizer.from_pretrained(folder)


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore:compress=")
@pytest.mark.parametrize(
    ("name", "options"),
    [(BERT, {"byte_fallback": True}), (BERT, {"tokens": ["\n"]}), (GPT2, {"keep_marks": True, "compress": 5})],
)
def test_word_lists_that_would_give_other_ids_are_put_aside(name, options, tmp_path):
    tokenizer = load(name)
    old = {Path(file).name for file in tokenizer.backend_tokenizer.model.save(str(tmp_path))}
    extend(in_examples("किताब"), tokenizer, **options)
    assert all(Path(file).exists() for file in tokenizer.save_pretrained(tmp_path))
    assert all((tmp_path / f"{file}.before-extension").exists() and not (tmp_path / file).exists() for file in old)
    assert not {"vocab_file", "merges_file"} & json.loads((tmp_path / "tokenizer_config.json").read_bytes()).keys()
    assert ids(AutoTokenizer.from_pretrained(tmp_path), "किताब\na") == ids(tokenizer, "किताब\na")


def test_a_source_without_word_lists_gets_none(tokenizer, tmp_path):
    extend(LOSSY, tokenizer)
    tokenizer.save_pretrained(tmp_path)
    assert not [*tmp_path.glob("vocab.*"), *tmp_path.glob("merges.*")]


@pytest.mark.downloads
@pytest.mark.parametrize(("name", "file"), [(BERT, "vocab.txt"), (GPT2, "merges.txt"), (T5, "spiece.model")])
def test_a_file_that_a_stock_save_left_behind_is_named_and_the_advice_renews_it(name, file, tmp_path):
    tokenizer = load(name)
    original = Path(tokenizer.init_kwargs["vocab_file"]).with_name(file)
    extend(None, tokenizer, tokens="zorb")
    tokenizer.save_pretrained(tmp_path)
    renewed = (tmp_path / file).read_bytes()
    shutil.copyfile(original, tmp_path / file)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    for call in lambda: audit(CLEAN, loaded), lambda: extend(None, loaded):
        with pytest.warns(VocabExtenderWarning, match=f"holds {file} of an older vocabulary"):
            call()
    loaded.save_pretrained(tmp_path)
    assert (tmp_path / file).read_bytes() == renewed
    with warnings.catch_warnings(action="error", category=VocabExtenderWarning):
        audit(CLEAN, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore:There is too little text")
@pytest.mark.parametrize("name", [BERT, T5])
def test_no_file_that_we_saved_is_called_stale(name, tmp_path):
    tokenizer = load(name)
    model = make_model(tokenizer, tied=True)
    extend(LOSSY, tokenizer, model)
    trim(TEXTS[:-1], tokenizer, model)
    extend(TEXTS, tokenizer, model, special_tokens="<tag>")
    assert {"vocab.txt", "spiece.model"} & {Path(file).name for file in tokenizer.save_pretrained(tmp_path)}
    with warnings.catch_warnings(action="error", category=VocabExtenderWarning):
        audit(CLEAN, AutoTokenizer.from_pretrained(tmp_path))
