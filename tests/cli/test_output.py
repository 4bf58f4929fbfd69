"""The command destroys nothing that it did not write, and leaves no litter."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_model, make_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender.cli import models, output


def files(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def write(**contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")


@pytest.fixture
def run(run):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    return run


def test_overwrite_replaces_our_files_and_leaves_the_rest(run):
    write(**{"tok/.git/HEAD": "ref", "tok/data.txt": "ž"})
    before = files("tok")
    code, _, errors = run("extend tok/data.txt --tokenizer tok --output tok --overwrite")
    changed = {Path(name).name for name, content in files("tok").items() if before.get(name) != content}
    assert code == 0 and "lacks rows" in errors and before.keys() <= files("tok").keys()
    changed -= {"special_tokens_map.json"}  # transformers 4 writes that too.
    assert changed == {"tokenizer.json", "tokenizer_config.json", "vocab_report.json", "vocab_report.html"}
    assert run("extend data.txt --model tok --output tok --overwrite --save-plan tok/plan.json")[0] == 0
    assert AutoModelForCausalLM.from_pretrained("tok").config.vocab_size == len(AutoTokenizer.from_pretrained("tok"))
    assert Path("tok/plan.json").exists()


@pytest.mark.parametrize(("target", "name"), [("out", "notes.txt"), ("tok --overwrite", "tokenizer.json")])
def test_what_appears_during_the_run_is_left_alone(run, monkeypatch, target, name):
    copy, seen = models.copy_companions, {}

    def meanwhile(*arguments, **options):
        write(**{f"{target.split()[0]}/{name}": "theirs"})
        seen.update({path: content for path, content in files().items() if ".vocab-extender-" not in path})
        copy(*arguments, **options)

    monkeypatch.setattr(models, "copy_companions", meanwhile)
    code, _, errors = run(f"extend data.txt --model tok --output {target}")
    assert code == 2 and "during the run" in errors and files() == seen


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("audit d.json --output d.json", "is an input"),
        ("audit d.json --output link.json", "is an input"),
        ("audit *.json --output ./d.json", "is an input"),
        ("audit data.txt --output tok/config.json", "no report or plan"),
        ("extend data.txt --save-plan data.txt", "is an input"),
        ("extend --tokens-file data.txt --save-plan data.txt", "is an input"),
        ("extend tok/vocab_report.json --output tok --overwrite", "is an input"),
        ("extend data.txt --model tok --output project --overwrite", "only a saved model"),
    ],
)
def test_no_input_and_no_file_of_the_users_is_overwritten(run, command, says):
    write(**{"d.json": '[{"text": "ž"}]', "tok/vocab_report.json": '[{"text": "ž"}]', "project/config.json": "mine"})
    Path("link.json").symlink_to("d.json")
    before = files()
    code, _, errors = run(f"{command} --tokenizer tok")
    assert (code, errors.count("\n"), files()) == (2, 1, before) and says in errors


def test_a_report_replaces_an_earlier_one(run):
    for name in "r.json", "r.html", "r.json", "r.html":
        assert run(f"audit data.txt --tokenizer tok --output {name}")[0] == 0
    assert "tok on data.txt" in Path("r.html").read_text("utf-8")


def test_the_folder_carries_the_sources_companions_and_nothing_private(run):
    companions = {
        "preprocessor_config.json": "{}",
        "chat_template.json": "{}",
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}]),
        "1_Pooling/config.json": "{}",
        "sentence_bert_config.json": "{}",
    }
    write(
        **{f"tok/{name}": text for name, text in companions.items()}, **{"tok/optimizer.pt": "", "p.txt": "mirabel ž"}
    )
    assert run("extend p.txt --model tok --output out")[0] == 0
    assert all(Path("out", name).read_text() == text for name, text in companions.items())
    assert not Path("out/optimizer.pt").exists() and not any(
        b"mirabel" in (data or b"") for data in files("out").values()
    )


@pytest.mark.downloads
def test_companions_come_from_the_hub_too(run):
    assert run("extend data.txt --model sentence-transformers/all-MiniLM-L6-v2 --output out")[0] == 0
    assert json.loads(Path("out/1_Pooling/config.json").read_bytes())["pooling_mode_mean_tokens"]


def test_a_failure_between_two_files_puts_the_old_ones_back(run, monkeypatch):
    put, before = output._put, files()

    def failing(source, *rest):
        put(source, *rest)
        if source.name == "tokenizer.json":
            raise OSError("gone")

    monkeypatch.setattr(output, "_put", failing)
    assert run("extend data.txt --model tok --output tok --overwrite")[0] == 2 and files() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "code", "says"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))", 2, "Cannot write out"),
        ("models.copy_companions = lambda *_, **__: os.kill(os.getpid(), 15)", 128 + signal.SIGTERM, "SIGTERM"),
    ],
    ids=["full disk", "SIGTERM"],
)
def test_being_stopped_while_saving_gives_one_line_and_no_litter(run, monkeypatch, setup, code, says):
    script = f"import os, resource\nfrom vocab_extender.cli import app, models\n{setup}\napp.main()"
    for name in "HF_DATASETS_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_PROGRESS_BARS":
        monkeypatch.setenv(name, "1")
    before, command = files(), [sys.executable, "-c", script, "extend", "data.txt", "--model", "tok", "--output", "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), files()) == (code, 1, before) and says in done.stderr
