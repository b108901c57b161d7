PYTHON ?= python3
BIN := .venv/bin
BASE := .venv/.base
INSTALLED := .venv/.installed
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: demo plant test check up pins

# A log goes through offline pretraining, online fine-tuning, validation and the gate.
demo: $(BASE)
	$(BIN)/rlpipe run datasets/pendulum.yaml

# From a simulated heater's quiet log, through a probe and a trial over OPC UA, to a champion.
plant: $(BASE)
	$(BIN)/python datasets/closed_loop.py

# In the files' own order, the slow Prefect tests start early and do not hold up the end.
# They start hundreds of processes, and each would compile the source where none may be cached.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q rlpipe flows
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy rlpipe flows
	$(BIN)/lint-imports

# A Prefect server on loopback, a worker and the deployments, until Ctrl-C.
up: $(BASE)
	$(BIN)/python -m rlpipe.flows.up

# Record what .venv holds as the versions that everyone gets.
pins:
	$(PIP) freeze --exclude-editable | sed 's/+.*//' > constraints.txt

# torch comes first and alone, so that a CPU build is kept where pip is set up to offer one.
$(BASE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rlpipe needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) install --quiet -c constraints.txt torch
	$(PIP) install --quiet -c constraints.txt -e '.[opcua]'
	touch $@

$(INSTALLED): $(BASE)
	$(PIP) install --quiet -c constraints.txt -e '.[dev]'
	touch $@
