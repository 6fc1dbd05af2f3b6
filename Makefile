PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Stubs refuse a runtime older than their generator, so that is the oldest gRPC that pyproject.toml allows.
PROTOC_VENV := .venv-protoc
STUBS_OUT ?= src

.PHONY: install demo test lint stubs check-stubs chaos gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/shardline run HuggingFaceTB/SmolVLM-256M-Instruct --image docs/demo.png "What does the sign say?"

# Tests that start Ray run one at a time, since they look for the processes and files that a cluster leaves.
test: $(INSTALLED)
ifdef PYTEST_ARGS
	$(BIN)/pytest $(PYTEST_ARGS)
else
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -m "not cluster" --numprocesses auto --maxprocesses 4 --dist loadfile
	$(BIN)/pytest -m cluster
endif

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(INSTALLED)
	CHAOS_REQUESTS=2000 CHAOS_FAULTS=20 CHAOS_DTYPES='auto float32' $(BIN)/pytest -s --timeout 3600 tests/cluster/test_chaos.py

# Installs nothing, since a GPU machine may be offline: it uses what `make install` made, or else $(PYTHON).
gpu-check:
	PYTHONPATH=$(CURDIR)/src:$(CURDIR):$$PYTHONPATH $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m tests.gpu_check $(GPU_CHECK_ARGS)

$(PROTOC_VENV)/.installed:
	$(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/pip install --quiet grpcio-tools==1.74.0
	touch $@

stubs: $(PROTOC_VENV)/.installed
	$(PROTOC_VENV)/bin/python -m grpc_tools.protoc -Isrc --python_out=$(STUBS_OUT) --pyi_out=$(STUBS_OUT) \
		--grpc_python_out=$(STUBS_OUT) src/shardline/protos/*.proto

check-stubs:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) stubs STUBS_OUT=build/stubs
	diff -r -x '*.proto' -x '__*' build/stubs/shardline/protos protos
