# Each target creates .venv on first use. PYTHON chooses the interpreter, which must be from 3.11 to 3.14.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install lint test test-quick test-long test-gpu

demo: install
	$(BIN)/python ppo_mamba.py --gym-id CartPole-v1 --masked-indices 1,3 --device cpu

install: .venv/installed

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/source && ln -sfn ../.. .venv/source/rightnet
	$(BIN)/mypy
	$(BIN)/python scripts/sync.py

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not long"

# What `make test` leaves out: learning runs, Ray, installs and Triton's interpreter.
test-long: .venv/installed-dev .venv/installed-simulators
	$(BIN)/pytest -q -n 2 --dist loadfile -m long

# A sample: the first case of each file's first five tests.
test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow" --durations 5

test-gpu: .venv/installed-dev
	@$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'error: torch finds no CUDA device: use make test')"
	$(BIN)/pytest -q -rs tests/plumbing/test_gpu.py tests/fast/test_scan_triton.py tests/fast/test_scan_mamba_ssm.py
	$(BIN)/python scripts/speed.py cartpole breakout dqn scan compile cuda-graphs gpu-or-cpu --device cuda

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 15) else 'error: Python must be from 3.11 to 3.14: add PYTHON=python3.13, for example')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt -e .
	touch $@

# Of mamba-ssm the tests need only the Triton kernels, which are Python. The first variable keeps its setup.py from
# compiling the CUDA extension, and the second from looking for a wheel on GitHub. Triton is only for Linux.
.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -r requirements-dev.txt
ifeq ($(shell uname -s),Linux)
	MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE $(BIN)/pip install --no-deps --no-build-isolation mamba-ssm==2.3.2.post1
endif
	touch $@

.venv/installed-simulators: requirements-simulators.txt .venv/installed
ifeq ($(shell uname -sm),Linux x86_64)
	$(BIN)/pip install --no-deps --no-compile --upgrade --target .venv/simulator-packages -r $<
endif
	touch $@
