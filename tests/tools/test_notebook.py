"""Tasks, cores and policies that a notebook's cells define, in a real kernel."""

import os
import re
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from start_up import python_path
from tiny_runs import ROOT

from rightnet.stored.usage import UsageError
from rightnet.tools.notebook.functions import as_words, sweep
from rightnet.tools.notebook.modules import Module

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

MANUAL = (ROOT / "docs/notebooks.md").read_text("utf-8")
DEFINITIONS, SWEEP, ADVISE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
SMALL = 'flags={"total_timesteps": 256, "num_envs": 4, "num_steps": 16, "hidden_dim": 8}, match_params=False'


def run_cells(*cells):
    """Returns each cell's outputs."""
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbclient.NotebookClient(notebook, timeout=None).execute(env=os.environ | {"PYTHONPATH": python_path()})
    return [cell.outputs for cell in notebook.cells]


def result(outputs, kind="text/plain"):
    return outputs[-1]["data"][kind]


def test_what_cells_define_is_swept_and_shown_and_an_edit_gets_new_runs():
    call = f"sweep(Recall, archs=[MyCore], seeds=[1], baseline=remembering, {SMALL})"
    refusal = "try:\n    sweep(Recall, archs=['grew'])\nexcept UsageError as error:\n    said = str(error)\nsaid"
    _, _, shown, baseline, _, rows, said = run_cells(
        "from rightnet.scripts.notebook import UsageError, report, sweep",
        DEFINITIONS,
        call,
        "[report('runs/sweep').rows[0][name] for name in ('baseline', 'seeds')]",
        "PRIZE = 5.0",
        f"sorted(row['baseline'] for row in {call}.rows)",
        refusal,
    )
    assert "MyCore" in result(shown, "text/html") and "data:image/png" in result(shown, "text/html")
    assert (result(baseline), result(rows)) == ("[1.0, 1]", "[1.0, 5.0]")
    assert "invalid choice" in result(said)
    assert len([*Path("runs/sweep").glob("*/*/summary.json")]) == 2
    (earlier,) = Path("from_cells/earlier").iterdir()
    assert "PRIZE = 1.0" in earlier.read_text() and "PRIZE = 5.0" in Path("from_cells/Recall_v0.py").read_text()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sweep(gym.make("CartPole-v1")), "the task is a TimeLimit: give its id or its class"),
        (lambda: sweep("CartPole-v1", baseline=partial(max, 1)), "is no class and no function"),
        (lambda: sweep("CartPole-v1", seeds=3), r"range\(5\) for five"),
        (lambda: Module().expression({"noise": np.random.default_rng(0)}, "config"), "config holds a random generator"),
    ],
)
def test_a_natural_mistake_is_named(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()


@pytest.mark.long
def test_the_manuals_notebook_finds_that_its_task_needs_memory():
    *_, answer = run_cells(DEFINITIONS, SWEEP, ADVISE, "found.advice['needs_memory']")
    assert result(answer) == "'yes'"


def test_keywords_become_the_commands_words():
    options = {"seeds": range(2), "match_params": False, "dry_run": False, "baseline": -3}
    assert as_words(options) == ["--seeds", "0", "1", "--no-match-params", "--baseline=-3"]
    flags = {"masked_indices": [1, 3], "norm_obs": False, "env_kwargs": {"size": 2}}
    assert as_words(flags, True) == ["--masked-indices", "1,3", "--no-norm-obs", '--env-kwargs={"size": 2}']
