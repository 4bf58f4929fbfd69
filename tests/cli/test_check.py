"""`check`. The GGUF test needs llama.cpp's programs on the path, and LLAMA_CPP set to its source folder."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import BERT, CLEAN, GPT2, LOSSY, MBERT, MINILM, SMOL, T5, VARIANTS, XLMR, load, make_model, make_tokenizer
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from vocab_extender import extend

pytestmark = pytest.mark.filterwarnings("ignore")
RELEASED = Path(__file__).parents[1] / "released"
CONVERTER = Path(os.environ.get("LLAMA_CPP", "missing"), "convert_hf_to_gguf.py").resolve()
CZECH = ["Příliš žluťoučký kůň úpěl ďábelské ódy.", "byt a být, rada a ráda, pas a pás"]
CODE = ["def f(a):\n    if a:\n        return {1: 2}\n    b = g(a)\n\treturn b", "x = [\n  1,\n  2,\n]"]
MIXED = ["Mañana 我哋去喺度 🦊", "ሰላም ለዓለም and {braces}"]
MESSY = [
    *CZECH,
    *CODE,
    *MIXED,
    " two  spaces,   1 and an end ",
    "a ------- b ..... 0000000",
    "e\u0301 ﬁ ½ Ａ\u0301 tie\u0302\u0301ng 한국어 हिंदी ที่น้ำ",
    "a </s> b<unk> <unk> [SEP] c <|endoftext|>d <extra_id_0> <mask>",
    "no\u00a0break\u200b and\x0c\u3000more\r\n",
]


def write_data(texts):
    Path("d.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return "d.jsonl"


def copy_of(name, folder="stock"):
    """The published files but the weights."""
    patterns = ["config.json", "generation_config.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]
    source = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    Path(folder).mkdir()
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        shutil.copyfile(path, Path(folder, path.name))
    return folder


def extended(run, name, texts, flags=""):
    """A published tokenizer as the command saves it in `out`, beside a config with room for it."""
    assert run(f"extend {write_data(texts)} --tokenizer {copy_of(name)} --output out {flags}")[0] == 0
    shutil.copy("stock/config.json", "out")
    edit("out/config.json", vocab_size=len(load("out")))
    return "out"


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_bytes()) | changes))


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)


def failures(run, arguments):
    """What the command says about each check that fails."""
    code, output, errors = run(f"check {arguments}")
    parts = [part.split("\nok ")[0].split("\nnote ")[0] for part in output.split("FAILED")[1:]]
    assert code == (1 if parts else 0), errors
    return {part.partition(":")[0].strip(): part for part in parts}


@pytest.fixture
def model(run):
    """The folder `tok` with a model in it."""
    (model := make_model(make_tokenizer("bpe"))).save_pretrained("tok")
    return model


@pytest.mark.parametrize("family", VARIANTS)
def test_what_the_defaults_save_passes(run, family):
    tokenizer = make_tokenizer(family)
    save("base", tokenizer, make_model(tokenizer))
    assert run("extend data.txt --model base --output out")[0] == 0
    assert run(f"trim {write_data(CLEAN[:1])} --model base --output small")[0] == 0
    for arguments in "base", "out", "out data.txt", "small", "small d.jsonl":
        code, output, _ = run(f"check {arguments}")
        assert code == 0 and "tokenizer.json: The same ids" in output and "embed_tokens.weight has" in output, output


@pytest.mark.skipif(transformers.__version__ < "5", reason="they name a class of transformers 5")
@pytest.mark.parametrize("folder", ["format-1/checkpoint-2", "plan-1/checkpoint-adapter", "trim-1/trimmed"])
def test_folders_of_earlier_releases_pass(run, folder):
    assert failures(run, RELEASED / folder) == {}


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        (BERT, "vocab.txt"),
        (MINILM, "vocab.txt"),
        (T5, "spiece.model"),
        ("google/flan-t5-small", "spiece.model"),
        (XLMR, "sentencepiece.bpe.model"),
        (GPT2, "merges.txt"),
        (SMOL, "merges.txt"),
        ("openai/whisper-tiny", "merges.txt"),
        ("facebook/wav2vec2-base-960h", "AutoTokenizer"),
    ],
)
def test_a_stock_folder_passes_even_on_messy_text(run, name, runtime):
    code, output, _ = run(f"check {copy_of(name)} {write_data(MESSY)}")
    assert code == 0 and any(line.startswith("ok") and runtime in line for line in output.splitlines()), output


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "texts"),
    [
        *[(name, MIXED) for name in (BERT, MBERT, T5, XLMR, GPT2, SMOL)],
        (BERT, CZECH),
        (MINILM, ["ma má mà mã, tiếng Việt", "हिंदी में किताब", "ที่นี่มีน้ำ"]),
        (T5, CODE),
    ],
)
def test_a_published_tokenizer_that_the_defaults_extended_passes(run, name, texts):
    assert failures(run, f"{extended(run, name, texts)} d.jsonl") == {}


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "texts", "says"),
    [(BERT, CZECH, "vocab.txt and the flags"), (GPT2, MIXED, "merges.txt"), (T5, CODE, "spiece.model")],
)
def test_the_older_files_of_an_extended_folder_are_compared(run, name, texts, says):
    assert f"{says}: The same ids" in run(f"check {extended(run, name, texts)} d.jsonl")[1]


@pytest.mark.downloads
def test_marks_that_the_train_text_lacked_are_named_and_fail_only_in_data(run):
    vocab = load(extended(run, BERT, CZECH)).get_vocab()
    Path("out/vocab.txt").write_text("".join(f"{token}\n" for token in sorted(vocab, key=vocab.get)), "utf-8")
    code, output, _ = run("check out")
    assert code == 0 and "'São'" in output and "COMBINING TILDE" in output and "CARON" not in output
    found = failures(run, f"out {write_data([*CZECH, 'Letí do São Paula.', 'pan Müller'])}")
    assert "vocab.txt and the flags" in found and "tokenizers on tokenizer.json" not in found
    for text in found.values():
        assert "at 'São Paula.'" in text and "U+0303 COMBINING TILDE, U+0308 COMBINING DIAERESIS." in text
    assert failures(run, "out d.jsonl --max-rows 2") == {}
    assert "composes accents" in failures(run, "out " + write_data(["by\u0301t"]))["vocab.txt and the flags"]
    edit("out/tokenizer_config.json", strip_accents=None)
    assert 'set "strip_accents" to false' in failures(run, "out")["vocab.txt and the flags"]


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "files", "flags"),
    [(T5, ["spiece.model"], ""), (BERT, ["vocab.txt"], ""), (GPT2, ["vocab.json", "merges.txt"], "--token zorbix")],
)
def test_a_stale_file_fails_with_its_name(run, name, files, flags):
    extended(run, name, ["a {b} 🦊"], flags)
    for file in files:
        shutil.copy(f"stock/{file}", "out")
    (text,) = failures(run, "out").values()
    assert f"in {' and '.join(files)} is stale or was edited: it lacks" in text and f"Fix: Delete {files[0]}" in text


@pytest.mark.downloads
def test_spaces_that_were_added_by_hand_are_no_usual_difference(run):
    tokenizer = load(copy_of(GPT2))
    tokenizer.add_tokens(["    "])
    tokenizer.backend_tokenizer.save("stock/tokenizer.json")
    assert "it lacks '    '" in failures(run, "stock")["vocab.json with merges.txt"]


@pytest.mark.downloads
def test_edits_by_hand_are_found_without_data(run):
    path = Path(copy_of(BERT), "vocab.txt")
    stock = path.read_text("utf-8")
    path.write_text(stock.replace("[unused5]", "covid"), "utf-8")
    assert "has 'covid', which the tokenizer lacks" in failures(run, "stock")["vocab.txt and the flags"]
    path.write_text(stock, "utf-8")
    spec = json.loads(Path("stock/tokenizer.json").read_bytes())
    edit("stock/tokenizer.json", normalizer=spec["normalizer"] | {"lowercase": False})
    if transformers.__version__ >= "5":  # Earlier releases keep the file's steps.
        assert "builds its own steps" in failures(run, "stock")["tokenizers on tokenizer.json"]


@pytest.mark.downloads
@pytest.mark.skipif(transformers.__version__ < "5", reason="earlier classes keep the file's steps")
def test_white_space_that_the_models_own_class_drops_fails(run):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(copy_of(T5))
    tokenizer.backend_tokenizer.normalizer = None
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save_pretrained("out")
    shutil.copy("stock/config.json", "out")
    assert "does not keep white space" in failures(run, "out " + write_data(["a\nb"]))["T5Tokenizer"]


@pytest.mark.parametrize("layout", ["one file", "shards", "pickle"])
def test_a_matrix_that_is_too_short_fails(run, layout):
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer)
    model.save_pretrained("tok", max_shard_size="4KB" if layout == "shards" else "1GB")
    if layout == "pickle":
        Path("tok/model.safetensors").unlink()
        torch.save(model.state_dict(), "tok/pytorch_model.bin")
    assert failures(run, "tok") == {}
    tokenizer.add_tokens(["zorb"])
    tokenizer.save_pretrained("tok")
    for size in len(tokenizer) - 1, len(tokenizer):
        edit("tok/config.json", vocab_size=size)
        text = failures(run, "tok")["Rows"]
        assert f"{len(tokenizer) - 1} rows" in text and "'zorb'" in text and "too short" in text and "Fix:" in text


def test_a_short_head_and_a_wrong_size_in_the_config_fail(run, model):
    edit("tok/config.json", vocab_size=model.config.vocab_size + 3)
    assert f"Set vocab_size to {model.config.vocab_size}" in failures(run, "tok")["Rows"]
    model.save_pretrained("tok")
    tensors = {name: tensor.clone() for name, tensor in load_file("tok/model.safetensors").items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"][:-1]}, "tok/model.safetensors")
    assert "lm_head.weight has" in failures(run, "tok")["Rows"]


@pytest.mark.parametrize(
    ("file", "changes", "says"),
    [
        ("config.json", {"eos_token_id": 5000}, "config.json has 5000 as eos_token_id, and the tokenizer has no token"),
        ("generation_config.json", {"eos_token_id": [2, 5000]}, "generation_config.json has 5000 as eos_token_id"),
        ("generation_config.json", {"eos_token_id": 1}, "would write on after '</s>'"),
        ("config.json", {"pad_token_id": 20}, "Set pad_token_id to 1 in config.json"),
        ("config.json", {"pad_token_id": 2}, None),
        ("generation_config.json", {"eos_token_id": [1, 2]}, None),
    ],
)
def test_the_configs_ids_must_be_the_tokenizers(run, model, file, changes, says):
    edit(f"tok/{file}", **changes)
    found = failures(run, "tok")
    assert says in found["Configs"] if says else found == {}


@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_an_adapter_passes_if_it_or_its_base_has_every_row(run, model, lora):
    tokenizer = make_tokenizer("bpe")
    model = get_peft_model(type(model).from_pretrained("tok"), LoraConfig(task_type="CAUSAL_LM", **lora))
    model.save_pretrained("alone")
    extend(LOSSY, tokenizer, model)
    save("adapter", model, tokenizer)
    assert failures(run, "alone") == failures(run, "adapter data.txt") == {}
    tokenizer.add_tokens(["zorb"])
    tokenizer.save_pretrained("adapter")
    assert "too short" in failures(run, "adapter")["Rows"]


def test_a_bare_file_of_whole_words_passes(run):
    backend = Tokenizer(models.WordLevel({"?": 0, "a": 1, "cat": 2, "dog": 3}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    Path("bare").mkdir()
    backend.save("bare/tokenizer.json")
    assert failures(run, "bare data.txt") == {}


@pytest.mark.parametrize(
    "file", ["tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json", "model.safetensors"]
)
def test_a_file_that_is_half_written_gets_exit_code_2(run, model, file):
    content = Path("tok", file).read_bytes()
    Path("tok", file).write_bytes(content[: len(content) // 2])
    code, output, errors = run("check tok")
    assert (code, output, errors.count("\n")) == (2, "", 1) and file in errors and "half written" in errors


@pytest.mark.parametrize("gone", ["tokenizer.json", "tokenizer*", "model-00001-*", "*.index.json", "*"])
def test_a_folder_that_lacks_a_file_gets_exit_code_2(run, gone):
    make_model(make_tokenizer("bpe")).save_pretrained("tok", max_shard_size="4KB")
    for path in Path("tok").glob(gone):
        path.unlink()
    code, output, errors = run("check tok")
    assert (code, output, errors.count("\n")) == (2, "", 1) and "half written" in errors


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("missing", "no folder missing"),
        ("data.txt", "no folder data.txt"),
        ("tok missing.csv", "no file missing.csv"),
        ("tok data.txt --column body", "no column 'body'"),
        ("tok data.txt --max-rows 0", "at least 1"),
    ],
)
def test_bad_arguments_get_exit_code_2(run, arguments, says):
    code, output, errors = run(f"check {arguments}")
    assert (code, output) == (2, "") and says in errors, errors


@pytest.mark.parametrize(
    ("file", "changes", "code"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}, 2),
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}, 2),
        ("config.json", {"auto_map": {"AutoConfig": "own.Own"}}, 0),
    ],
)
def test_the_folders_code_is_never_run(run, model, monkeypatch, file, changes, code):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    Path("tok/own.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w').close()")
    edit(f"tok/{file}", **changes)
    result, _, errors = run("check tok")
    assert result == code and ("needs remote code" in errors) == (code == 2) and not Path("ran").exists()


@pytest.mark.downloads
@pytest.mark.skipif(not (CONVERTER.is_file() and shutil.which("llama-tokenize")), reason="needs llama.cpp")
def test_a_gguf_file_in_the_folder_is_compared(run, monkeypatch):
    tokenizer = load(SMOL)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    save("model", tokenizer, model)
    assert run(f"export model --format gguf --converter {CONVERTER} --output model/m.gguf")[0] == 0
    code, output, _ = run(f"check model {write_data(MESSY)}")
    assert code == 0 and "llama.cpp on m.gguf: The same ids" in output, output
    extend(None, tokenizer, model, tokens="zorbix")
    save("model", tokenizer, model)
    assert "export --format gguf" in failures(run, "model")["llama.cpp on m.gguf"]
    monkeypatch.setenv("PATH", "")
    assert "llama-tokenize is not on the path" in run("check model")[1]
