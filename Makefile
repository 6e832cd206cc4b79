PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py $(shell find src -name '*.py' -o -name '*.pxd')

.PHONY: run test lint build

# make run FILE=path trains on that Parquet file or folder instead. Any other file goes to the device and back.
run: $(VENV)/.extra-examples build
	@if [ -f "$$FILE" ] && ! head -c 4 "$$FILE" | grep -qa PAR1; then example=round_trip; else example=train; fi; \
	$(BIN)/python examples/$$example.py $(if $(FILE),"$$FILE")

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
