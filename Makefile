# Each target installs what it needs into a virtual environment, once.
PYTHON ?= python3
VENV ?= .venv
# The release that the tests and the benchmarks are run with. The extra alone would take the newest.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
# Modules are compiled at their first import instead, and must not be compiled again by each process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint check docs dist bench extras
.NOTPARALLEL:

demo: $(VENV)/.has-base
	$(BIN)/fedtypes run

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Examples import JAX and PyTorch. ARGS=--update accepts changed signatures.
check: extras
	$(BIN)/fedtypes check examples --strict --lock examples/fedtypes.lock $(ARGS)

docs: $(VENV)/.has-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

dist: $(VENV)/.has-build
	rm -rf dist
	$(BIN)/python -m build

bench: extras
	$(BIN)/python benchmarks $(ARGS)

# With these, `make test` also runs the tests of Dask, JAX, Keras, PyTorch and privacy accounts.
extras: $(VENV)/.has-extras

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.has-extras: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[test,dask,jax,keras,lora,privacy]" "$(TORCH)"
	@touch $@ $(VENV)/.has-test

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	@touch $@
