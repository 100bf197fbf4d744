# Every target does its own set-up, in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
# The release that the published figures come from. Any from 2.11 on works: make test TORCH=torch
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1

BIN := $(abspath $(VENV))/bin
SOURCES := $(shell find csrc -type f)
CXX_FILES := $(SOURCES) $(wildcard tests/*.cpp perf/*.cpp)
EXTENSION := fused_pool/_C.abi3.so

.PHONY: build demo test perf lint format gpu-check test-gpu test-peers test-packages test-sanitizers test-arm

build: $(VENV)/.installed $(EXTENSION)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" "setuptools>=77"
	$(BIN)/python -m pip install --no-build-isolation --editable ".[dev]"
	touch $@

$(EXTENSION): $(SOURCES) setup.py | $(VENV)/.installed
	@if [ ! -e $@ ] || [ -n "$$(find $^ -newer $@)" ]; then \
		$(BIN)/python setup.py --quiet build_ext --inplace; fi

demo: build
	$(BIN)/python examples/recommender.py $(ARGS)

test: build
	$(BIN)/pytest $(ARGS)

# TorchRec asks for FBGEMM's CUDA build, hence --no-deps. Their 1.8 goes with torch 2.13.
$(VENV)/.peers: | $(VENV)/.installed
	$(BIN)/python -m pip install --no-build-isolation --editable ".[peers]"
	$(BIN)/python -m pip install --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@

test-peers: build $(VENV)/.peers
	$(BIN)/pytest tests/peers

perf: build $(VENV)/.peers
	$(BIN)/python -m perf $(ARGS)

# For a machine with a GPU. It uses $(PYTHON) as it is, and no virtual environment.
gpu-check:
	PYTHON=$(PYTHON) .ci/gpu-check

$(VENV)/.triton: | $(VENV)/.installed
	$(BIN)/python -m pip install "$(TRITON)"
	touch $@

# All of the GPU code that can be checked without one.
test-gpu: build $(VENV)/.triton
	PYTHON=$(BIN)/python .ci/gpu-check --rehearse
	$(BIN)/pytest -m compiler

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

# $(call on_copy,FOLDER) runs pytest on the package in FOLDER, and makes sure that it does.
on_copy = cd $(1) && export PYTHONPATH=$$PWD && \
	$(BIN)/python -c "import fused_pool, os; assert fused_pool.__file__.startswith(os.getcwd())" && \
	$(BIN)/pytest $(CURDIR)/tests -p no:cacheprovider

# Builds an sdist, a wheel from that, and tests the installed wheel.
test-packages: build
	rm -rf build/packages
	$(BIN)/python -m build --no-isolation --outdir build/packages > /dev/null
	$(BIN)/python -m pip install --no-deps --target build/packages/site build/packages/*.whl
	$(call on_copy,build/packages/site)

# GCC only. Also runs the logic of the AVX-512 kernels, on any processor with AVX2.
test-sanitizers: build
	FUSED_POOL_SANITIZE=1 $(BIN)/python setup.py --quiet build \
		--build-lib build/sanitized/lib --build-temp build/sanitized/temp
	export ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" && \
	$(call on_copy,build/sanitized/lib) --capture=sys \
		-k "not (test_transforms or test_examples or test_serving or restart or lost_rank or cache or forked)" $(ARGS)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
ARM := aarch64-linux-gnu-g++ -std=c++20 -O3 -Wall -Icsrc -DFP_VECTOR_BYTES=16
test-arm:
	mkdir -p build/arm
	$(ARM) -DFP_TARGET=neon -DFP_NEON -c csrc/cpu/simd/target.cpp -o build/arm/neon.o
	$(ARM) -DFP_TARGET=baseline -c csrc/cpu/simd/target.cpp -o build/arm/baseline.o
	$(ARM) -static tests/kernels_test.cpp csrc/cpu/*.cpp build/arm/*.o -o build/arm/kernels_test
	qemu-aarch64 build/arm/kernels_test
