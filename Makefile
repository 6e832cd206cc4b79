PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py $(shell find src -name '*.py' -o -name '*.pxd')

.PHONY: run test lint build

# make run FILE=path moves that file instead of the sample data.
run: $(VENV)/.extra-examples build
	$(BIN)/python examples/round_trip.py $(if $(FILE),"$$FILE")

test: $(VENV)/.extra-test build
	$(BIN)/pytest -q

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

build: $(VENV)/.built

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip "setuptools>=77" "cython>=3.1" "numpy>=2"

$(VENV)/.built: $(SOURCES) | $(BIN)/python
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-build-isolation --editable ".[$*]"
	touch $@
