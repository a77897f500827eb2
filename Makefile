# Every target does its own set-up. `make run ARGS="--port 9000"` passes flags on.
PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared/data
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: setup run test test-quick lint benchmark benchmark-features results check-install lock
setup: .venv/installed-runtime

run: setup
	$(BIN)/tokencx serve $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-quick: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow" $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-benchmarks
	$(BIN)/python -m benchmarks speed.explain $(DATA) $(ARGS)

# ARGS: --only FEATURE..., --through INTERFACE...
benchmark-features: .venv/installed-dev chromium
	$(BIN)/python -m benchmarks speed.features $(DATA) $(ARGS)

results: setup
	$(BIN)/python -m benchmarks.results_page

check-install: .venv/installed-dev
	$(BIN)/python -m tests.slow.install

# The widest set is resolved first and constrains the others, so all of them agree.
lock: .venv/installed-dev
	$(LOCK) pyproject.toml --group dev --group benchmarks -o requirements/benchmarks.lock $(ARGS)
	$(LOCK) pyproject.toml --group dev -c requirements/benchmarks.lock -o requirements/dev.lock
	$(LOCK) pyproject.toml -c requirements/benchmarks.lock -o requirements/runtime.lock

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"tokencx needs Python 3.11 or newer; name one with make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed-%: requirements/%.lock pyproject.toml | $(BIN)/python
	@echo "Installing requirements/$*.lock (the first time, torch takes a few minutes)"
	@$(INSTALL) --requirement $<
	@$(INSTALL) --editable .
	@touch $@

-include $(wildcard make/*.mk)
