PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
PACKAGES := cli compiler runtime search targets

.PHONY: demo test pytest lint install

demo: .venv/.installed
	$(BIN)/python examples/demo.py

install: .venv/.installed

test: lint pytest

pytest: .venv/.installed-dev
	$(BIN)/pytest -q -n auto

# mypy finds a package by its folder's name, so it reads the source through links under the names they import as.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	mkdir -p build/mypy/gcodec
	for name in $(PACKAGES); do ln -sfn ../../../$$name build/mypy/gcodec/$$name; done
	$(BIN)/mypy $(PACKAGES:%=-p gcodec.%)
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
