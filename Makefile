PYTHON ?= python3
BIN := .venv/bin
# The release that the figures in docs/ were measured with. `make TORCH=torch ...` takes the newest.
TORCH ?= torch==2.13.0

.PHONY: demo test lint docs

demo: .venv/installed
	$(BIN)/worldmodel demo --out runs/demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/make_settings.py
	$(BIN)/mkdocs build --strict

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)"
	$(BIN)/pip install -e ".[dev]"
	touch $@
