"""A task whose action space changes as it goes, or whose mask runs out. Each insists on actions that it allows."""

import numpy as np
import pytest
import torch
from deployed import export
from gymnasium import spaces
from odd_actions import Rounds, Shelf
from tiny_runs import checkpoint, logged, make_envs, read, same_weights, train
from toy_envs import register

from rightnet import dqn_atari, ppo, sac
from rightnet.assistant.playing.policy import load_policy
from rightnet.assistant.tasks.changing_actions import changes_action_space
from rightnet.tools.play import evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
REPLAY = "--total-timesteps 200 --learning-starts 50 --buffer-size 500 --batch-size 8 --hidden-dim 8 --threads 1"


def task(name):
    return ["--gym-id", f"odd_actions:{name}-v0"]


def run(script, *flags):
    if script is ppo:
        train(*flags, "--total-timesteps", 200, script=ppo)
    else:
        script.main([*flags, *REPLAY.split(), "--run-dir=run"])


def test_fewer_options_are_a_mask():
    envs = make_envs(*task("Shelf"))
    for _ in range(12):
        assert envs.obs["mask"][0].tolist() == [n < envs.vector.envs[0].unwrapped.action_space.n for n in range(5)]
        envs.step(torch.zeros(2, dtype=torch.long))


class Picky(Shelf):
    """Offers the options 1 to 3 of its five, and masks the middle one of those."""

    def show(self):
        self.action_space = spaces.Discrete(3, start=1)
        return np.zeros(1, np.float32), {"action_mask": self.most}


@pytest.mark.parametrize("mask", [[1, 0, 1], [1, 1, 0, 1, 1]])
def test_the_tasks_own_mask_counts_too(monkeypatch, mask):
    assert make_envs("--gym-id", register(monkeypatch, Picky, most=mask)).obs["mask"][0].tolist() == [0, 1, 0, 1, 0]


def test_narrower_bounds_clip():
    envs = make_envs(*task("Tank"))
    tank = envs.vector.envs[0].unwrapped
    for _ in range(12):
        level = tank.action_space.high[0]
        envs.step(torch.zeros(2, 1))
        assert tank.received[-1] == min(5, level)


@pytest.mark.parametrize(
    ("script", "name"), [(ppo, "Shelf"), (dqn_atari, "Shelf"), (sac, "Tank"), (ppo, "Sack"), (dqn_atari, "Sack")]
)
def test_it_trains_resumes_and_plays(script, name):
    run(script, *task(name))
    script.main([*task(name), "--resume=run", "--total-timesteps=240"])
    evaluate.main(["run", *task(name), "--episodes=4"])
    policy = load_policy("run", gym_id=task(name)[1])
    env, done = policy.make_env(), False
    obs, info = env.reset(seed=0)
    while not done:
        obs, _, done, _, info = env.step(policy.act(obs, info))
    assert read("summary")["global_step"] == 240


@pytest.mark.parametrize("limit", [2, 3])
def test_an_empty_mask_at_a_time_limit_leaves_the_values_ordinary(limit):
    run(dqn_atari, *task("Sack"), f"--max-episode-steps={limit}", "--log-interval=50")
    assert max(map(abs, logged("charts/mean_value") + logged("losses/td_loss"))) < 10


@pytest.mark.parametrize("name", ["Shelf", "Tank"])
def test_a_wider_space_is_refused(name):
    with pytest.raises(SystemExit, match=r"has changed its action space from .* declare the widest space"):
        run(ppo, *task(name), "--env-kwargs", '{"most": 20}')


def test_a_change_from_outside_is_noticed(monkeypatch):
    envs = make_envs("--gym-id", register(monkeypatch, Rounds, space=spaces.Box(0, 10, (1,))))
    envs.vector.envs[0].unwrapped.action_space = spaces.Box(0, 2, (1,))
    envs.step(torch.zeros(2, 1))
    assert [env.unwrapped.received for env in envs.vector.envs] == [[2], [5]]
    envs = make_envs("--gym-id", register(monkeypatch, Rounds, space=spaces.Discrete(3)))
    envs.vector.envs[0].unwrapped.action_space = spaces.Discrete(2)
    with pytest.raises(Exception, match=r"from Discrete\(3\) to Discrete\(2\).*action_mask"):
        envs.step(torch.zeros(2, dtype=torch.long))


def test_only_code_that_runs_in_play_counts():
    class Built(Rounds):
        def build(self):
            self.action_space = spaces.Discrete(2)

    class Rebuilt(Built):
        def check(self, action):
            self.build()

    class InPlace(Rounds):
        def check(self, action):
            self.action_space.n = 1

    assert [changes_action_space(kind) for kind in (Rounds, Built, Rebuilt, InPlace)] == [False, False, True, True]


def test_a_run_that_learned_without_those_masks_goes_on_without_them(monkeypatch):
    gym_id = register(monkeypatch, Rounds, space=spaces.Discrete(5))
    run(dqn_atari, "--gym-id", gym_id)
    monkeypatch.setattr("rightnet.assistant.tasks.changing_actions.changes_action_space", lambda kind: True)
    dqn_atari.main(["--resume=run", "--total-timesteps=240"])
    assert not checkpoint()["envs"]["masked"] and load_policy("run").act(np.zeros(1)) in range(5)


class Refilled(Shelf):
    """Assigns an equal space at each step, as highway-env does at each reset."""

    def show(self):
        self.action_space = spaces.Discrete(5)
        return Rounds.show(self)


@pytest.mark.parametrize(("kind", "needs_rightnet"), [(Refilled, False), (Shelf, True)])
def test_a_deployed_program_needs_rightnet_only_if_the_space_does_change(kind, needs_rightnet, monkeypatch, capsys):
    train("--gym-id", register(monkeypatch, kind), script=ppo)
    assert "a mask only if the action space shrinks" in capsys.readouterr().out
    export()
    program = capsys.readouterr().out.partition("\n\n")[2]
    assert ("rightnet" in program) == needs_rightnet and "TimeLimit" in program
    exec(program, played := {})
    assert played["terminated"]


@pytest.mark.long
def test_workers_give_the_same_run():
    train(*task("Shelf"), "--total-timesteps", 64)
    train(*task("Shelf"), "--total-timesteps", 64, "--env-workers", 1, folder="apart")
    assert same_weights("run", "apart")
