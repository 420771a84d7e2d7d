"""What the tools write: it holds no credentials, costs the user no file, is true to its task, and can be read."""

import errno
import json
import shutil
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import stateful_tasks  # noqa: F401
from further_runs import tiny
from gymnasium.utils.env_checker import data_equivalence
from made_up_runs import make_run, make_runs, markdown, results, write_report
from tiny_runs import ROOT, TINY, contents, read, resume, train

from rightnet import cql, dreamer, ppo
from rightnet.tools.deploy import command as deploy
from rightnet.tools.play import collect, evaluate
from rightnet.tools.report import export
from rightnet.tools.sweep import options, plan
from rightnet.tools.sweep.jobs import find_job

PLAIN = "--gym-id=StatefulPlain-v0"


def keywords(secret="hunter2", **more):
    return json.dumps({"api_key": secret, "db": {"url": f"postgres://ann:{secret}@db/sim"}} | more)


def leaks(*folders):
    files = {f"{folder}/{name}": data for folder in folders for name, data in contents(folder).items()}
    assert files
    return [name for name, data in files.items() if "hunter2" in name or b"hunter2" in data]


# ---- Credentials


def test_reports_and_exports_hold_none_and_only_ordinary_keywords_part_tasks():
    old_name = "CartPole-v1-api_key-hunter2-db-url-postgres-ann-hunter2-db-sim-size-1"  # as sweeps once named it
    make_run(f"runs/{old_name}/lstm-0-seed-1", env_kwargs=keywords(size=1), seed=1)
    make_run("runs/b", env_kwargs=keywords("swordfish", size=1), seed=2)
    make_run("runs/c", env_kwargs=keywords(size=2), seed=1)
    failure = {"status": "failed", "error": "OSError: hunter2 has expired"}
    make_run(f"runs/{old_name}/lstm-0-seed-3", env_kwargs=keywords(size=1), seed=3, summary=failure)
    Path("runs/sweep.json").write_text(json.dumps({f"{old_name}/lstm-0": {"tuned": {}}}))
    write_report()
    assert [row["seeds"] for row in results()] == ["2", "1"] and "has expired" in markdown()
    assert export.main(["runs", "copy"]) == export.main(["runs", "copy"]) == 0
    assert export.main(["runs", "folders", "--unpack"]) == 0
    write_report("copy")
    assert results("copy") == results() and not leaks("runs/report", "copy", "folders")


def test_files_and_datasets_hold_none_and_the_run_keeps_them(capsys):
    train(PLAIN, "--env-kwargs", keywords(pay=2, box=True))
    resume("--total-timesteps=24")
    capsys.readouterr()
    evaluate.main(["run"])
    deploy.main(["run", "--out=out/policy.onnx", "--episodes=1"])
    collect.main(["run", "--dataset-id=toy-v0", "--steps=6"])
    said = capsys.readouterr().out
    assert "mean_return 6.00" in said and "hunter2" not in said and not leaks("out", "minari")
    assert read("config")["args"]["env_kwargs"] == keywords(pay=2, box=True)
    with pytest.raises(SystemExit, match="yours in place of <hidden>"):
        cql.main([PLAIN, "--dataset-id=toy-v0"])


def planned(*words):
    return plan.plan(*options.parse_options([*words, "--archs", "ppo-1", "--no-match-params", "--out=runs"]))


def test_a_sweep_names_no_folder_after_one_and_finds_those_that_were():
    task = f"StatefulPlain-v0 {' '.join(TINY)} --env-kwargs '{keywords()}'"
    (variant,) = planned("--task", task)
    assert "hunter2" not in variant.stem and keywords() in variant.words
    ppo.main([*variant.words, "--run-dir=runs/StatefulPlain-v0-api_key-hunter2/ppo-1-0-seed-1"])
    assert find_job(planned("--task", task)[0], 1, Path("runs")).state == "finished"
    with pytest.raises(ValueError, match="looks like a credential"):
        planned("--task", task, "--task", task.replace("hunter2", "swordfish"))


# ---- Nothing is lost


def test_deploy_replaces_another_runs_file_only_by_name():
    train(script=ppo)
    train("--seed=2", script=ppo, folder="other")
    for _ in range(2):
        deploy.main(["run", "--episodes=1"])
    first = Path("policy.onnx").read_bytes()
    with pytest.raises(SystemExit, match="name another file with --out"):
        deploy.main(["other"])
    assert Path("policy.onnx").read_bytes() == first
    deploy.main(["other", "--episodes=1", "--out=policy.onnx"])
    assert Path("policy.onnx").read_bytes() != first


def test_a_report_that_fails_leaves_the_old_one_whole(monkeypatch):
    make_runs("lstm", [1, 2, 3])
    write_report()
    before, write = contents("runs/report"), Path.write_bytes
    for folder in Path("runs").glob("0*"):
        shutil.rmtree(folder)
    make_runs("gru", [1, 2, 3], gym_id="Acrobot-v1")

    def fill_the_disk(path, data):
        write(path, data[:100])
        if data.startswith(b'"task"'):  # results.csv, which comes last
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full, pytest.raises(SystemExit, match="No space"):
        full.setattr(Path, "write_bytes", fill_the_disk)
        write_report()
    assert contents("runs/report") == before
    write_report()
    assert [name for name in contents("runs/report/figures") if "Acrobot" not in name] == []


def test_a_film_of_another_task_has_another_name():
    train(PLAIN)
    for flags in ([], ['--env-kwargs={"length": 4}'], ['--env-kwargs={"length": 5}']):
        evaluate.main(["run", "--video", "--episodes=1", *flags])
    assert len(contents("run/videos")) == 3


# ---- Datasets


def check_replays(*flags):
    """Each episode must be what the task that the dataset names gives for its seed and its actions."""
    collect.main([*flags, "--dataset-id=toy-v0", "--steps=12"])
    dataset = minari.load_dataset("toy-v0")
    env = gym.make(dataset.env_spec)

    def at(observations, t):
        return {key: x[t] for key, x in observations.items()} if isinstance(observations, dict) else observations[t]

    def is_same(stored, obs):
        if isinstance(obs, dict):
            return stored.keys() == obs.keys() and all(np.array_equal(stored[key], obs[key]) for key in obs)
        return data_equivalence(stored, obs, exact=True)

    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(len(dataset)))):
        assert is_same(at(episode.observations, 0), env.reset(seed=int(about["seed"]))[0])
        for t, action in enumerate(episode.actions):
            obs, *outcome, _ = env.step(action)
            assert is_same(at(episode.observations, t + 1), obs)
            assert [episode.rewards[t], episode.terminations[t], episode.truncations[t]] == outcome
    return list(dataset)


@pytest.mark.parametrize("sees", ["state", "pixels"])
def test_dreamers_repeats_are_steps_of_their_own(sees):
    dreamer.main([*tiny(dreamer), "--gym-id=Pendulum-v1", "--action-repeat=2", f"--obs-type={sees}", "--run-dir=run"])
    first, *others = check_replays("run")
    assert len(others) == 3 and first.actions[0] == first.actions[1] != first.actions[2]


def test_minigrid_is_recorded_with_its_own_observations_and_view():
    train("--gym-id=MiniGrid-Empty-5x5-v0", "--agent-view-size=3", "--max-episode-steps=4", script=ppo)
    assert check_replays("run")[0].observations["image"].shape == (5, 3, 3, 3)


def test_a_registered_wrapper_is_recorded_and_an_edited_scripts_is_not(monkeypatch):
    clipped = gym.wrappers.ClipReward.wrapper_spec(min_reward=-1, max_reward=0)
    creator = gym.spec("Pendulum-v1").entry_point
    spec = gym.envs.registration.EnvSpec("Toy-v0", creator, max_episode_steps=4, additional_wrappers=(clipped,))
    monkeypatch.setitem(gym.registry, "Toy-v0", spec)
    train("--gym-id=Toy-v0", script=ppo)
    edit = "make_env = lambda _, spec, *rest: gym.wrappers.TransformReward(gym.make(spec, g=2.0), lambda r: 100 * r)\n"
    Path("mine.py").write_text((ROOT / "ppo.py").read_text("utf-8") + edit, "utf-8")
    assert min(episode.rewards.min() for episode in check_replays("run", "--script=mine.py")) == -1


def test_ales_frames_go_under_no_tasks_name():
    collect.main(["--gym-id=ALE/Pong-v5", "--dataset-id=toy-v0", "--steps=2"])
    dataset = minari.load_dataset("toy-v0")
    assert dataset.env_spec is None and dataset.storage.metadata["description"].startswith("ALE/Pong-v5, with")


# ---- Small and huge returns


@pytest.mark.parametrize(("pay", "shown", "in_a_table"), [(1e-5, "3e-05", "3e-05"), (1e6, "3e+06", "3,000,000")])
def test_returns_keep_their_digits(capsys, pay, shown, in_a_table):
    train(PLAIN, f'--env-kwargs={{"pay": {pay}}}', "--eval-interval=16", folder="runs/run")
    assert f"best score was {shown}," in capsys.readouterr().out
    evaluate.main(["runs/run", "--look-back"])
    collect.main(["runs/run", "--dataset-id=toy-v0", "--steps=3"])
    said = capsys.readouterr().out
    assert f"mean_return {shown} (95% interval {shown} to {shown})" in said and f"mean return {shown}," in said
    assert f"all {shown:>10}" in said
    write_report()
    assert f"| lstm | {in_a_table} (too few seeds) |" in markdown()
