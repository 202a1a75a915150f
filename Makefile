PYTHON ?= python3
BIN := .venv/bin
PLACE ?= cpu
SEEDS ?= 24
PROBLEMS ?= 225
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
sanitize: .venv/test
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
			--kernel-name kns=dnnops $(BIN)/pytest -q -n auto $(KERNEL_TESTS) -k cuda || exit; \
	done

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
