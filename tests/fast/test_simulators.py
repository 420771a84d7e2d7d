"""The fast simulators against the Python environments, bit for bit."""

import json
import subprocess
import sys
from collections import Counter, deque

import gymnasium as gym
import numpy as np
import pytest
from minigrid.envs import DoorKeyEnv, MemoryEnv
from tiny_runs import ROOT

from rightnet import ppo_lstm
from rightnet.fast.simulators import minigrid_numba
from rightnet.fast.simulators.batches import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)
HEADINGS = (1, 0), (0, 1), (-1, 0), (0, -1)
MEMORY, DOOR_KEY = "MiniGrid-MemoryS11-v0", "MiniGrid-DoorKey-8x8-v0"
WALKERS = [f"{name}-v{version}" for name in ("Hopper", "Walker2d") for version in (4, 5)]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file


def batch(*makers, mode=gym.vector.AutoresetMode.DISABLED):
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


def make(gym_id, view=None, limit=None, obs="symbolic", **kwargs):
    args = ppo_lstm.Args(agent_view_size=view, max_episode_steps=limit, minigrid_obs=obs)
    return ppo_lstm.make_env(args, *ppo_lstm.find_task(gym_id), kwargs)


def make_batch(gym_id, **settings):
    return batch(*[lambda: ppo_lstm.Task(make(gym_id, **settings))] * 3)


def assert_identical(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def compare(gym_id, policy, steps, speed_up=accelerate, **settings):
    """Run both side by side, with actions chosen from the Python environments' state, and count what happened."""
    python, fast = make_batch(gym_id, **settings), speed_up(make_batch(gym_id, **settings))
    rng, events = np.random.default_rng(0), Counter()
    assert fast.single_observation_space == python.single_observation_space
    assert (fast.observation_space, fast.single_action_space) == (python.observation_space, python.single_action_space)
    assert_identical(fast.reset(seed=[7, 2**31 - 1, 0])[:1], python.reset(seed=[7, 2**31 - 1, 0])[:1])
    for _ in range(steps):
        actions = np.array([policy(env.unwrapped, rng, events) for env in python.envs])
        obs, rewards, terminated, truncated, _ = python.step(actions)
        assert_identical(fast.step(actions)[:4], (obs, rewards, terminated, truncated))
        assert fast.final_infos == {n: python.envs[n].info for n in np.flatnonzero(terminated | truncated)}
        events.update(won=sum(terminated & (rewards > 0)), lost=sum(terminated & (rewards == 0)))
        events.update(terminated=sum(terminated), truncated=sum(truncated), clipped=np.sum(np.abs(obs) == 10))
        if (ended := terminated | truncated).any():
            assert_identical(*(vector.reset(options={"reset_mask": ended})[:1] for vector in (fast, python)))
    return {event for event, count in events.items() if count}


def test_cartpole_agrees_through_falls_and_time_limits():
    def wobble(env, rng, events):
        return rng.integers(2) if rng.random() < 0.6 else int(env.state[2] + env.state[3] > 0)

    assert compare("CartPole-v1", wobble, 2000, limit=150) >= {"terminated", "truncated"}


def wander(env, rng, events):
    return rng.choice(7, p=[0.15, 0.15, 0.4, 0.05, 0.05, 0.15, 0.05])


def flail(env, rng, events):
    return rng.uniform(-1.2, 1.2, env.action_space.shape).astype(np.float32)


def head_for(env, target):
    """The first action on a shortest path to `target`, as if doors were open and keys out of the way."""
    start = tuple(env.agent_pos)
    queue, seen = deque([(start, None)]), {start}
    while queue[0][0] != target:
        (x, y), first = queue.popleft()
        for heading, (dx, dy) in enumerate(HEADINGS):
            if (x + dx, y + dy) not in seen and getattr(env.grid.get(x + dx, y + dy), "type", "") != "wall":
                seen.add((x + dx, y + dy))
                queue.append(((x + dx, y + dy), heading if first is None else first))
    return (FORWARD, RIGHT, RIGHT, LEFT)[(queue[0][1] - env.agent_dir) % 4]


def choose_a_side(env, rng, events):
    return head_for(env, min(env.success_pos, env.failure_pos)) if rng.random() < 0.8 else rng.integers(7)


def fetch_and_unlock(env, rng, events):
    """Solves DoorKey, with enough slips to drop the key, shut the door again and try it without the key."""
    things = {cell.type: cell for cell in env.grid.grid if cell}
    ahead = env.grid.get(*env.front_pos)
    needs_key = things["door"].is_locked and not env.carrying
    action = head_for(env, tuple(things["key" if needs_key else "goal"].cur_pos))
    if action == FORWARD and ahead and not ahead.can_overlap():
        action = PICK_UP if ahead.type == "key" else TOGGLE
    if rng.random() < 0.35:
        action = TOGGLE if ahead is things["door"] else rng.integers(7)
    if action == TOGGLE and ahead is things["door"]:
        events[
            "refused" if needs_key else "unlocked" if ahead.is_locked else "shut" if ahead.is_open else "opened"
        ] += 1
    events["dropped"] += bool(action == DROP and env.carrying and not ahead)
    return action


@pytest.mark.parametrize(
    ("gym_id", "view"),
    [(MEMORY, 3), (MEMORY, None), ("MiniGrid-MemoryS7-v0", 5), ("MiniGrid-MemoryS13Random-v0", 3)],
)
def test_memory(gym_id, view):
    assert compare(gym_id, choose_a_side, 300, view=view, limit=14) >= {"won", "lost", "truncated"}


def test_memory_follows_a_generator_that_draws_more(monkeypatch):
    generate = MemoryEnv._gen_grid

    def facing_anywhere(env, width, height):
        generate(env, width, height)
        env.agent_dir = env._rand_int(0, 4)

    monkeypatch.setattr(MemoryEnv, "_gen_grid", facing_anywhere)
    assert "truncated" in compare(MEMORY, wander, 60, minigrid_numba.Batch, view=3, limit=2)


@pytest.mark.parametrize("view", [3, 7])
def test_door_key(view):
    events = compare(DOOR_KEY, fetch_and_unlock, 600, view=view, limit=45)
    assert events >= {"refused", "unlocked", "shut", "opened", "dropped", "won", "truncated"}


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [
        ("MemoryS7", {"view": 3}, {"won", "lost", "truncated"}),  # with the task's own time limit
        ("MemoryS11", {"view": 9, "limit": 100}, {"truncated"}),
        ("DoorKey-5x5", {"view": 5, "see_through_walls": True}, {"truncated"}),
        ("DoorKey-8x8", {"view": 3, "size": 7, "max_steps": 20}, {"truncated"}),  # MiniGrid's own limit
        ("Empty-Random-5x5", {"view": 3}, {"won"}),
        ("FourRooms", {"view": 5}, {"truncated"}),
        ("LavaCrossingS9N2", {"view": 5}, {"lost"}),
        ("LavaGapS5", {"view": 3}, {"lost"}),
        ("DistShift1", {"view": 3}, {"lost"}),
        ("MultiRoom-N2-S4", {"view": 5}, {"truncated"}),
    ],
)
def test_random_minigrid_runs(task, settings, expected):
    assert compare(f"MiniGrid-{task}-v0", wander, 400, **settings) >= expected


@pytest.mark.parametrize("gym_id", ["HalfCheetah-v4", "HalfCheetah-v5"])
def test_half_cheetah(gym_id):
    assert compare(gym_id, flail, 1020) == {"truncated"}


@pytest.mark.parametrize("gym_id", WALKERS)
def test_walkers_fall(gym_id):
    assert compare(gym_id, flail, 200, limit=25) >= {"terminated", "truncated"}


@pytest.mark.parametrize("gym_id", WALKERS)
def test_walkers_that_may_lie_down(gym_id):
    settings = {"terminate_when_unhealthy": False, "exclude_current_positions_from_observation": False}
    weights = {"forward_reward_weight": 0.7, "ctrl_cost_weight": 0.3, "healthy_reward": 2}
    assert compare(gym_id, flail, 150, limit=120, **settings, **weights) == {"truncated", "clipped"}


@pytest.mark.parametrize(
    "settings", [{"healthy_state_range": [-3, 3]}, {"healthy_z_range": [1.22, 2]}, {"frame_skip": 7}]
)
def test_hopper_settings(settings):
    assert "terminated" in compare("Hopper-v5", flail, 60, **settings)


class OwnDoorKey(DoorKeyEnv):
    pass


def transformed(function):
    env = make(DOOR_KEY)
    return gym.wrappers.TransformObservation(env.env, function, env.observation_space)


def own_door_key():
    env = gym.make(gym.envs.registration.EnvSpec("OwnDoorKey-v0", OwnDoorKey))
    return gym.wrappers.TransformObservation(env, lambda obs: obs["image"], make(DOOR_KEY).observation_space)


UNSUPPORTED = {
    "another task": lambda: make_batch("Acrobot-v1"),
    "other rewards": lambda: make_batch("CartPole-v1", sutton_barto_reward=True),
    "another robot": lambda: make_batch("Swimmer-v5"),
    "other rules": lambda: make_batch("MiniGrid-Dynamic-Obstacles-5x5-v0"),
    "a subclass": lambda: batch(own_door_key),
    "pixels": lambda: make_batch(MEMORY, obs="pixels"),
    "the whole observation": lambda: batch(lambda: gym.make(MEMORY)),
    "a changed image": lambda: batch(lambda: transformed(lambda obs: obs["image"][::-1])),
    "rendering": lambda: make_batch(MEMORY, render_mode="rgb_array"),
    "a wrapped grid": lambda: batch(lambda: gym.wrappers.ClipReward(make(MEMORY), 0, 0.5)),
    "one wrapped robot": lambda: batch(lambda: make("Hopper-v5"), lambda: gym.Wrapper(make("Hopper-v5"))),
    "mixed settings": lambda: batch(lambda: make("Hopper-v5"), lambda: make("Hopper-v5", healthy_reward=2)),
    "mixed limits": lambda: batch(lambda: make("Hopper-v5"), lambda: make("Hopper-v5", limit=500)),
    "no registration": lambda: batch(lambda: type(make("Hopper-v5").unwrapped)()),
    "autoreset": lambda: batch(lambda: make(MEMORY), mode=gym.vector.AutoresetMode.NEXT_STEP),
    "another vector class": lambda: gym.make_vec("CartPole-v1"),
}


@pytest.mark.filterwarnings("error:the fast simulator differs")
@pytest.mark.parametrize("case", UNSUPPORTED)
def test_declines_what_it_does_not_reproduce(case):
    assert accelerate(UNSUPPORTED[case]()) is None


def test_declines_without_numba(monkeypatch):
    monkeypatch.delitem(sys.modules, "rightnet.fast.simulators.minigrid_numba", raising=False)
    monkeypatch.setitem(sys.modules, "numba", None)
    assert accelerate(make_batch(MEMORY)) is None


def test_notices_changed_rules(monkeypatch, capsys):
    """As a new release of the task's package would change them, in its own files."""
    vector = make_batch("Hopper-v5")
    monkeypatch.setattr(type(vector.envs[0].unwrapped), "control_cost", lambda self, action: 1.0)
    monkeypatch.setattr("rightnet.fast.simulators.shipped.matches_its_file", lambda kind: True)
    assert accelerate(vector) is None
    assert "it differs from gymnasium.envs.mujoco.hopper_v5.HopperEnv" in capsys.readouterr().err


def test_the_start_up_check_leaves_no_seed_behind():
    first, second = (accelerate(make_batch("Hopper-v5")).reset()[0] for _ in range(2))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("gym_id", [MEMORY, "Hopper-v5"])
def test_results_outlive_later_steps(gym_id):
    fast = accelerate(make_batch(gym_id, limit=2))
    fast.reset(seed=0)
    actions = np.ones(fast.action_space.shape, fast.action_space.dtype)
    results = [*fast.step(actions)[:4], *fast.step(actions)[:4]]
    copies = [array.copy() for array in results]
    fast.reset(seed=1)
    fast.step(actions)
    assert_identical(results, copies)
    assert not results[3].any() and results[7].all()


def test_refuses_misuse():
    vector = make_batch(MEMORY, limit=1)
    fast = accelerate(vector)
    for wrong in ({"seed": [1, 2]}, {"options": {"reset_mask": np.ones(4, bool)}}):
        with pytest.raises(ValueError, match="each of the 3 environments"):
            fast.reset(**wrong)
    fast.reset(seed=0)
    with pytest.raises(ValueError, match="shape"):
        fast.step(np.zeros(2, int))
    with pytest.raises(ValueError, match="0 to 6"):
        fast.step(np.array([0, 7, 0]))
    fast.step(np.zeros(3, int))
    fast.reset(options={"reset_mask": np.array([True, False, True])})
    with pytest.raises(gym.error.ResetNeeded, match=r"\[1\]"):
        fast.step(np.zeros(3, int))
    fast.close()
    assert vector.closed


def test_other_tasks_import_no_simulator():
    code = (
        "import json, sys, gymnasium as gym; from rightnet.fast.simulators.batches import accelerate\n"
        "accelerate(gym.vector.SyncVectorEnv([lambda: gym.make('Acrobot-v1')], autoreset_mode='Disabled'))\n"
        "print(json.dumps(list(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)
    assert not {"numba", "mujoco", "minigrid", "torch"} & set(json.loads(output))
