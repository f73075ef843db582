# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test test-slow test-torch test-all demo lint bench wheel-check clean

THREADS := 2
# Dozens of tests start Python anew, and without cached bytecode each would compile the library.
PYTEST = OMP_NUM_THREADS=$(THREADS) OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest -q -rfEs -n auto --dist worksteal

# tests/conftest.py has the rules for which tests are slow.
test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

# Every test that takes a mode, in PyTorch's. Its threads spin, which would starve the other workers.
test-torch: THREADS := 1
test-torch: $(VENV)/.dev
	$(PYTEST) --ua-modes torch -k "torch-eager or torch-traced"

test-all: test test-slow test-torch

demo: $(VENV)/.dev
	$(BIN)/python examples/digits.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p unified_api -m _unified_api_pytest
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.science
	$(BIN)/python -m benchmarks.cliffs
	$(BIN)/python -m benchmarks.threads
	$(BIN)/python -m benchmarks.first_calls

wheel-check: $(VENV)/.dev
	$(BIN)/python tests/try_wheel.py

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev $(VENV)/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(subst .,,$(@F))]"
	touch $@
