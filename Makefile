PYTHON ?= python3
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

.PHONY: demo docs test quick test-oldest test-gpu lint

demo: .venv/installed
	$(BIN)/python examples/masked_lm.py

# The pages link to the examples and the recipes, so those are part of the site.
docs: .venv/installed
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md docs examples recipes build/pages
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

test: .venv/installed
	$(PYTEST)

# Offline and with an empty cache, so that a test that downloads cannot go unmarked.
quick: .venv/installed
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=.venv/no-models $(PYTEST) -m "not slow and not heavy and not downloads" \
		--one-case --hypothesis-profile quick

test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(PYTEST) -m "not slow and not downloads"
	$(PYTEST) -m slow tests/test_guarantees.py tests/trainer/test_sentence_transformers.py

# On the machine's own Python, which has torch, transformers and peft. WHEELS is a folder with all else that it lacks.
test-gpu: export HF_HUB_OFFLINE := 1
test-gpu: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/.venv-gpu
test-gpu:
	$(if $(WHEELS),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target .venv-gpu $(WHEELS)/*.whl)
	$(PYTHON) -c "import torch; print('On', torch.cuda.get_device_name(), 'with torch', torch.__version__)"
	$(PYTHON) -m pytest tests/model/test_cuda.py tests/trainer/test_twins.py tests/trainer/test_rows.py -k "not two_ranks"
	$(PYTHON) benchmarks/fit_speed.py
	$(PYTHON) benchmarks/memory.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/deepspeed deepspeed
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/tokenizers-1 "tokenizers>=1,<2"
	touch $@

.venv-oldest/installed: pyproject.toml constraints.txt constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints.txt --constraint constraints-oldest.txt torch
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints.txt --constraint constraints-oldest.txt \
		--editable ".[peft,trl,sentence-transformers,jieba]" \
		hypothesis openpyxl optuna pytest pytest-xdist tensorboard
	touch $@
