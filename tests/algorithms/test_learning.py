"""Each algorithm learns, within a short budget."""

import pytest
from architectures import ARCHITECTURES, WITH_MEMORY
from toy_envs import Counter, Homing, register

from rightnet import a2c, apex_dqn, cql, dqn_atari, impala, sac
from rightnet.tools.play import collect

pytestmark = pytest.mark.long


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


class Lottery(Counter):
    """One choice: a sure 1, or 20 three times in ten."""

    def step(self, action):
        return self.show().copy(), 20.0 * (self.np_random.random() < 0.3) if action else 1.0, True, False, {}


@pytest.mark.parametrize(
    ("flags", "plays"), [([], True), (["--huber", "--no-rescale-rewards"], False)], ids=["default", "huber"]
)
def test_dqn_values_a_rare_prize_at_its_mean(flags, plays, monkeypatch):
    """The lottery is worth 6. Huber's loss is least at 3/7, where 0.7 q = 0.3 × 1, and so prefers the sure 1."""
    score = final_return(dqn_atari, register(monkeypatch, Lottery), 6000, "--exploration-steps=3000", *flags)
    assert (score > 3) == plays  # three deviations of 100 draws below 6


def test_a2c_balances_a_pole():
    assert final_return(a2c, "CartPole-v1", 60_000) > 100


def test_impala_carries_a_cue_down_the_maze():
    assert final_return(impala, "TMaze-v0", 60_000, "--rnn-type", "lstm", "--num-actors", "0") > 0.9


def test_apex_balances_a_pole():
    assert final_return(apex_dqn, "CartPole-v1", 300_000, "--num-actors", "0") > 200


SMALL = ["--hidden-dim=32", "--batch-size=64", "--learning-rate=3e-3", "--tau=0.05", "--alpha=0.1"]


def test_sac_finds_its_way_home(monkeypatch):
    assert final_return(sac, register(monkeypatch, Homing), 3000, *SMALL, "--learning-starts=300") > -0.3


def test_cql_finds_its_way_home_from_random_play_and_cloning_does_not(monkeypatch):
    gym_id = register(monkeypatch, Homing)
    collect.main(["--gym-id", gym_id, "--dataset-id", "random-v0", "--steps", "2000"])
    flags = [*SMALL, "--dataset-id=random-v0", "--num-envs=50", "--policy-lr=3e-3", "--cql-weight=0.05"]
    assert final_return(cql, gym_id, 1200, *flags, "--bc-iters=100") > -0.3
    assert final_return(cql, gym_id, 1200, *flags, "--bc-iters=1200") < -0.5
