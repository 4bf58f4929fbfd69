"""Unlike architectures grow rightly or are refused. benchmarks/architectures.py does this for all of them."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from helpers import BERT, CLEAN, GPT2, LOSSY, ids, load, make_model, make_tokenizer, snapshot
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from vocab_extender import VocabExtenderError, extend, propose

sweep = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/architectures.py"))
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
GROWN = """
BlipForConditionalGeneration CLIPModel CLIPTextModel CpmAntForCausalLM DeepseekV4ForCausalLM
FSMTForConditionalGeneration Gemma4ForCausalLM IBertForMaskedLM LlavaForConditionalGeneration LukeForMaskedLM
InstructBlipForConditionalGeneration MllamaForCausalLM Phi4MultimodalForCausalLM
T5ForConditionalGeneration XLMWithLMHeadModel
"""


def tiny(name):
    return sweep["tiny"](getattr(transformers, name))


@pytest.mark.slow
@pytest.mark.parametrize("name", GROWN.split())
def test_it_grows_runs_and_loads_again(name):
    assert sweep["check"](tiny(name)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*GROWN.split(), "Molmo3ForConditionalGeneration", "Nemotron3_5TranscribeForConditionalGeneration"]
)
def test_the_command_loses_no_tensor_and_adds_none(name):
    sweep["check_command"](tiny(name))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*GROWN.split(), "BartForConditionalGeneration", "RobertaForMaskedLM"])
def test_it_is_trimmed_and_loads_again_with_the_same_outputs(name):
    assert sweep["check_trim"](tiny(name)) is None


@pytest.mark.slow
def test_gemma_3n_grows_the_matrix_that_is_shorter_than_its_vocabulary():
    config = tiny("Gemma3nForCausalLM").config
    config.vocab_size_per_layer_input -= 11
    model = transformers.Gemma3nForCausalLM(config)
    (token,) = extend(["ž"], sweep["make_tokenizer"](), model).new_tokens
    assert model.model.embed_tokens_per_layer.num_embeddings == config.vocab_size_per_layer_input == token.id + 1


@pytest.mark.parametrize("kind", ["gemma3n", "idefics"])
def test_a_model_whose_last_ids_are_images_or_sounds_is_refused(kind):
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer)
    if kind == "idefics":
        model.config.additional_vocab_size = 2
    else:
        model.config.audio_config = transformers.Gemma3nAudioConfig(vocab_offset=len(tokenizer) - 8)
    with pytest.raises(VocabExtenderError, match="no place for new tokens"):
        extend(LOSSY, tokenizer, model)


def test_a_model_of_the_users_own_class_grows(tokenizer):
    class Mine(transformers.LlamaForCausalLM):
        def __init__(self, config, needed):
            super().__init__(config)

    model = Mine(make_model(tokenizer).config, 1)
    extend(LOSSY, tokenizer, model)
    batch = tokenizer(LOSSY[0], return_tensors="pt").input_ids
    assert model(batch, labels=batch).logits.shape[-1] == len(tokenizer) == model.config.vocab_size


def test_a_model_that_can_only_pool_at_the_highest_id_is_refused():
    tokenizer = make_tokenizer("bpe")
    model = transformers.OwlViTTextModel(transformers.OwlViTTextConfig(vocab_size=len(tokenizer), **TINY))
    with pytest.raises(VocabExtenderError, match="highest id"):
        extend(LOSSY, tokenizer, model)


def test_clip_with_its_published_config_pools_at_the_end_of_the_text(tmp_path):
    tokenizer = sweep["make_tokenizer"]()
    model = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=len(tokenizer), eos_token_id=2, **TINY))
    extend(None, tokenizer, model, tokens=["zorb"])
    model.save_pretrained(tmp_path)
    for result in model, transformers.CLIPTextModel.from_pretrained(tmp_path):
        output = result(torch.tensor([ids(tokenizer, "a zorb b c</s>")]))
        assert torch.equal(output.pooler_output, output.last_hidden_state[:, -1])


@pytest.mark.parametrize("spare", [0, 2])
def test_ids_that_the_config_names_are_never_taken(tokenizer, spare, tmp_path):
    size, alone = len(tokenizer), copy.deepcopy(tokenizer)
    model, plan = make_model(tokenizer, spare=spare), propose(LOSSY, tokenizer)
    model.config.bos_token_id, model.config.image_token_index = size, size + 3
    late, old = copy.deepcopy(model), model.lm_head.weight.clone()
    new = [token.id for token in plan.apply(tokenizer, model).new_tokens]
    assert new == [index for index in range(size, len(tokenizer)) if index not in (size, size + 3)]
    assert torch.equal(model.lm_head.weight[: size + bool(spare)], old[: size + bool(spare)])
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.decode([size, *ids(loaded, LOSSY[0])], skip_special_tokens=True) == LOSSY[0]
    assert not plan.apply(loaded, copy.deepcopy(late)).new_tokens
    plan.apply(alone)
    with pytest.raises(VocabExtenderError, match="bos_token_id"):
        extend(None, alone, late)


@pytest.mark.downloads
def test_blip_keeps_its_start_token_with_berts_tokenizer():
    tokenizer, parts = load(BERT), {"text_config": TINY, "vision_config": TINY | {"image_size": 32}}
    model = transformers.BlipForConditionalGeneration(transformers.BlipConfig(**parts))
    start = model.get_input_embeddings().weight[30522].clone()
    assert [token.id for token in extend(["🦊 喺"], tokenizer, model).new_tokens] == [30523, 30524, 30525]
    batch = tokenizer("a 🦊", return_tensors="pt").input_ids
    assert model(torch.ones(1, 3, 32, 32), batch, labels=batch).logits.shape[-1] == 30526
    assert torch.equal(model.get_input_embeddings().weight[30522], start)


@pytest.mark.parametrize("texts", [CLEAN, LOSSY])
def test_tokens_that_were_added_by_hand_get_rows_too(tokenizer, texts):
    model = make_model(tokenizer)
    old = model.lm_head.weight.clone()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_tokens([f"<tag{index}>" for index in range(9)])
    extend(texts, tokenizer, model)
    batch = tokenizer(["a <tag8>", "a a a a"], padding=True, return_tensors="pt").input_ids
    assert model(batch).logits.shape[-1] == len(tokenizer)
    assert len(model.get_input_embeddings().weight[len(old) :].unique(dim=0)) == len(tokenizer) - len(old)
    assert torch.equal(model.lm_head.weight[: len(old)], old)
    before = snapshot(tokenizer, model)
    assert not extend(texts, tokenizer, model).new_tokens and snapshot(tokenizer, model) == before


@pytest.mark.downloads
def test_gpt2_gets_a_row_for_a_pad_token():
    tokenizer, model = load(GPT2), transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    extend(["clean"], tokenizer, model)
    assert model(**tokenizer(["a", "a b"], padding=True, return_tensors="pt")).logits.shape[-1] == 50258


@pytest.mark.downloads
def test_bart_large_cnn_is_one_row_short_and_grows():
    tokenizer, config = (
        load("facebook/bart-large-cnn"),
        transformers.BartConfig.from_pretrained("facebook/bart-large-cnn"),
    )
    config.update({"d_model": 16, "encoder_layers": 1, "decoder_layers": 1})
    model = transformers.BartForConditionalGeneration(config)
    assert len(tokenizer) == config.vocab_size + 1 and extend(None, tokenizer, model, tokens="zorb").new_tokens
    assert model(**tokenizer("zorb <mask>", return_tensors="pt")).logits.shape[-1] == len(tokenizer)


@pytest.mark.slow
def test_gemmas_embeddings_for_each_block_are_saved_with_an_adapter(tmp_path):
    tiny("Gemma4ForCausalLM").save_pretrained(tmp_path / "base")
    tokenizer, config = sweep["make_tokenizer"](), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).eval()
    batch = torch.tensor([[5, extend(["ž"], tokenizer, model).new_tokens[0].id, 6]])
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(batch).logits, model(batch).logits
    )


@pytest.mark.slow
def test_a_table_that_an_adapter_cannot_save_is_refused():
    model = get_peft_model(tiny("DeepseekV4ForCausalLM"), LoraConfig(target_modules=["q_a_proj"]))
    with pytest.raises(VocabExtenderError, match="adapter cannot save"):
        extend(["ž"], sweep["make_tokenizer"](), model)


@pytest.mark.downloads
@pytest.mark.parametrize("rounds", [["அ ஆ இ ஈ உ ஊ"], list("அஆஇஈஉஊ")])
def test_no_two_new_rows_are_equal(rounds):
    tokenizer, model = load("google/flan-t5-small"), AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    for text in rounds:
        extend([text], tokenizer, model)
    for matrix in model.shared.weight, model.lm_head.weight:
        assert len(matrix[32100:32106].bfloat16().float().unique(dim=0)) == 6
