# Each target makes the environment that it needs. For another TensorFlow, or another Python:
#   make test VENV=.venv-old TENSORFLOW=2.18 KERAS=3.12 PYTHON=python3.10
PYTHON ?= python3
VENV ?= .venv
TENSORFLOW ?= 2.22
KERAS ?= 3
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 3 --dist worksteal

.PHONY: demo test test-fast test-windows lint soak bench bazel wheel

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e ".[dev]" "tensorflow==$(TENSORFLOW).*" "tf-keras==$(TENSORFLOW).*" \
		"keras==$(KERAS).*"
	touch $@

.venv-bench/installed: setup.cfg
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet -e ".[bench]"
	touch $@

.venv-demo/installed: setup.cfg
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet -e .
	touch $@

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $(if $(TEXT),--text "$(TEXT)")

# oneDNN's passes over each graph are a third of the time of the tests that do little arithmetic.
# Keras is chosen once for each process, so the legacy tests get their own.
test: $(VENV)/installed
	$(BIN)/python -m compileall -q tf_ckpt_ext
	TF_ENABLE_ONEDNN_OPTS=0 $(PYTEST) tests/data tests/storage
	$(PYTEST) --ignore tests/data --ignore tests/storage --ignore tests/legacy_keras_test.py
	TF_USE_LEGACY_KERAS=1 $(PYTEST) tests/legacy_keras_test.py tests/fit tests/restore/sweep_test.py \
		-k "legacy_keras or Kill or tensorboard or mirrored or groups or built_in or sweep or final_model"

test-fast: export TF_CKPT_FAST_TESTS = 1
test-fast: test

test-windows:
	tools/test_windows.sh build/windows

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: $(VENV)/installed
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m tests.killing random build/soak 500
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m tests.killing power build/soak-power 80

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.run --chart docs/performance.svg

# Bazel takes python3, and with it TensorFlow, from PATH.
bazel: $(VENV)/installed
	PATH="$(abspath $(BIN)):$$PATH" bazel test //...

wheel: $(VENV)/installed
	rm -rf dist
	$(BIN)/python -m build
