PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint bench

install: $(INSTALLED)

# Torch goes in first, in the version that PyG allows, so that the build uses its headers and downloads no second copy.
$(INSTALLED): pyproject.toml setup.py $(shell find csrc -type f)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch "torch<2.16; python_version < '3.15'" "setuptools>=84"
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/hetkern train han

test: install
	$(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: install
	$(BIN)/python -m pytest --quiet bench
