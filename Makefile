PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py $(shell find src -name '*.py' -o -name '*.pxd')

.PHONY: run test lint build docs asan tsan check-installs

# make run FILE=path trains on that Parquet file or folder instead. Any other file goes to the device and back.
run: $(VENV)/.extra-examples build
	@if [ -f "$$FILE" ] && ! head -c 4 "$$FILE" | grep -qa PAR1; then example=round_trip; else example=train; fi; \
	$(BIN)/python examples/$$example.py $(if $(FILE),"$$FILE")

test: $(VENV)/.extra-test build
	$(BIN)/pytest -q

LINT_EXTRA ?= lint
lint: $(VENV)/.extra-$(LINT_EXTRA)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

build: $(VENV)/.built

docs: $(VENV)/.extra-test build
	$(BIN)/python tools/api_reference.py
	$(BIN)/python tools/chart.py

# The tests and a soak, on a build with GCC's AddressSanitizer or ThreadSanitizer. TESTS=path chooses others.
TESTS ?= tests/memory tests/backends tests/transfer tests/files tests/parquet tests/cli/test_soak.py::test_a_short_soak
# The sanitizers multiply the memory that these take, or measure.
SELECTION := not gibibytes and not host_memory_does_not_grow
asan: SANITIZER := address
tsan: SANITIZER := thread
asan tsan: $(VENV)/.extra-test
	MEMFERRY_SANITIZER=$(SANITIZER) $(BIN)/python setup.py --quiet build -b build/$@ --build-lib build/$@/lib
	SOAK_SECONDS=60 tools/sanitized $@ $(BIN)/python -m pytest -q --timeout 900 -k "$(SELECTION)" $(TESTS)

# Installs a wheel, an sdist and a git URL into clean environments, and checks other versions of CUDA.
check-installs: $(VENV)/.extra-test build
	$(BIN)/pytest -q -o pythonpath=tools tools

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip "setuptools>=77" "cython>=3.3" "numpy>=2.3.2"

$(VENV)/.built: $(SOURCES) | $(BIN)/python
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

# Installing compiles the modules too.
$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-build-isolation --editable ".[$*]"
	touch $@ $(VENV)/.built
