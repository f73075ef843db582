# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test demo lint bench wheel-check clean

# The tests compile thousands of tiny XLA programs, and optimizing them takes most of the time.
# `make test QUICK_XLA=0` compiles as users do.
QUICK_XLA ?= 1

test: $(VENV)/.dev
	JAX_DISABLE_MOST_OPTIMIZATIONS=$(QUICK_XLA) OMP_NUM_THREADS=2 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

demo: $(VENV)/.dev
	$(BIN)/python examples/digits.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p unified_api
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
