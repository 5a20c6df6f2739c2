# Every target builds .venv first, but gpu-check, which uses the Python at hand.
PYTHON ?= python3
BIN := .venv/bin
# Human speech to score on, or for an4 to train on: make quickstart DATA="a.jsonl b.jsonl"
DATA ?=

.PHONY: quickstart test lint gpu-check

quickstart: .venv/core
	$(BIN)/python quickstart.py $(if $(DATA),--data $(DATA))

test: .venv/test
	$(BIN)/python -m pytest

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

# Only the files with GPU tests are collected, since the others import audio libraries that a GPU node may lack.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: this Python sees no GPU')"
	$(PYTHON) -m pytest -q -m gpu $$(grep -lE 'mark\.gpu|\bCUDA\b' tests/test_*.py)
	$(PYTHON) bench.py loss moe --json runs/gpu-check.json

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable .
	touch $@

# An extra of pyproject.toml: .venv/test, .venv/synth, ...
.venv/%: .venv/core
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
