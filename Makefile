PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: report test test-slow lint gpu-check

report: $(INSTALLED)
	$(BIN)/workbench report

test: $(INSTALLED)
	$(BIN)/pytest -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# This installs nothing, so that it runs with no network. Without a .venv it takes the machine's own packages.
gpu-check:
	PYTHONPATH=. $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) tools/gpu_check.py $(if $(AGAINST),--against "$(AGAINST)")

$(INSTALLED): pyproject.toml constraints.txt setup.py $(wildcard kernels/cpu/native/*)
	@echo "Installing into .venv. The first time, PyTorch and the C kernels take a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
