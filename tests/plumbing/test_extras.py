"""What is installed where, and what a task says when its extra is absent."""

import itertools
import platform
import re
import sys
import tomllib
from types import SimpleNamespace

import gymnasium as gym
import pytest
from packaging.requirements import Requirement
from tiny_runs import ROOT, train

from rightnet import ppo_lstm
from rightnet.assistant.tasks import loading

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
SYSTEMS = [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")]
MACHINES = [(*system, minor) for system, minor in itertools.product(SYSTEMS, range(11, 15))]


def pins(*files):
    lines = [line for file in files for line in (ROOT / file).read_text("utf-8").splitlines()]
    return [line.partition(" #")[0] for line in lines if line[:1].isalpha()]


def chosen(lines, system, machine, minor):
    """The packages that pip would take on such a machine."""
    there = {"sys_platform": system, "platform_machine": machine, "python_version": f"3.{minor}"}
    return {need.name for need in map(Requirement, lines) if not need.marker or need.marker.evaluate(there)}


def pretend(monkeypatch, system, machine, minor):
    monkeypatch.setattr(loading, "sys", SimpleNamespace(platform=system, version_info=(3, minor, 0)))
    monkeypatch.setattr(platform, "machine", lambda: machine)


def test_box2d_and_labmaze_come_unasked_only_where_they_have_wheels():
    for system, machine, minor in MACHINES:
        wheel = minor < 14 and machine != "aarch64"
        for lines in (PROJECT["dependencies"], pins("requirements.txt")):
            assert chosen(lines, system, machine, minor) & {"box2d", "dm-control"} == ({"box2d"} if wheel else set())
        for lines in (EXTRAS["test"], pins("requirements-dev.txt")):
            assert ("dm-control" in chosen(lines, system, machine, minor)) == (minor < 13)
        assert chosen(EXTRAS["box2d"], system, machine, minor) == {"box2d" if wheel else "box2d-py"}


def test_each_command_installs_its_extra_at_the_tested_versions(monkeypatch):
    tested = {line.partition(";")[0] for line in pins("requirements.txt", "requirements-dev.txt")}
    for machine, extra in itertools.product(MACHINES, set(loading.EXTRAS.values())):
        pretend(monkeypatch, *machine)
        command = loading.install_command(extra)
        assert chosen(EXTRAS[extra], *machine) <= set(re.findall(r"[\w-]+", command)), machine
        assert set(re.findall(r"[\w-]+==[\d.]+\d", command)) <= tested
        assert ("--no-deps" in command) == (extra == "dm-control" and machine[-1] >= 13)


@pytest.mark.parametrize(
    ("gym_id", "package", "extra"),
    [
        ("LunarLander-v3", "Box2D", "box2d"),
        ("BipedalWalker-v3", "Box2D", "box2d"),
        ("CarRacing-v3", "Box2D", "box2d"),
        ("dm_control/reacher-easy-v0", "dm_control", "dm-control"),
        ("popgym-RepeatPreviousEasy-v0", "popgym", "popgym"),
        ("VizdoomBasic-v1", "vizdoom", "vizdoom"),
    ],
)
def test_a_task_names_its_absent_extra_and_no_other_advice(gym_id, package, extra, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("gymnasium.envs.box2d", f"{package}."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    if extra != "box2d":  # an earlier test may have imported the package, which registers its tasks
        monkeypatch.delitem(gym.registry, gym_id, raising=False)
    with pytest.raises(SystemExit) as refusal:
        train("--gym-id", gym_id)
    fix = loading.install_command(extra)
    assert str(refusal.value) == f"error: --gym-id {gym_id} needs rightnet's extra `{extra}`: {fix}"


def test_a_fault_inside_an_installed_package_is_not_called_its_absence(monkeypatch):
    monkeypatch.setattr(loading, "is_installed", lambda package: True)
    error = ModuleNotFoundError("No module named 'popgym.old'", name="popgym.old")
    assert loading.suggest_package(ppo_lstm.UsageError, "mine:Task-v0", error) == "pip install popgym"
