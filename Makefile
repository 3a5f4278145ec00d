PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Each worker has one thread. It starts on a run of neighbouring tests, so a module's fixtures are seldom made twice.
WORKERS ?= 2
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive
PARALLEL := -n $(WORKERS) --dist worksteal --durations 15
HEAVY := --workers $(WORKERS) $(if $(IF_CHANGED),--if-changed)

.PHONY: report test test-slow test-servers test-kernels benchmarks peers lint gpu-check

report: $(INSTALLED)
	$(BIN)/workbench report

test: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/pytest -m "not slow" $(PARALLEL)

test-slow: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/pytest -m "slow and not kernels and not benchmark and not timed and not servers" $(PARALLEL)

# One server at a time. `make test-servers ONLY=ollama` takes the tests that have that in their names.
test-servers: peers
	$(BIN)/python tools/install_servers.py
	$(ONE_THREAD) WORKBENCH_STRICT_SKIPS=1 $(BIN)/pytest tests/test_real_servers.py -m servers -k "$(ONLY)" -v --durations 0

test-kernels: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/python tools/heavy_suite.py kernels $(HEAVY)

benchmarks: peers
	$(ONE_THREAD) $(BIN)/python tools/heavy_suite.py benchmark $(HEAVY)
	$(if $(IF_CHANGED),,$(BIN)/pytest -m timed -rP --show-capture stdout)

peers: $(INSTALLED)
	$(BIN)/python tools/install_peers.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# This installs nothing, so that it runs with no network. Without a .venv it takes the machine's own packages.
gpu-check:
	PYTHONPATH=. $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) tools/gpu_check.py $(if $(AGAINST),--against "$(AGAINST)")

$(INSTALLED): pyproject.toml constraints.txt setup.py $(wildcard kernels/cpu/native/*)
	@echo "Installing into .venv. The first time, PyTorch and the C kernels take a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
