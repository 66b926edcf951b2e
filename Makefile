PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-long test-triton test-cuda test-harness lint protos reference bench bench-serving bench-wide bench-http bench-cuda bench-placement bench-store bench-training bench-faults architectures simulate soak stored fuzz
.NOTPARALLEL:

install: .venv/installed

# The source is compiled as a wheel's would be, or under PYTHONDONTWRITEBYTECODE each daemon would do so at its start.
.venv/installed: pyproject.toml constraints.txt
	@echo "Installing torch and the rest into .venv. The first time, that takes some minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
	$(BIN)/python -m compileall -q tensorherd client coordinator worker
	touch $@

.venv-protos/installed: protos/requirements.txt
	$(PYTHON) -m venv .venv-protos
	.venv-protos/bin/pip install --quiet --requirement $<
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest

test-long: install
	$(BIN)/pytest -m long

test-harness: install
	$(BIN)/pip install --quiet --constraint constraints.txt 'lm-eval[api,hf]'
	$(BIN)/pytest -m long tests/test_harness.py

# Without a GPU: runs the Triton kernels in Triton's interpreter, and compiles them for three generations of GPU.
test-triton: install
	$(BIN)/pip install --quiet --no-deps --target .venv/triton triton
	PYTHONPATH=.venv/triton TRITON_INTERPRET=1 $(BIN)/pytest tests/test_triton.py tests/test_kernels.py tests/test_replay.py -k triton

# With a GPU: the kernels, then daemons and training on it, then every causal type.
test-cuda: install
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/pytest -m 'long or not long' -k 'triton or cuda or device_picks'
	$(BIN)/python -m tests.support.architectures --device cuda:0

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv-protos/installed
	PATH="$(CURDIR)/.venv-protos/bin:$$PATH" python -m grpc_tools.protoc --proto_path=protos \
		--python_out=. --grpc_python_out=. --mypy_out=quiet:. --mypy_grpc_out=quiet:. protos/tensorherd/v1/*.proto

reference: install
	$(BIN)/python docs/write_reference.py

stored: install
	$(BIN)/python -m tests.support.stored

# LLAMA_CPP is a llama.cpp source tree, built as docs/performance.md describes.
bench: bench-serving bench-wide bench-http bench-placement bench-store bench-training bench-faults

bench-serving: install
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks.serving $(if $(LLAMA_CPP),--llama-cpp "$(LLAMA_CPP)" --plot docs/speed.png)

bench-http: install
	$(BIN)/python -m benchmarks.streaming

bench-wide: install
	$(BIN)/python -m benchmarks.wide

bench-cuda: install
	$(BIN)/python -m benchmarks.cuda

bench-placement: install
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m tests.support.brute_force 400
	$(BIN)/python -m benchmarks.placement
	$(BIN)/python -m benchmarks.perplexity

bench-store: install
	$(BIN)/python -m benchmarks.store

bench-training: install
	$(BIN)/python -m benchmarks.training

bench-faults: install
	$(BIN)/python -m benchmarks.failover
	$(BIN)/python -m benchmarks.scale

architectures: install
	$(BIN)/python -m tests.support.architectures

simulate: install
	$(BIN)/python -m tests.support.simulation 10000

soak: install
	$(BIN)/python -m benchmarks.soak

# Each parser for FUZZ_SECONDS, guided by coverage. An input that fails is kept in .venv/fuzz.
FUZZ_SECONDS ?= 300
fuzz: install
	$(BIN)/pip install --quiet --upgrade --target .venv/atheris atheris
	PYTHONPATH=.venv/atheris $(BIN)/python -m tests.support.fuzzing .venv/fuzz $(FUZZ_SECONDS)
