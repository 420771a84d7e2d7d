"""The numbers in the last info of an episode are logged under charts/."""

import re
import shlex

import numpy as np
import pytest
import torch
from quirky_tasks import flags_for, quirky
from tiny_runs import ROOT, logged, make_envs, plotted, resume, rows, train

from rightnet import impala
from rightnet.assistant.tasks.measures import OWN_NAMES, measures_of


def telling(monkeypatch, last_info, length=2):
    """A task whose last info in its episode number n is `last_info(n)`."""

    def tell(self):
        return last_info(self.episode) if self.t == length else {"midway": 1}

    return flags_for(monkeypatch, quirky(length=length, tell=tell))


def test_only_finite_numbers_are_measures():
    numbers = {"a": 1, "b": np.True_, "c": np.float32(0.5), "d": np.array([2]), "e": torch.tensor(3.0), 7: 4}
    odd_keys = {"two words\n": 5, "deep": {"er": 6}, "_private": 1, "": 1, (1, 2): 1, None: 1, "action_mask": [1]}
    others = ["1", None, np.nan, -np.inf, 1e300, 10**400, 1j, np.ones(2), np.zeros(0), np.array("1"), [1], object()]
    info = numbers | odd_keys | {f"other{i}": x for i, x in enumerate(others)}
    info["loop"] = {"back": {"again": info}}
    assert measures_of(info) == {"a": 1, "b": 1, "c": 0.5, "d": 2, "e": 3, "7": 4, "two_words": 5, "deep/er": 6}
    assert measures_of(None) == {}


def test_measures_are_averaged_over_the_episodes_of_a_row(monkeypatch):
    train(*telling(monkeypatch, lambda n: {"is_success": n != 0, "gap": 10 * n, "rare": np.nan if n % 2 else n}))
    assert logged("charts/is_success") == [0.5, 1] and logged("charts/gap") == [5, 25]
    assert logged("charts/rare") == [0, 2] and not logged("charts/midway")
    assert plotted("charts/gap") == [(8, 5), (16, 25)]


def test_an_episode_that_does_not_report_success_has_failed(monkeypatch):
    train(*telling(monkeypatch, lambda n: {"is_success": True} if n == 2 else {}, length=1))
    assert logged("charts/is_success") == [0.25, 0]


def test_the_runs_own_tags_are_left_alone(monkeypatch):
    clashing = {"episodic_return": 99, "SPS": -1, "learning_rate": 7, "global_step": 0}
    train(*telling(monkeypatch, lambda n: dict(clashing)))
    assert logged("charts/episodic_return") == [2, 2] and logged("charts/task_episodic_return") == [99, 99]
    assert logged("charts/task_learning_rate") == [7, 7] and logged("global_step") == [8, 16]
    resume("--gym-id", "Quirky-v0", "--total-timesteps", 24)
    assert logged("charts/task_SPS") == [-1, -1, -1]


def test_every_name_that_a_script_logs_is_reserved():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("*.py"))
    names = set(re.findall(r'"charts/(\w+)"', source)) - {"is_success"}
    assert len(names) > 10 and not [name for name in names if not OWN_NAMES.fullmatch(name)]


def test_ever_new_keys_do_not_flood_the_log(monkeypatch, capsys):
    train(*telling(monkeypatch, lambda n: {f"job_{n}_{i}": i for i in range(50)} | {"is_success": n > 2}))
    assert len({tag for row in rows() for tag in row if "job" in tag}) == 64
    assert logged("charts/is_success") == [0, 0.5] and capsys.readouterr().err.count("more than 64 measures") == 1


def test_actors_deliver_them(monkeypatch):
    flags = shlex.split("--num-actors 0 --num-envs 2 --num-steps 4 --total-timesteps 64 --device cpu --run-dir run")
    impala.main([*flags, *telling(monkeypatch, lambda n: {"is_success": True, "gap": 3})])
    assert set(logged("charts/is_success")) == {1} and set(logged("charts/gap")) == {3}


def test_a_fast_simulator_logs_what_python_does():
    ended = []
    for backend in ("auto", "python"):
        envs = make_envs("--gym-id", "Hopper-v5", "--max-episode-steps", 3, "--env-backend", backend)
        for _ in range(6):
            envs.step(torch.full((2, 3), 0.5))
        ended.append(envs.ended)
    assert len(ended[0]["charts/x_position"]) == 4
    assert ended[0] == {tag: pytest.approx(values) for tag, values in ended[1].items()}
