"""The manual's code runs, and prints what its comments say."""

import re
import shlex
import sys
import warnings
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import LOSSY, make_args, make_model, make_tokenizer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer

from vocab_extender import extend
from vocab_extender.cli.app import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "recipes/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [code for page in PAGES for code in re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.splitlines()[-1][:30])
def test_python_blocks(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tokenizer = make_tokenizer("bpe")
    make_model(tokenizer).save_pretrained("base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), LoraConfig(task_type="CAUSAL_LM"))
    extend(LOSSY, tokenizer, model)
    for part in model, tokenizer:
        part.save_pretrained("my-adapter")
    train = Dataset.from_dict({"text": LOSSY})
    names = {
        "Trainer": Trainer,
        "model": model,
        "args": make_args("out"),
        "train": train,
        "tokenizer": tokenizer,
    }
    exec(code, names)
    printed = capsys.readouterr().out.splitlines()
    assert all(line in printed for line in re.findall(r"print\(.*\)  # (.*)", code))


@pytest.mark.parametrize(
    "line", sorted({line for code in blocks("sh") for line in re.findall("^vocab-extender .*", code, re.M)})
)
def test_commands(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    monkeypatch.setattr(sys, "argv", shlex.split(line))
    Path("data.csv").write_text("text\na{b}\n")
    with pytest.raises(SystemExit) as exit:
        main()
    assert exit.value.code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
