# Every target does its own set-up, in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
# The release that the published figures come from. Any from 2.11 on works: make test TORCH=torch
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1
OLDEST_TRITON ?= 3.6.0
NEWEST_TRITON ?= 3.9.0
OLDEST_TORCH ?= torch==2.11.*
NEWEST_TORCH ?= torch
OLDEST_PYTHON ?= python3.10
NEWER_PYTHON ?= python3.13
# The processes that run tests. With 0, pytest runs them itself, which -s and --pdb need.
JOBS ?= 2

BIN := $(abspath $(VENV))/bin
# The Python that compiles the wheel.
BUILDER ?= $(BIN)/python
SOURCES := $(shell find csrc -type f)
CXX_FILES := $(SOURCES) $(wildcard tests/*.cpp perf/*.cpp)
EXTENSION := fused_pool/_C.abi3.so
PIP := -m pip install -qq
# Spinning OpenMP threads would take the cores from the other process.
PARALLEL := OMP_WAIT_POLICY=passive PYTEST_ADDOPTS="-n $(JOBS) --dist worksteal"
# Every build below shares its objects, so a source is compiled once for each set of flags.
export FUSED_POOL_OBJECTS := $(abspath build/objects)

.PHONY: build demo test perf lint format gpu-check wheel
.PHONY: test-gpu test-peers test-packages test-sanitizers test-torch test-all
.PHONY: test-pythons test-clang test-arm

build: $(VENV)/.installed $(EXTENSION)

$(VENV)/.installed: pyproject.toml
	@echo "Installing $(TORCH) in $(VENV) ..."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python $(PIP) "$(TORCH)" "setuptools>=77"
	@echo "Installing the development tools and compiling the kernels, for a few minutes ..."
	@$(BIN)/python $(PIP) --no-build-isolation --editable ".[dev]"
	@touch $@

$(EXTENSION): $(SOURCES) setup.py | $(VENV)/.installed
	@if [ ! -e $@ ] || [ -n "$$(find $^ -newer $@)" ]; then echo "Compiling what has changed ..."; \
		$(BIN)/python setup.py --quiet build_ext --inplace && touch $@; fi

demo: build
	@echo "Running examples/recommender.py ..."
	@$(BIN)/python examples/recommender.py $(ARGS)

test: build
	@$(PARALLEL) $(BIN)/pytest $(ARGS)

# TorchRec asks for FBGEMM's CUDA build, hence --no-deps. Their 1.8 goes with torch 2.13.
$(VENV)/.peers: | $(VENV)/.installed
	@echo "Installing FBGEMM and TorchRec ..."
	@$(BIN)/python $(PIP) --no-build-isolation --editable ".[peers]"
	@$(BIN)/python $(PIP) --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	@touch $@

test-peers: build $(VENV)/.peers $(VENV)/.triton
	@$(PARALLEL) $(BIN)/pytest tests/peers

perf: build $(VENV)/.peers $(VENV)/.triton
	$(BIN)/python -m perf $(ARGS)

# For a machine with a GPU. It uses $(PYTHON) as it is, and no virtual environment.
gpu-check:
	PYTHON=$(PYTHON) .ci/gpu-check

$(VENV)/.triton: | $(VENV)/.installed
	@echo "Installing $(TRITON) ..."
	@$(BIN)/python $(PIP) "$(TRITON)"
	@touch $@

# Each release picks its own layouts, so the machine code is checked under these too.
TRITONS := $(foreach x,$(OLDEST_TRITON) $(NEWEST_TRITON),$(abspath build/triton-$(x)))
$(TRITONS): $(abspath build)/triton-%: | $(VENV)/.installed
	@echo "Installing Triton $* in build ..."
	@$(BIN)/python $(PIP) --no-deps --target $@ "triton==$*"

# All of the GPU code that can be checked without one.
test-gpu: build $(VENV)/.triton $(VENV)/.peers | $(TRITONS)
	@$(PARALLEL) PYTHON=$(BIN)/python .ci/gpu-check --rehearse
	@$(PARALLEL) FUSED_POOL_TRITONS="$(TRITONS)" \
		$(BIN)/pytest tests/backends/test_compiled.py -m "compiler and not exhaustive"

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

# $(call on_copy,FOLDER,BIN,TESTS) runs pytest on the package in FOLDER, and makes sure that it does.
on_copy = cd $(1) && export PYTHONPATH=$$PWD && \
	$(2)/python -c "import fused_pool, os; assert fused_pool.__file__.startswith(os.getcwd())" && \
	$(PARALLEL) $(2)/pytest -p no:cacheprovider $(addprefix $(CURDIR)/tests/,$(3))

# Linux only. Leaves in dist/ an sdist, and a manylinux wheel that is built from it. The wheel uses
# the installed torch's library, so auditwheel must not copy that in.
wheel: build
	@rm -rf build/packages dist/fused_pool-*
	@$(BUILDER) -m build --no-isolation --skip-dependency-check --outdir build/packages > /dev/null
	@PATH="$(BIN):$$PATH" auditwheel repair --exclude libtorch_cpu.so -w dist build/packages/*.whl
	@$(BIN)/abi3audit --strict --summary dist/fused_pool-*.whl
	@mv build/packages/*.tar.gz dist
	@$(BIN)/python $(PIP) --no-deps --target build/packages/site dist/fused_pool-*.whl
	@ls dist/fused_pool-*

# First as a user without a compiler: nothing but the new environment is on the path.
FRESH := $(abspath build/fresh)
test-packages: wheel
	@echo "Installing $(TORCH) and the wheel in build/fresh ..."
	@$(PYTHON) -m venv --clear $(FRESH)
	@export PATH=$(FRESH)/bin && unset CC CXX && \
		python $(PIP) --only-binary :all: "$(TORCH)" dist/fused_pool-*.whl && \
		python -I tests/installed.py
	@rm -rf $(FRESH)
	@$(call on_copy,build/packages/site,$(BIN),release test_structure.py backends/test_values.py)

# GCC only. Also runs the logic of the AVX-512 kernels, on any processor with AVX2.
# These reach no native code that the others do not.
PYTHON_ONLY := test_programs or test_checkpoints or test_wrappers or test_hooks or read_only
test-sanitizers: build
	@FUSED_POOL_SANITIZE=1 $(BIN)/python setup.py --quiet build \
		--build-lib build/sanitized/lib --build-temp build/sanitized/temp
	@export ASAN_OPTIONS=detect_leaks=0 FUSED_POOL_EXAMPLES=$${FUSED_POOL_EXAMPLES:-50} \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" && \
	$(call on_copy,build/sanitized/lib,$(BIN),core backends grad tables optim distributed) --capture=sys \
		-k "not (compiled or restart or lost_rank or cache or forked or $(PYTHON_ONLY))" $(ARGS)

# The whole suite on that wheel under another torch: make test-torch WITH="torch==2.11.*"
test-torch: wheel
	@echo "Installing $(WITH) in build/other-torch ..."
	@$(PYTHON) -m venv --clear build/other-torch
	@build/other-torch/bin/python $(PIP) "$(WITH)" "$$(ls dist/fused_pool-*.whl)[dev]"
	@$(call on_copy,build/packages/site,$(abspath build/other-torch/bin),.)

# A wheel from a newer Python, on the oldest Python and torch. Building needs only torch's files.
test-pythons: build
	@$(NEWER_PYTHON) -m venv --clear build/newer-python
	@build/newer-python/bin/python $(PIP) build "setuptools>=77"
	@build/newer-python/bin/python $(PIP) --no-deps "$(TORCH)"
	@$(MAKE) test-packages test-torch BUILDER=build/newer-python/bin/python \
		PYTHON=$(OLDEST_PYTHON) TORCH="$(OLDEST_TORCH)" WITH="$(OLDEST_TORCH)"

test-clang: build
	@CC=clang CXX=clang++ $(BIN)/python setup.py --quiet build \
		--build-lib build/clang/lib --build-temp build/clang/temp
	@$(call on_copy,build/clang/lib,$(BIN),.) $(ARGS)

# The exhaustive forms of what .ci/run checks, and other Pythons, torches and compilers.
test-all:
	FUSED_POOL_EXAMPLES=200 .ci/run
	@$(PARALLEL) FUSED_POOL_TRITONS="$(TRITONS)" $(BIN)/pytest -m exhaustive
	@$(MAKE) test-clang test-pythons
	@$(MAKE) test-torch WITH="$(NEWEST_TORCH)"

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
ARM := aarch64-linux-gnu-g++ -std=c++20 -O3 -Wall -Icsrc -DFP_VECTOR_BYTES=16
test-arm:
	mkdir -p build/arm
	$(ARM) -DFP_TARGET=neon -DFP_NEON -c csrc/cpu/simd/target.cpp -o build/arm/neon.o
	$(ARM) -DFP_TARGET=baseline -c csrc/cpu/simd/target.cpp -o build/arm/baseline.o
	$(ARM) -static tests/kernels_test.cpp csrc/cpu/*.cpp build/arm/*.o -o build/arm/kernels_test
	qemu-aarch64 build/arm/kernels_test
