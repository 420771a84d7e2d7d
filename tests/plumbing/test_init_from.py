"""--init-from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_dqn
import torch
from gymnasium import spaces
from tiny_runs import ROOT, TINY, checkpoint, contents, read, resume, same_weights, train
from toy_envs import Shaped, register

from rightnet import cql, dqn_atari, ppo, sac
from rightnet.stored.migrations import migrate_config
from rightnet.stored.settings import settings_of
from rightnet.tools.play import collect

STILL = ["--learning-rate=0", "--seed=2"]


def counter(reward):
    return ["--gym-id=toy_envs:Counter-v0", f'--env-kwargs={{"reward": {reward}}}']


def test_it_begins_with_the_weights_and_normalisers_and_leaves_the_source_alone():
    train(folder="first")
    before = contents("first")
    train("--init-from=first", *STILL)
    train(*STILL, folder="fresh")
    assert same_weights("first", "run") and not same_weights("first", "fresh") and contents("first") == before
    old, new = checkpoint("first"), checkpoint()
    assert old["envs"]["obs_stats"] == new["envs"]["obs_stats"] != checkpoint("fresh")["envs"]["obs_stats"]
    assert new["envs"]["return_stats"]["count"] == 32
    assert new["meters"]["global_step"] == 16 and new["optimizer"]["state"][0]["step"] == 4
    assert new["run_id"] != old["run_id"]
    facts = {"script": "ppo_lstm", "task": "CartPole-v1", "global_step": 16, "run_id": old["run_id"]}
    assert read("config")["init_from"] == facts | {"path": str(Path("first/checkpoint.pt").resolve())}


def test_a_resumed_run_keeps_its_own_weights_and_needs_no_source():
    train(folder="first")
    train("--init-from=first")
    record = read("config")["init_from"]
    shutil.copytree("run", "twin")
    resume("--total-timesteps=32", folder="twin")
    shutil.rmtree("first")
    resume("--total-timesteps=32")
    assert same_weights("run", "twin") and read("config")["init_from"] == record


def test_another_task_gets_its_own_scale_of_rewards_and_soon_of_observations():
    train(*counter(1000), folder="first")
    saved = checkpoint("first")
    saved["envs"]["obs_stats"]["count"] = 10**7
    torch.save(saved, "first/checkpoint.pt")
    train(*counter(0.001), "--init-from=first", *STILL)
    envs = checkpoint()["envs"]
    assert same_weights("first", "run") and envs["obs_stats"]["count"] == [10_000, 10_000]
    assert envs["return_stats"]["count"] == 16 and abs(envs["return_stats"]["mean"]) < 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--hidden-dim=6"],
            r"vector.weight has the shape \[8, 4\] there, but has the shape \[6, 4\] .*--hidden-dim 8",
        ),
        (["--gym-id=Acrobot-v1"], r"\[8, 4\] there, but has the shape \[8, 6\] here.*spaces of CartPole-v1"),
        (["--num-layers=2"], "above.0.rnn.weight_ih is absent there.*--num-layers 1"),
        (["--init-from=nowhere"], "nowhere holds no checkpoint.pt"),
        (["--init-from=first/config.json"], "damaged or not rightnet's"),
        (["--run-dir=first/inner"], "inside the one that --init-from names"),
    ],
)
def test_a_misfit_is_named_and_leaves_no_folder(flags, message):
    train(folder="first")
    before = contents("first")
    with pytest.raises(SystemExit, match=message):
        train("--init-from=first", *flags)
    assert not Path("run").exists() and contents("first") == before


def test_another_script_is_named_and_so_is_a_flag_that_changes_the_weights_meaning(capsys):
    train("--no-norm-obs", folder="first")
    with pytest.raises(SystemExit, match=r"core.rnn.weight_ih has the shape .* is absent here.*use ppo_lstm.py"):
        train("--init-from=first", script=ppo)
    train("--init-from=first")
    assert "had --norm-obs False, so here its weights compute another policy" in capsys.readouterr().err


@pytest.mark.parametrize("script", [dqn_atari, sac], ids=lambda script: script.__name__)
def test_the_target_network_begins_as_the_given_one(script):
    flags = tiny_dqn.TINY if script is dqn_atari else ["--hidden-dim=8", "--total-timesteps=24", "--gym-id=Pendulum-v1"]
    script.main([*flags, "--learning-starts=8", "--eval-interval=8", "--eval-episodes=1", "--run-dir=first"])
    script.main([*flags, "--learning-starts=99", "--total-timesteps=8", "--init-from=first/best.pt", "--run-dir=run"])
    given, prefix = torch.load("first/best.pt")["agent"], "critics." * (script is sac)
    assert all(torch.equal(x, given[prefix + name]) for name, x in checkpoint()["target"].items())


def test_cql_scales_its_dataset_by_the_given_statistics_also_after_a_resume():
    pytest.importorskip("minari")
    collect.main(["--gym-id", "Pendulum-v1", "--dataset-id", "random-v0", "--steps", "20"])
    small = [
        "--hidden-dim",
        "8",
        "--total-timesteps",
        "4",
        "--batch-size",
        "4",
        "--max-episode-steps",
        "3",
        "--norm-obs",
    ]
    sac.main([*small, "--gym-id=Pendulum-v1", "--run-dir=first"])
    cql.main([*small, "--dataset-id=random-v0", "--init-from=first", "--run-dir=run"])
    given = checkpoint("first")["envs"]["obs_stats"]
    shutil.rmtree("first")
    envs = cql.set_up(args := cql.parse_args(["--resume=run"]))
    rows = cql.read_transitions(args, envs)[0].obs
    cosine, sine = (rows[:, :2] * torch.tensor(given["var"][:2]).sqrt() + torch.tensor(given["mean"][:2])).T
    is_unclipped = (rows[:, :2].abs() < 10).all(1)
    assert envs.observer.stats.mean.tolist() == given["mean"] == checkpoint()["envs"]["obs_stats"]["mean"]
    assert torch.allclose((cosine**2 + sine**2)[is_unclipped], torch.tensor(1.0), atol=1e-4)


def test_an_edited_task_is_another_task(monkeypatch):
    monkeypatch.syspath_prepend(".")
    code = "import gymnasium\ngymnasium.register('Paying-v0', 'toy_envs:Counter', disable_env_checker=True)\n"
    Path("paying.py").write_text(code)
    train("--gym-id=paying:Paying-v0", folder="first")
    train("--gym-id=paying:Paying-v0", "--init-from=first", folder="same")
    Path("paying.py").write_text(code + "PAY = 1000\n")
    train("--gym-id=paying:Paying-v0", "--init-from=first")
    assert [checkpoint(folder)["envs"]["return_stats"]["count"] for folder in ("same", "run")] == [32, 16]


def test_odd_units_are_measured_anew_on_another_task_and_a_flag_still_sets_its_weight(monkeypatch):
    def learn(low, *flags):
        sees, acts = spaces.Box(low, low + 2, (1,)), spaces.Box(-1, 1, (1,))
        task = register(monkeypatch, lambda **_: Shaped(sees, acts))
        sac.main([f"--gym-id={task}", f'--env-kwargs={{"low": {low}}}', "--hidden-dim=8", *flags])

    learn(-1, "--total-timesteps=1100", "--learning-starts=2000", "--run-dir=first")
    more = ["--total-timesteps=1100", "--learning-starts=2000", "--init-from=first"]
    learn(1000, *more, "--alpha=0.01", "--run-dir=run")
    stats = checkpoint()["envs"]["obs_stats"]  # of a uniform draw from 1,000 to 1,002
    assert (*stats["mean"], *stats["var"]) == pytest.approx((1001, 1 / 3), abs=0.1)
    learn(-0.5, *more, "--run-dir=near")
    assert checkpoint("near")["envs"]["obs_stats"]["mean"] == pytest.approx([0.25], abs=0.1)  # half old, half new
    assert checkpoint()["agent"]["log_alpha"].exp().item() == pytest.approx(0.01)


@pytest.mark.parametrize(("script", "brightness", "flags"), [(dqn_atari, 9, []), (ppo, 255, ["--norm-images"])])
def test_images_that_are_standardised_in_only_one_of_the_runs_are_refused(script, brightness, flags, monkeypatch):
    def learn(brightest, *flags):
        shown = np.linspace(0, brightest, 36 * 36).astype(np.uint8).reshape(36, 36, 1)
        task = register(
            monkeypatch, lambda: Shaped(spaces.Box(0, 255, shown.shape, np.uint8), spaces.Discrete(2), shown)
        )
        script.main([*(tiny_dqn.TINY if script is dqn_atari else TINY), f"--gym-id={task}", *flags])

    learn(255, "--run-dir=first")
    with pytest.raises(SystemExit, match="image0 is standardised here, but not there"):
        learn(brightness, "--init-from=first", *flags)


def test_a_report_keeps_such_runs_apart_and_older_ones_as_they_were():
    config = read("config", ROOT / "tests/fixtures/format-1/lstm")
    assert "init_from" not in config["args"]
    older = migrate_config(config)["args"]
    assert settings_of(older | {"init_from": None, "eval_interval": 5, "eval_episodes": 3}) == settings_of(older)
    assert settings_of(older | {"init_from": "first"}) != settings_of(older)
