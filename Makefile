PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# Only what gets imported is compiled, and then kept: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu-kit test test-slow simulate

demo: .venv/demo.installed
	$(BIN)/streamproc demo $(if $(VIDEO),--video "$(VIDEO)")

test: .venv/dev.installed
	@# Compiles the tracker's kernels once, and not in each of the tests' processes.
	$(BIN)/python -c "from streamproc_tracking import Tracking"
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# Installs on other Pythons, and whatever else is too slow for `make test`.
test-slow: .venv/dev.installed
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m slow

# The simulation's long profile.
simulate: .venv/dev.installed
	STREAMPROC_SIMULATION=long $(BIN)/pytest --timeout 0 tests/simulation

# A folder that checks and measures a GPU on a machine with no network.
gpu-kit: | $(BIN)/python
	$(PIP) packaging
	$(BIN)/python benchmarks/gpu/build_kit.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "streamproc needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PIP) --editable ".[$*]"
	@touch $@
