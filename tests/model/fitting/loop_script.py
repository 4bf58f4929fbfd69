"""Runs the recipe that it is given on a rank whose fit rounds in its own way, and compares the ranks."""

import os
import runpy
import sys
from pathlib import Path

import torch
from accelerate.utils import gather_object

from vocab_extender.extending import prepare

start_rows = prepare.start_rows


def start_rows_together(*arguments):
    rank = torch.distributed.get_rank()
    assert gather_object([rank]) == [0, 1]  # This fails if one rank waits while the other fits.
    rows = start_rows(*arguments)
    assert rows.values
    for values in rows.values.values():
        values += rank / 100
    return rows


prepare.start_rows = start_rows_together
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
model = runpy.run_path(sys.argv[0], run_name="__main__")["model"]
torch.save(model.state_dict(), Path(sys.argv[-1]).with_name(f"rank-{os.environ['RANK']}.pt"))
