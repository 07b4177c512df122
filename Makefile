# Every target sets up what it needs: Python packages in .venv, and an incremental build in build/.
#
#   make demo     a real model's expert layer, on the GPU if there is one
#   make test     the C++ and Python tests; PYTEST_ARGS goes to pytest
#   make test-newest  the integrations' tests, on the newest torch and transformers
#   make test-engines the plug-ins, inside vLLM and SGLang
#   make test-simulated  the GPU's kernels on the PTX interpreter, and its own tests
#   make lint     clang-format and clang-tidy (lint-cpp); ruff, mypy and the order of imports (lint-python)
#   make format   apply clang-format and ruff
#   make sanitize the C++ tests under ASan and UBSan
#   make fuzz     each fuzzer for FUZZ_SECONDS; it needs Clang and libFuzzer
#   make dist     the sdist and the manylinux wheels, for ARCHITECTURES; it needs micromamba

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/make
JOBS ?= $(shell nproc)
PYTEST_ARGS ?= --numprocesses $(JOBS) --maxprocesses 8
FUZZ_SECONDS ?= 60
ARCHITECTURES ?= x86_64 aarch64
# The releases of torch and transformers in VENV: usual, oldest or newest, which are groups of pyproject.toml.
LIBRARIES ?= usual
NEWEST_VENV ?= build/newest
INSTALLER ?= python -m pip install --quiet --no-compile

BIN := $(abspath $(VENV))/bin
RUN := PATH="$(BIN):$$PATH" PYTHONPATH="$(abspath $(BUILD))/python"
INSTALL = PATH="$(BIN):$$PATH" VIRTUAL_ENV="$(abspath $(VENV))" $(INSTALLER)
HAS_GPU = $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU')
CXX_FILES = $(shell find include src kernels python tests tools examples \
                      -regex '.*\.\(c\|cpp\|cu\|cuh\|h\|hpp\)')

# What leans on those two libraries beyond their tensors.
INTEGRATIONS = $(wildcard $(patsubst %,tests/python/test_%*.py,autocast autograd_ compile distributed flashinfer \
                            grouped_mm load_ migration nn transformers))

ENGINES := $(abspath $(VENV))/engines
TORCHVISION = 'torchvision==$(if $(filter oldest,$(LIBRARIES)),0.25,0.26).*'
in_engine = PYTHONPATH="$(abspath $(BUILD))/python:$(ENGINES)/$1:$(ENGINES)/engine-imports" $(BIN)/python -m pytest

.PHONY: demo test test-newest test-engines sanitize fuzz dist lint lint-cpp lint-python format clean build build-tests \
        test-simulated googletest test-packages newest-packages engine-packages
# The targets share one pip and one build folder; Ninja supplies the parallelism.
.NOTPARALLEL:

demo: build $(VENV)/has-demo $(if $(HAS_GPU),$(VENV)/has-torch)
	$(RUN) python examples/demo.py

test: build-tests test-packages
	$(RUN) ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(RUN) python -m pytest $(PYTEST_ARGS)

test-newest: build newest-packages
	$(RUN) $(NEWEST_VENV)/bin/python -m pytest $(PYTEST_ARGS) $(INTEGRATIONS)

# SGLang imports vLLM if it can, so each has a folder and a process of its own.
test-engines: build engine-packages
	$(call in_engine,sglang) tests/python/engines/test_sglang.py
	$(call in_engine,vllm) tests/python/engines/test_vllm.py
	$(if $(HAS_GPU),$(call in_engine,vllm) tests/python/engines/test_vllm_gpu.py)

# Compiling takes most of the time. So it leaves out the tactics that differ from another only in their size.
test-simulated: build-tests test-packages newest-packages
	$(RUN) python -m pytest $(PYTEST_ARGS) --simulate H100 -m 'gpu or simulator' \
	  -k 'not (128x64 or mma_256x96 or 256x160 or (mma_256x128 and not pair) or (mma_128x128 and not wgmma))' \
	  tests/python/simulated tests/python/test_recorded.py tests/python/test_sanitizer.py
	$(RUN) $(NEWEST_VENV)/bin/python -m pytest --simulate B200 -k 'pair or fragments or narrow or transposed_mx' \
	  tests/python/simulated/test_blackwell.py
	$(RUN) python -m pytest --simulate B200 -m gpu tests/python/test_wgrad.py \
	  -k 'tcgen05 and (columnwise or reaches_no_other or no_tokens or one-popular)'
	$(RUN) python -m pytest $(PYTEST_ARGS) --simulate B200 -m 'gpu or simulator' \
	  -k 'tcgen05 and not 128x128 and (test_mutants or test_sanitizer or swizzled_scales or w2_in_fp8)' \
	  tests/python/simulated/test_mutants.py tests/python/test_sanitizer.py tests/python/test_block_scaled.py
	$(RUN) python -m pytest --simulate H100 -m gpu tests/python/test_lora.py \
	  -k '(one_adapter and 256x160) or (test_both_passes and several)'
	$(RUN) python -m pytest --simulate H100 -m gpu tests/python/test_act_order.py \
	  -k '(test_a_layer and wgmma and uneven) or (shared_expert and True-True-False)'
	$(RUN) python -m pytest --simulate H100 -m gpu tests/python/test_lora_small_batch.py tests/python/test_transposed_weights.py \
	  -k '(merged_weights and several) or (test_every_form and wgmma and nvfp4)'
	$(RUN) python -m pytest --simulate H100 -m gpu tests/python/test_fp8_training.py tests/python/test_fp8_rows.py \
	  -k '(each_band and short) or (six_products and pair-False) or (products_are_exact and 256x160)'
	$(RUN) python -m pytest --simulate H100 -m gpu tests/python/test_streams.py tests/python/test_kernel_cache.py \
	  -k '(captured_gemm and wgmma_256x128 and not pair) or during_capture'
	$(RUN) python -m pytest --simulate B200 -m gpu tests/python/test_lora.py -k 'pairs_of and 256x256'
	$(RUN) python -m pytest --simulate 'RTX 5090' -m gpu tests/python/test_lora.py -k 'pairs_of and 128x192'
	$(RUN) python -m pytest --simulate T4 -m gpu -k 'mma_128x32 and not backward' tests/python/test_sanitizer.py
	$(RUN) python -m pytest --simulate L40S -m gpu -k 'mma_256x128 and (direct_stores or alternate)' \
	  tests/python/test_sanitizer.py tests/python/test_gemm_tiles.py
	$(RUN) python -m pytest $(PYTEST_ARGS) --simulate 'RTX 5090' -m 'gpu or simulator' \
	  -k 'scaled_mma and (test_mutants or 128x192 or 128x32 or backward_pass or swizzled_scales)' \
	  tests/python/simulated/test_mutants.py tests/python/test_sanitizer.py tests/python/test_block_scaled.py
	$(RUN) python -m pytest $(PYTEST_ARGS) --simulate B200 -m gpu tests/python/test_block_scaled.py \
	  -k '(any_size and bfloat16) or keep_their_rows or (nvfp4 and (unaligned or invariant or grouped or shared))'

sanitize: googletest $(VENV)/has-build
	$(RUN) cmake --preset sanitize -G Ninja --log-level=WARNING
	$(RUN) cmake --build --preset sanitize --parallel $(JOBS)
	$(RUN) ctest --test-dir build/sanitize --parallel $(JOBS) --output-on-failure --no-tests=error

fuzz: $(VENV)/has-build
	$(RUN) cmake --preset fuzz -G Ninja --log-level=WARNING -DMOIETY_FUZZ_SECONDS=$(FUZZ_SECONDS)
	$(RUN) cmake --build --preset fuzz --parallel $(JOBS)
	$(RUN) ctest --test-dir build/fuzz --parallel $(JOBS) --output-on-failure --no-tests=error

dist:
	bash tools/release.sh $(ARCHITECTURES)

lint: lint-cpp lint-python

# clang-tidy reads the build's compile commands.
lint-cpp: build-tests $(VENV)/has-lint
	@$(RUN) clang-format --dry-run --Werror $(CXX_FILES)
	@printf '%s\n' $(filter %.c %.cpp,$(CXX_FILES)) | $(RUN) xargs -P $(JOBS) -n 1 clang-tidy --quiet -p $(BUILD)
	$(RUN) bash tools/tidy_kernels.sh $(BUILD)

# mypy reads the array libraries' own annotations.
lint-python: test-packages $(VENV)/has-lint
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python tools/check_imports.py

format: $(VENV)/has-lint
	@$(RUN) clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

clean:
	rm -rf $(BUILD)

build-tests: googletest
build-tests: CMAKE_OPTIONS := -DMOIETY_TESTS=ON
build: BUILD_OPTIONS := --target moiety_python
build build-tests: $(VENV)/has-build
	$(RUN) cmake -S . -B $(BUILD) -G Ninja -DMOIETY_PYTHON=ON -DPython_EXECUTABLE="$(BIN)/python" \
	  $(CMAKE_OPTIONS) --log-level=WARNING
	$(RUN) cmake --build $(BUILD) --parallel $(JOBS) $(BUILD_OPTIONS)

# GoogleTest comes from the system. Only root can install it without asking for a password.
googletest:
	@echo '#include <gtest/gtest.h>' | $(CXX) -std=c++20 -E -x c++ - >/dev/null 2>&1 || \
	  { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq -y libgtest-dev; } || \
	  { echo 'The C++ tests need GoogleTest: install libgtest-dev (Debian, Ubuntu) or gtest-devel (Fedora).'; \
	    exit 1; }

test-packages: $(VENV)/has-demo $(VENV)/has-$(LIBRARIES) $(VENV)/has-test

newest-packages:
	$(MAKE) test-packages VENV=$(NEWEST_VENV) LIBRARIES=newest

engine-packages: test-packages $(ENGINES)/has-engine-imports $(ENGINES)/has-vllm $(ENGINES)/has-sglang

# An engine would bring a torch of its own, and gigabytes of kernels. So only what it imports is installed.
$(ENGINES)/has-%: pyproject.toml
	rm -rf $(ENGINES)/$*
	$(INSTALL) --target $(ENGINES)/$* --group $* $(if $(filter vllm sglang,$*),--no-deps $(TORCHVISION))
	@touch $@

# A stamp for each dependency group of pyproject.toml.
$(VENV)/has-%: pyproject.toml $(VENV)/ready
	$(INSTALL) --group $*
	@touch $@

# pip knows dependency groups from 25.1 on.
$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@touch $@
