PYTHON ?= python3
BIN := .venv/bin
PLACE ?= cpu
SEEDS ?= 24
PROBLEMS ?= 225
# In racecheck, some of cuBLAS's kernels for the half types fault by themselves, so those tests are left out of it.
RACECHECK_TESTS := cuda and not (float16 and (1x1 or test_sizes and (300 or 600)))
KERNEL_TESTS := $(patsubst %,tests/test_%.py,operators memory_bound products attention lstm gradients properties)

.PHONY: demo test lint benchmark long-test sanitize

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/test
	$(BIN)/pytest -q -n auto --maxprocesses 8

long-test: .venv/test
	DNNOPS_TEST_SEEDS=$(SEEDS) DNNOPS_TEST_PROBLEMS=$(PROBLEMS) $(BIN)/pytest -q -n auto tests/test_properties.py -k $(PLACE)
	DNNOPS_TEST_HUGE=1 $(BIN)/pytest -q tests/test_huge.py -k $(PLACE)

# Without PyTorch's pool, each array is an allocation of its own, whose bounds the tool knows.
SANITIZER := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no --kernel-name kns=dnnops
sanitize: .venv/test
	$(SANITIZER) --tool memcheck $(BIN)/pytest -q -n auto $(KERNEL_TESTS) -k cuda
	$(SANITIZER) --tool racecheck $(BIN)/pytest -q -n auto $(KERNEL_TESTS) -k "$(RACECHECK_TESTS)"

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

benchmark: .venv/benchmark
	$(BIN)/python -m benchmarks.cpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each file marks that the extra of its name is installed.
.venv/demo .venv/test .venv/benchmark: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(@F)]'
	touch $@
