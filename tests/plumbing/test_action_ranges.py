"""What the agent's ±1 means for a Box whose bounds are open, wide or ordinary."""

import math

import numpy as np
import pytest
import torch
from deployed import blank_state, export, stir
from gymnasium.spaces import Box
from odd_actions import Rounds, near
from tiny_runs import checkpoint, make_envs, read, train
from toy_envs import register

from rightnet import impala, ppo, sac
from rightnet.assistant.playing.policy import load_policy
from rightnet.plumbing.reach import choose_reach
from rightnet.stored.migrations import migrate_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
CPU = torch.device("cpu")


def received(envs, *actions):
    """What the first task gets for each of these actions of the agent's."""
    envs.reset()
    for action in actions:
        envs.step(torch.tensor(action, dtype=torch.float32).expand(envs.args.num_envs, envs.ranges.low.size))
    return np.array(envs.vector.envs[0].unwrapped.received[-len(actions) :])


def settled(monkeypatch, space, pay, script=None, seed=1):
    flags = ["--gym-id", register(monkeypatch, Rounds, space=space, pay=pay), "--seed", str(seed)]
    if script:
        envs = script.Envs(script.parse_args(flags), CPU)
        script.choose_reach(envs)
    else:
        choose_reach(envs := make_envs(*flags))
    return envs


OPEN = [Box(0, np.inf, (1,), dtype) for dtype in (np.int8, np.int16, np.int32, np.int64)]
OPEN += [Box(0, np.iinfo(dtype).max, (1,), dtype) for dtype in (np.int32, np.int64, np.uint32, np.uint64)]


@pytest.mark.parametrize("space", OPEN, ids=str)
def test_an_open_box_of_integers_is_open(monkeypatch, space):
    envs = settled(monkeypatch, space, near(0, 3))
    *usual, highest = received(envs, -5, -1, 0, 2.2, 1e30).ravel().tolist()
    assert usual == [0, 0, 1, 3] and highest >= min(space.high[0], 2**62)


def test_a_box_of_bytes_is_not_open(monkeypatch):
    envs = settled(monkeypatch, Box(0, 255, (1,), np.uint8), near(100, 128))
    assert received(envs, -1, 1).ravel().tolist() == [0, 255]


def clipping(action, x):
    return near(1)(action.clip(-1, 1), x)


def fuel_only(action, x):
    return -np.square(action).sum()


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("low", "high", "size", "pay", "ends"),
    [
        (-100, 100, 1, near(1), [-1, 1]),
        (-1e6, 1e6, 12, near(1), [-1, 1]),
        (-1e6, 1e6, 1, near(70), [-100, 100]),
        (0, 1e6, 1, near(0.5, 1), [0, 2]),
        (-100, 100, 1, lambda action, x: 1e4 - 1e-3 * abs(action[0] - x), [-1, 1]),
        (-1e6, 1e6, 1, clipping, [-1, 1]),
        (-1e6, 1e6, 1, lambda action, x: abs(action[0] - x) < 0.5, [-1, 1]),
        (-100, 100, 1, near(70), [-100, 100]),
        (-100, 100, 12, near(70), [-100, 100]),
        (-100, 100, 1, near(0, 70), [-100, 100]),
        (-100, 100, 1, lambda action, x: abs(action[0] - 70 * x) < 10, [-100, 100]),
        (-1e6, 1e6, 1, near(7e5), [-1e6, 1e6]),
        (-100, 100, 1, fuel_only, [-100, 100]),
        (-100, 100, 1, lambda action, x: 0, [-100, 100]),
        (0, 50, 1, near(1), [0, 50]),
        (1000, 3000, 1, near(1, 1000), [1000, 3000]),
    ],
)
def test_wide_bounds_count_as_far_as_the_task_uses_them(monkeypatch, low, high, size, pay, ends, seed):
    envs = settled(monkeypatch, Box(low, high, (size,)), pay, seed=seed)
    assert received(envs, -1, 1)[:, 0].tolist() == ends


def test_ranges_of_different_sizes_are_judged_apart(monkeypatch):
    high = np.float32([100, 1e6, 1e4, 2])

    def pay(action, x):
        return -np.square(action / [100, 1e6, 1, 2] - 0.7 * x).sum()

    assert received(settled(monkeypatch, Box(-high, high), pay), 1).tolist() == [[100, 1e6, 1, 2]]


def test_one_huge_reward_does_not_narrow_a_range(monkeypatch):
    def pay(action, x):
        return -1e12 if action[0] > 99 else near(70)(action, x)

    assert received(settled(monkeypatch, Box(-100, 100, (1,)), pay), 1).tolist() == [[100]]


@pytest.mark.parametrize(
    ("low", "high", "pay", "expected"),
    [
        (-np.inf, np.inf, near(1), [-10, 0, 10]),
        (-100, 100, near(1), [-10, 0, 10]),
        (-np.inf, np.inf, near(700), [-1e4, 0, 1e4]),
        (0, np.inf, near(5, 10), [0, 10 * math.sinh(math.asinh(10) / 2), 100]),
        (-np.inf, -5, near(0.5, -6), [-15, -5 - math.sinh(math.asinh(10) / 2), -5]),
        (-100, 100, near(70), [-100, 0, 100]),
    ],
)
def test_a_squashed_policy_goes_ten_times_as_far_as_the_useful_commands(monkeypatch, low, high, pay, expected):
    envs = settled(monkeypatch, Box(low, high, (1,)), pay, sac)
    assert received(envs, -1, 0, 1).ravel() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_after_any_affine_change_the_task_gets_the_corresponding_actions(monkeypatch, seed):
    """To a billionth of the range. The exception is a wide range round zero of which the task uses little."""
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-6, 6, 3)
    shift = scale * rng.choice([0, 1, 30, -1e3], 3) * rng.uniform(0.5, 1, 3)
    space = Box(shift - scale, shift + scale, dtype=np.float64)
    envs = settled(monkeypatch, space, lambda a, x: near(0.7)((a - shift) / scale, x), sac if seed % 2 else None)
    actions = rng.uniform(-1.5, 1.5, (20, 3)).astype(np.float32)
    np.testing.assert_allclose((received(envs, *actions) - shift) / scale, actions.clip(-1, 1), rtol=0, atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_a_bound_that_stands_in_for_none_does_not_matter(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    low, high = -(10 ** rng.uniform(2, 12)), 10 ** rng.uniform(2, 12)
    envs = settled(monkeypatch, Box(low, high, (2,), np.float64), near(1))
    actions = rng.uniform(-3, 3, (20, 2)).astype(np.float32)
    assert np.array_equal(received(envs, *actions), actions)


def joint(monkeypatch, bound=100, pay=None):
    return ["--gym-id", register(monkeypatch, Rounds, space=Box(-bound, bound, (1,)), pay=pay or near(1))]


def test_the_run_is_that_of_unscaled_actions_and_says_so(monkeypatch, capsys):
    train(*joint(monkeypatch), "--total-timesteps", 64, script=ppo)
    assert "within [-100, 100], of which the agent's [-1, 1] is [-1, 1]" in capsys.readouterr().out
    train(*joint(monkeypatch), "--total-timesteps", 64, "--no-rescale-actions", folder="plain", script=ppo)
    assert read("summary")["final_return"] == pytest.approx(read("summary", "plain")["final_return"])
    assert read("summary")["episodes"] == 6


def test_the_choice_is_kept_by_a_resume_a_loaded_policy_and_a_run_that_starts_from_it(monkeypatch):
    train(*joint(monkeypatch), script=ppo)
    flags = joint(monkeypatch, pay=near(70))  # a new run would now take the whole range
    ppo.main(["--resume", "run", "--total-timesteps", "32"])
    train(*flags, "--init-from", "run", folder="next", script=ppo)
    assert checkpoint()["envs"]["reach"] == checkpoint("next")["envs"]["reach"] == [1]
    policy = load_policy("run")
    assert max(abs(policy.act(np.zeros(1))[0]) for _ in range(20)) < 6


def test_actors_play_by_the_learners_choice(monkeypatch):
    flags = "--num-actors 0 --num-envs 2 --num-steps 10 --total-timesteps 160 --hidden-dim 8 --threads 1 --run-dir run"
    impala.main([*joint(monkeypatch), *flags.split()])
    assert -40 < read("summary")["final_return"] < 0


@pytest.mark.parametrize(
    ("space", "ends"),
    [(Box(-100, 100, (1,)), [-100, 100]), (Box(0, np.inf, (1,), np.int8), [0, 127]), (Box(0, np.inf, (1,)), [0, 2])],
)
def test_a_run_of_format_1_keeps_its_actions(monkeypatch, space, ends):
    envs = settled(monkeypatch, space, near(1))
    saved = {name: x for name, x in envs.state_dict().items() if name != "reach"}
    envs.load_state_dict(
        migrate_checkpoint({"format_version": 1, "args": {"legacy_envs": False}, "envs": saved})["envs"]
    )
    assert received(envs, -1, 1).ravel().tolist() == ends


@pytest.mark.long
@pytest.mark.parametrize("space", [Box(0, np.inf, (2,), np.int64), Box(np.float32([-1e6, 16]), np.float32([1e6, 26]))])
def test_the_deployed_file_has_the_same_map(monkeypatch, space):
    pytest.importorskip("onnxscript")
    gym_id = register(monkeypatch, Rounds, space=space, pay=lambda action, x: near(1, 2)(action[0], x))
    sac.main(f"--gym-id {gym_id} --total-timesteps 20 --learning-starts 16 --hidden-dim 8 --run-dir run".split())
    stir()
    session, policy = export(), load_policy("run")
    obs = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
    actions = session.run(None, {"obs": obs, "state": blank_state(session, 9)})[0]
    np.testing.assert_allclose(actions, [policy.act(x, greedy=True) for x in obs], atol=1e-3)
    assert actions.dtype == space.dtype and 0 < abs(actions[:, 0]).max() <= 100


@pytest.mark.long
@pytest.mark.parametrize(("low", "gain", "offset"), [(-np.inf, 70, 0), (0, 10, 20)])
def test_sac_learns_commands_beyond_1_in_an_open_box(monkeypatch, low, gain, offset):
    gym_id = register(monkeypatch, Rounds, space=Box(low, np.inf, (1,)), pay=near(gain, offset))
    flags = "--total-timesteps 8000 --hidden-dim 64 --learning-rate 1e-3 --threads 1 --run-dir run"
    sac.main(["--gym-id", gym_id, *flags.split()])
    policy = load_policy("run")
    commands = [policy.act(np.float32([x]), greedy=True)[0] for x in (-0.8, 0, 0.8)]
    assert commands == pytest.approx([offset - 0.8 * gain, offset, offset + 0.8 * gain], abs=0.35 * gain)
