"""A run that is killed while it swaps files leaves no mixed folder that loads, and the next run tidies up."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from helpers import make_model, make_tokenizer, python
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
IS_VERSION_4 = transformers.__version__.startswith("4.")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends SIGKILL")]

# Each process swaps the model in a folder of its own, and is killed one step later than the last.
KILLER = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from vocab_extender.cli.output import new_folder

def die_at(step):
    steps = itertools.count()
    def hook(event, _):
        if event in ("os.rename", "os.remove") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for step in itertools.count():
    shutil.copytree("old", f"runs/{step}")
    if not os.fork():
        with new_folder(Path(f"runs/{step}"), True, []) as folder:
            shutil.copytree("new", folder, dirs_exist_ok=True)
            die_at(step)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and ".vocab-extender-" not in str(path))
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def loads(kind, folder):
    try:
        kind.from_pretrained(folder)
    except (OSError, json.JSONDecodeError):
        return False
    return True


def test_a_kill_at_any_step_leaves_the_old_model_the_new_one_or_nothing_that_loads(run):
    for name, family, shard in ("old", "wordpiece", 20_000), ("new", "bpe", "1GB"):
        make_tokenizer(family).save_pretrained(name)
        make_model(make_tokenizer(family)).save_pretrained(name, max_shard_size=shard)
    Path("old/notes.txt").write_text("mine")
    old, new = contents("old"), contents("new") | {Path("notes.txt"): b"mine"}
    python("-c", KILLER)

    outcomes = []
    for folder in Path("runs").iterdir():
        now = contents(folder)
        outcomes.append("old" if now == old else "new" if now == new else "neither")
        if outcomes[-1] == "neither":
            assert not loads(AutoModelForCausalLM, folder)
            # transformers 4 loads a tokenizer without reading config.json, so there a whole one may still load.
            tokenizers = [[files.get(Path(name)) for name in TOKENIZER] for files in (now, old, new)]
            assert not loads(AutoTokenizer, folder) or (IS_VERSION_4 and tokenizers[0] in tokenizers[1:])
        code, _, errors = run(f"extend data.txt --tokenizer tok --output {folder}")
        assert code == 2 and ("put back" in errors) == (outcomes[-1] == "neither")
        assert contents(folder) == (new if outcomes[-1] == "new" else old) and not list(folder.glob(".*"))
    assert {"old", "new"} < set(outcomes) and outcomes.count("neither") > 5


def test_the_folder_of_a_live_run_is_left_alone(run):
    script = "import sys, pathlib, vocab_extender.cli.scratch as s\nwith s.scratch_folder(pathlib.Path('tok')) as f:"
    script += " print(f, flush=True); sys.stdin.read()"
    command = "extend data.txt --tokenizer tok --output tok --overwrite"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as live:
        folder = Path(live.stdout.readline().decode().strip())
        assert run(command)[0] == 0 and folder.name and folder.is_dir()
        live.kill()
    assert folder.is_dir() and run(command)[0] == 0 and not list(Path("tok").glob(".*"))
