PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: compiled run test test-slow test-cloud test-slurm test-hosts test-gpu gpu-report lint

run: $(VENV)/installed
	$(BIN)/sweeper run conf/ddd.yaml

test: compiled
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: compiled
	$(BIN)/pytest -m slow -n 2 --dist loadfile

# Needs root and micromamba. ALL=1 runs every scenario.
test-cloud: compiled
	$(BIN)/pytest tests/cloud/scenarios tests/fleet -m '$(if $(ALL),cloud,cloud and ci)' -n 2 --maxschedchunk 1 -v --durations=0

# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: compiled
	$(BIN)/pytest tests/slurm -m slurm -v --durations=0

# Needs root, for the namespaces. ALL=1 runs every scenario.
test-hosts: compiled
	$(BIN)/pytest tests/hosts -m '$(if $(ALL),hosts,hosts and ci)' -v --durations=0

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest -m gpu -rs

gpu-report: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.gpu_report

# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the source again.
compiled: $(VENV)/installed-dev
	@$(BIN)/python -m compileall -q sweeper train

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sweeper needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable '.[dev]'
	touch $@ $(VENV)/installed
