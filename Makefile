PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test faults lint bench

demo: .venv/.core
	$(BIN)/fastimg demo

test: .venv/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4

faults: .venv/.test
	FASTIMG_ALL_FAULTS=1 $(BIN)/pytest -q -n auto tests/test_crashes.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.test
	$(BIN)/python -m benchmarks.mnist $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[test]"
	touch $@
