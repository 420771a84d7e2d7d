"""Tuple and Dict actions."""

import numpy as np
import pytest
import torch
from deployed import export, stir
from gymnasium import spaces
from odd_actions import Rounds, nested_space
from tiny_runs import lone_copy, make_envs, read, same_weights, train
from torch.distributions import Categorical, Normal
from toy_envs import register

from rightnet import a2c, dqn_atari, impala, ppo, ppo_core, ppo_lstm, ppo_mamba, ppo_trxl, sac
from rightnet.assistant.playing.inputs import sample_legal
from rightnet.assistant.playing.policy import load_policy
from rightnet.plumbing.masks import legal_actions
from rightnet.tools.play import evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
CRANE = ["--gym-id", "odd_actions:Crane-v0"]
SMALL = ["--num-envs=4", "--num-steps=8", "--hidden-dim=8", "--threads=1", "--run-dir=run"]


def test_each_part_gets_its_columns_in_its_own_units(monkeypatch):
    envs = make_envs("--gym-id", register(monkeypatch, Rounds, space=nested_space()), "--observe-action")
    envs.step(torch.tensor([[-1, 0.5, 0.2, 0, 1, 0]] * 2))  # three numbers, and then three choices
    action = envs.vector.envs[0].unwrapped.received[0]
    assert action["move"][0] == -1 and action["move"][1].tolist() == [[0], [37.5]]
    assert action["grip"].tolist() == [1, 0] and action["count"] == 5
    assert envs.observer.last[0].tolist() == [1, 0, 0, 0, 37.5, 1, 0, 5]


def test_the_mixed_policy_is_the_product_of_its_parts():
    mixed = ppo.make_distribution(spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,)), spaces.Discrete(2)]), -0.5)
    policy = torch.randn(4, 5, mixed.size)
    actions = mixed.sample(policy)
    normal = Normal(policy[..., :2], np.exp(-0.5))
    first, second = Categorical(logits=policy[..., 2:5]), Categorical(logits=policy[..., 5:7])
    logprob = normal.log_prob(actions[..., :2]).sum(-1) + first.log_prob(actions[..., 2])
    logprob += second.log_prob(actions[..., 3])
    entropy = normal.entropy().sum(-1) + first.entropy() + second.entropy()
    torch.testing.assert_close(mixed.logprob_and_entropy(policy, actions), (logprob, entropy))


@pytest.mark.parametrize(
    "mask", [np.array([0, 1, 1, 1, 1, 1, 1]), [0, 1, 1, 1, 1, 1, 1], {"move": ([0, 1, 1], None), "count": None}]
)
def test_a_mask_covers_the_discrete_parts(mask):
    space = nested_space()
    assert legal_actions(space, [mask])[0].tolist() == [1, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 0]
    drawn = [sample_legal(space, mask) for _ in range(40)]
    assert all(action in space for action in drawn) and {action["move"][0] for action in drawn} == {0, 1}


@pytest.mark.parametrize("script", [ppo, ppo_lstm, ppo_mamba, ppo_trxl, ppo_core, a2c, impala])
def test_it_trains_resumes_and_evaluates(script, capsys):
    """The task itself insists on legal actions."""
    script.main([*CRANE, *SMALL, "--total-timesteps=128", "--observe-action", *["--num-actors=0"] * (script is impala)])
    assert 'mask from info["action_mask"]' in capsys.readouterr().out
    script.main([*CRANE, "--resume=run", "--total-timesteps=256"])
    assert read("summary")["global_step"] == 256
    evaluate.main(["run", *CRANE, "--episodes=2"])
    policy = load_policy("run", gym_id=CRANE[1])
    env = policy.make_env()
    obs, info = env.reset(seed=0)
    for _ in range(5):
        obs, *_, info = env.step(policy.act(obs, info))


def test_a_lone_copy_trains(monkeypatch):
    lone_copy(monkeypatch, ppo)
    train(*CRANE, "--total-timesteps", 64, script=ppo)
    assert read("summary")["episodes"] == 6


@pytest.mark.long
def test_workers_give_the_same_run():
    train(*CRANE, "--observe-action")
    train(*CRANE, "--observe-action", "--env-workers", 1, folder="apart")
    assert same_weights("run", "apart")


@pytest.mark.parametrize("script", [dqn_atari, sac])
def test_a_script_that_cannot_take_them_names_one_that_can(script):
    with pytest.raises(SystemExit, match=r"acts in Dict.*: use ppo\.py"):
        script.main([*CRANE, "--buffer-size=100", "--threads=1"])


def test_both_parts_are_learned(monkeypatch):
    def pay(action, x):
        return (action[0] == (x > 0)) - abs(action[1][0] - 35) / 50

    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 50, (1,))])
    flags = "--num-envs 8 --num-steps 32 --update-epochs 4 --hidden-dim 32 --learning-rate 4e-3 --total-timesteps 8192"
    train("--gym-id", register(monkeypatch, Rounds, space=space, pay=pay), *flags.split(), script=ppo)
    policy = load_policy("run")
    choices, amounts = zip(*(policy.act(np.float32([x]), greedy=True) for x in (-0.6, 0.6)))
    assert choices == (0, 1) and np.ravel(amounts) == pytest.approx([35, 35], abs=6)


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "flags"),
    [("Crane", ["--observe-action"]), ("Crane", ["--env-kwargs", '{"flat": true}']), ("Shelf", []), ("Sack", [])],
)
def test_the_deployed_program_plays(task, flags, capsys):
    pytest.importorskip("onnxscript")
    gym_id = ["--gym-id", f"odd_actions:{task}-v0"]
    train(*gym_id, *flags)
    stir()
    names = [output.name for output in export(*gym_id).get_outputs()]
    nested = ["action.move.0", "action.move.1", "action.grip", "action.count"]
    assert names == [*(nested if task == "Crane" else ["action"]), "next_state"]
    said = capsys.readouterr().out
    assert "as the run's agent does on all but" not in said
    exec(said[said.index("import gymnasium") :], {})
