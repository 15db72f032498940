PYTHON ?= python3
# For an older driver: TORCH=installed takes the torch that $(PYTHON) has, TORCH=2.8.0 another
# version, and TORCH_INDEX=URL another build.
TORCH ?= 2.13.0
TORCH_INDEX ?=

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
TORCH_FOLDER := import os, torch; print(os.path.dirname(torch.__path__[0]))

.PHONY: run setup test test-all lint docs bench bench-gpu bench-all

# Extra flags go to Snakemake: make ARGS="--configfile config/tiny.yaml"
run: setup
	$(BIN)/python -m snakemake $(ARGS)

setup: $(VENV)/.installed

test: setup
	$(PYTEST) -m "not long"

test-all: setup
	$(PYTEST)

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules

docs: setup
	$(BIN)/python -m trunkline.studies.reference config/README.md

bench: setup
	$(BIN)/python benchmarks/speed/run.py

bench-gpu: setup
	$(BIN)/python benchmarks/speed/run.py gpu

bench-all: bench
	$(BIN)/python benchmarks/budget_regret.py
	$(BIN)/python benchmarks/workflow_times.py
	$(BIN)/python benchmarks/interval_coverage.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/race_regret.py
	$(BIN)/python benchmarks/race_on_real_runs.py
	$(BIN)/python benchmarks/preparation.py
	$(BIN)/python benchmarks/log_import.py
	$(BIN)/python benchmarks/boundary_repeats.py

# Torch is chosen once. To choose again, delete .venv.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Trunkline needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
ifeq ($(TORCH),installed)
	@$(PYTHON) -c 'import importlib.util, sys; importlib.util.find_spec("torch") or sys.exit("TORCH=installed, but " + sys.executable + " has no torch")'
	$(PYTHON) -c '$(TORCH_FOLDER)' > "$$($(BIN)/python -c '$(SITE_PACKAGES)')/installed-torch.pth"
else
	$(PIP) torch==$(TORCH) $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)')
endif
	touch $@

$(VENV)/.installed: pyproject.toml envs/constraints.txt | $(VENV)/.torch
	$(PIP) --constraint envs/constraints.txt --editable '.[test]'
	touch $@

$(VENV)/.linters: $(VENV)/.installed
	$(PIP) --constraint envs/constraints.txt --editable '.[lint]'
	touch $@
