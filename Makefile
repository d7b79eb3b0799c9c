# make demo    sets up, builds, and runs the main job
# make test    sets up, builds, and runs the C++ tests, the examples and the Python tests
# make lint    clang-format, clang-tidy, ruff and mypy
# make wheel   writes a wheel to dist/
# All of them share one build folder, so each kernel is compiled once.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
DIST ?= dist
WERROR ?= OFF
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The version that the published figures were measured against.
TORCH ?= torch==2.11.*
# A worker takes whole files, since some start processes or load models once for all their tests.
PYTEST_FLAGS ?= -n auto --maxprocesses 8 --dist loadfile

BIN := $(abspath $(VENV))/bin
TOOLS_READY := $(VENV)/.instride-tools
READY := $(VENV)/.instride-torch
INSTALLED := $(abspath $(BUILD))/installed
export PATH := $(BIN):$(PATH)
export SKBUILD_BUILD_DIR := $(abspath $(BUILD))
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

BUILD_REQUIRES = $(shell sed -n 's/", "/" "/g; s/^requires = \[\(.*\)\]$$/\1/p' pyproject.toml)
SOURCES = $(shell find include src tests examples -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')
# The C example needs some dlpack.h, and PyTorch comes with one.
DLPACK_DIR ?= $(shell $(BIN)/python -c \
	"from importlib.util import find_spec; print(*find_spec('torch').submodule_search_locations)")/include/ATen

# $(call pip_build,ARGUMENTS,whether to build the C++ tests)
pip_build = $(BIN)/python -m pip $(1) --quiet --no-build-isolation \
	--config-settings=cmake.define.INSTRIDE_TESTS=$(2) \
	--config-settings=cmake.define.INSTRIDE_WERROR=$(WERROR)
NOTICE = @echo "Building instride in $(BUILD). The first build with CUDA takes minutes."

.PHONY: demo test lint wheel build installed test-cpp test-example test-python

demo: $(READY)
	$(NOTICE)
	$(call pip_build,install --editable '.[bench]',OFF)
	$(BIN)/python examples/demo.py

test: test-cpp test-example test-python

test-cpp: build
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

installed: build
	rm -rf $(INSTALLED)
	cmake --install $(BUILD) --prefix $(INSTALLED)

test-example: installed
	rm -rf $(BUILD)/example $(BUILD)/example-c
	cmake -S examples/cpp -B $(BUILD)/example -DCMAKE_PREFIX_PATH=$(INSTALLED)
	cmake --build $(BUILD)/example
	$(BUILD)/example/attention
	$(BUILD)/example/grouped_matmul
	cmake -S examples/c -B $(BUILD)/example-c -DCMAKE_PREFIX_PATH=$(INSTALLED) \
		-DDLPACK_DIR=$(DLPACK_DIR) -DCMAKE_C_FLAGS='-Wall -Wextra -pedantic' \
		-DCMAKE_COMPILE_WARNING_AS_ERROR=$(WERROR)
	cmake --build $(BUILD)/example-c
	$(BUILD)/example-c/operations

test-python: installed
	INSTRIDE_TEST_PREFIX=$(INSTALLED) $(BIN)/python -m pytest $(PYTEST_FLAGS)

# clang-format and clang-tidy come from the system. Version 14 is the one that CI uses.
lint: build
	clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m ruff check
	$(BIN)/python -m mypy
	printf '%s\n' $(filter %.cpp,$(SOURCES)) | xargs -n 1 -P $(JOBS) clang-tidy --quiet -p $(BUILD)
	clang-tidy --quiet $(filter %.c,$(SOURCES)) -- -std=c99 -Iinclude -isystem $(DLPACK_DIR)

wheel: $(TOOLS_READY)
	$(NOTICE)
	$(call pip_build,wheel . --no-deps --wheel-dir $(DIST),OFF)

build: $(READY)
	$(NOTICE)
	$(call pip_build,install --editable '.[dev]',ON)

$(READY): | $(TOOLS_READY)
	$(BIN)/python -m pip install '$(TORCH)'
	touch $@

$(TOOLS_READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(BUILD_REQUIRES) cmake ninja
	touch $@
