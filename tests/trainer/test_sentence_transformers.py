"""sentence-transformers and SetFit."""

import sys

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_args, make_tokenizer
from peft import LoraConfig

from vocab_extender import VocabExtender, VocabExtenderError, extend, trim
from vocab_extender.cli.app import main

st = pytest.importorskip("sentence_transformers")
layers = st.sentence_transformer.modules if hasattr(st, "sentence_transformer") else st.models
pytestmark = pytest.mark.slow
PAIRS = Dataset.from_dict({"a": CLEAN, "b": LOSSY, "label": [0.0, 1.0] * 2})
KINDS = ["SentenceTransformer", "CrossEncoder"]


def load(kind, folder):
    if not folder.exists():
        tokenizer = make_tokenizer("wordpiece")
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=len(tokenizer), num_labels=1, initializer_range=0.5, **sizes)
        torch.manual_seed(0)
        model = (transformers.BertModel if kind == KINDS[0] else transformers.BertForSequenceClassification)(config)
        for part in model, tokenizer:
            part.save_pretrained(folder / "plain")
        getattr(st, kind)(str(folder / "plain")).save_pretrained(str(folder))
    return getattr(st, kind)(str(folder), device="cpu")


def outputs(model):
    """For two texts that are both UNK to the stock tokenizer."""
    return model.encode(["ñ", "🦊"]) if hasattr(model, "encode") else model.predict([("a", "ñ"), ("a", "🦊")])


def assert_tells_them_apart_after_loading(model, kind, folder):
    model.save_pretrained(str(folder))
    assert not np.allclose(*outputs(model))
    np.testing.assert_allclose(outputs(load(kind, folder)), outputs(model), atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_extend_takes_the_whole_model(kind, tmp_path):
    model = load(kind, tmp_path / "base")
    assert np.allclose(*outputs(model))
    extend(LOSSY, model.tokenizer, model)
    assert_tells_them_apart_after_loading(model, kind, tmp_path / "out")


@pytest.mark.parametrize(("kind", "way"), [(KINDS[1], "plain"), *((KINDS[0], w) for w in ("plain", "dict", "init"))])
def test_the_callback_trains_the_new_rows(kind, way, tmp_path):
    model = load(kind, tmp_path / "base")
    source = {"model_init": lambda: load(kind, tmp_path / "base")} if way == "init" else {"model": model}
    data = {"x": PAIRS.select([0, 1]), "y": PAIRS.select([2, 3]).rename_column("b", "c")} if way == "dict" else PAIRS
    args = make_args(tmp_path / "run", getattr(st, f"{kind}TrainingArguments"))
    trainer = getattr(st, f"{kind}Trainer")(**source, args=args, train_dataset=data, callbacks=[VocabExtender()])
    index = trainer.model.tokenizer.get_vocab()["ñ"]
    start = trainer.model.transformers_model.get_input_embeddings().weight[index].clone()
    trainer.train()
    assert (trainer.model.transformers_model.get_input_embeddings().weight[index] != start).any()
    assert_tells_them_apart_after_loading(trainer.model, kind, tmp_path / "out")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_the_command_writes_a_folder_that_loads_as_the_same_kind(kind, tmp_path, monkeypatch):
    old = load(kind, tmp_path / "base")
    (tmp_path / "data.txt").write_text("\n".join(LOSSY), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["vocab-extender", "extend", "data.txt", "--model", "base", "--output", "out"])
    with pytest.raises(SystemExit, match="0"):
        main()
    new = load(kind, tmp_path / "out")
    assert list(map(type, new.modules())) == list(map(type, old.modules())) and not np.allclose(*outputs(new))


def test_setfit_learns_from_text_that_was_lost(tmp_path):
    setfit = pytest.importorskip("setfit")
    load(KINDS[0], tmp_path / "base")
    model = setfit.SetFitModel.from_pretrained(str(tmp_path / "base"))
    extend(["ñ", "🦊"], model.model_body.tokenizer, model)
    model.fit(["ñ", "🦊"] * 4, [0, 1] * 4, num_epochs=1)
    assert model.predict(["ñ", "🦊"]).tolist() == [0, 1]


def trained(model, folder, checkpoint=None):
    args = make_args(folder, st.SentenceTransformerTrainingArguments, save_strategy="steps", save_steps=2)
    st.SentenceTransformerTrainer(model, args, PAIRS, callbacks=[VocabExtender()]).train(checkpoint)
    return model


def test_an_added_adapter_trains_resumes_and_loads_from_a_moved_folder(tmp_path):
    def adapted():
        model = load(KINDS[0], tmp_path / "base")
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION"))
        return model

    if transformers.__version__.startswith("4."):
        with pytest.raises(VocabExtenderError, match="Extend the model without an adapter"):
            trained(adapted(), tmp_path / "run")
        plain = load(KINDS[0], tmp_path / "base")
        extend(LOSSY, plain.tokenizer, plain)
        plain.save_pretrained(str(tmp_path / "base"))
    model = trained(adapted(), tmp_path / "run")
    model.save_pretrained(str(tmp_path / "out"))
    (tmp_path / "out").rename(tmp_path / "moved")
    assert not np.allclose(*outputs(model))
    resumed = trained(adapted(), tmp_path / "run", str(tmp_path / "run/checkpoint-2"))
    for other in load(KINDS[0], tmp_path / "moved"), resumed:
        np.testing.assert_allclose(outputs(other), outputs(model), atol=1e-5)


@pytest.mark.parametrize("way", ["extend", "callback"])
def test_a_static_encoder_grows(way, tmp_path):
    model = st.SentenceTransformer(
        modules=[layers.StaticEmbedding(make_tokenizer("wordpiece"), embedding_dim=8)], device="cpu"
    )
    old = model[0].embedding.weight.clone()
    if way == "extend":
        extend(LOSSY, model.tokenizer, model)
        assert (
            torch.equal(model[0].embedding.weight[: len(old)], old)
            and not extend(LOSSY, model.tokenizer, model).new_tokens
        )
    else:
        trained(model, tmp_path / "run")
    assert model[0].num_embeddings == model.tokenizer.get_vocab_size() > len(old)
    assert_tells_them_apart_after_loading(model, KINDS[0], tmp_path / "out")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("static", [False, True])
def test_a_trimmed_encoder_gives_the_same_vectors_after_loading(static, tmp_path):
    modules = [layers.StaticEmbedding(make_tokenizer("wordpiece"), embedding_dim=8)]
    model = st.SentenceTransformer(modules=modules, device="cpu") if static else load(KINDS[0], tmp_path / "base")
    before = model.encode(["the fox"])
    trimming = trim(["the fox"] * 2, model.tokenizer, model)
    model.save_pretrained(str(tmp_path / "out"))
    assert trimming.num_parameters_after < trimming.num_parameters_before
    np.testing.assert_allclose(load(KINDS[0], tmp_path / "out").encode(["the fox"]), before, atol=1e-6)


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["vocab-extender", *map(str, arguments)])
    with pytest.raises(SystemExit, match="0"):
        main()


@pytest.mark.filterwarnings("ignore")
def test_a_trim_keeps_the_tokens_of_the_prompts(tmp_path, monkeypatch):
    model, texts = load(KINDS[0], tmp_path / "base"), ["the lazy dog", "a dog"]
    model.prompts = {"query": "pack my box: "}
    model.save_pretrained(str(tmp_path / "base"))
    (tmp_path / "a.txt").write_text("\n".join(texts))
    expected = model.encode(texts, prompt_name="query")
    trim(texts, model.tokenizer, model)
    command(monkeypatch, "trim", tmp_path / "a.txt", "--model", tmp_path / "base", "--output", tmp_path / "out")
    for trimmed in model, load(KINDS[0], tmp_path / "out"):
        np.testing.assert_allclose(trimmed.encode(texts, prompt_name="query"), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_an_export_has_the_layers_that_were_trained_beside_the_adapter(tmp_path, monkeypatch):
    model = load(KINDS[0], tmp_path / "plain")
    model.append(layers.Dense(8, 4))
    model.save_pretrained(str(tmp_path / "base"))
    model = load(KINDS[0], tmp_path / "base")
    model.add_adapter(LoraConfig(target_modules=["query"], init_lora_weights=False))
    model[-1].linear.weight.data += 1
    model.save_pretrained(str(tmp_path / "adapter"))
    command(monkeypatch, "export", tmp_path / "adapter", "--format", "merged", "--output", tmp_path / "out")
    np.testing.assert_allclose(load(KINDS[0], tmp_path / "out").encode(CLEAN), model.encode(CLEAN), atol=1e-5)
