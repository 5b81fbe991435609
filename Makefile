PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
QUICK := tests/cli tests/tables tests/storage tests/utils \
	tests/diagnostics/test_export.py tests/inference/test_elbo.py tests/methods/test_subgraph.py

.PHONY: demo test test-slow test-arviz test-lowest cuda docs lint wheel notebooks

demo: $(VENV)/.installed
	$(BIN)/pyro-ib demo

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow"

# Long fits, the scripts, the notebooks, a real compilation and two processes.
test-slow: $(VENV)/.installed-test
	$(PYTEST) -m slow

# Python 3.11 gets ArviZ 0.23, and 3.12 gets 1.x.
test-arviz: $(VENV)/.installed-test
	$(BIN)/python -c "import arviz; print('ArviZ', arviz.__version__)"
	$(PYTEST) -k "arviz or diagnose or demo or readme or vib_posterior or own_model or gib_edges or report"

# A quick part of the tests, on the lowest versions that setup.cfg allows. Old libraries call
# what their own newer dependencies have deprecated.
test-lowest: .venv-lowest/.installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/python -m pytest --numprocesses 2 -m "not slow" \
		-W ignore::DeprecationWarning $(QUICK)

.venv-lowest/.installed: setup.cfg constraints-lowest.txt
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet --no-compile --constraint constraints-lowest.txt \
		--editable '.[molecules]' pytest pytest-xdist hypothesis
	touch $@

# Uses $(PYTHON) as it is, so that it runs on a GPU machine where nothing can be installed.
cuda:
	$(PYTHON) -m benchmarks.cuda

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the wheel from the source archive, and runs its demo away from this checkout.
wheel: $(VENV)/.installed-test
	bash .ci/check-wheel $(BIN)/python

# Builds the manual as a site in build/docs. A warning is an error.
docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build -E -W --keep-going -c docs . build/docs

# Runs the notebooks and stores their outputs. DATA is the folder of the data sets that they name.
notebooks: $(VENV)/.installed-test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python notebooks/store.py $(if $(DATA),--data "$(DATA)")

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-docs: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[docs]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-test: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[test]'
	touch $@ $(VENV)/.installed
