"""Plays envpool's and gymnax's tasks through rightnet, beside an oracle. Run it with the name of a function."""

import sys

import gymnasium as gym
import numpy as np
import torch

from rightnet import ppo

RAW = ["--no-norm-obs", "--no-norm-reward", "--no-centre-rewards", "--device=cpu", "--num-envs=8"]


def opened(*flags):
    envs = ppo.set_up(ppo.parse_args([*RAW, *flags]))
    envs.reset()
    return envs


def cartpole(gym_id):
    """Gymnasium's own CartPole, put in each state, says what the step leads to."""
    envs = opened("--gym-id", gym_id, "--max-episode-steps=20")
    oracle = gym.make("CartPole-v1").unwrapped
    lengths, falls, cuts = np.zeros(8), 0, 0
    for _ in range(200):
        before, actions = envs.obs["vector"].numpy(), torch.randint(2, (8, 1))
        reward, done, cut_off, final = envs.step(actions)
        lengths += 1
        assert "idle" not in envs.obs and reward.tolist() == [1] * 8
        for row in range(8):
            oracle.reset()
            oracle.state = before[row].astype(float)
            expected, _, has_fallen, *_ = oracle.step(int(actions[row]))
            assert done[row] == (has_fallen or lengths[row] == 20)
            if cut_off[row] or not done[row]:
                np.testing.assert_allclose((final if done[row] else envs.obs)["vector"][row], expected, atol=1e-5)
            if done[row]:
                assert cut_off[row] == (not has_fallen) or lengths[row] == 20
                assert envs.starts[row] and envs.obs["vector"][row].abs().max() <= 0.05
                lengths[row], falls, cuts = 0, falls + has_fallen, cuts + bool(cut_off[row])
    assert falls > 5 and cuts > 5


def seeds(gym_id):
    firsts = [opened("--gym-id", gym_id, f"--seed={seed}").obs["vector"] for seed in (1, 1, 2)]
    assert torch.equal(firsts[0], firsts[1]) and not torch.equal(firsts[0], firsts[2])
    assert len(firsts[0].unique(dim=0)) == 8


def dlpack(gym_id):
    """The path of a GPU, here with JAX's arrays on the CPU."""
    from rightnet.assistant.batches import on_device

    on_device.is_off_the_host = lambda device: True
    cartpole(gym_id)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](sys.argv[1])
