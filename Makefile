# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test test-slow test-all demo lint bench wheel-check clean

PYTEST := OMP_NUM_THREADS=2 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

# XLA compiles as it does for users, which takes most of the time. So `test` runs a slice.
test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

test-all: test test-slow

demo: $(VENV)/.dev
	$(BIN)/python examples/digits.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p unified_api -m _unified_api_pytest
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed

wheel-check: $(VENV)/.dev
	$(BIN)/python tests/try_wheel.py

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev $(VENV)/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(subst .,,$(@F))]"
	touch $@
