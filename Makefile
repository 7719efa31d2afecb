# Each target sets up what it needs in a local virtual environment. See docs/internals/development.md.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --no-compile --disable-pip-version-check
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc src -type f -not -name '*.pyc')
export PATH := $(BIN):$(PATH)
# Packages are installed without bytecode, so each new process would compile all of torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-torch stress lint docs figures dist bench bench-docs
.SECONDARY:
.NOTPARALLEL:

demo: $(VENV)/fastoptim $(VENV)/group-demo
	@"$(BIN)/python" examples/digits.py

test: $(VENV)/fastoptim $(VENV)/group-test
	@"$(BIN)/pytest" --quiet --ignore tests/with_torch --ignore tests/with_mpi $(ARGS)

test-torch: $(VENV)/fastoptim $(VENV)/group-test $(VENV)/group-test-torch
	@"$(BIN)/pytest" --quiet tests/with_torch tests/with_mpi $(ARGS)

stress: $(VENV)/fastoptim $(VENV)/group-test-portable
	@FASTOPTIM_STRESS=long "$(BIN)/pytest" --verbose tests/api/test_stress.py tests/api/test_stateful.py $(ARGS)

lint: $(VENV)/fastoptim $(VENV)/group-lint $(VENV)/group-torch
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/cython-lint" src/fastoptim/_core/*.p[xy][dx]
	"$(BIN)/clang-format" --dry-run --Werror $$(find csrc tests benchmarks -name '*.[ch]')

docs: $(VENV)/fastoptim $(VENV)/group-test-portable
	@"$(BIN)/python" docs/api_reference.py

figures: $(VENV)/fastoptim $(VENV)/group-test
	for name in paths loss_curves averages diagnosis factorization deblurring; do \
	  "$(BIN)/python" examples/$$name.py docs/images/$$name.png || exit 1; \
	done

# `build` makes the wheel from the sdist, which shows that the sdist is whole.
dist: $(VENV)/group-dist
	@rm -rf dist
	"$(BIN)/python" -m build --outdir dist/unrepaired
	"$(BIN)/auditwheel" repair --wheel-dir dist dist/unrepaired/*.whl
	@mv dist/unrepaired/*.tar.gz dist && rm -r dist/unrepaired && ls -l dist

# A peer that does not install is reported as missing.
bench: $(VENV)/fastoptim $(VENV)/group-bench
	-@$(MAKE) --no-print-directory --keep-going $(VENV)/group-torch $(VENV)/group-peers
	@"$(BIN)/python" -m benchmarks $(ARGS)

bench-docs: $(VENV)/fastoptim $(VENV)/group-bench $(VENV)/group-torch $(VENV)/group-peers
	@"$(BIN)/python" -m benchmarks.publish $(ARGS)

$(VENV)/ready:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "fastoptim needs Python 3.11 or later: try make PYTHON=python3.11"; exit 1; }
	@echo "Creating a virtual environment in $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) 'pip>=25.1'
	@touch $@

$(VENV)/group-%: pyproject.toml | $(VENV)/ready
	@echo "Installing the '$*' dependencies"
	@DS_ACCELERATOR=cpu $(INSTALL) --group $*
	@touch $@

$(VENV)/fastoptim: $(SOURCES) | $(VENV)/ready
	@echo "Compiling and installing fastoptim"
	@$(INSTALL) .
	@touch $@
