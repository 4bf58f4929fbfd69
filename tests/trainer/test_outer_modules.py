"""What holds ids around the transformers model follows it. Each test runs the whole object before and after."""

import sys

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import LOSSY, SMOL, load, make_args, make_model, make_tokenizer, snapshot

from vocab_extender import VocabExtender, VocabExtenderError, extend, trim
from vocab_extender.cli.app import main

st = pytest.importorskip("sentence_transformers", "6")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
TEXTS = ["the lazy dog", "dog sat on the log"]
TEMPLATE = "{% for m in messages %}pack {{ m.content if m.content is string else m.content[0].text }} {% endfor %}box"


def bert(kind, folder, spare=0):
    tokenizer = make_tokenizer("wordpiece")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    torch.manual_seed(0)
    for part in (
        kind(transformers.BertConfig(vocab_size=len(tokenizer) + spare, initializer_range=0.5, **sizes)),
        tokenizer,
    ):
        part.save_pretrained(folder)
    return str(folder)


def reranker(folder, template=None):
    from sentence_transformers.cross_encoder.modules import LogitScore

    tokenizer = make_tokenizer("bytes")
    tokenizer.chat_template = template
    for part in make_model(tokenizer), tokenizer:
        part.save_pretrained(folder)
    words = sorted((index, token) for token, index in tokenizer.get_vocab().items() if token.isascii())
    (no, _), (yes, _) = [word for word in words if word[1].isalpha() and word[1] not in " ".join(TEXTS)][-2:]
    modules = [st.base.modules.Transformer(str(folder), transformer_task="text-generation"), LogitScore(yes, no)]
    return st.CrossEncoder(modules=modules, device="cpu")


def colbert(folder):
    from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

    expansion = {"strategy": "fixed", "length": 8, "token": "##ing"}
    encoder = st.base.modules.Transformer(bert(transformers.BertModel, folder), query_expansion=expansion)
    return st.MultiVectorEncoder(modules=[encoder, MultiVectorMask(["the", "ñ", "sat"])], device="cpu")


def splade(folder, after=()):
    from sentence_transformers.sparse_encoder.modules import SpladePooling

    encoder = st.base.modules.Transformer(bert(transformers.BertForMaskedLM, folder), transformer_task="fill-mask")
    return st.SparseEncoder(modules=[encoder, SpladePooling(), *after], device="cpu")


def routed(folder):
    """SPLADE without inference for queries."""
    from sentence_transformers.sparse_encoder.modules import SparseStaticEmbedding

    document, tokenizer = list(splade(folder)), make_tokenizer("wordpiece")
    query = SparseStaticEmbedding(tokenizer, 1 + torch.arange(len(tokenizer)) / 100)
    return st.SparseEncoder(modules=[st.base.modules.Router.for_query_document([query], document)], device="cpu")


def loaded(model, folder):
    model.save_pretrained(str(folder))
    return type(model)(str(folder), device="cpu")


def changed(model, way, action, texts, folder, monkeypatch):
    """The model after `action`, and the same once it is saved and loaded."""
    if way == "call":
        {"extend": extend, "trim": trim}[action](texts, model.tokenizer, model)
    elif way == "command":
        model.save_pretrained(str(folder / "in"))
        (folder / "a.txt").write_text("\n".join(texts), "utf-8")
        line = [action, folder / "a.txt", "--model", folder / "in", "--output", folder / "out"]
        monkeypatch.setattr(sys, "argv", ["vocab-extender", *map(str, line)])
        with pytest.raises(SystemExit, match="0"):
            main()
        return [type(model)(str(folder / "out"), device="cpu")]
    else:
        kind, source = type(model).__name__, {"model": model}
        if way == "model_init":
            model.save_pretrained(str(folder / "in"))
            source = {"model_init": lambda: getattr(st, kind)(str(folder / "in"), device="cpu")}
        mapping = {"router_mapping": {"a": "query", "b": "document"}}
        args = make_args(folder / "run", getattr(st, f"{kind}TrainingArguments"), learning_rate=0.0, **mapping)
        data = Dataset.from_dict({"a": texts, "b": texts})
        trainer = getattr(st, f"{kind}Trainer")(
            **source, args=args, train_dataset=data, loss=loss_for, callbacks=[VocabExtender()]
        )
        trainer.train()
        model = trainer.model
    return [model, loaded(model, folder / "saved")]


def loss_for(model):
    if isinstance(model, st.SparseEncoder):
        from sentence_transformers.sparse_encoder import losses

        return losses.SpladeLoss(model, losses.SparseMultipleNegativesRankingLoss(model), 0.1)
    from sentence_transformers.multi_vector_encoder import losses

    return losses.MultiVectorMultipleNegativesRankingLoss(model)


def entries(model, texts):
    """Each sparse vector of the queries and the documents, by token."""
    vectors = torch.cat([model.encode_query(texts).to_dense(), model.encode_document(texts).to_dense()])
    assert vectors.shape[1] == len(model.tokenizer)
    return {token: vectors[:, index] for token, index in model.tokenizer.get_vocab().items()}


@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["plain", "chat"])
@pytest.mark.parametrize("way", ["call", "command"])
def test_a_trimmed_causal_reranker_gives_the_same_scores(way, template, tmp_path, monkeypatch):
    model = reranker(tmp_path / "base", template)
    texts = [*TEXTS, "dog", "the dog", "quick", "fox"]
    pairs, old_id = [(a, b) for a in texts for b in texts], model[-1].true_token_id
    before = model.predict(pairs, convert_to_tensor=True)
    for result in changed(model, way, "trim", texts, tmp_path, monkeypatch):
        assert result[-1].true_token_id < old_id
        torch.testing.assert_close(result.predict(pairs, convert_to_tensor=True), before, atol=1e-6, rtol=0)


@pytest.mark.downloads
def test_a_trim_keeps_the_tokens_that_form_across_a_rerankers_template(tmp_path):
    tokenizer = load(SMOL)
    tokenizer.chat_template = "{# query document #}{% for m in messages %}Text: {{ m.content }}; {% endfor %}"
    for part in make_model(tokenizer), tokenizer:
        part.save_pretrained(tmp_path)
    model = st.CrossEncoder(str(tmp_path), device="cpu")
    texts = [f"{word} call{end}" for word in ("Paris", "London", "Water", "Music") for end in ("()", "[]", "%", '"')]
    pairs = [(text, text) for text in texts]
    before = model.predict(pairs, convert_to_tensor=True)
    trim(texts, model.tokenizer, model)
    torch.testing.assert_close(model.predict(pairs, convert_to_tensor=True), before, atol=1e-6, rtol=0)


@pytest.mark.parametrize("way", ["call", "command"])
def test_a_trimmed_colbert_skips_the_same_words(way, tmp_path, monkeypatch):
    model, texts = colbert(tmp_path / "base"), ["the cat sat", "sat on a log"]
    old_id, before = model.tokenizer.vocab["sat"], [model.encode_document(texts), model.encode_query(texts)]
    for result in changed(model, way, "trim", texts, tmp_path, monkeypatch):
        assert result.tokenizer.vocab["sat"] < old_id
        torch.testing.assert_close([result.encode_document(texts), result.encode_query(texts)], before)


@pytest.mark.parametrize("way", ["call", "command", "callback", "model_init"])
def test_an_extended_colbert_skips_a_word_that_has_become_a_token(way, tmp_path, monkeypatch):
    model = colbert(tmp_path / "base")
    before = model.encode_document(TEXTS)
    assert len(model.encode_document("a ñ b")) == 3
    for result in changed(model, way, "extend", LOSSY, tmp_path, monkeypatch):
        assert len(result.encode_document("a ñ b")) == 2
        torch.testing.assert_close(result.encode_document(TEXTS), before)


@pytest.mark.parametrize("way", ["call", "command", "callback", "model_init"])
@pytest.mark.parametrize("make", [splade, routed])
def test_an_extended_sparse_encoder_finds_the_new_tokens(make, way, tmp_path, monkeypatch):
    model = loaded(make(tmp_path / "base"), tmp_path / "first")
    before = entries(model, TEXTS)
    for result in changed(model, way, "extend", LOSSY, tmp_path, monkeypatch):
        assert result.get_embedding_dimension() == len(result.tokenizer) > len(before)
        torch.testing.assert_close({t: v for t, v in entries(result, TEXTS).items() if t in before}, before)
        assert not torch.equal(*result.encode_document(["ñ", "🦊"]).to_dense())
        if make is routed:
            assert entries(result, ["ñ"])["ñ"][0] > 1


@pytest.mark.parametrize("way", ["call", "command"])
@pytest.mark.parametrize("make", [splade, routed])
def test_a_trimmed_sparse_encoder_keeps_the_entries_of_its_tokens(make, way, tmp_path, monkeypatch):
    model = make(tmp_path / "base")
    before = entries(model, TEXTS)
    for result in changed(model, way, "trim", TEXTS, tmp_path, monkeypatch):
        assert result.get_embedding_dimension() == len(result.tokenizer) < len(before)
        after = entries(result, TEXTS)
        torch.testing.assert_close(after, {token: before[token] for token in after})


def test_a_trim_says_that_sparse_vectors_lose_entries(tmp_path):
    model = splade(tmp_path)
    with pytest.warns(UserWarning, match="encode your documents again"):
        trim(TEXTS, model.tokenizer, model)


@pytest.mark.parametrize("action", [extend, trim])
def test_a_layer_that_reads_the_whole_vocabulary_is_refused_with_nothing_changed(action, tmp_path):
    model = splade(tmp_path, [st.base.modules.Dense(len(make_tokenizer("wordpiece")), 4)])
    vectors = model.encode(TEXTS).to_dense()
    before = snapshot(model.tokenizer, model.transformers_model)
    with pytest.raises(VocabExtenderError, match="fails on the new vocabulary"):
        action(LOSSY, model.tokenizer, model)
    assert snapshot(model.tokenizer, model.transformers_model) == before
    assert torch.equal(model.encode(TEXTS).to_dense(), vectors) and model[1].embedding_dimension == len(model.tokenizer)


def test_routes_whose_vectors_would_differ_in_length_are_refused(tmp_path):
    model = routed(tmp_path)
    before = entries(model, TEXTS)
    with pytest.raises(VocabExtenderError, match="differ in length"):
        extend(LOSSY, model.tokenizer, model, pad_to_multiple_of=64)
    torch.testing.assert_close(entries(model, TEXTS), before)


def test_a_route_with_another_vocabulary_is_refused(tmp_path):
    model = routed(tmp_path)
    model[0].sub_modules["query"][0].tokenizer = make_tokenizer("unigram")
    with pytest.raises(VocabExtenderError, match="holds a tokenizer that differs"):
        extend(LOSSY, model[0].sub_modules["document"][0].tokenizer, model)


def test_routes_with_a_transformers_model_each_are_refused(tmp_path):
    router = st.base.modules.Router.for_query_document(list(splade(tmp_path / "a")), list(splade(tmp_path / "b")))
    model = st.SparseEncoder(modules=[router], device="cpu")
    with pytest.raises(VocabExtenderError, match="Pass the transformers model"):
        trim(TEXTS, model.tokenizer, model)


def test_a_model_catches_up_with_a_tokenizer_that_was_extended_alone(tmp_path):
    model = routed(tmp_path)
    extend(LOSSY, model.tokenizer)
    extend(None, model.tokenizer, model)
    assert entries(model, ["ñ"])["ñ"][0] > 1 and not torch.equal(*model.encode_document(["ñ", "🦊"]).to_dense())


def test_the_command_refuses_modules_that_it_cannot_load(tmp_path, monkeypatch, capsys):
    reranker(tmp_path / "base").save_pretrained(str(tmp_path / "in"))
    modules = tmp_path / "in/modules.json"
    modules.write_text(modules.read_text().replace('.LogitScore"', '.Mine"'))
    line = ["extend", "--token", "ž", "--model", tmp_path / "in", "--output", tmp_path / "out"]
    monkeypatch.setattr(sys, "argv", ["vocab-extender", *map(str, line)])
    with pytest.raises(SystemExit, match=r"[12]"):
        main()
    assert "(Mine)" in capsys.readouterr().err and not (tmp_path / "out").exists()
