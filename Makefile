PYTHON ?= python3
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test quick test-oldest lint

demo: .venv/installed
	$(BIN)/python examples/masked_lm.py

test: .venv/installed
	$(PYTEST)

# Offline and with an empty cache, so that a test that downloads cannot go unmarked.
quick: .venv/installed
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=.venv/no-models $(PYTEST) -m "not slow and not downloads" \
		--one-case --hypothesis-profile quick

test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(PYTEST) -m "not slow and not downloads"
	$(PYTEST) -m slow tests/test_guarantees.py tests/trainer/test_sentence_transformers.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/deepspeed deepspeed
	touch $@

.venv-oldest/installed: pyproject.toml constraints.txt constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints.txt --constraint constraints-oldest.txt torch
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints.txt --constraint constraints-oldest.txt \
		--editable ".[peft,trl,sentence-transformers,jieba]" \
		hypothesis openpyxl optuna pytest pytest-xdist tensorboard
	touch $@
