"""The `rightnet` command, and each way to install it. Installs are offline and borrow this environment's packages."""

import csv
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from tiny_runs import ROOT, TINY, read

from rightnet.assistant import processes
from rightnet.scripts import cli

PACKAGES = ("assistant", "cores", "encoders", "envs", "fast", "plumbing", "scripts", "stored", "tools")
USERS_ENVS = """
import gymnasium as gym

gym.register("Mine-v0", "rightnet.envs.tmaze:TMaze", kwargs={"length": 2})
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the working tree's files, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in (*PACKAGES, "tests", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(path, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Copy"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the source distribution
    return next(source.glob("dist/*.whl"))


def install(*what, folder="venv"):
    """Install into a new environment. Returns its commands' folder and its site-packages."""
    base = Path(folder).resolve()
    venv.create(base, symlinks=sys.platform != "win32")
    paths = sysconfig.get_paths("venv", vars={"base": base, "platbase": base})
    commands, packages = Path(paths["scripts"]), Path(paths["purelib"])
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(commands / "python", "-m", "pip", "install", "--disable-pip-version-check", *offline, *what)
    return commands / "rightnet", packages


@pytest.fixture(scope="module")
def installed_wheel(wheel, tmp_path_factory):
    """Shared, since every new install must compile its kernels."""
    return install(wheel, folder=tmp_path_factory.mktemp("venv"))


def plant_users_packages():
    for name in PACKAGES:
        Path(name).mkdir()
        Path(name, "__init__.py").write_text(USERS_ENVS if name == "envs" else "raise SystemExit('not rightnet')")


@pytest.mark.long
def test_the_wheel_holds_all_the_code_under_one_name(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    paths = [*ROOT.glob("*.py"), *(path for name in PACKAGES for path in ROOT.glob(f"{name}/**/*.py"))]
    paths += [ROOT / "tools/report/published.csv", ROOT / "tools/report/report.css", ROOT / "fast/stock.txt"]
    assert held == {f"rightnet/{path.relative_to(ROOT).as_posix()}" for path in paths}


@pytest.mark.long
def test_the_wheel_trains_and_evaluates_beside_a_users_own_envs(installed_wheel):
    rightnet, packages = installed_wheel
    assert str(packages) in run(rightnet, "--version")
    plant_users_packages()
    run(rightnet, "ppo_mamba", *TINY, "--mamba-version", "v1", "--gym-id", "envs:Mine-v0", "--run-dir", "run")
    assert "numba" in read("config")["backend"]["network"]
    result = json.loads(run(rightnet, "evaluate", "run", "--gym-id", "envs:Mine-v0", "--json", "--video"))
    assert result["mean_length"] == 3
    assert Path(result["video"]).is_file()


@pytest.mark.long
@pytest.mark.parametrize("way", ["git", "editable"])
def test_the_other_installs_find_our_tasks_and_films(way, source):
    rightnet, packages = install(*(["-e", source] if way == "editable" else [f"git+{source.as_uri()}"]))
    assert str(source if way == "editable" else packages) in run(rightnet, "--version")
    (packages / "numba.py").write_text("raise ImportError")  # compiling is slow, and the wheel's test does it
    plant_users_packages()
    flags = ["--gym-id", "TMaze-v0", "--total-timesteps", "24", "--capture-video", "--run-dir", "run"]
    run(rightnet, "ppo", *TINY, *flags)
    assert read("summary")["episodes"] == 2  # 12 steps in each of two mazes of 9
    assert list(Path("run/videos").glob("*.mp4"))


def test_commands_are_discovered(tmp_path, monkeypatch, capsys):
    assert {"ppo", "ppo_mamba", "dqn_atari"} <= cli.find_scripts().keys()
    assert "evaluate" in cli.find_tools()
    assert not {"cli", "sync", "policy", "speed_turns"} & cli.find_tools().keys()
    for name, module in cli.find_tools().items():
        assert f'run("{module}")' in (ROOT / f"scripts/{name}.py").read_text()
        assert callable(cli.load(module).main) and cli.headline(module)
    monkeypatch.setattr(cli, "TOOLS", {})
    monkeypatch.setattr(cli, "ROOT", tmp_path)
    Path("scripts").mkdir()
    for path in ("sac.py", "scripts/plot.py"):
        Path(path).write_text(f'"""About {path}.\n\nMore."""\nraise SystemExit\ndef main(argv): ...')
    cli.main([])
    listed = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    assert listed == [["sac", "About", "sac.py."], ["plot", "About", "scripts/plot.py."]]


def test_a_command_and_a_child_find_a_checkout_that_is_not_installed(monkeypatch):
    for file in ("scripts/cli.py", "assistant/processes.py"):
        Path("my copy", file).parent.mkdir(parents=True)
        shutil.copy(ROOT / file, Path("my copy", file))
    Path("my copy/word.py").write_text("WORD = 'found'")
    Path("my copy/scripts/mine.py").write_text("from rightnet.word import WORD\ndef main(argv): print(WORD, *argv)")
    assert run(sys.executable, "-S", "my copy/scripts/cli.py", "mine", "it") == "found it\n"
    monkeypatch.setattr(processes, "__file__", "my copy/assistant/processes.py")
    assert processes.Child("scripts.mine", ["too"], Path("log")).poll(patience=60) == 0
    assert Path("log").read_text() == "found too\n"


def test_a_misspelt_command_gets_the_nearest():
    assert cli.find_command("ppo-lstm.py") == ("ppo_lstm", "ppo_lstm")
    with pytest.raises(SystemExit, match="did you mean evaluate"):
        cli.main(["evalute"])
    with pytest.raises(SystemExit, match="begin with one of"):
        cli.main(["--gym-id", "CartPole-v1"])


@pytest.mark.long
def test_the_readmes_core_goes_from_its_file_to_a_report(installed_wheel):
    section = (ROOT / "README.md").read_text("utf-8").partition("## Your own core")[2]
    core, commands = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)[:2]
    rightnet, _ = installed_wheel
    Path("my_core.py").write_text(core)
    run(commands, shell=True, env=os.environ | {"PATH": f"{rightnet.parent}{os.pathsep}{os.environ['PATH']}"})
    with Path("runs/cores/report/results.csv").open(encoding="utf-8-sig") as file:
        rows = {row["architecture"]: row for row in csv.DictReader(file)}
    assert rows.keys() == {"gru", "my_core:MyCore"}
    assert float(rows["my_core:MyCore"]["parameters"]) == pytest.approx(float(rows["gru"]["parameters"]), rel=0.06)
    assert float(rows["my_core:MyCore"]["ci95_high"]) > 1  # without memory, the mean return is about 0
