PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/test
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/benchmark
	$(BIN)/python -m benchmarks.cpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each file marks that the extra of its name is installed.
.venv/demo .venv/test .venv/benchmark: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(@F)]'
	touch $@
