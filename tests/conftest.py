import importlib.util

import pytest
import transformers
from helpers import FAMILIES, make_tokenizer
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=5)
settings.load_profile("seeded")
if importlib.util.find_spec("datasets"):  # The CUDA tests run without it.
    importlib.import_module("datasets").disable_progress_bars()
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="Run only the first case of each test.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        firsts = {}
        for item in items:
            firsts.setdefault((item.path, item.originalname), item)
        items[:] = firsts.values()


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def tokenizer(family):
    return make_tokenizer(family)
