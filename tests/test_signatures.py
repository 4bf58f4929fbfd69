"""What `help()` and an editor show."""

import doctest
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import vocab_extender
from vocab_extender import Plan, Report, VocabExtender, api, audit, extend, extend_and_tokenize, propose
from vocab_extender.options import resolve_options

CALLS = [audit, propose, extend, extend_and_tokenize, VocabExtender]
METHODS = [vocab_extender.trim, VocabExtender.attach, Plan.apply, Plan.save, Plan.load, Report.save]


@pytest.mark.parametrize("call", CALLS + METHODS, ids=lambda call: call.__qualname__)
def test_every_argument_is_in_the_signature_and_under_args(call):
    parameters = {name: item for name, item in inspect.signature(call).parameters.items() if name != "self"}
    entries = inspect.getdoc(call).split("Args:\n")[1].split("\n\n")[0]
    assert re.findall(r"^    (\w+):", entries, re.M) == list(parameters)
    assert not any(item.kind == item.VAR_KEYWORD for item in parameters.values())


@pytest.mark.parametrize("call", CALLS[1:], ids=lambda call: call.__name__)
def test_the_calls_share_every_option_and_its_default(call):
    defaults = {name: item.default for name, item in inspect.signature(call).parameters.items()}
    defaults |= {"init": None, "pad_to_multiple_of": None} if call.__name__ == "propose" else {}  # It has no model.
    assert resolve_options({}).keys() <= defaults.keys() and resolve_options(defaults) == resolve_options({})


@pytest.mark.downloads
def test_the_docstring_examples_give_what_they_show():
    results = [doctest.testmod(module) for module in (api, inspect.getmodule(audit))]
    assert all(result.failed == 0 and result.attempted > 2 for result in results)


def test_the_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    assert vocab_extender.__version__ == project["version"]
