"""The manual's code runs and prints what it shows, and its lists are complete."""

import argparse
import ast
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from accelerate.commands.launch import launch_command_parser
from datasets import Dataset
from helpers import LOSSY, make_args, make_model, make_tokenizer, round_trip
from transformers import AutoTokenizer, Trainer
from typer.main import get_command

from vocab_extender.cli.app import app, main

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/vocab_extender"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "recipes/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def commands(page):
    lines = (line for code in blocks(page, "sh") for line in code.replace("\\\n", "").splitlines())
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def reads_data(words):
    return words[0] == "vocab-extender" and words[1] not in ("export", "trim", "check")


def each_page(has=bool):
    return pytest.mark.parametrize("page", [page for page in PAGES if has(page)], ids=lambda page: page.name)


@each_page()
def test_every_block_is_of_a_kind_that_is_checked(page):
    assert set(re.findall(r"^```(\w*)\n.*?^```", page.read_text("utf-8"), re.S | re.M)) <= {"python", "sh", "text"}


def readers_objects():
    """What the README takes for granted: a model with its data."""
    tokenizer, train = make_tokenizer("bpe"), Dataset.from_dict({"text": LOSSY})
    return dict(Trainer=Trainer, model=make_model(tokenizer), args=make_args("out"), train=train, tokenizer=tokenizer)  # noqa: C408


@pytest.mark.downloads
@each_page(lambda page: blocks(page, "python"))
def test_python_blocks_print_what_they_show(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, text = readers_objects(), page.read_text("utf-8")
    for code in blocks(page, "python"):
        exec(code, names)
        output = re.match(r"```[^`]*```text\n(.*?)```", text[text.index(code) + len(code) :], re.S)
        shown = re.findall(r"print\(.*\)  # (.*)", code) or (output[1].splitlines() if output else [])
        printed = capsys.readouterr().out.splitlines()
        assert shown, f"This block shows no result:\n{code}"
        assert [line for line in shown if line not in printed] == [], printed


@pytest.mark.downloads
@each_page(lambda page: any(map(reads_data, commands(page))))
def test_our_commands_find_and_mend_the_loss(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    Path("data.csv").write_text("text\na{b}\n")
    Path("words.txt").write_text("zorb\n")
    for words in filter(reads_data, commands(page)):
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as exit:
            main()
        assert exit.value.code == 0 and re.search(r"Rows with unknown text +1\b", capsys.readouterr().out)
        if "--output" in words:
            output = Path(words[words.index("--output") + 1])
            assert output.is_file() or round_trip(AutoTokenizer.from_pretrained(output), "a{b}") == "a{b}"


def assert_script_takes(script, arguments, monkeypatch):
    """These run for hours, so each is stopped once it has accepted its arguments."""
    parse = argparse.ArgumentParser.parse_args
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="accepted"):
        patch.setattr(
            argparse.ArgumentParser, "parse_args", lambda parser: parse(parser, arguments) and sys.exit("accepted")
        )
        patch.syspath_prepend(Path(script).parent)
        runpy.run_path(script, run_name="__main__")


@pytest.mark.slow
@each_page(commands)
def test_other_commands_exist_and_take_their_arguments(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for words in commands(page):
        program, *arguments = (word for word in words if not re.match("[A-Z]+=", word))
        if program == "make":
            subprocess.run([program, "--dry-run", *arguments], check=True, capture_output=True)
        elif program.startswith("llama-"):
            continue  # The next test has these.
        elif program == "vocab-extender":
            get_command(app).commands[arguments[0]].make_context(arguments[0], arguments[1:])
        elif words[:2] == ["python", "-c"]:
            subprocess.run([sys.executable, *arguments[:2]], check=True, capture_output=True)
        elif program == "python":
            assert_script_takes(arguments[0], arguments[1:], monkeypatch)
        elif program == "accelerate":
            launch = launch_command_parser().parse_args(arguments[1:])
            assert Path(launch.config_file).is_file()
            assert_script_takes(launch.training_script, launch.training_script_args, monkeypatch)
        else:
            assert os.access(program, os.X_OK) and all(Path(path).is_file() for path in arguments[:2])


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not on the path")
def test_llama_cpps_programs_take_their_arguments():
    found = [words for page in PAGES for words in commands(page) if words[0].startswith("llama-")]
    assert found and all(subprocess.run([*words, "--help"], capture_output=True).returncode == 0 for words in found)


@each_page()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def words_in(node):
    return "\0".join(n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str))


def test_troubleshooting_quotes_messages_that_exist():
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8").split("## Errors of other libraries")[0]
    quoted = [text for cell in re.findall(r"^\| (`.*?) \|", page, re.M) for text in re.findall("`(.*?)`", cell)]
    source = "\0".join(words_in(ast.parse(path.read_bytes())) for path in SOURCE.rglob("*.py"))
    assert quoted and [text for text in quoted if text not in source] == []


def test_imports_go_one_way_as_the_layout_says():
    layout = (ROOT / "docs/internals.md").read_text("utf-8").split("## Layout")[1].split("## ")[0]
    lines = re.findall(r"^\| (`.*?) \|", layout, re.M)
    level = {name: index for index, line in enumerate(lines) for name in re.findall(r"`(\w+)", line)}
    upward = [
        (path.name, name)
        for path in SOURCE.rglob("*.py")
        if len(parts := path.relative_to(SOURCE).with_suffix("").parts) > 1 or path.stem != "__init__"
        for name in re.findall(rf"from \.{{{len(parts)}}}(\w+)", path.read_text("utf-8"))
        if level[name] > level[parts[0]]
    ]
    assert upward == []


@each_page(lambda page: page.parent.name == "guides")
def test_a_guide_opens_with_whom_it_is_for_and_is_listed(page):
    assert page.read_text("utf-8").split("\n")[2].startswith("This guide is for people")
    assert all(f"docs/guides/{page.name}" in (ROOT / name).read_text("utf-8") for name in ("README.md", "mkdocs.yml"))


def test_the_files_that_internals_names_exist():
    named = re.findall(r"`((?!tests/)[\w/]+\.py)`", (ROOT / "docs/internals.md").read_text("utf-8"))
    assert named and [name for name in named if not (SOURCE / name).is_file()] == []
