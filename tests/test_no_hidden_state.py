"""Results depend on the user's objects and files alone, and other libraries' classes stay as they are."""

import copy
import importlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict, load_from_disk
from helpers import BERT, LOSSY, T5, WITHOUT_US, ids, load, make_model, make_tokenizer, make_trainer, python
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from vocab_extender import VocabExtender, VocabExtenderError, extend, extend_and_tokenize, propose

WORDS = "ma má mà mã Việt"


@pytest.mark.downloads
def test_a_tokenizer_that_keeps_marks_is_saved_rightly_by_a_process_without_us(tmp_path):
    tokenizer = load(BERT)
    extend([WORDS], tokenizer, keep_marks=True)
    transformers.BertConfig().save_pretrained(tmp_path)
    (tmp_path / "pickle").write_bytes(pickle.dumps(tokenizer))
    python("-c", WITHOUT_US + "import pickle; pickle.load(open('pickle', 'rb')).save_pretrained('.')", cwd=tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded(WORDS, WORDS) == tokenizer(WORDS, WORDS) and len(set(ids(loaded, WORDS))) > len(
        set(ids(load(BERT), WORDS))
    )


@pytest.mark.downloads
def test_berts_own_class_keeps_the_marks_of_a_folder_that_was_saved_in_place(tmp_path):
    for part in load(BERT), transformers.BertConfig():
        part.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    extend([WORDS], tokenizer, keep_marks=True)
    tokenizer.save_pretrained(tmp_path)
    named, auto = transformers.BertTokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert named(WORDS) == auto(WORDS) == tokenizer(WORDS) and named.unk_token_id not in ids(named, WORDS)


@pytest.mark.downloads
def test_roberta_takes_a_prefix_space_after_keeping_accents(tmp_path):
    tokenizer = load("FacebookAI/roberta-base")
    extend([WORDS], tokenizer, keep_marks=True, tokens="zorb")
    for part in tokenizer, transformers.RobertaConfig():
        part.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path, add_prefix_space=True).tokenize("zorb") == ["Ġzorb"]


@pytest.mark.downloads
@pytest.mark.parametrize("tokens", [[], ["\n"]])
def test_no_folder_that_we_write_holds_a_sentencepiece_file_that_disagrees(tokens, tmp_path):
    sentencepiece, text = pytest.importorskip("sentencepiece"), "a{b}\nc"
    original = tmp_path / "original"
    load(T5).save_pretrained(original)
    shutil.copyfile(transformers.utils.cached_file(T5, "spiece.model"), original / "spiece.model")
    tokenizer = AutoTokenizer.from_pretrained(original)
    extend([text], tokenizer, tokens=tokens, keep_whitespace=False)
    tokenizer.save_pretrained(tmp_path / "first")
    reloaded = AutoTokenizer.from_pretrained(tmp_path / "first")
    extend(None, reloaded)
    reloaded.save_pretrained(original)
    files = list(tmp_path.glob("*/spiece.model"))
    assert len(files) == (0 if tokens else 2)
    assert all(sentencepiece.SentencePieceProcessor(str(file)).encode(text) == ids(tokenizer, text) for file in files)


@pytest.mark.parametrize("texts", [LOSSY, ["a 🦊"]], ids=["other loss too", "nothing else to add"])
@pytest.mark.parametrize("reload", [False, True])
def test_an_exclusion_holds_for_the_callback_and_its_text_is_not_stored(texts, reload, tmp_path):
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer)
    extend(texts, tokenizer, model, exclude="🦊")
    tokenizer.save_pretrained(tmp_path / "saved")
    assert not any("🦊" in json.dumps(json.loads(p.read_bytes()), ensure_ascii=False) for p in tmp_path.glob("saved/*"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved") if reload else tokenizer
    train = Dataset.from_dict({"text": [*texts, "ø"]}).map(lambda example: tokenizer(example["text"]))
    make_trainer(tmp_path, tokenizer, model, train, VocabExtender())
    assert "ø" in tokenizer.get_vocab() and "🦊" not in tokenizer.get_vocab()
    assert extend(None, tokenizer, model, tokens="🦊").new_tokens[0].text == "🦊"


def lora_model(tokenizer):
    return get_peft_model(make_model(tokenizer), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))


@pytest.mark.slow
def test_what_we_extend_unpickles_runs_and_saves_without_this_package(tmp_path):
    for name, make in ("plain", make_model), ("lora", lora_model):
        tokenizer = make_tokenizer("bpe")
        model = make(tokenizer)
        data = extend_and_tokenize(Dataset.from_dict({"text": LOSSY}), tokenizer, model)
        logits = model(torch.tensor([data[0]["input_ids"]])).logits.detach()
        (tmp_path / name).write_bytes(pickle.dumps((tokenizer, model, data, logits)))
    script = """
import pickle, torch
for name in "plain", "lora":
    tokenizer, model, data, logits = pickle.load(open(name, "rb"))
    print(torch.allclose(model(tokenizer(data[0]["text"], return_tensors="pt").input_ids).logits, logits, atol=1e-6))
    for part in tokenizer, model:
        part.save_pretrained(f"{name}-saved")
"""
    assert python("-c", WITHOUT_US + script, cwd=tmp_path).split() == ["True", "True"]


def test_a_pickle_names_nothing_of_ours_and_a_copy_keeps_our_hooks(tmp_path):
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer)
    extend(LOSSY, tokenizer, model)
    assert b"vocab_extender." not in pickle.dumps((tokenizer, model))
    late = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["q_proj"])).train()
    with pytest.raises(VocabExtenderError, match="adapter was put on after"):
        late(torch.tensor([[3]]))


def classes_of_libraries():
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] in ("transformers", "peft", "trl")]
    kinds = {kind for module in modules for kind in list(vars(module).values()) if isinstance(kind, type)}
    return {(kind, name): value for kind in kinds for name, value in vars(kind).items() if name[:2] != "__"}


@pytest.mark.parametrize("fails", [False, True])
def test_no_class_of_another_library_changes(fails, tmp_path):
    tokenizer = make_tokenizer("bpe")
    model, before = lora_model(tokenizer), classes_of_libraries()

    def encode(batch):
        return 1 / 0 if fails else tokenizer(batch["text"])

    try:
        extend_and_tokenize(Dataset.from_dict({"text": LOSSY}), tokenizer, model, preprocess=encode, tokens="lazy dog")
    except ZeroDivisionError:
        assert fails
    after = classes_of_libraries()
    kinds = {kind for kind, _ in before}
    changed = [key for key, value in after.items() if key[0] in kinds and before.get(key) is not value]
    assert [key for key in changed if callable(after[key]) or isinstance(after[key], property)] == []


@pytest.mark.parametrize("way", ["extend", "apply"])
def test_map_never_serves_old_ids_for_a_function_that_hides_its_tokenizer(way, tmp_path, monkeypatch):
    module = "tokenizer = None\ndef encode(example):\n    return tokenizer(example['text'])\n"
    Path(tmp_path, f"preparing_{way}.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    preparing = importlib.import_module(f"preparing_{way}")
    preparing.tokenizer = tokenizer = make_tokenizer("bpe")
    DatasetDict({name: Dataset.from_dict({"text": LOSSY}) for name in ("train", "test")}).save_to_disk(tmp_path / "raw")
    stale = load_from_disk(tmp_path / "raw").map(preparing.encode)

    raw = load_from_disk(tmp_path / "raw")
    extend(raw, tokenizer) if way == "extend" else propose(raw, tokenizer).apply(tokenizer, dataset=raw)
    assert load_from_disk(tmp_path / "raw").map(preparing.encode)["test"][:] == stale["test"][:], "the cache is warm"
    for split in raw.map(preparing.encode).values():
        assert split[:]["input_ids"] == tokenizer(LOSSY).input_ids != stale["test"][:]["input_ids"]
