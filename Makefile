PYTHON ?= python3
# The release that the tests run on. Elsewhere the project pins no framework.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# glibc would hand each large tensor back to the kernel, and the page faults would drown a small difference.
STEADY_HEAP := MALLOC_TRIM_THRESHOLD_=68719476736 MALLOC_MMAP_MAX_=0

# These mostly wait for other processes, so they run beside the rest.
JOBS := tests/watching tests/launch tests/layouts tests/train tests/health/test_ranks.py tests/mindspore/test_faults.py
# These follow the jobs, which end first.
CHECKS := tests/selfcheck tests/by_token tests/precheck tests/health tests/curves tests/utilisation tests/configcheck
# These install packages or start other systems, and are left to `make suite`.
OUTSIDE := tests/cluster tests/compat tests/device tests/fingerprints/test_triton.py tests/test_installation.py
OUTSIDE += tests/test_tutorials.py

.PHONY: demo test test-jobs test-rest test-checks test-outside suite suite-pytorch suite-mindspore suite-checks lint acceptance benchmarks servers device

demo: .venv/.base
	$(BIN)/trainprobe record -o runs/demo-bench --overwrite examples/demo/train.py
	$(BIN)/trainprobe record -o runs/demo-ported --overwrite examples/demo/train.py --ported
	$(BIN)/trainprobe compare runs/demo-bench runs/demo-ported; test $$? -eq 1
	@echo "To see it: $(BIN)/trainprobe view runs/demo-bench runs/demo-ported"

test: lint build/triton
	$(MAKE) --jobs 2 --keep-going --output-sync test-jobs test-rest test-checks

test-jobs:
	$(BIN)/pytest $(CHOSEN) $(JOBS)

test-rest:
	OMP_NUM_THREADS=1 $(BIN)/pytest $(CHOSEN) $(JOBS:%=--ignore=%) $(CHECKS:%=--ignore=%) $(OUTSIDE:%=--ignore=%)

test-checks:
	OMP_NUM_THREADS=1 $(BIN)/pytest $(CHOSEN) $(CHECKS) $(JOBS:%=--ignore=%)

test-outside: build/triton
	OMP_NUM_THREADS=1 $(BIN)/pytest $(CHOSEN) $(OUTSIDE)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	MYPYPATH=src $(BIN)/mypy compat/src/trainprobe_compat compat/src/msprobe compat/src/mindformers
	$(BIN)/lint-imports

acceptance: .venv/.dev build/triton build/msprobe/.ready build/msprobe-mindspore/.ready build/stacks/.ready servers
	$(MAKE) --jobs 2 --keep-going --output-sync test-jobs test-rest test-checks test-outside \
		CHOSEN="-m 'acceptance or not acceptance'"

benchmarks: .venv/.dev build/msprobe/.ready build/msprobe-mindspore/.ready build/trace-peers/.ready build/models/.ready build/stacks/.ready
	$(BIN)/python -m benchmarks.recording
	$(BIN)/python -m benchmarks.leading
	$(BIN)/python -m benchmarks.compiled
	$(BIN)/python -m benchmarks.by_token
	$(BIN)/python -m benchmarks.device_cost cpu
	PYTHONPATH=tests/simulated $(BIN)/python -m benchmarks.device_cost npu --small
	$(BIN)/python -m benchmarks.later_steps
	$(BIN)/python -m benchmarks.recording_mindspore
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python -m benchmarks.detection
	$(BIN)/python -m benchmarks.suite
	build/models/bin/python -m benchmarks.sweep
	build/models/bin/python -m benchmarks.sweep --follow
	build/models/bin/python -m benchmarks.selfchecking sweep
	build/models/bin/python -m benchmarks.selfchecking cost
	build/models/bin/python -m benchmarks.monitor_sweep
	$(BIN)/python -m benchmarks.silent_bugs
	$(BIN)/python -m benchmarks.precheck detection
	$(BIN)/python -m benchmarks.precheck speed
	$(BIN)/python -m benchmarks.precheck_floor
	$(BIN)/python -m benchmarks.monitoring
	$(BIN)/python -m benchmarks.curves
	$(BIN)/python -m benchmarks.logged_curves verdicts 71 72 73 74
	$(BIN)/python -m benchmarks.logged_curves speed
	$(BIN)/python -m benchmarks.launching
	$(BIN)/python -m benchmarks.diagnosing
	$(BIN)/python -m benchmarks.training --ranks 1 --also transformers_keeping_memory
	$(BIN)/python -m benchmarks.training --ranks 2
	$(BIN)/python -m benchmarks.training_memory
	$(BIN)/python -m benchmarks.slowdowns
	$(BIN)/python -m benchmarks.analysing peer
	$(BIN)/python -m benchmarks.analysing large
	$(BIN)/python -m benchmarks.analysing ranks
	$(BIN)/python -m benchmarks.memory accuracy
	$(STEADY_HEAP) $(BIN)/python -m benchmarks.memory cost
	$(STEADY_HEAP) $(BIN)/python -m benchmarks.watching cost
	$(BIN)/python -m benchmarks.watching ranks
	$(BIN)/python -m benchmarks.viewing timeline
	$(BIN)/python -m benchmarks.viewing graph
	$(BIN)/python -m benchmarks.tenfold

build/trace-peers/.ready:
	$(PYTHON) -m venv build/trace-peers
	build/trace-peers/bin/pip install --quiet HolisticTraceAnalysis==0.5.0 msprof-analyze==26.2.0
	touch $@

# Beside the tests' environment, and on top of it: other libraries change their ways when these are installed.
build/stacks/.ready: .venv/.dev
	$(PYTHON) -m venv build/stacks
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> "$$(echo build/stacks/lib/*/site-packages)/tests.pth"
	build/stacks/bin/pip install --quiet deepspeed lightning ninja peft trl
	touch $@

# On top of the tests' environment too. torchvision would bring another PyTorch, and timm uses only its Python parts.
build/models/.ready: .venv/.dev
	$(PYTHON) -m venv build/models
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> "$$(echo build/models/lib/*/site-packages)/tests.pth"
	build/models/bin/pip install --quiet diffusers pillow
	build/models/bin/pip install --quiet --no-deps timm torchvision
	touch $@

# Every planted fault and healthy pair, of which `make test` runs a sample, and the tests that it leaves out.
suite: .venv/.dev
	$(MAKE) --jobs 2 --keep-going --output-sync test-outside suite-checks suite-pytorch suite-mindspore

suite-pytorch:
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'acceptance or not acceptance' tests/accuracy/test_suite.py

suite-mindspore:
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'acceptance or not acceptance' tests/mindspore/test_faults.py

suite-checks:
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'acceptance or not acceptance' tests/selfcheck/test_decoder.py \
		tests/by_token/test_causes.py

# In the environment of $(PYTHON), which has the user's own build of PyTorch. It installs nothing.
device:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.device_check $(DEVICE) $(OPTIONS)

# Apart from the tests' environment, since other libraries change their ways where they can import it.
build/triton: | .venv/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.9.0

servers: build/prometheus/bin/prometheus build/s3/bin/weed

# Without it, the test of the alert rules is skipped.
build/prometheus/bin/prometheus:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/prometheus --channel conda-forge prometheus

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

# msprobe needs NumPy 1 beside MindSpore. trainprobe records there too, for a fair comparison.
build/msprobe-mindspore/.ready: pyproject.toml
	$(PYTHON) -m venv build/msprobe-mindspore
	build/msprobe-mindspore/bin/pip install --quiet "numpy<2" mindspore==2.10.0 mindstudio-probe==26.2.0 \
		"pyarrow<21" --editable .
	touch $@
