PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Benchmarks get an environment without PyTorch, which stock TVM would otherwise import in every worker.
BENCH_VENV ?= .venv-bench
BENCHES ?= $(filter-out replay transfer,$(patsubst tools/bench_%.py,%,$(sort $(wildcard tools/bench_*.py))))
WITH_TORCH := model_ranges models studies torch_compile
LOGS ?=

# PoCL runs OpenCL on the CPU. Once `make pocl` has installed it, the tests and benchmarks use it.
POCL ?= .pocl
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
ifneq ($(wildcard $(POCL)/etc/OpenCL/vendors/*.icd),)
export OCL_ICD_VENDORS ?= $(abspath $(POCL))/etc/OpenCL/vendors
endif

.PHONY: board board-check board-install pocl gpu-check demo test lint bench bench-full bytecode

demo: $(VENV)/installed
	$(BIN)/tunefarm tune matmul --trials 32 --log demo.jsonl

test: $(VENV)/installed-dev bytecode
	$(BIN)/pytest -n 2 --dist loadfile

pocl: $(POCL)/etc/OpenCL/vendors/pocl.icd

$(POCL)/etc/OpenCL/vendors/pocl.icd:
	$(if $(CONDA),,$(error Installing PoCL takes micromamba, mamba or conda, and none is on PATH))
	$(CONDA) create --yes --quiet --prefix $(abspath $(POCL)) --override-channels --channel conda-forge pocl-cpu

# An emulated AArch64 board: see docs/farm.md.
board: board-install $(VENV)/installed
	$(BIN)/python tools/board.py start

board-check: board-install $(VENV)/installed-dev
	$(BIN)/python tools/board_check.py

board-install: .board/installed

.board/installed: configs/farm/device-requirements.txt | $(BIN)/pip
	$(BIN)/python tools/board.py install

gpu-check: $(VENV)/installed-dev bytecode
	$(BIN)/python tools/gpu_check.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: FORM := --quick
bench-full: FORM := --full
bench bench-full: $(BENCH_VENV)/installed-bench $(VENV)/installed-torch bytecode
	for name in $(filter-out $(WITH_TORCH),$(BENCHES)); do $(BENCH_VENV)/bin/python tools/bench_$$name.py $(FORM) || exit; done
	for name in $(filter $(WITH_TORCH),$(BENCHES)); do $(BIN)/python tools/bench_$$name.py $(FORM) || exit; done
	$(BENCH_VENV)/bin/python tools/bench_replay.py $(FORM) $(LOGS)
	$(BENCH_VENV)/bin/python tools/bench_transfer.py $(FORM) $(DEVICE_LOGS)

# An editable install has none, and under PYTHONDONTWRITEBYTECODE every worker would compile the source again.
bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q python

%/bin/pip:
	$(PYTHON) -m venv $*

$(VENV)/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/installed-torch: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[torch,bench]' transformers
	touch $@

$(BENCH_VENV)/installed-bench: setup.cfg | $(BENCH_VENV)/bin/pip
	$(BENCH_VENV)/bin/pip install --quiet --editable '.[bench]'
	touch $@

.PRECIOUS: %/bin/pip
