import copy

import pytest
import torch
import transformers
from accelerate import cpu_offload
from helpers import BERT, CLEAN, LOSSY, MBERT, T5, ids, load, make_model, make_tokenizer, snapshot
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

from vocab_extender import VocabExtenderError, extend

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY_BART = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}


@pytest.fixture
def tokenizer():
    return make_tokenizer("wordpiece")


def test_an_input_row_is_the_mean_of_its_pieces_and_an_output_row_is_halfway_to_the_old_mean(tokenizer):
    model = make_model(tokenizer)
    inputs, outputs = model.get_input_embeddings().weight.clone(), model.lm_head.weight.clone()
    pieces = ids(tokenizer, "zorb")
    token = extend(CLEAN, tokenizer, model, tokens="zorb").new_tokens[0]
    torch.testing.assert_close(model.get_input_embeddings().weight[token.id], inputs[pieces].mean(0))
    torch.testing.assert_close(model.lm_head.weight[token.id], (outputs[pieces].mean(0) + outputs.mean(0)) / 2)


@pytest.mark.downloads
def test_input_rows_of_han_characters_lie_as_far_apart_as_old_ones():
    tokenizer = load(BERT)
    model = transformers.BertModel(transformers.BertConfig(**TINY))
    extend(["哋喺咗嚟啲嘅"], tokenizer, model)
    rows = model.get_input_embeddings().weight
    assert 1 < torch.pdist(rows[-6:]).mean() / torch.pdist(rows[1000:1100]).mean() < 3


@torch.no_grad()
@pytest.mark.downloads
def test_output_rows_for_lost_text_are_nearly_as_long_as_old_ones_and_point_apart():
    tokenizer, model = load(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    extend(["{}<\\"], tokenizer, model)
    rows = model.lm_head.weight - model.lm_head.weight[:32100].mean(0)
    lengths = rows[32100:32104].norm(dim=1) / rows[:32100].norm(dim=1).mean()
    assert lengths.min() > 0.8 and lengths.max() < 1
    assert torch.corrcoef(rows[32100:32104]).triu(1).max() < 0.4


@pytest.mark.downloads
def test_t5_uses_its_spare_rows_first():
    tokenizer, model = load(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    old = model.shared.weight.clone()
    extend(["{}"], tokenizer, model)
    changed = (model.shared.weight != old).any(dim=1).nonzero().flatten().tolist()
    assert (changed, len(model.shared.weight), model.config.vocab_size) == ([32100, 32101], 32128, 32128)


@pytest.mark.parametrize("name", [T5, "google/flan-t5-small"])
@torch.no_grad()
@pytest.mark.downloads
def test_t5_keeps_its_loss_and_new_tokens_take_under_a_hundredth(name, tmp_path):
    tokenizer, model = load(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    batch = tokenizer(
        "translate English to German: The house is small.",
        text_target="Das Haus ist klein.",
        return_tensors="pt",
    )
    loss, tied = model(**batch).loss, model.lm_head.weight is model.shared.weight
    extension = extend(["{}<\\^~` ěščřžýůúňťď ñåøæ ŁłŚśŻż 🦊🙂 αβγ"], tokenizer, model)
    assert len(extension.new_tokens) > 28
    model.save_pretrained(tmp_path)
    for result in model, AutoModelForSeq2SeqLM.from_pretrained(tmp_path):
        output = result(**batch)
        assert (result.lm_head.weight is result.shared.weight) == tied
        assert float(output.loss) == pytest.approx(float(loss), abs=0.01)
        assert output.logits.softmax(-1)[..., 32100:].sum(-1).mean() < 0.01


@torch.no_grad()
@pytest.mark.downloads
def test_a_thousand_new_rows_are_distinct_and_take_under_a_hundredth():
    tokenizer, model = load(MBERT), AutoModelForMaskedLM.from_pretrained(MBERT)
    size = len(tokenizer)
    extend(["".join(map(chr, range(0x5400, 0x5A00))) + " “🦊”"], tokenizer, model)
    rows = model.get_input_embeddings().weight[size:]
    assert len(rows) > 1000 and torch.pdist(rows).min() > 0.01 * rows.norm(dim=1).mean()
    for text in "我今天去[MASK]京看朋友。", "The [MASK] is on the table.":
        assert model(**tokenizer(text, return_tensors="pt")).logits.softmax(-1)[..., size:].sum(-1).max() < 0.01


@pytest.mark.parametrize(
    ("kind", "config", "bias"),
    [
        ("BertForMaskedLM", TINY, "cls.predictions.bias"),
        ("RobertaForMaskedLM", TINY, "lm_head.bias"),
        (
            "DistilBertForMaskedLM",
            {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 8},
            "vocab_projector.bias",
        ),
        ("MobileBertForMaskedLM", {"num_hidden_layers": 1}, "cls.predictions.bias"),
        ("BartForConditionalGeneration", TINY_BART, "final_logits_bias"),
    ],
)
def test_output_biases_start_from_the_pieces_and_are_saved(tokenizer, kind, config, bias, tmp_path):
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(vocab_size=len(tokenizer), **config)).eval()
    old = model.state_dict()[bias].uniform_(1, 9).flatten().clone()
    token = extend(CLEAN, tokenizer, model, tokens="zorb").new_tokens[0]
    model.save_pretrained(tmp_path)
    loaded, batch = kind.from_pretrained(tmp_path), torch.tensor([[token.id, 5, 2]])
    expected = (old[list(token.pieces)].mean() + old.mean()) / 2
    torch.testing.assert_close(loaded.state_dict()[bias].flatten()[token.id], expected)
    torch.testing.assert_close(loaded(batch, labels=batch).loss, model(batch, labels=batch).loss)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_type_is_kept_and_rows_stay_distinct(tokenizer, dtype):
    model, size = make_model(tokenizer).to(dtype), len(tokenizer)
    extend(LOSSY, tokenizer, model)
    for weight in model.get_input_embeddings().weight, model.lm_head.weight:
        assert weight.dtype == dtype and weight.requires_grad
        assert len(weight[size:].float().unique(dim=0)) == len(tokenizer) - size


def test_frozen_embeddings_stay_frozen_with_a_warning(tokenizer):
    model = make_model(tokenizer)
    model.get_input_embeddings().requires_grad_(False)
    with pytest.warns(UserWarning, match="cannot train"):
        extend(LOSSY, tokenizer, model)
    assert not model.get_input_embeddings().weight.requires_grad and model.lm_head.weight.requires_grad


def uneven(model):
    model.lm_head = torch.nn.Linear(16, model.config.vocab_size + 8)
    return model


def quantized(model):
    layer = model.get_input_embeddings()
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (uneven, "differ in height"),
        (quantized, "quantized.*vocab-extender extend"),
        (lambda model: model.to("meta"), "meta device.*vocab-extender extend"),
        (lambda model: cpu_offload(model, "cpu"), "offloaded"),
        (lambda model: torch.nn.Linear(2, 2), "without token embeddings"),
        (lambda model: make_model(make_tokenizer("wordpiece"), spare=5000), "does not match"),
    ],
)
def test_a_model_that_cannot_grow_is_refused_before_any_change(tokenizer, spoil, says):
    before = snapshot(tokenizer)
    with pytest.raises(VocabExtenderError, match=says):
        extend(LOSSY, tokenizer, spoil(make_model(tokenizer)))
    assert snapshot(tokenizer) == before


@pytest.mark.parametrize("resized", [False, True])
@pytest.mark.parametrize("spare", [0, 40])
def test_a_model_is_caught_up_with_a_tokenizer_that_was_extended_alone(tokenizer, spare, resized, tmp_path):
    alone, late = copy.deepcopy(tokenizer), make_model(tokenizer, spare=spare)
    for matrix in late.get_input_embeddings().weight, late.lm_head.weight:
        matrix.data[len(tokenizer) :] = 0  # Spare rows with other values might have been trained.
    together = copy.deepcopy(late)
    for texts in LOSSY, ["ø žø"] * 10:
        extend(texts, tokenizer, together)
        extend(texts, alone)
    alone.save_pretrained(tmp_path)
    if resized and not spare:
        late.resize_token_embeddings(len(alone))
    assert not extend(CLEAN, AutoTokenizer.from_pretrained(tmp_path), late).new_tokens
    assert snapshot(tokenizer, late) == snapshot(tokenizer, together)


def test_a_trained_model_with_the_base_tokenizer_keeps_its_rows_or_is_refused(tokenizer, tmp_path):
    model = make_model(tokenizer)
    extend(LOSSY, copy.deepcopy(tokenizer), model)
    model.lm_head.weight.data[-1] = 7.0
    model.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(VocabExtenderError, match="would mean other tokens"):
        extend(["ø"], tokenizer, model)
    extend(LOSSY, tokenizer, model)
    assert model.lm_head.weight[-1].eq(7).all()


@pytest.mark.parametrize("own_token", [False, True])
def test_trained_rows_survive_in_a_model_that_was_resized_by_hand(tokenizer, own_token):
    model = make_model(tokenizer)
    index = extend(LOSSY, tokenizer).new_tokens[0].id
    tokenizer.add_tokens(["<sep>"] * own_token)
    model.resize_token_embeddings(len(tokenizer)).weight.data[index] = 7.0
    with pytest.warns(UserWarning, match="kept as they are"):
        extend(LOSSY, tokenizer, model)
    assert model.get_input_embeddings().weight[index].eq(7).all()


def test_spare_rows_that_the_new_tokens_just_fill_are_initialised(tokenizer):
    model = make_model(tokenizer, spare=1)
    (token,) = extend(["“"], tokenizer, model).new_tokens
    weight = model.get_input_embeddings().weight
    torch.testing.assert_close(weight[token.id], weight[list(token.pieces)].mean(0))


@pytest.mark.parametrize("tied", [True, False])
def test_padding_rows_are_never_written_and_are_used_first_later(tokenizer, tied):
    model = make_model(tokenizer, tied)
    extend(LOSSY, tokenizer, model, pad_to_multiple_of=128)
    height, size = model.config.vocab_size, len(tokenizer)
    assert height % 128 == 0 and size < height == len(model.lm_head.weight) < size + 128
    with torch.random.fork_rng():
        assert model.lm_head(torch.randn(500, 16)).argmax(dim=1).max() < size
        assert model.generate(torch.tensor([[3]] * 40), do_sample=True, top_k=0, max_new_tokens=9).max() < size
    extension = extend(["ø"], tokenizer, model)
    assert extension.new_tokens[0].id == size and extension.num_new_parameters == 0
    assert model.generation_config.suppress_tokens == list(range(len(tokenizer), height))


def test_a_suppressed_last_token_is_not_taken_for_padding(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    model, last = make_model(tokenizer), len(tokenizer) - 1
    model.generation_config.suppress_tokens = [last]
    extend(LOSSY, tokenizer, model)
    assert model.generation_config.suppress_tokens == [last]


def test_a_token_that_was_added_by_hand_in_the_padding_is_no_longer_suppressed(tokenizer):
    model = make_model(tokenizer)
    extend(LOSSY, tokenizer, model, pad_to_multiple_of=128)
    tokenizer.add_tokens(["<mine>"])
    extend(None, tokenizer, model)
    assert model.generation_config.suppress_tokens == list(range(len(tokenizer), 128))
