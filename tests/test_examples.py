"""Each example and recipe, run as a user would, at a tiny size."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from helpers import CLEAN, LOSSY, MBERT, in_examples, launch, make_model, make_tokenizer, python, round_trip, shared
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertForMaskedLM

pytestmark = [pytest.mark.slow, pytest.mark.downloads]
ROOT = Path(__file__).parents[1]
RECIPES = ROOT / "recipes"


@pytest.mark.parametrize(
    ("name", "arguments", "prints"),
    [
        ("unknown_words", "", r"\[.*'nice🦊'.*\]"),
        ("one_liner", "", re.escape(r"find ~ -name '*.log' -exec rm {} \;")),
        ("end_of_turn", "--steps 1", r"(?s)never learned <\|im_end\|>.*of 20 answers end"),
        ("smaller_encoder", "", "The vectors are the same: True"),
        ("t5_braces", "--steps 1", r'(?s)Before: <unk>.*After: \{"age": 0\}'),
        ("token_classification", "--rows 50 --steps 1", r"First row: \[CLS\] [^U]+\[SEP\]"),
        ("compress", "--rows 300 --compress 200 --steps 1", r"took 2\d tokens, and now takes 1?\d\."),
        (
            "own_tokenizer_dropped",
            "--rows 3000",
            r"(?s)Before: [^燙\n]+\n.*alphabet_limit.*After: 件衫巢,幫我燙吓喇",
        ),
        (
            "own_tokenizer_names",
            "--rows 25000 --steps 2",
            r"(?s)Before: [^\n]*<unk>.*After: [^<]* 陳奕迅 [^<]*$",
        ),
    ],
)
def test_the_example_shows_what_it_promises(name, arguments, prints, tmp_path):
    assert re.search(prints, python(ROOT / "examples" / f"{name}.py", *arguments.split(), cwd=tmp_path))


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not on the path")
def test_whisper_trains_on_labels_with_the_new_tokens(tmp_path):
    texts = in_examples("यह किताब अच्छी है")
    (tmp_path / "hi.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    output = python(ROOT / "examples/speech.py", "hi.jsonl", "--clips", 1, "--steps", 1, cwd=tmp_path)
    assert "special tokens move up" in output and re.search(r"With timestamps: \d of 1", output)
    saved = AutoTokenizer.from_pretrained(tmp_path / "outputs/whisper")
    assert len(saved.tokenize(texts[0])) < len(shared("openai/whisper-tiny").tokenize(texts[0]))


def test_the_demo_gets_the_sentence_back(tmp_path):
    shared(MBERT).save_pretrained(tmp_path)
    config = BertConfig(vocab_size=len(shared(MBERT)), hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    BertForMaskedLM(config).save_pretrained(tmp_path)
    output = python(ROOT / "examples/masked_lm.py", "--model", tmp_path, "--rows", 500, "--steps", 1, cwd=tmp_path)
    assert "Before: 我 [UNK]" in output and "After:  我 哋 今 日 去 邊 度 食 嘢 ？" in output


@pytest.fixture
def job(tmp_path):
    tokenizer = make_tokenizer("bpe")
    tokenizer.save_pretrained(tmp_path / "base")
    make_model(tokenizer).save_pretrained(tmp_path / "base")
    (tmp_path / "data.txt").write_text("\n".join((LOSSY + CLEAN) * 4), encoding="utf-8")
    return tmp_path / "base", tmp_path / "data.txt", tmp_path / "out"


def assert_trained(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert round_trip(tokenizer, LOSSY[0]) == LOSSY[0]
    assert len(AutoModelForCausalLM.from_pretrained(folder).lm_head.weight) == len(tokenizer)


@pytest.mark.parametrize("script", ["with_trainer.py", "with_loop.py"])
def test_the_recipe_runs_on_two_ranks(script, job):
    model, data, output = job
    config = ["--config_file", RECIPES / "configs/ddp.yaml"]
    launch(RECIPES / script, "--model", model, "--data", data, "--output", output, "--steps", 2, config=config)
    assert_trained(output)


@pytest.mark.parametrize("script", ["with_trainer.py", "with_loop.py"])
def test_the_recipe_trains_an_adapter_with_the_new_rows(script, job):
    model, data, output = job
    options = ["--model", model, "--data", data, "--output", output, "--steps", "2", "--lora", "2"]
    subprocess.run([sys.executable, RECIPES / script, *options], check=True)
    assert json.loads((output / "adapter_config.json").read_bytes())["trainable_token_indices"]


def test_extending_first_and_then_launching_works_on_one_device(job):
    command = [
        RECIPES / "extend_then_launch.sh",
        RECIPES / "configs/one_device.yaml",
        RECIPES / "with_trainer.py",
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([*command, *job, "--steps", "2"], check=True, env=os.environ | {"PATH": path})
    assert_trained(job[2] / "trained")


def test_accelerate_reads_every_config():
    kinds = {path.stem: load_config_from_file(str(path)).distributed_type.value for path in RECIPES.glob("configs/*")}
    assert kinds == {
        "one_device": "NO",
        "ddp": "MULTI_GPU",
        "multi_node": "MULTI_GPU",
        "fsdp2": "FSDP",
        "deepspeed_zero3": "DEEPSPEED",
    }
