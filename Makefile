PYTHON ?= python3
BIN := .venv/bin
# The tests that need the TPU compiler are skipped without EXTRAS=dev,tpu.
EXTRAS ?= dev
INSTALLED := .venv/.installed-$(EXTRAS)

.PHONY: run test lint format

# make run ARGS="optimizer=sgd train.steps=200"
run: $(INSTALLED)
	$(BIN)/launcher $(ARGS)

# The tests start hundreds of processes, and each would otherwise compile the package where Python
# is told to write no byte code.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q launcher
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
