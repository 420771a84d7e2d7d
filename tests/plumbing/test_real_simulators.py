"""The adapters, on the real packages. `make test-long` installs those, and they are loaded only in other processes."""

import os
import subprocess
import sys

import pytest
from start_up import python_path
from tiny_runs import ROOT, SUPPORT, read

PACKAGES = ROOT / ".venv" / "simulator-packages"
pytestmark = [pytest.mark.long, pytest.mark.skipif(not PACKAGES.is_dir(), reason="needs envpool and gymnax")]


def run(*words, status=0):
    environment = os.environ | {"PYTHONPATH": python_path(PACKAGES), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(("suite", "more"), [("envpool", []), ("gymnax", ["dlpack"])])
def test_cartpole_is_gymnasiums(suite, more):
    run(SUPPORT / "simulator_scenarios.py", f"{suite}/CartPole-v1", "cartpole", "seeds", *more)


def test_a_memory_learns_gymnaxs_memory_chain():
    said = run(ROOT / "ppo_lstm.py", "--gym-id=gymnax/MemoryChain-bsuite", "--total-timesteps=3e5", "--run-dir=run")
    assert read("summary")["final_return"] > 0.9  # guessing scores 0
    assert "running without" not in said


def test_envpools_pendulum_is_learned_and_evaluated():
    run(ROOT / "ppo.py", "--gym-id=envpool/Pendulum-v1", "--run-dir=run", "--device=cpu")
    assert read("summary")["final_return"] > -250  # random play scores -1,200
    assert "episodes" in run(ROOT / "scripts" / "evaluate.py", "run")


def test_a_misspelt_name_is_corrected():
    assert "did you mean gymnax/Catch-bsuite?" in run(ROOT / "ppo.py", "--gym-id=gymnax/Catch-bsute", status=1)
