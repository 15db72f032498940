PYTHON ?= python3
# For an older driver: TORCH=installed takes the torch that $(PYTHON) has, TORCH=2.8.0 another
# version, and TORCH_INDEX=URL another build.
TORCH ?= 2.13.0
TORCH_INDEX ?=
# The one that PyPI's build of that torch brings.
TRITON := 3.7.1

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
TORCH_FOLDER := import os, torch; print(os.path.dirname(torch.__path__[0]))

# The Python of the node that `make gpu-kit` gathers wheels for.
NODE_PYTHON_VERSION ?= 3.12
NODE_MACHINE ?= x86_64
KIT := .gpu-kit
GPU_RESULTS ?= results/gpu-check
ON_NODE := env PYTHONPATH="$(CURDIR)/workflow:$(CURDIR)/$(KIT)/site" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 \
	timeout 8m $(PYTHON)
GPU_TESTS := OMP_NUM_THREADS=1 $(ON_NODE) -m pytest --confcutdir tests/gpu tests/gpu tests/train/test_loss.py

.PHONY: run first setup test test-all lint docs bench bench-gpu bench-all gpu-kit gpu-check
.PHONY: gpu-tests gpu-tests-alone gpu-benchmarks

# Extra flags go to Snakemake: make ARGS="--configfile config/tiny.yaml"
run: setup $(if $(ARGS),,first)
	$(BIN)/python -m snakemake $(ARGS)

first: setup
	$(BIN)/python -m snakemake --configfile config/first.yaml --quiet rules
	@printf '\n%s\n%s\n\n' "The first figure is results/first/figures/horizon.png, and the answer is in results/first/summary.html." \
		"$(if $(filter first,$(MAKECMDGOALS)),,The default study follows. It takes about ten minutes on two cores; Ctrl-C stops it and loses nothing.)"

setup: $(VENV)/.installed

test: setup $(VENV)/.triton
	$(PYTEST) -m "not long"

test-all: setup $(VENV)/.triton
	$(PYTEST)

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules

docs: setup
	$(BIN)/python -m trunkline.studies.reference config/README.md docs/columns.md

bench: setup
	$(BIN)/python benchmarks/speed/run.py

bench-gpu: setup
	$(BIN)/python benchmarks/speed/run.py gpu

# Wheels for a node without network, which has its own torch, Triton and pytest.
gpu-kit:
	rm -rf $(KIT)
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest $(KIT) \
		--python-version $(NODE_PYTHON_VERSION) \
		--platform manylinux_2_28_$(NODE_MACHINE) --platform manylinux2014_$(NODE_MACHINE) \
		--constraint envs/constraints.txt --requirement envs/gpu-kit.txt

# On that node. The benchmarks run even if a test has failed.
gpu-check:
	$(MAKE) --keep-going --jobs 1 gpu-tests gpu-tests-alone gpu-benchmarks

gpu-tests: $(KIT)/site
	$(GPU_TESTS) -m "not whole_card" --numprocesses auto --maxprocesses 8 --junitxml "$(GPU_RESULTS)/tests.xml"

gpu-tests-alone: $(KIT)/site
	$(GPU_TESTS) tests/train/test_parallel.py -m whole_card --junitxml "$(GPU_RESULTS)/whole-card.xml"

gpu-benchmarks: $(KIT)/site
	BENCHMARKS="$(GPU_RESULTS)/benchmarks.json" $(ON_NODE) benchmarks/speed/run.py gpu

$(KIT)/site:
	@ls $(KIT)/*.whl >/dev/null 2>&1 || { echo "There is no $(KIT). Run make gpu-kit where there is a network, and bring it here."; exit 2; }
	for wheel in $(KIT)/*.whl; do $(PYTHON) -m zipfile --extract "$$wheel" $@.new || exit; done
	mv $@.new $@

bench-all: bench
	$(BIN)/python benchmarks/budget_regret.py
	$(BIN)/python benchmarks/workflow_times.py
	$(BIN)/python benchmarks/interval_coverage.py
	$(BIN)/python -m tests.support.known_truth 2000
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/race_regret.py
	$(BIN)/python benchmarks/race_on_real_runs.py
	$(BIN)/python benchmarks/search_peers.py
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

# A CUDA build of torch brings its own. Beside any other, it tests the kernel without a GPU.
$(VENV)/.triton: Makefile $(VENV)/.installed
	[ "$$(uname)" != Linux ] || $(BIN)/python -c 'import torch, triton; assert torch.version.cuda' 2>/dev/null || $(PIP) triton==$(TRITON)
	touch $@

$(VENV)/.linters: $(VENV)/.installed
	$(PIP) --constraint envs/constraints.txt --editable '.[lint]'
	touch $@
