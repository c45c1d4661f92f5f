# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | head -n 1)
RUNTIME := .venv/.installed-$(if $(GPU),torch,base)
DEV := .venv/.installed-dev

# The development install compiles no bytecode ahead, so what is imported has to be cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo bytecode test test-slow test-gpu check lint types imports fmt docs snapshots bench lock lock-trtllm dist installer

setup: $(RUNTIME)

demo: $(RUNTIME)
	$(BIN)/vlmchat ask vlmchat/demo/tour/receipt.png "What is the total on this receipt?" --no-save --stats

# Otherwise each test process of a first run compiles torch and transformers. `test` shows any error.
bytecode: $(DEV)
	-$(BIN)/pytest --collect-only > /dev/null

# Three processes keep two cores busy, since tests also wait. In order of size, the few long tests would come last.
test: $(DEV)
	$(BIN)/pytest -m "not slow and not gpu and not trtllm" --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-slow: $(DEV)
	$(BIN)/pytest -m slow

test-gpu: $(DEV)
	$(BIN)/pytest -m gpu

check: lint types imports

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(DEV)
	$(BIN)/mypy

imports: $(DEV)
	$(BIN)/lint-imports

fmt: $(DEV)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(DEV)
	$(BIN)/python -m tests.command_reference
	$(BIN)/python -m tests.families.table
	$(BIN)/python -m tests.models.table

snapshots: $(DEV)
	$(BIN)/pytest tests/tui --snapshot-update

# It needs llama-server and llama-batched-bench on the PATH, built for this machine.
bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.cpu.shapes
	$(BIN)/python -m benchmarks.cpu.accuracy
	$(BIN)/python -m benchmarks.cpu.drafts

lock: $(DEV)
	$(BIN)/uv pip compile pyproject.toml --quiet --universal --extra torch --extra video --extra dev --no-header --no-annotate \
		--system-certs --output-file requirements.lock

# For the older of the two Pythons that TensorRT-LLM has wheels for. The same versions serve the newer.
lock-trtllm: $(DEV)
	$(BIN)/uv pip compile packaging/trtllm/requirements.in --config-file packaging/trtllm/uv.toml --system-certs \
		--python-version 3.10 --python-platform x86_64-manylinux_2_34 --no-header --no-annotate > .venv/trtllm.txt
	sed -E 's/^(torch|torchvision)==.*/&+cu130/' .venv/trtllm.txt > vlmchat/backends/trtllm/requirements.txt

dist: $(DEV)
	$(BIN)/python -m build

installer: $(DEV)
	$(BIN)/python packaging/offline/make.py dist/installer

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("vlmchat needs Python 3.11 or newer. Name one: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock uv

# Users get the versions that suit their machine, through their pip's settings.
# Development takes the locked ones through uv, which unpacks them side by side and while the kernels compile.
PIP := $(BIN)/python -m pip install --quiet
UV := $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --constraint requirements.lock --reinstall-package vlmchat
INSTALL_base := $(PIP) --editable ".[video]"
INSTALL_torch := $(PIP) --editable ".[torch,video]"
INSTALL_dev := $(UV) --editable ".[torch,video,dev]"
INSTALL_bench := $(UV) --editable ".[torch,video,dev,bench]"

$(DEV) .venv/.installed-bench: | $(BIN)/uv

.venv/.installed-%: pyproject.toml vlmchat/backends/cpu/compiler.py $(wildcard vlmchat/backends/cpu/kernels/*) | $(BIN)/python
	$(INSTALL_$*)
	$(BIN)/python -m compileall -q vlmchat
	@touch $@
