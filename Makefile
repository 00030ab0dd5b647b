PYTHON ?= python3
BIN := .venv/bin
# `make run` installs no extra and the other targets install dev, unless EXTRAS names others.
# The tests that need a compiler are skipped without it: EXTRAS=dev,gpu-compiler,tpu has both.
INSTALLED := .venv/.installed-$(or $(EXTRAS),dev)

.PHONY: run test soak bench lint format

# make run ARGS="optimizer=sgd train.steps=200"
run: .venv/.installed-$(or $(EXTRAS),base)
	$(BIN)/launcher $(ARGS)

# make test ARGS=tests runs the slow ones too.
# The tests start hundreds of processes, and each would otherwise compile the package where Python
# is told to write no byte code.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q launcher
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(or $(ARGS),-m "not slow")

# make soak ARGS="KILLS SEED"
soak: $(INSTALLED)
	$(BIN)/python -m tests.soak $(ARGS)

# make bench ARGS="TRAIN.json", with SQuAD's training file
bench: $(INSTALLED)
	test -d .peers || bash .ci/install-peers
	$(BIN)/python -m compileall -q launcher
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/debug_health.py
	$(BIN)/python benchmarks/tuning.py
	$(BIN)/python benchmarks/own_models.py
	$(BIN)/python benchmarks/check_points.py
	$(BIN)/python benchmarks/squad_speed.py .peers/bin/python $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/.installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".$(if $(filter-out base,$*),[$*])"
	touch $@ .venv/.installed-base
