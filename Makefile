PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
PACKAGES := activations analyses api probes suites unlearning

.PHONY: install demo test test-slow lint site

install: .venv/.linked

demo: install
	$(BIN)/vestige demo --out runs/demo

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p vestige
	$(BIN)/lint-imports --no-cache

# A broken link is a warning, and a warning fails the build.
site: install
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/site

.venv/.dependencies: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[dev]"
	touch $@

# mypy can only follow a strict editable install, which links file by file. A folder's date changes when a file is added.
.venv/.linked: .venv/.dependencies $(shell find $(PACKAGES) -type d ! -name __pycache__)
	$(PIP) --quiet --no-deps --no-build-isolation --config-settings editable_mode=strict --editable .
	touch $@
