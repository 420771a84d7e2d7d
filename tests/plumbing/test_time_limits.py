"""--max-episode-steps holds for tasks that have limits of their own."""

import pytest
import torch
from platforms import needs
from tiny_runs import make_envs


def lengths(gym_id, limit, *flags):
    """Of two episodes of action 0, which leads nowhere."""
    envs = make_envs("--gym-id", gym_id, "--num-envs", 1, "--max-episode-steps", limit, *flags)
    while envs.episodes < 2:
        envs.step(torch.zeros(1, dtype=torch.long))
    envs.vector.close()
    return envs.ended["charts/episodic_length"]


@pytest.mark.parametrize("limit", [10, 100])  # its own is 64
def test_babyai(limit):
    assert lengths("BabyAI-GoToRedBallGrey-v0", limit) == [limit] * 2


@pytest.mark.parametrize("skip", [1, 2, 8])
def test_atari_with_another_frame_skip(skip):
    assert lengths("ALE/Freeway-v5", 40, "--env-kwargs", f'{{"frameskip": {skip}}}') == [40] * 2


@needs("vizdoom")
def test_vizdoom():
    assert lengths("VizdoomBasic-v1", 90) == [90] * 2  # its own is 75
