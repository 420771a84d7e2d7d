"""mbmpo.py's rules against the real tasks, and its models. Its meta-learning is maml.py's, and is tested there."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_runs import checkpoint, logged, rows
from toy_envs import Homing, register

from rightnet import mbmpo

CPU = torch.device("cpu")
TINY = "--num-models 2 --num-envs 1 --imagined-envs 2 --meta-steps 1 --model-epochs 1 --model-hidden-dim 8 --device cpu"


def random_play(gym_id):
    env, steps = gym.make(gym_id), []
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    for _ in range(1500):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, next_obs, reward, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return [torch.tensor(np.array(x)) for x in zip(*steps)]


@pytest.mark.parametrize(
    ("gym_id", "tolerance"),  # of the root mean square, as a share of the rewards' deviation
    [
        ("Pendulum-v1", 1e-5),
        ("HalfCheetah-v5", 0.3),
        ("HalfCheetah-v4", 0.3),
        ("Hopper-v5", 0.02),
        ("Hopper-v4", 0.02),
    ],
)
def test_the_rules_are_the_real_tasks(gym_id, tolerance):
    obs, actions, next_obs, rewards, terminated = random_play(gym_id)
    ours, ended = mbmpo.RULES[gym_id](obs, actions, next_obs)
    errors = ours - rewards + ended.float() * (gym_id == "Hopper-v4")  # v4 also pays for the step of the fall
    assert torch.equal(ended, terminated) and ended.any() == gym_id.startswith("Hopper")
    assert errors.square().mean().sqrt() < tolerance * rewards.std()
    assert errors.mean().abs() < tolerance / 10 * rewards.std()  # so an episode's sum is closer still


@pytest.mark.parametrize("qpos", [(0, 0.65, 0), (0, 0.75, 0), (0, 1.2, 0.21), (0, 1.2, -0.21), (0, 1.2, -0.19)])
def test_hopper_ends_at_the_real_bounds(qpos):
    env = gym.make("Hopper-v5").unwrapped
    env.set_state(np.array([*qpos, 0, 0, 0]), np.zeros(6))
    obs = torch.tensor(env._get_obs())
    assert mbmpo.hopper_rules(obs, torch.zeros(3), obs)[1] == (not env.is_healthy)


def test_the_batched_models_are_separate_networks():
    models = mbmpo.Models(mbmpo.parse_args(TINY.split()), 3, 1)
    for x in models.state_dict().values():
        x.uniform_(0.5, 1)
    inputs = torch.randn(2, 5, 4)
    for m, ours in enumerate(models(inputs)):
        x = (inputs[m] - models.input_scale[0]) / models.input_scale[1]
        for layer in range(4):
            x = F.linear(F.silu(x) if layer else x, models.weights[layer][m].T, models.biases[layer][m, 0])
        torch.testing.assert_close(ours, x * models.change_scale[1] + models.change_scale[0])


def test_each_model_holds_out_its_own_rows_for_good():
    data = mbmpo.Data(mbmpo.parse_args(TINY.split()), CPU)
    data.add(*torch.randn(3, 50, 2))
    first = data.tables["validation"]
    data.add(*torch.randn(3, 50, 2))
    assert torch.equal(data.tables["validation"][:10], first) and len(data.tables["validation"]) == 20
    assert set(first[:, 0].tolist()) != set(first[:, 1].tolist())
    for rows_of_a_model in torch.cat([data.tables["training"], data.tables["validation"]]).T:
        assert sorted(rows_of_a_model.tolist()) == list(range(100))


def test_each_model_stops_by_itself_with_its_best_weights():
    models = mbmpo.Models(mbmpo.parse_args(TINY.split()), 3, 1)
    stopper, goes_on = mbmpo.EarlyStopping(models, patience=2), []
    for epoch, errors in enumerate([(9, 9), (5, 8), (6, 7), (7, 6), (1, 5.99), (1, 8)]):  # the first stops at epoch 3
        for weight in models.parameters():
            weight.data.fill_(epoch)
        goes_on.append(stopper.goes_on(lambda errors=errors: torch.tensor(errors, dtype=torch.float32)))
    stopper.restore()
    assert goes_on == [True] * 5 + [False] and stopper.best.tolist() == pytest.approx([5, 5.99])
    assert all(weight[0].eq(1).all() and weight[1].eq(4).all() for weight in models.parameters())


def test_validation_rows_are_never_learned_from():
    args = mbmpo.parse_args(f"{TINY} --model-epochs 30 --model-lr 0.01 --model-batch-size 50 --patience 30".split())
    inputs, rows = torch.randn(400, 2), torch.arange(400)[:, None].expand(-1, 2)
    data = {"inputs": inputs, "changes": inputs[:, :1], "training": rows[:200], "validation": rows[200:]}
    models, seen = mbmpo.Models(args, 1, 1), []
    models.register_forward_pre_hook(
        lambda _, x: seen.extend(x[0][..., 0].flatten().tolist() * torch.is_grad_enabled())
    )
    stats = mbmpo.fit_models(models, torch.optim.Adam(models.parameters(), 0.01), data, args)
    assert set(seen) == set(inputs[:200, 0].tolist()) and stats["losses/model_validation_error"] < 0.05


class KnownHoming(Homing):
    def reward_and_end(self, obs, actions, next_obs):
        over = next_obs[..., 1] > 0.95
        return -next_obs[..., 0].abs() * over, over


def train(gym_id, flags):
    mbmpo.main(f"{TINY} --gym-id {gym_id} --run-dir run {flags}".split())


@pytest.mark.parametrize("limit", [4, 25], ids=["cut off", "terminated"])
def test_no_real_step_leads_into_the_next_episode(monkeypatch, limit):
    train(register(monkeypatch, KnownHoming), f"--max-episode-steps {limit} --total-timesteps {4 * limit}")
    data = checkpoint()["data"]
    assert len(data["inputs"]) == 4 * limit and data["first_obs"][:, 1].eq(0).all()
    expected = torch.stack([data["inputs"][:, 2], torch.full((4 * limit,), 0.1)], 1)  # the clipped action, and a tick
    torch.testing.assert_close(data["changes"], expected)
    assert max(logged("losses/reward_error")) < 1e-6


def test_real_steps_are_taken_by_each_models_adapted_policy(monkeypatch):
    def adapt(agent, world, args):
        policies, rollouts = honest(agent, world, args)
        marked = {"bias2": torch.tensor([-99.0, 99]).view(2, 1, 1)}
        return [*policies[:-1], policies[-1] | marked], rollouts

    honest = mbmpo.adapt
    monkeypatch.setattr(mbmpo, "adapt", adapt)
    monkeypatch.setattr(mbmpo, "meta_train", lambda *_: {})
    train("Pendulum-v1", "--max-episode-steps 3 --total-timesteps 12 --trial-envs 0")
    assert logged("charts/imagined_return_step_1") and not logged("charts/return_step_1")
    assert checkpoint()["data"]["inputs"][6:, 3].tolist() == [-2, 2] * 3


@pytest.mark.long
def test_it_finds_its_way_home_in_imagination(monkeypatch):
    flags = "--num-envs 10 --trial-envs 10 --imagined-envs 30 --meta-steps 15 --inner-steps 2"
    flags += " --model-epochs 30 --model-hidden-dim 32"
    flags += " --model-lr 0.01 --model-batch-size 32 --max-episode-steps 12 --init-log-std -1 --total-timesteps 720"
    train(register(monkeypatch, KnownHoming), flags)
    last = rows()[-1]
    for step in range(3):  # random play scores -0.85
        assert last[f"charts/return_step_{step}"] > -0.3 and last[f"charts/imagined_return_step_{step}"] > -0.3
    assert last["losses/model_error"] < 0.5 and len(logged("losses/model_error")) == 2
