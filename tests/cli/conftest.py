import sys
import warnings
from pathlib import Path

import pytest
from helpers import CLEAN, LOSSY, make_tokenizer

from vocab_extender.cli.app import main

LINES = "\n".join([*LOSSY, *CLEAN, "NA", "null", "007", 'a "b"; c']) + "\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command's real entry point, and returns its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    make_tokenizer("bpe").save_pretrained("tok")
    Path("data.txt").write_text(LINES, encoding="utf-8")

    def run(command):
        monkeypatch.setattr(
            sys, "argv", ["vocab-extender", *(command.split() if isinstance(command, str) else command)]
        )
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run
