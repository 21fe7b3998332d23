PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Scenarios spend much of their time waiting for real timers, so more run at once than there are cores.
AT_ONCE ?= 4
SCENARIOS = $(BIN)/pytest -n $(AT_ONCE) --maxschedchunk 1 -v --durations=0

.PHONY: compiled cloud-image lab-image run test test-slow test-cloud test-slurm test-hosts test-scenarios test-gpu gpu-report lint reference

run: $(VENV)/installed
	$(BIN)/sweeper run conf/ddd.yaml

test: compiled
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: compiled
	$(BIN)/pytest -m slow -n 2 --dist loadfile

# Needs root and micromamba. These are the scenarios that CI runs.
test-cloud: compiled cloud-image
	$(SCENARIOS) tests/cloud/scenarios -m 'cloud and ci'

# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: compiled
	$(BIN)/pytest tests/slurm tests/backends -m slurm -v --durations=0

# Needs root, for the namespaces. These are the scenarios that CI runs.
test-hosts: compiled lab-image
	$(SCENARIOS) tests/hosts tests/backends -m 'hosts and ci' -n 2

# Needs root and micromamba. The short scenarios come last, so that no worker is left with a long one.
test-scenarios: compiled cloud-image lab-image
	$(SCENARIOS) tests/cloud/scenarios tests/fleet tests/hosts tests/backends -m 'cloud or hosts'

# Built first, because a scenario's clocks would run while another builds.
cloud-image lab-image: %-image: $(VENV)/installed-dev
	SKYPILOT_DISABLE_USAGE_COLLECTION=1 $(BIN)/python -m tests.standins.$*.image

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

# Writes docs/reference/ from the code. A test fails if that is out of date.
reference: $(VENV)/installed-dev
	$(BIN)/python -m docs.generate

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
