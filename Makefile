PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Generated code refuses a grpcio or protobuf older than its generator, so the generator is the oldest that
# the package accepts. It lives apart from the environment, whose protobuf is newer.
GENERATOR := .venv/grpcio-tools-1.71.2
# What CUDA builds of torch 2.11 bring. The tests compile the kernels with it too.
OLD_TRITON := .venv/triton-3.6.0
PROTOC := PYTHONPATH=$(GENERATOR) $(BIN)/python -m grpc_tools.protoc -I .src .src/moesaic/protos/*.proto

.PHONY: serve test test-all test-slow test-cluster lint format protos bench gpu-check install clean

serve: $(INSTALLED)
	@$(BIN)/moesaic serve $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m 'not slow' $(ARGS)

test-all: test test-slow
	@if [ "$$(id -u)" = 0 ]; then $(MAKE) test-cluster; else echo "Skipped 'make test-cluster': it needs root."; fi

test-slow: $(INSTALLED) $(OLD_TRITON)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m slow $(ARGS)

# In a network namespace of its own, which reaches only the test hosts.
test-cluster: $(INSTALLED)
	@test "$$(id -u)" = 0 || { echo "error: make test-cluster needs root"; exit 1; }
	unshare --net sh -c 'ip link set lo up && exec $(BIN)/pytest tests/hosts $(ARGS)'

lint: $(INSTALLED) $(GENERATOR)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.src $(BIN)/lint-imports --no-logo
	@rm -rf build/protos && mkdir -p build/protos
	@$(PROTOC) --python_out=build/protos --pyi_out=build/protos --grpc_python_out=build/protos
	@for file in build/protos/moesaic/protos/*; do \
		cmp $$file protos/$${file##*/} || { echo "Generated code is stale: run 'make protos'."; exit 1; }; \
	done

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

protos: $(GENERATOR)
	$(PROTOC) --python_out=.src --pyi_out=.src --grpc_python_out=.src

bench: $(INSTALLED)
	$(BIN)/python -m bench.standard $(ARGS)

# With the environment's Python if there is one. Otherwise it installs nothing, and runs from the source.
gpu-check:
	PYTHONPATH=.src$${PYTHONPATH:+:$$PYTHONPATH} $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m bench.gpu $(ARGS)

install: $(INSTALLED)

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard workers/*/native/* workers/*/native/*/*) | $(BIN)/python
	$(BIN)/pip install torch==2.13.0 --editable '.[dev]'
	@touch $@

$(GENERATOR): | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ $(subst tools-,tools==,$(notdir $@))

$(OLD_TRITON): | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ $(subst -,==,$(notdir $@))
