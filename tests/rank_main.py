"""Runs a script on one rank for `helpers.launch`. The ranks get different hash seeds, and a clean exit."""

import os
import runpy
import sys
from pathlib import Path

if "PYTHONHASHSEED" not in os.environ:  # A launcher gives all ranks one environment.
    seed = str(1 + int(os.environ["RANK"]))
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"PYTHONHASHSEED": seed})

del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")

# Gloo's threads outlive `destroy_process_group` while anything holds the group. One that frees a tensor as Python shuts
# down aborts the process (pytorch/pytorch#179291). So a script that ran to its end leaves without that shutdown.
sys.stdout.flush()
sys.stderr.flush()
os._exit(0)
