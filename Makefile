# Each target creates .venv on first use. PYTHON chooses the interpreter, which must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install lint test test-quick test-gpu

demo: install
	$(BIN)/python ppo_mamba.py --gym-id CartPole-v1 --masked-indices 1,3 --device cpu

install: .venv/installed

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python scripts/sync.py

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# The first case of each test that tests/slow.txt does not list.
test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow" --durations 5

test-gpu: .venv/installed-dev
	@$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'error: torch finds no CUDA device: use make test')"
	$(BIN)/pytest -q -rs tests/plumbing/test_gpu.py tests/fast/test_scan_triton.py tests/fast/test_scans.py
	$(BIN)/python scripts/speed.py cartpole breakout dqn scan compile --device cuda

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(None if sys.version_info >= (3, 11) else 'error: Python is older than 3.11: add PYTHON=python3.11 or later')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt -e .
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
