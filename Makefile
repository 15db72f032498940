PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint envs/constraints.txt

.PHONY: run setup test lint bench

# Extra flags go to Snakemake: make ARGS="--configfile config/tiny.yaml"
run: setup
	$(BIN)/snakemake $(ARGS)

setup: $(VENV)/.installed

test: setup
	$(BIN)/python -m pytest

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules

bench: setup
	$(BIN)/python benchmarks/workflow_times.py
	$(BIN)/python benchmarks/interval_coverage.py

$(VENV)/.installed: pyproject.toml envs/constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Trunkline needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[test]'
	touch $@

$(VENV)/.linters: $(VENV)/.installed
	$(PIP) --editable '.[lint]'
	touch $@
