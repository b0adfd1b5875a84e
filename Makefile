PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: run test test-all test-quick test-gpu lint

run: .venv/installed
	$(BIN)/python -m server $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

test-all: lint
	$(PYTEST) --all-cases $(ARGS)

test-quick: lint
	$(PYTEST) -m "not slow" $(ARGS)

test-gpu: .venv/installed-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'there is no CUDA device'"
	$(BIN)/python -m pytest tests/worker/gpu --all-cases $(ARGS)
	$(BIN)/python -m bench.gpu --seconds 3600

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An editable install also compiles the kernels, so it is repeated when they change.
.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard worker/kernels/csrc/*) | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml setup.py constraints.txt $(wildcard worker/kernels/csrc/*) | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev,ray,triton]"
	touch $@ .venv/installed
