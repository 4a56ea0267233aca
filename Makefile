PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench kafka

demo: .venv/.runtime
	$(BIN)/tidemill demo

test: .venv/.dev
	$(BIN)/python -m compileall -q stream models
	$(BIN)/python -m tests.kernel_cache
	$(BIN)/pytest -n 3 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m compileall -q stream models
	$(BIN)/python -m benchmarks $(ARGS)

kafka: .venv/.runtime
	$(BIN)/python -m tests.broker

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
