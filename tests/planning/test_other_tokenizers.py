"""Tokenizers without a `tokenizers` backend, and those whose class would not load them as they were saved."""

import copy
import json
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import BERT, CLEAN, SMOL, ids, load, make_args, make_tokenizer, make_trainer, python
from tokenizers import normalizers
from transformers import AutoTokenizer

from vocab_extender import VocabExtender, VocabExtenderError, audit, extend

ESM = "facebook/esm2_t6_8M_UR50D"
new_only = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 has no such class")


def marian(folder):
    sentencepiece, vocab = pytest.importorskip("sentencepiece"), {"</s>": 0, "<unk>": 1}
    for side, texts in ("source", CLEAN[:3]), ("target", ["это наша собака", "наша кошка тут"]):
        with (folder / f"{side}.spm").open("wb") as file:
            settings = {"vocab_size": 50, "hard_vocab_limit": False, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts * 9), model_writer=file, **settings)
        model = sentencepiece.SentencePieceProcessor(str(folder / f"{side}.spm"))
        for piece in map(model.id_to_piece, range(3, len(model))):
            vocab.setdefault(piece, len(vocab))
    (folder / "vocab.json").write_text(json.dumps(vocab | {"<pad>": len(vocab)}))
    tokenizer = transformers.MarianTokenizer(
        *(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    )
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    special = {"pad_token_id": len(vocab), "decoder_start_token_id": len(vocab)}
    config = transformers.MarianConfig(vocab_size=len(tokenizer), d_model=8, **sizes, **special)
    return tokenizer, transformers.MarianMTModel(config)


PAIRS = [{"en": "the žř dog", "ru": "наша щюка"}, {"en": "the dog", "ru": "это собака"}]


def test_marian_is_audited_and_extended_on_each_side(tmp_path):
    (tokenizer, model), data = marian(tmp_path), Dataset.from_dict({"translation": PAIRS})
    report, clean = audit(data, tokenizer), tokenizer(PAIRS[1]["en"], text_target=PAIRS[1]["ru"])
    assert (set(report.lost_characters), report.num_rows_with_loss, report.num_unk_tokens) == (set("žřщю"), 1, 2)
    assert len(extend(data, tokenizer, model).new_tokens) == 4 and not extend(data, tokenizer, model).new_tokens
    for part in tokenizer, model:
        part.save_pretrained(tmp_path / "out")
    loaded = transformers.MarianMTModel.from_pretrained(tmp_path / "out")
    for result in tokenizer, copy.deepcopy(tokenizer), AutoTokenizer.from_pretrained(tmp_path / "out"):
        batch = result(PAIRS[0]["en"], text_target=PAIRS[0]["ru"], return_tensors="pt")
        decoded = result.batch_decode([batch.input_ids[0], batch.labels[0]], skip_special_tokens=True)
        assert decoded == list(PAIRS[0].values()) and loaded(**batch).logits.shape[-1] == len(result)
        assert result(PAIRS[1]["en"], text_target=PAIRS[1]["ru"]) == clean


@pytest.mark.heavy
def test_the_callback_renews_marians_ids_and_labels(tmp_path):
    tokenizer, model = marian(tmp_path)
    train = Dataset.from_list(PAIRS).map(lambda example: tokenizer(example["en"], text_target=example["ru"]))
    collator, more = transformers.DataCollatorForSeq2Seq(tokenizer), {"callbacks": [VocabExtender()]}
    trainer = transformers.Trainer(model, make_args(tmp_path), collator, train, processing_class=tokenizer, **more)
    assert tokenizer.decode(trainer.train_dataset[0]["labels"], skip_special_tokens=True) == PAIRS[0]["ru"]
    assert trainer.train().global_step == 3


@pytest.mark.downloads
def test_a_ctc_vocabulary_and_its_head_grow(tmp_path):
    name = "facebook/wav2vec2-base-960h"
    processor, config = transformers.AutoProcessor.from_pretrained(name), transformers.AutoConfig.from_pretrained(name)
    config.update({"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 8})
    model = transformers.Wav2Vec2ForCTC(config)
    old = model.lm_head.weight.clone()
    (example,) = audit(["SEÑOR", "SIR"], processor).examples
    assert example.spans == ((2, 3),) and [t.text for t in extend(["SEÑOR"], processor, model).new_tokens] == ["Ñ"]
    for part in processor, model:
        part.save_pretrained(tmp_path)
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path), transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path)
    labels = tokenizer("SEÑOR", return_tensors="pt").input_ids
    assert tokenizer.decode(labels[0]) == "SEÑOR" and torch.equal(model.lm_head.weight[:-1], old)
    assert model(torch.ones(1, 8000), labels=labels).loss.isfinite()


def test_any_tokenizer_can_be_audited(tmp_path):
    report = audit(["a ž\0🦊"], transformers.ByT5Tokenizer())
    assert (report.num_rows_with_loss, report.num_tokens) == (0, 9)
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n[PAD]\n[MASK]\na\nb\n##b\n")
    tokenizer, texts = transformers.BertJapaneseTokenizer(str(tmp_path / "vocab.txt")), ["ab ž ø", "a [UNK]", "ab"]
    report = audit(texts, tokenizer)
    assert (report.num_rows_with_loss, report.num_unk_tokens, report.lost_characters) == (1, 2, {"ž": 1, "ø": 1})
    assert report.num_tokens == sum(len(ids(tokenizer, text)) for text in texts)


def japanese(folder):
    pytest.importorskip("unidic_lite")
    letters = "が赤くなった。東京都庁に行き"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters), "なっ"]
    (folder / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    settings = {"word_tokenizer_type": "mecab", "mecab_kwargs": {"mecab_dic": "unidic_lite"}}
    tokenizer = transformers.BertJapaneseTokenizer(str(folder / "vocab.txt"), **settings)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return tokenizer, transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **sizes))


@pytest.mark.filterwarnings("ignore:compress=")
def test_japanese_bert_gets_characters_words_and_shorter_text_behind_mecab(tmp_path):
    (tokenizer, model), text = japanese(tmp_path), "頰が赤くなった。"
    tokenizer.add_tokens(["<by_hand>"])
    tokenizer.padding_side, clean = "left", tokenizer("東京に行き<by_hand>")
    extend([text], tokenizer, model)
    assert tokenizer("東京に行き<by_hand>") == clean and tokenizer.padding_side == "left"
    extend([text + "。" * number for number in range(12)], tokenizer, model, tokens=["東京", "<tag>"], compress=5)
    for part in tokenizer, model:
        part.save_pretrained(tmp_path / "out")
    for result in tokenizer, pickle.loads(pickle.dumps(tokenizer)), AutoTokenizer.from_pretrained(tmp_path / "out"):
        assert type(result) is transformers.BertJapaneseTokenizer and len(result) == model.config.vocab_size
        assert result.tokenize(f"{text}<tag>東京") == ["頰", "が", "赤く", "なっ", "た", "。", "<tag>", "東京"]
        assert result.unk_token_id not in ids(result, text) and set(result.get_added_vocab()).isdisjoint(["頰", "東京"])


def test_ids_from_before_a_word_was_named_in_python_are_renewed_or_refused(tmp_path):
    (tokenizer, model), texts = japanese(tmp_path), ["東京に行き", "赤くなった。"] * 4
    stale = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    renewed = make_trainer(tmp_path, tokenizer, model, stale, VocabExtender(tokens="東京")).train_dataset
    assert renewed["input_ids"][:] == tokenizer(texts).input_ids != stale["input_ids"][:]
    assert make_trainer(tmp_path, tokenizer, model, renewed, VocabExtender()).train_dataset is renewed
    with pytest.raises(VocabExtenderError, match="tokenized before the extension"):
        make_trainer(tmp_path, tokenizer, model, stale, VocabExtender())


@pytest.mark.downloads
def test_esm_gets_a_letter_from_the_command(tmp_path):
    (tmp_path / "proteins.txt").write_text("MKTJAYIAK\n")
    command = [Path(sys.executable).with_name("vocab-extender"), "extend", "proteins.txt", "--model", ESM]
    said = python(*command, "--output", "out", cwd=tmp_path)
    tokenizer, model = load(tmp_path / "out"), transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert tokenizer.convert_ids_to_tokens(ids(tokenizer, "MKTJJ")) == list("MKTJJ") and "never learned" not in said
    assert model(**tokenizer("MKTJ", return_tensors="pt")).logits.shape[-1] == len(tokenizer) == 34


@pytest.mark.downloads
def test_a_motif_on_esm_is_matched_anywhere_and_loses_nothing():
    tokenizer = load(ESM)
    extend(["MKAGGSAL"], tokenizer, tokens=["GGS"])
    assert tokenizer.convert_ids_to_tokens(ids(tokenizer, "MKAGGSAL")) == ["M", "K", "A", "GGS", "A", "L"]


def test_a_named_word_on_marian_is_a_piece_and_keeps_its_spaces(tmp_path):
    tokenizer, model = marian(tmp_path)
    (token,) = extend(None, tokenizer, model, tokens=["zebra"]).new_tokens
    assert not extend(None, tokenizer, model, tokens=["zebra"]).new_tokens
    for text in "the zebra sat", "zebras", "azebra":
        assert tokenizer.decode(ids(tokenizer, text)) == text and (token.id in ids(tokenizer, text)) == (text[0] != "a")


def test_vits_takes_no_marker_whose_capitals_would_change_other_text(tmp_path):
    tokenizer, model = vits(tmp_path)
    extension = extend(None, tokenizer, model, tokens="<LAUGHTER>")
    assert not extension.new_tokens and "lower case" in extension.skipped[0].reason


def vits(folder):
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate("_ aeghlortu")}))
    tokenizer = transformers.VitsTokenizer(str(folder / "vocab.json"), pad_token="_", phonemize=False)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "ffn_dim": 8, "flow_size": 8, "upsample_initial_channel": 16}
    return tokenizer, transformers.VitsModel(transformers.VitsConfig(vocab_size=11, **sizes))


@pytest.mark.heavy
def test_vits_keeps_the_letters_that_it_dropped_and_takes_a_marker(tmp_path):
    (tokenizer, model), text = vits(tmp_path), "Hello <laughter> Ø"
    report, clean = audit([text], tokenizer), tokenizer("hello")
    assert (set(report.lost_characters), report.causes) == (set("<>ø"), {"dropped": 3})
    assert report.num_tokens == len(ids(tokenizer, text))
    extend([text], tokenizer, model, tokens="<laughter>")
    tokenizer.save_pretrained(tmp_path / "out")
    for result in tokenizer, AutoTokenizer.from_pretrained(tmp_path / "out"):
        assert [token for token in result.tokenize(text) if token != "_"] == [*"hello ", "<laughter>", *" ø"]
        assert result("hello") == clean and len(result) == model.config.vocab_size


@pytest.mark.parametrize("build", [japanese, vits])
def test_a_model_gets_rows_for_tokens_that_were_added_by_hand(build, tmp_path):
    tokenizer, model = build(tmp_path)
    tokenizer.add_tokens(["<one>", "<two>"])
    extend(None, tokenizer, model)
    assert model.config.vocab_size == len(tokenizer)


@pytest.mark.slow
@new_only
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    ["BioGpt", "Bertweet", "Bartpho", "BertGeneration", "ByT5", "M2M100", "Tapas", "Wav2Vec2CTC", "XLMRoberta", "FSMT"],
)
def test_a_class_of_each_kind_passes_the_sweep(name, tmp_path):
    sweep = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/tokenizer_classes.py"))
    result = sweep["outcome"](f"{name}Tokenizer", sweep["tokenizer_classes"]()[f"{name}Tokenizer"], tmp_path)
    assert result == "extends"


@new_only
def test_a_class_that_ignores_its_saved_vocabulary_keeps_the_new_tokens(tmp_path):
    tokenizer = transformers.EsmcTokenizer()
    assert extend(["MKJ*"], tokenizer).new_tokens
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)("MKJ*") == tokenizer("MKJ*")
    assert tokenizer.unk_token_id not in ids(tokenizer, "MKJ*")


@pytest.mark.downloads
@new_only
def test_a_normalizer_of_the_users_own_survives_loading(tmp_path):
    tokenizer = load(BERT)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    extend(["Éa"], tokenizer)
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)("Éa") == tokenizer("Éa")


def test_speecht5_gets_its_characters_back(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    with (tmp_path / "spm_char.model").open("wb") as file:
        settings = {"model_type": "char", "pad_id": 3, "minloglevel": 2, "vocab_size": 40, "hard_vocab_limit": False}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CLEAN[:3]), model_writer=file, **settings)
    tokenizer = transformers.SpeechT5Tokenizer(str(tmp_path / "spm_char.model"))
    tokenizer.add_tokens(["<mask>", "<ctc_blank>"])  # As the published one has them, above its pieces.
    sizes = {f"{s}coder_{name}": 1 for s in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.SpeechT5Config(vocab_size=len(tokenizer), hidden_size=8, **sizes)
    model, old = transformers.SpeechT5ForTextToSpeech(config), tokenizer("good day<mask>")
    assert {token.text for token in extend(["günaydın"], tokenizer, model).new_tokens} == {"ü", "ı"}
    for part in tokenizer, model:
        part.save_pretrained(tmp_path)
    loaded = transformers.SpeechT5ForTextToSpeech.from_pretrained(tmp_path)
    for result in tokenizer, copy.deepcopy(tokenizer), AutoTokenizer.from_pretrained(tmp_path):
        encoded = result("günaydın", return_tensors="pt").input_ids
        assert result.decode(encoded[0], skip_special_tokens=True) == "günaydın" and result("good day<mask>") == old
        assert loaded.speecht5.encoder(encoded)[0].isfinite().all() and len(result) == loaded.config.vocab_size


@pytest.mark.downloads
@new_only
@pytest.mark.parametrize(("name", "kind"), [(SMOL, "LlamaTokenizer"), ("fallback", "GPT2Tokenizer")])
def test_a_tokenizer_that_was_loaded_through_the_wrong_class_is_named_and_not_papered_over(name, kind, tmp_path):
    (load(name) if name == SMOL else make_tokenizer(name)).save_pretrained(tmp_path)
    tokenizer = getattr(transformers, kind).from_pretrained(tmp_path)
    assert audit(["we need spaces"], tokenizer).findings[0].code == "wrong_class"
    with pytest.raises(VocabExtenderError, match=r"wrong class.*PreTrainedTokenizerFast\.from_pretrained"):
        extend(["we need spaces"], tokenizer)
    assert not extend(["we need spaces"], transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)).new_tokens
