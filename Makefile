# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc src -type f -not -name '*.pyc')
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-torch lint bench
.SECONDARY:

demo: $(VENV)/fastoptim $(VENV)/group-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/fastoptim $(VENV)/group-test
	$(BIN)/python -m pytest --ignore tests/with_torch --ignore tests/with_mpi

test-torch: $(VENV)/fastoptim $(VENV)/group-test $(VENV)/group-torch $(VENV)/group-distributed
	$(BIN)/python -m pytest tests/with_torch tests/with_mpi

lint: $(VENV)/fastoptim $(VENV)/group-lint $(VENV)/group-torch
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/cython-lint src/fastoptim/*.pyx src/fastoptim/binding/*
	$(BIN)/clang-format --dry-run --Werror $(shell git ls-files '*.c' '*.h')

# A peer that does not install is reported as missing.
bench: $(VENV)/fastoptim $(VENV)/group-bench
	-$(MAKE) --keep-going $(VENV)/group-torch $(VENV)/group-peers
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	@touch $@

$(VENV)/group-%: pyproject.toml | $(VENV)/ready
	DS_ACCELERATOR=cpu $(INSTALL) --group $*
	@touch $@

$(VENV)/fastoptim: $(SOURCES) | $(VENV)/ready
	$(INSTALL) .
	@touch $@
