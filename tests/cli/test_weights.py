"""`extend` writes every tensor of the source and no other, under the source's own config."""

import json
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from helpers import SMOL, T5, make_model, make_tokenizer, python
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

sweep = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/architectures.py"))
stored, assert_whole = sweep["stored"], sweep["assert_whole"]
SIZE = len(make_tokenizer("bpe"))
TINY = {"vocab_size": SIZE, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EXTEND = "extend data.txt --model tok --output out"


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_bytes())


def set_config(without=(), **fields):
    kept = {name: value for name, value in config_of("tok").items() if name not in without}
    Path("tok/config.json").write_text(json.dumps(kept | fields))


def add_tensors(tensors):
    old = {key: value.clone() for key, value in stored("tok").items()}
    save_file(old | tensors, "tok/model.safetensors", {"format": "pt"})


def bert(kind="BertForPreTraining", **options):
    model = getattr(transformers, kind)(transformers.BertConfig(intermediate_size=16, **TINY))
    model.save_pretrained("tok", **options)
    return model


@pytest.mark.parametrize("named", ["BertForMaskedLM", "BertModel", "BertForSequenceClassification", None])
@pytest.mark.parametrize("form", ["one file", "shards", "legacy"])
def test_the_pooler_and_both_heads_stay_whatever_class_the_config_names(run, named, form):
    model = bert(max_shard_size=5000 if form == "shards" else "1GB")
    before = stored("tok")
    if form == "legacy":
        Path("tok/model.safetensors").unlink()
        state = model.state_dict() | {"bert.embeddings.position_ids": torch.arange(512).expand(1, -1)}
        before = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in state.items()}
        torch.save(before, "tok/pytorch_model.bin")
    set_config(architectures=named and [named])
    assert run(EXTEND)[0] == 0
    assert_whole(before, stored("out"), SIZE)
    loaded, found = type(model).from_pretrained("out", output_loading_info=True)
    assert not found["missing_keys"] and len(loaded.cls.predictions.bias) > SIZE
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight


def test_a_head_that_the_source_lacks_is_neither_written_nor_fitted_to(run):
    bert("BertModel")
    set_config(architectures=["BertForMaskedLM"])
    code, _, errors = run(f"{EXTEND} --init fitted")
    assert code == 2 and "lacks cls.predictions" in errors
    assert run(EXTEND)[0] == 0
    assert_whole(stored("tok"), stored("out"), SIZE)


def test_tensors_keep_their_types_and_those_of_no_class_are_carried_over(run):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    copy = stored("tok")["model.embed_tokens.weight"].clone()
    add_tensors({"value.weight": torch.rand(1, 16).double(), "mtp.embed": copy, "mtp.head": torch.rand(16, SIZE)})
    set_config(dtype="bfloat16")  # Loading rounds every tensor.
    assert run(EXTEND)[0] == 0
    after = stored("out")
    assert_whole(stored("tok"), after, SIZE)
    assert after["mtp.head"].shape[1] == config_of("out")["vocab_size"] > SIZE
    assert torch.equal(after["mtp.embed"], after["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("key", "tensor"),
    [("bigrams", torch.ones(SIZE, SIZE)), ("id_map", torch.arange(SIZE)), ("model.norm.weight", torch.ones(3))],
)
def test_what_cannot_be_written_back_is_refused_by_name_before_the_data_is_read(run, key, tensor):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    add_tensors({key: tensor})
    Path("data.txt").write_bytes(b"")
    code, _, errors = run(EXTEND)
    assert code == 2 and key in errors.splitlines()[-1] and not Path("out").exists()


def test_a_config_that_calls_a_separate_head_tied_is_put_right(run):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    set_config(tie_word_embeddings=True)
    assert run(EXTEND)[0] == 0 and config_of("out")["tie_word_embeddings"] is False
    assert_whole(stored("tok"), stored("out"), SIZE)


def test_only_the_changed_fields_of_the_config_change(run):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    set_config(["rope_parameters", "dtype"], rope_theta=123.0, torch_dtype="float32", mine={"a": 1})
    assert run(f"{EXTEND} --pad-to-multiple-of 64")[0] == 0
    old, new = config_of("tok"), config_of("out")
    assert {name for name in old | new if old.get(name) != new.get(name)} == {"vocab_size", "vocab_extender"}
    assert transformers.GenerationConfig.from_pretrained("out").suppress_tokens[-1] == new["vocab_size"] - 1


def test_a_config_of_transformers_5_gets_the_rotary_fields_that_4_reads(run):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    scaling = {"rope_type": "linear", "factor": 2.0}
    set_config(["rope_theta", "rope_scaling"], rope_parameters=scaling | {"rope_theta": 123.0})
    assert run(EXTEND)[0] == 0
    assert (config_of("out")["rope_theta"], config_of("out")["rope_scaling"]) == (123.0, scaling)
    frequencies = transformers.AutoModel.from_pretrained("out").rotary_emb.inv_freq
    torch.testing.assert_close(frequencies, 123.0 ** -(torch.arange(4) / 4) / 2)


@pytest.mark.parametrize(
    ("kind", "names"),
    [("gpt2", "wte, lm_head"), ("falcon", "word_embeddings, lm_head"), ("llama", "embed_tokens, lm_head")],
)
def test_the_command_names_this_models_modules_for_lora(run, kind, names):
    config = transformers.AutoConfig.for_model(kind, bos_token_id=2, eos_token_id=2, **TINY)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("tok")
    assert f"frozen: {names}\n" in run(EXTEND)[2]


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "sentence-transformers/all-mpnet-base-v2"])
def test_published_checkpoints_come_back_whole(run, name):
    Path("e.txt").write_text("hello 😂 🦊", encoding="utf-8")
    assert run(f"extend e.txt --model {name} --output out")[0] == 0
    size = transformers.AutoConfig.from_pretrained(name).vocab_size
    assert_whole(load_file(hf_hub_download(name, "model.safetensors")), stored("out"), size)
    assert config_of("out")["vocab_size"] > size


OLDEST = Path(__file__).parents[2] / ".venv-oldest/bin/python"


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.skipif(not OLDEST.exists(), reason="make test-oldest builds the environment with transformers 4.57")
@pytest.mark.parametrize("name", [T5, SMOL])
def test_what_we_write_loads_under_transformers_4_with_the_same_outputs(run, name):
    assert run(f"extend data.txt --model {name} --special-token <tag> --output out")[0] == 0
    script = """
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("out")
model = transformers.AutoModel.from_pretrained("out", dtype=torch.float32)
ids = tokenizer("the žluť<tag>fox 🦊", return_tensors="pt").input_ids
states = (model.encoder if model.config.is_encoder_decoder else model)(ids).last_hidden_state
print(ids.tolist(), sorted(tokenizer.all_special_tokens), f"{states.abs().mean():.3f}")
"""
    old = subprocess.run([OLDEST, "-c", script], capture_output=True, text=True)
    assert old.stdout == python("-c", script), old.stderr
