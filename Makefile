PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs hardware

demo: .venv/.installed ## Build the shapes detector and draw its detections
	$(BIN)/python examples/shapes/demo.py

test: .venv/.installed ## Run every test that this machine can, but for the slowest
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/.installed ## Rewrite the generated pages
	$(BIN)/python -m tests.docs.generate

hardware: .venv/.installed ## Run the GPU suite: make hardware TARGET=gate-1
	$(BIN)/python -m benchmarks.hardware --target $(or $(TARGET),local) $(ARGS)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps --requirement tests/schemas.txt
	touch $@
