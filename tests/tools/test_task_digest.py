"""Runs know their task's code: what counts as an edit, and what sweeps, resumes and reports make of one."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from made_up_runs import make_runs
from tiny_runs import TINY

from rightnet.stored.catalogue import load_script
from rightnet.stored.runs import read_runs
from rightnet.stored.task_digest import task_digest
from rightnet.tools.report.groups import compare
from rightnet.tools.sweep import command as sweep
from rightnet.tools.sweep.jobs import find_job
from rightnet.tools.sweep.plan import plan
from rightnet.tools.sweep.ray import stage_code

FILES = {
    "dig_task.py": """import json, gymnasium as gym
from gymnasium.envs.registration import WrapperSpec
wrappers = (WrapperSpec("Wrap", "dig_wrap:Wrap", {}),)
gym.register("Dig-v0", "dig_pack.env:Task", max_episode_steps=4, additional_wrappers=wrappers)
if __name__ == "__main__":
    import dig_other
""",
    "dig_wrap.py": "import gymnasium as gym\nclass Wrap(gym.Wrapper): ...\n",
    "dig_pack/__init__.py": "",
    "dig_pack/env.py": """from gymnasium.envs.classic_control import CartPoleEnv
from . import maze
class Task(CartPoleEnv):
    def unused(self):
        import dig_late
""",
    "dig_pack/maze.py": 'MAZE = """\n  #.#\n"""\n',
    "dig_late.py": "X = 1\n",
    "dig_other.py": "Y = 1\n",
}
TASK = "dig_task:Dig-v0"


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("dig_pack").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    yield
    forget()


def forget():
    gym.registry.pop("Dig-v0", None)
    for name in [name for name in sys.modules if name.startswith("dig_")]:
        del sys.modules[name]


def source(gym_id=TASK):
    script = load_script("ppo")
    return task_digest(script, script.Args(gym_id=gym_id))


def planned():
    return plan(*sweep.parse_options(["--gym-id", TASK, "--archs", "ppo-1", "--no-match-params", "--", *TINY]))[0]


def edit():
    Path("dig_late.py").write_text("X = 2\n")


def test_only_the_users_own_files_count(project):
    before = source()
    assert set(before.files) == FILES.keys() - {"dig_other.py"}
    __import__("dig_other")
    assert source() == before
    assert source("CartPole-v1") is None and source("TMaze-v0") is None


def test_layout_is_no_edit_but_a_wall_in_a_string_is(project):
    before = source()
    for name, text in FILES.items():
        Path(name).write_bytes(("\ufeff# hello\n\n" + text.replace("X = 1", "X = 1 # one") + "\n  ").encode())
        Path(name).write_bytes(Path(name).read_bytes().replace(b"\n", b"\r\n"))
    assert source() == before
    Path("dig_pack/maze.py").write_text(FILES["dig_pack/maze.py"].replace("#.#", "###"))
    assert source().digest != before.digest and source().changes(before) == "dig_pack/maze.py"


def test_what_is_sent_to_a_ray_node_has_the_same_digest(project, monkeypatch):
    variant, home = planned(), str(Path.cwd())
    stage_code(Path("node"), [variant], [])
    forget()
    sys.path.remove(home)
    monkeypatch.chdir("node")
    assert source() == variant.task_source


def test_a_sweep_and_a_resume_across_an_edit(project, capsys):
    script, first = load_script("ppo"), find_job(planned(), 1, Path("runs"))
    script.main(first.words())
    assert first.again().state == "finished"
    edit()
    job = find_job(planned(), 1, Path("runs"))
    assert (job.state, job.passed_over) == ("new", (first.folder,))
    Path("dig_late.py").write_text(FILES["dig_late.py"])
    assert find_job(planned(), 1, Path("runs")).state == "finished"

    edit()
    shutil.copytree(first.folder, "runs/untouched")
    script.main(["--resume", str(first.folder), "--total-timesteps", str(2 * first.variant.args.total_timesteps)])
    assert "edited since this run last trained, in dig_late.py" in capsys.readouterr().err
    assert first.again().state == find_job(planned(), 1, Path("runs")).state == "new"
    assert ["midway" in c.title for c in compare(read_runs(Path("runs"))[0], False, [])] == [False, True]


def test_a_run_without_a_digest_is_kept_until_an_edit_is_on_record(project):
    old, new = (find_job(planned(), seed, Path("runs")) for seed in (1, 2))
    for job in (old, new):
        load_script("ppo").main(job.words())
    config = json.loads((old.folder / "config.json").read_text())
    del config["task_source"]
    (old.folder / "config.json").write_text(json.dumps(config))
    assert old.again().state == "finished"
    edit()
    assert find_job(planned(), 1, Path("runs")).state == "new"


def test_a_report_keeps_versions_apart_and_names_the_file():
    def version(digest, since):
        return {"task_source": {"digest": digest, "files": {"a.py": "0", "b.py": digest}, "since": since}}

    make_runs("lstm", [9, 9], config=version("new", 2))
    make_runs("ppo-1", [1, 1], config=version("old", 1))
    make_runs("ppo-1", [1], first_seed=3)
    old, new = compare(read_runs(Path("runs"))[0], False, [])
    assert [[(e.label, len(e.runs)) for e in c.entries] for c in (old, new)] == [[("ppo-1", 3)], [("lstm", 2)]]
    assert "newest" in new.title and "earlier" in old.title
    assert "in b.py." in " ".join(new.notes()) and "1 of these runs record no digest" in " ".join(old.notes())
