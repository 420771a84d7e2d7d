"""Each algorithm learns, with its default settings and a short budget."""

import pytest
from architectures import ARCHITECTURES, WITH_MEMORY

import dqn_atari


def final_return(script, gym_id, steps, *flags):
    args = script.parse_args(["--gym-id", gym_id, "--total-timesteps", str(steps), "--device", "cpu", *flags])
    return script.train(args)["final_return"]


@pytest.mark.parametrize("name", WITH_MEMORY)
def test_a_core_carries_a_cue_down_the_maze(name):
    script, flags = ARCHITECTURES[name]
    assert final_return(script, "TMaze-v0", 150_000 if name == "mamba" else 80_000, *flags) > 0.9


@pytest.mark.parametrize("name", ["ppo-1", "ppo-4"])
def test_without_memory_the_maze_stays_a_coin_toss(name):
    script, flags = ARCHITECTURES[name]
    assert 0.3 < final_return(script, "TMaze-v0", 60_000, *flags) < 0.7  # four deviations of 100 tosses


@pytest.mark.parametrize("gym_id", ["CartPole-v1", "InvertedPendulum-v5"])  # random play scores 22 and 5
def test_ppo_balances_a_pole(gym_id):
    assert final_return(ARCHITECTURES["ppo-1"][0], gym_id, 60_000) > 120


@pytest.mark.parametrize("flags", [[], ["--rainbow"]], ids=["plain", "rainbow"])
def test_dqn_balances_a_pole(flags):
    assert final_return(dqn_atari, "CartPole-v1", 30_000, *flags) > 100
