# Every target first creates .venv and installs the project, if that is needed.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
UV_VENV := build/uv
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal

# Non-empty if the interpreter $(1) runs and its version is PYTHON_VERSION.
has_required_version = $(filter $(PYTHON_VERSION).%,$(shell $(1) --version 2>/dev/null))
IS_VENV_VALID := $(and $(wildcard $(BIN)/pip),$(call has_required_version,$(BIN)/python))

.PHONY: demo test test-exports lint docs package benchmark create-venv

demo: .venv/.installed
	$(BIN)/fieldcast demo

test: .venv/.installed
	$(PYTEST) $(PARALLEL)

test-exports: .venv/.installed
	FIELDCAST_TEST_EXPORTS=1 $(PYTEST) $(PARALLEL) tests/onnx_export

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry src

docs: .venv/.installed
	$(BIN)/sphinx-build -W --keep-going docs docs/_build/html

package: .venv/.installed
	$(PYTEST) tools/test_package.py

benchmark: .venv/.installed
	$(BIN)/python benchmarks/features.py

.venv/.installed: pyproject.toml $(if $(IS_VENV_VALID),,create-venv)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

create-venv:
ifneq ($(call has_required_version,$(PYTHON)),)
	$(PYTHON) -m venv --clear .venv
else ifeq ($(origin PYTHON),file)
	@echo "$(PYTHON) is not on the path. Installing uv, which finds or downloads it."
	python3 -m venv --clear $(UV_VENV)
	$(UV_VENV)/bin/pip install --quiet uv
	$(UV_VENV)/bin/uv venv --clear --seed --python $(PYTHON_VERSION) .venv
else
	$(error PYTHON=$(PYTHON) is not Python $(PYTHON_VERSION). Set it to the path of that version, or leave it unset)
endif
