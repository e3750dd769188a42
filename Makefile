PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
JOBS := $(shell getconf _NPROCESSORS_ONLN)
PACKAGES := $(shell cat cmake/debian-build-packages.txt) cmake ninja-build python3-dev python3-venv \
	libgtest-dev libgmock-dev ocl-icd-libopencl1 pocl-opencl-icd clang-format-19 clang-tidy-19 libomp-19-dev
CXX_FILES = $(shell git ls-files '*.cpp' '*.h')
SANITIZE := -O0 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all

.PHONY: demo test test-cpp test-python test-samples fuzz lint format wheel install

demo: install
	$(BIN)/python -m millpond

test: test-cpp test-python

test-cpp: .venv/ready
	cmake -S . -B build/sanitized -G Ninja -DCMAKE_BUILD_TYPE=Sanitized -DCMAKE_CXX_FLAGS="$(SANITIZE)" \
		-DMILLPOND_TESTS=ON -DMILLPOND_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/sanitized -j $(JOBS) --target millpond_tests
	build/sanitized/tests/cpp/millpond_tests

test-python: install
	cmake --install build/python --component library --prefix build/prefix
	MILLPOND_PREFIX=$(CURDIR)/build/prefix $(BIN)/pytest -n $(JOBS)

# Every pooling sample that the installed PyTorch has, rather than a thinned set.
test-samples: install
	MILLPOND_ALL_SAMPLES=1 $(BIN)/pytest -n $(JOBS) tests/python/test_torch_samples.py

TARGET ?= cpu
GRAPHS ?= 200
fuzz: install
	seq $(JOBS) | xargs -P $(JOBS) -I JOB $(BIN)/python tests/python/random_graphs.py $(TARGET) JOB $(GRAPHS) $(JOBS)

# Needs the compile commands of test-cpp.
lint: .venv/ready
	clang-format-19 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	git ls-files '*.cpp' | xargs -P $(JOBS) -n 1 clang-tidy-19 -p build/sanitized --quiet

format: .venv/ready
	clang-format-19 -i $(CXX_FILES)
	$(BIN)/ruff format

wheel: .venv/ready
	tools/build-wheel

install: .venv/ready
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-build-isolation --reinstall-package millpond --editable . \
		-C build-dir=build/python -C cmake.define.MILLPOND_LIBRARY=ON

.venv/ready: pyproject.toml cmake/debian-build-packages.txt
	dpkg -s $(PACKAGES) >/dev/null 2>&1 || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $(PACKAGES); }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --group dev
	touch $@
