"""The command destroys nothing that it did not write, and leaves no litter."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from helpers import make_model, make_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender.cli import models, scratch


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


@pytest.mark.heavy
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

    monkeypatch.setattr("vocab_extender.cli.extend.copy_companions", meanwhile)
    code, _, errors = run(f"extend data.txt --model tok --output {target}")
    assert code == 2 and "during the run" in errors and files() == seen


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("audit d.json --output d.json", "is an input"),
        ("audit d.json --output link.json", "is an input"),
        ("audit *.json --output ./d.json", "is an input"),
        ("audit data.txt --output tok/config.json", "is no report"),
        ("audit data.txt --output theirs.json", "is no report"),
        ("extend data.txt --save-plan theirs.json", "is no plan"),
        ("extend data.txt --model none --output o --save-plan o/tokenizer.json", "what --output writes"),
        ("extend data.txt --model none --output o --save-plan tok/../o/Config.json", "what --output writes"),
        ("extend data.txt --model none --output o.json --save-plan o.json", "what --output writes"),
        ("extend tok/vocab.txt --output tok --overwrite", "is an input"),
        ("extend data.txt --save-plan data.txt", "is an input"),
        ("extend --tokens-file data.txt --save-plan data.txt", "is an input"),
        ("extend tok/vocab_report.json --output tok --overwrite", "is an input"),
        ("extend data.txt --model tok --output project --overwrite", "only a saved model"),
    ],
)
def test_no_input_and_no_file_of_the_users_is_overwritten(run, command, says):
    write(**{"d.json": '[{"text": "ž"}]', "tok/vocab_report.json": '[{"text": "ž"}]', "project/config.json": "mine"})
    write(**{"theirs.json": '{"format_version": 1, "metrics": {}}', "tok/vocab.txt": "ž"})
    Path("link.json").symlink_to("d.json")
    before = files()
    code, _, errors = run(f"{command} --tokenizer tok")
    assert (code, errors.count("\n"), files()) == (2, 1, before) and says in errors


def test_a_report_replaces_an_earlier_one(run):
    for name in "r.json", "r.html", "r.json", "r.html":
        assert run(f"audit data.txt --tokenizer tok --output {name}")[0] == 0
    assert "tok on data.txt" in Path("r.html").read_text("utf-8")


def test_a_plan_and_a_report_replace_only_their_own_kind(run):
    audit, plan = "audit data.txt --tokenizer tok --output", "extend data.txt --tokenizer tok --save-plan"
    for command in [f"{plan} p.json", f"{audit} r.json --tokenizer ./tok", f"{audit} r.json"] * 2:
        assert run(command)[0] == 0
    before = files()
    assert run(f"{plan} r.json")[0] == run(f"{audit} p.json")[0] == 2 and files() == before


def another_model():
    tokenizer = make_tokenizer("wordpiece")
    tokenizer.chat_template = {"default": "old", "tools": "older"}
    tokenizer.save_pretrained("out")
    make_model(tokenizer).save_pretrained("out", max_shard_size=5000)
    stale = ["pytorch_model.bin", "adapter_config.json", "adapter_model.safetensors", "spiece.model", "vocab.txt"]
    stale += ["added_tokens.json", "preprocessor_config.json", "1_Pooling/config.json"]
    write(**{f"out/{name}": "{}" for name in stale}, **{"out/modules.json": '[{"path": "1_Pooling"}]'})


def test_an_overwritten_folder_holds_the_new_model_alone_and_the_users_files(run):
    another_model()
    mine = ["README.md", "model-best.safetensors", "runs/config.json", "checkpoint-5/model.safetensors"]
    write(**{f"{folder}/{name}": "mine" for name in mine for folder in ("out", "expected")})
    for target in "out", "expected":
        assert run(f"extend data.txt --model tok --output {target} --overwrite")[0] == 0
    assert {name.replace("out", "expected", 1): data for name, data in files("out").items()} == files("expected")
    assert AutoTokenizer.from_pretrained("out").chat_template is None and Path("out/runs/config.json").exists()


def test_a_failure_brings_the_other_model_back(run):
    another_model()
    Path("out/vocab_report.json").mkdir()  # The last file cannot be put in place.
    before = files()
    assert run("extend data.txt --model tok --output out --overwrite")[0] == 2 and files() == before


@pytest.fixture
def windows(monkeypatch, tmp_path):
    """A file that this process has open or mapped cannot be deleted, renamed or replaced."""

    def guarded(call):
        def wrapper(*paths, dir_fd=None, **options):
            folder = "." if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
            held = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
            held |= {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
            if held & {os.path.realpath(Path(folder, path)) for path in paths}:
                raise PermissionError(13, "The file is being used", str(paths[0]))
            return call(*paths, **options, **({} if dir_fd is None else {"dir_fd": dir_fd}))

        return wrapper

    (tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    for name in "unlink", "remove", "rename", "replace":
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("audit c.csv --tokenizer tok --output r.json", 0),
        ("audit c.csv --tokenizer tok --column none", 2),
        ("extend c.csv --model tok --output tok --overwrite", 0),
    ],
)
def test_under_windows_rules_it_works_and_leaves_no_litter(run, windows, command, code):
    write(**{"c.csv": "text,label\nthe ž dog,1\nthe fox,0\n"})
    result = run(command)
    assert result[0] == code and "being used" not in result[2]
    assert not list(Path().rglob(".vocab-extender-*")) and not list(Path("temp").rglob("*.arrow"))


@pytest.mark.parametrize("flag", [r"--token \n", r"--special-token \r\n", r"--token a --exclude \t"])
def test_an_escape_that_the_shell_left_alone_is_explained(run, flag):
    code, _, errors = run(f"extend {flag} --tokenizer tok --output out")
    assert code == 2 and f"$'{flag.split()[-1]}'" in errors and not Path("out").exists()
    assert run(r"extend --token \nabla --tokenizer tok --output out")[0] == 0


@pytest.mark.parametrize("place", ["models.load_tokenizer", "readers.dataset._load"])
@pytest.mark.parametrize("allocate", [bytearray, pyarrow.allocate_buffer])
def test_running_out_of_memory_gives_one_line_with_the_cause(run, monkeypatch, place, allocate):
    monkeypatch.setattr(f"vocab_extender.cli.{place}", lambda *_: allocate(2**60))
    code, _, errors = run("audit data.txt --tokenizer tok")
    assert (code, errors.count("\n")) == (2, 1) and "out of memory" in errors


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
    move, before = scratch._move, files()

    def failing(source, target):
        move(source, target)
        if source.parts[-2:] == ("new", "tokenizer.json"):
            raise OSError("gone")

    monkeypatch.setattr(scratch, "_move", failing)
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


def test_a_converted_model_that_no_longer_fits_is_kept_and_named(run):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    Path("tok/onnx").mkdir()
    Path("tok/onnx/model.onnx").write_text("mine")
    code, _, errors = run("trim data.txt --model tok --output tok --overwrite")
    assert code == 0 and "model.onnx in tok stayed" in errors and Path("tok/onnx/model.onnx").read_text() == "mine"
