"""Runs that earlier commits stored must play as they did, and report, deploy and resume."""

import json
import math
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from deployed import blank_state, export
from stored_folders import COMMITS, FIXTURES, RECORDED, files_of, unpack
from stored_play import outputs_of
from tiny_runs import ROOT, checkpoint, contents, plotted, read, rows

from rightnet import ppo
from rightnet.assistant.playing.policy import import_users_script, load_policy
from rightnet.stored.catalogue import find_scripts, load_script
from rightnet.stored.migrations import migrate_checkpoint
from rightnet.stored.runs import read_run
from rightnet.stored.settings import FORMAT_VERSION
from rightnet.tools.play import collect, evaluate


class Stored(NamedTuple):
    commit: str
    name: str

    def __str__(self):
        return f"{self.commit}/{self.name}"

    @property
    def recorded(self):
        return RECORDED[self.commit]["runs"][self.name]

    def unpack(self):
        """Into run/. Returns what `load_policy` needs beside that folder."""
        unpack(self.commit, f"runs/{self.name}", Path("run"))
        if script := self.recorded["script"]:
            script = unpack(self.commit, "scripts", Path("mine")) / script
        return {"gym_id": self.recorded["gym_id"], "script": script}


STORED = [Stored(commit, name) for commit in COMMITS for name in RECORDED[commit]["runs"]]
# Together with these, which were stopped half way too, every script and every newer core has a run.
FURTHER = sorted(path.parent for path in FIXTURES.glob("format-1/*/checkpoint.pt"))
each_stored = pytest.mark.parametrize("stored", STORED, ids=str)
each_further = pytest.mark.parametrize("folder", FURTHER, ids=lambda folder: folder.name)


def as_flags(loading):
    return [f"--{name.replace('_', '-')}={value}" for name, value in loading.items() if value]


def greedy_returns(capsys, folder, *flags):
    capsys.readouterr()
    evaluate.main([str(folder), "--greedy", "--json", "--threads=1", *flags])
    return json.loads(capsys.readouterr().out)["returns"]


def assert_plays(recorded, loading, capsys, best=False):
    flags = [*as_flags(loading), "--episodes=3", *["--best"] * best]
    assert greedy_returns(capsys, "run", *flags) == pytest.approx(recorded["returns"], rel=1e-4)
    assert outputs_of(load_policy("run", **loading, best=best)) == pytest.approx(recorded["outputs"], 1e-4, 1e-6)


def assert_resumes(script, *flags):
    """To its end, with its history and its optimiser, and then it can be reported."""
    config, history, before = read("config"), rows(), checkpoint()
    script.main(["--resume", "run", "--device", "cpu", *flags])
    total, after = config["args"]["total_timesteps"], checkpoint()
    assert (read("summary")["status"], read("summary")["global_step"]) == ("finished", total)
    assert rows()[: len(history)] == history
    stride = rows()[0]["global_step"]
    steps = list(range(stride, total + 1, stride))
    assert [row["global_step"] for row in rows()] == [step for step, _ in plotted("charts/SPS")] == steps
    assert after["format_version"] == read("config")["format_version"] == script.FORMAT_VERSION
    optimizer = "critic_optimizer" if "critic_optimizer" in before else "optimizer"
    if history:
        assert after[optimizer]["state"][0]["step"] > before[optimizer]["state"][0]["step"] > 0
    run = read_run(Path("run"))
    assert run.final_return == pytest.approx(np.mean(after["envs"]["recent_returns"]))
    return run


def test_every_script_has_a_stored_run():
    configs = [data for commit in COMMITS for path, data in files_of(commit).items() if path.name == "config.json"]
    configs += [(folder / "config.json").read_bytes() for folder in FURTHER]
    unreleased = {"sac_core"}  # the next release's fixtures need a run of each
    assert {json.loads(config)["script"] for config in configs} == find_scripts().keys() - unreleased


@each_stored
def test_it_plays_as_it_did_and_stays_as_it_is(stored, capsys):
    loading = stored.unpack()
    before = contents()
    assert_plays(stored.recorded, loading, capsys)
    if "best" in stored.recorded:
        assert_plays(stored.recorded["best"], loading, capsys, best=True)
    assert contents() == before


@each_further
def test_each_script_plays_as_it_did(folder, capsys):
    expected = read("greedy-returns", folder.parent)[folder.name]
    assert greedy_returns(capsys, folder, "--episodes=4") == pytest.approx(expected, rel=1e-4)


@each_stored
def test_it_resumes_and_reports(stored):
    path = stored.unpack()["script"]
    script = import_users_script(path) if path else load_script(read("config")["script"])
    is_lone = path and read("config")["args"].get("eval_interval")  # and a lone copy cannot score as it trains
    task = as_flags({"gym_id": stored.recorded["gym_id"]})  # a user's module must be named again
    run = assert_resumes(script, *task, *["--eval-interval=None"] * bool(is_lone))
    assert (run.edit is not None) == (stored.commit == "8c4c1f0" and bool(path))


@each_further
def test_each_script_resumes(folder):
    shutil.copytree(folder, "run")
    if folder.name == "cql":
        collect.main(["--gym-id", "Pendulum-v1", "--dataset-id", "random-v0", "--steps", "20"])
    assert_resumes(load_script(read("config")["script"]))


def observations_of(policy):
    """Those that `outputs_of` shows it, with the names that they have in a deployed file."""
    env = policy.make_env()
    seen = [env.reset(seed=1)[0]]
    seen += [env.step(np.zeros(env.action_space.shape, env.action_space.dtype))[0] for _ in range(2)]
    return [obs if isinstance(obs, dict) else {"obs": obs} for obs in seen]


QUICKLY_DEPLOYED = {"811d687/images", "811d687/odd-sac", "8c4c1f0/edited"}  # an export takes seconds


@pytest.mark.parametrize(
    "stored", [pytest.param(x, id=str(x), marks=[] if str(x) in QUICKLY_DEPLOYED else pytest.mark.long) for x in STORED]
)
def test_it_deploys(stored):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    loading = stored.unpack()
    if str(stored) == "811d687/edited":  # that commit could not deploy, so the same edit is made to today's script
        with pytest.raises(SystemExit, match="move your edit into today's script"):
            export(*as_flags(loading))
        loading["script"].write_text((ROOT / "ppo_lstm.py").read_text("utf-8").replace("Tanh()", "Softsign()"), "utf-8")
    session = export(*as_flags(loading))  # which checks the file against the agent, on whole episodes
    policy = load_policy("run", **loading)
    if stored.name == "minigrid":  # the file takes the grid as the task gives it, not as `make_env` does
        return
    state, actions = blank_state(session), []
    for obs in observations_of(policy):
        action, state = session.run(None, {name: x[None] for name, x in obs.items()} | {"state": state})
        actions += action.ravel().tolist()
    expected = stored.recorded["outputs"]
    if len(expected) > len(actions):
        expected = np.reshape(expected, (3, -1)).argmax(1)
    assert actions == pytest.approx(expected, abs=1e-4)


def test_a_new_run_starts_from_an_old_ones_weights():
    unpack("811d687", "runs/mujoco", Path("old"))
    flags = "--gym-id Hopper-v5 --hidden-dim 8 --num-envs 2 --num-steps 4 --num-minibatches 1 --total-timesteps 8"
    as_then = ["--no-rescale-actions", "--no-rescale-obs", "--init-log-std=-0.7"]
    ppo.main([*flags.split(), *as_then, "--learning-rate=0", "--init-from=old", "--run-dir=run"])
    old, new = checkpoint("old")["agent"], checkpoint()["agent"]
    assert all(torch.equal(new[name], weights) for name, weights in old.items())


@each_stored
def test_it_gains_every_setting_of_todays_script_and_no_other(stored):
    stored.unpack()
    migrated = migrate_checkpoint(checkpoint())
    assert migrated["format_version"] == FORMAT_VERSION
    assert migrated["args"].keys() == vars(load_script(migrated["script"]).Args()).keys()
    assert migrate_checkpoint(migrated) is migrated


def test_a_variance_gains_the_floor_that_it_was_divided_with():
    envs = {"obs_stats": {"var": [0.0, 4.0]}, "image0_stats": {"var": [[[0.0]]]}, "last_stats": {"var": [0.0]}}
    old = {"format_version": 1, "args": {}, "envs": envs}
    floored = {"obs_stats": {"var": [1e-8, 4.00000001]}, "image0_stats": {"var": [[[1e-8]]]}}
    assert migrate_checkpoint(old)["envs"] == envs | floored | {"reach": math.inf}
    assert migrate_checkpoint(old | {"args": {"legacy_envs": False}})["envs"] == envs | {"reach": math.inf}
    assert envs["obs_stats"] == {"var": [0.0, 4.0]}


def test_settings_that_a_run_has_are_kept():
    """As in a run on Atari from between 0.3 and format 2."""
    args = {"clip_vloss": False, "mamba_version": "v2", "muon": True, "steer_kl": 0.02, "mamba_lr_scale": 0.25}
    args |= {"exp_name": "mine", "rescale_actions": True}
    old = {"format_version": 1, "args": args | {"legacy_envs": False, "legacy_init": False}}
    assert migrate_checkpoint(old)["args"].items() >= (args | {"head_dim": None, "rescale_obs": True}).items()


WITH_A_REPLAY = [x for x in STORED if x.name.endswith(("dqn", "sac"))]
WITH_A_REPLAY += [folder for folder in FURTHER if folder.name in ("apex", "dreamer", "rainbow", "sac")]


@pytest.mark.parametrize("stored", WITH_A_REPLAY, ids=lambda x: getattr(x, "stem", str(x)))
def test_its_replay_is_drawn_as_it_was_stored(stored, monkeypatch):
    """The replay has gone back to the task's units, and today's scaling must undo just that."""
    shutil.copytree(stored, "run") if isinstance(stored, Path) else stored.unpack()
    old, files = checkpoint()["replay"], sorted(Path("run").glob("replay/*.zlib"))
    old_bytes = b"".join(zlib.decompress(path.read_bytes()) for path in files)
    script, runs = load_script(read("config")["script"]), []

    def stop(run):
        runs.append(run)
        raise InterruptedError

    monkeypatch.setattr(script.Run, "save", stop)  # the first save follows the restoring
    with pytest.raises(InterruptedError):
        script.main(["--resume", "run", "--device", "cpu"])
    envs, replay = runs[0].envs, runs[0].parts["replay"]
    if files:
        replay = replay.replay
        frames = replay.frames[np.concatenate([np.arange(*span) for span in old["spans"]]) % replay.size]
        seen = {name: np.tile(frames[name], envs.args.frame_stack) for name in frames.dtype.names}
        seen = {name: x.numpy()[..., : frames[name].shape[-1]] for name, x in envs.scaled_obs(seen).items()}
        then = np.frombuffer(old_bytes, [(name, x.dtype, x.shape[1:]) for name, x in seen.items()])
        pairs = [(x, then[name]) for name, x in seen.items()]
        acted = replay.acted(np.arange(replay.size + 1))
        pairs.append((envs.scaled_rewards(replay.rewards, replay.terminal)[acted], old["arrays"]["rewards"][acted]))
    elif "rows" in old:
        raw = {name: ring[: len(old["rows"])] for name, ring in replay.rings.items()}
        obs, next_obs = (envs.scaled_obs({"vector": raw[name]})["vector"] for name in ("obs", "next_obs"))
        rewards = torch.from_numpy(envs.scaled_rewards(raw["rewards"], raw["terminated"]))
        rows = torch.column_stack([obs, raw["actions"], rewards, envs.args.gamma * ~raw["terminated"], next_obs])
        pairs = [(rows, old["rows"])]
    else:
        steps = replay.read(torch.tensor([0]), torch.tensor([0]), len(old["rings"][0]))
        pairs = list(zip(steps, (ring[:, :1] for ring in old["rings"])))
    for now, then in pairs:
        assert len(then) > 4
        np.testing.assert_allclose(now, then, atol=1e-4)
