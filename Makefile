PYTHON ?= python3
# The release that the tests run on. Elsewhere the project pins no framework.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint acceptance benchmarks

demo: .venv/.base
	$(BIN)/trainprobe record -o runs/demo-bench --overwrite examples/demo/train.py
	$(BIN)/trainprobe record -o runs/demo-ported --overwrite examples/demo/train.py --ported
	$(BIN)/trainprobe compare runs/demo-bench runs/demo-ported; test $$? -eq 1

test: lint
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

acceptance: .venv/.dev build/msprobe/.ready build/s3/bin/weed
	$(BIN)/pytest -m "acceptance or not acceptance"

benchmarks: .venv/.dev build/msprobe/.ready
	$(BIN)/python -m benchmarks.recording
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python -m benchmarks.detection
	$(BIN)/python -m benchmarks.suite
	$(BIN)/python -m benchmarks.launching
	$(BIN)/python -m benchmarks.diagnosing
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.training_memory

# An S3-compatible server. Without it, the test of uploading is skipped.
build/s3/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/s3 --channel conda-forge seaweedfs

.venv/.base: pyproject.toml src/trainprobe.pth
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[train]"
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

build/msprobe/.ready: .venv/.dev
	$(PYTHON) -m venv build/msprobe
	build/msprobe/bin/pip install --quiet "$(TORCH)"
	build/msprobe/bin/pip install --quiet mindstudio-probe==26.2.0 $$($(BIN)/pip freeze | grep '^transformers==')
	touch $@
