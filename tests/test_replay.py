"""The replay, against a list that keeps every transition whole."""

import itertools
import json
import random
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dqn_atari as dqn

CPU = torch.device("cpu")
PARTS = {"image0": spaces.Box(0, 255, (3, 3, 3), np.uint8), "vector": spaces.Box(-1, 1, (2,))}
ENDINGS = ["none", "none", "none", "terminated", "truncated", "terminated and truncated"]


class Puppet(gym.Env):
    """Shows random frames, pays random rewards, and ends as its `ending` says."""

    action_space = spaces.Discrete(3)

    def __init__(self, parts):
        self.observation_space = spaces.Dict({name: PARTS[name] for name in parts})

    def show(self):
        image, vector = self.np_random.integers(1, 256, (3, 3, 3), np.uint8), self.np_random.random(2, np.float32)
        frame = {name: {"image0": image, "vector": vector}[name] for name in self.observation_space}
        self.frames.append(frame)
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = []
        return self.show(), {}

    def step(self, action):
        self.reward = self.np_random.uniform(-3, 3)
        return self.show(), self.reward, "terminated" in self.ending, "truncated" in self.ending, {}


gym.register("Puppet-v0", Puppet, disable_env_checker=True)


@dataclass
class Transition:
    obs: dict
    action: int
    reward: float
    next_obs: dict
    terminated: bool
    priority: float
    following: "Transition | None" = None


class Game:
    """Plays puppets through Envs into a replay, and keeps by itself what that replay should hold."""

    def __init__(self, parts=("vector",), **settings):
        self.args = dqn.Args("Puppet-v0", norm_obs=False, norm_reward=False, gamma=0.9, **settings)
        self.args.env_kwargs = json.dumps({"parts": parts})
        self.envs = dqn.Envs(self.args, CPU)
        self.puppets = [env.unwrapped for env in self.envs.vector.envs]
        self.replay = (dqn.PrioritizedReplay if self.args.prioritized else dqn.Replay)(self.args, self.envs)
        self.transitions, self.frames, self.highest = {}, 0, 1.0  # a transition's key is the number of its frame
        torch.manual_seed(0)
        self.begin()

    def begin(self):
        self.envs.reset(self.frames)
        self.replay.begin(self.envs.obs)
        self.frames += len(self.puppets)
        self.last = [None] * len(self.puppets)

    def stack(self, frames):
        padded = [{name: 0 * x for name, x in frames[0].items()}] * self.args.frame_stack + frames
        return {name: np.concatenate([x[name] for x in padded[-self.args.frame_stack :]], -1) for name in frames[0]}

    def step(self, endings):
        episodes, actions = [puppet.frames for puppet in self.puppets], torch.randint(3, (len(self.puppets),))
        for puppet, ending in zip(self.puppets, endings):
            puppet.ending = ending
        result = self.envs.step(actions)
        self.replay.add(actions, result, self.envs.obs)
        for i, (puppet, frames) in enumerate(zip(self.puppets, episodes)):
            obs, next_obs, terminated = self.stack(frames[:-1]), self.stack(frames), "terminated" in puppet.ending
            new = Transition(obs, int(actions[i]), puppet.reward, next_obs, terminated, self.highest)
            self.transitions[self.frames - len(self.puppets) + i] = new
            if self.last[i]:
                self.last[i].following = new
            self.last[i] = new if puppet.ending == "none" else None
        self.frames += len(self.puppets) + endings.count("truncated")

    def play(self, steps):
        dice = random.Random(0)
        for _ in range(steps):
            self.step(dice.choices(ENDINGS, k=len(self.puppets)))
        return self

    def kept(self):
        """By slot, the transitions that begin in one of the latest --buffer-size frames."""
        oldest = self.frames - self.args.buffer_size
        return {number % self.replay.size: x for number, x in self.transitions.items() if number >= oldest}

    def reprioritize(self, slots, errors):
        self.replay.reprioritize(np.array(slots), torch.tensor(errors))
        kept = self.kept()
        for slot, error in zip(slots, errors):
            kept[slot].priority = (error + 1e-6) ** self.args.priority_alpha
            self.highest = max(self.highest, kept[slot].priority)

    def look_ahead(self, transition):
        """Σₖ γᵏ rₖ over n steps or all that are known, the discount of what follows, and the observation there."""
        steps = [transition]
        while len(steps) < self.args.n_step and steps[-1].following:
            steps.append(steps[-1].following)
        reward = sum(self.args.gamma**k * step.reward for k, step in enumerate(steps))
        return reward, 0 if steps[-1].terminated else self.args.gamma ** len(steps), steps[-1].next_obs


def same(stacks, row, expected):
    pairs = [(stacks[name][row].numpy(), x) for name, x in expected.items()]
    return stacks.keys() == expected.keys() and all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)


def check(game):
    kept = game.kept()
    assert set(game.replay.sample(1000)) == set(kept)
    batch = game.replay.batch(np.array(list(kept)))
    rewards, discounts, next_obs = zip(*map(game.look_ahead, kept.values()))
    assert batch.actions.tolist() == [transition.action for transition in kept.values()]
    assert np.allclose(batch.rewards, rewards, atol=1e-5) and np.allclose(batch.discounts, discounts)
    for row, transition in enumerate(kept.values()):
        assert same(batch.obs, row, transition.obs)
        assert discounts[row] == 0 or same(batch.next_obs, row, next_obs[row])
    if game.args.prioritized:
        tree = game.replay.tree
        priorities = [kept[slot].priority if slot in kept else 0 for slot in range(len(tree.leaves))]
        assert np.allclose(tree.leaves, priorities) and np.isclose(tree.nodes[1], sum(priorities))


@pytest.mark.parametrize("prioritized", [False, True])
@settings(max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    parts=st.sampled_from([["vector"], ["image0"], ["image0", "vector"]]),
    num_envs=st.integers(1, 4),
    frame_stack=st.integers(1, 4),
    n_step=st.integers(1, 5),
    room=st.integers(0, 12),
    script=st.lists(
        st.tuples(st.lists(st.sampled_from(ENDINGS), min_size=4, max_size=4), st.integers(0, 9), st.floats(0.5, 4)),
        min_size=15,
        max_size=40,
    ),
)
def test_a_replay_gives_exactly_the_latest_transitions(prioritized, parts, num_envs, frame_stack, n_step, room, script):
    sizes = {"num_envs": num_envs, "frame_stack": frame_stack, "n_step": n_step, "buffer_size": 3 * num_envs + room}
    game = Game(parts, prioritized=prioritized, **sizes)
    for endings, die, error in script:
        if die == 9:
            game.begin()  # as a resumed run does
        game.step(endings[:num_envs])
        check(game)
        if prioritized:
            slots = list(game.kept())
            game.reprioritize([slots[die % len(slots)]], [error])


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_stack_outlives_neighbours_that_take_two_slots_at_each_step(prioritized):
    game = Game(num_envs=4, frame_stack=4, n_step=3, buffer_size=13, prioritized=prioritized)
    for _ in range(20):
        game.step(["truncated", "truncated", "truncated", "none"])
        check(game)


def make(*flags):
    args = dqn.parse_args(list(map(str, flags)))
    envs = dqn.Envs(args, CPU)
    envs.reset()
    return envs, (dqn.PrioritizedReplay if args.prioritized else dqn.Replay)(args, envs)


@pytest.mark.parametrize(("flags", "discount"), [(["--max-episode-steps=2"], 0.99), (['--env-kwargs={"length":2}'], 0)])
def test_an_episode_ends_on_its_own_last_frame_and_only_a_time_limit_bootstraps(flags, discount):
    envs, replay = make("--gym-id=toy_envs:Counter-v0", "--num-envs=1", "--buffer-size=8", "--gamma=0.99", *flags)
    replay.begin(envs.obs)
    for action in torch.zeros(20, 1, dtype=int):
        replay.add(action, envs.step(action), envs.obs)
    batch = replay.batch(replay.sample(200))
    now, then = batch.obs["vector"][:, 0], batch.next_obs["vector"][:, 0]
    assert set(now.tolist()) == {0, 1} and torch.equal(then[batch.discounts > 0], now[batch.discounts > 0] + 1)
    _, targets = dqn.td_loss(torch.zeros(200), torch.full((200,), 10.0), batch)
    assert np.allclose(targets, np.where(now == 1, 1 + 10 * discount, 10.9))


def test_breakout_is_replayed_as_it_was_seen_through_lost_lives_and_games():
    torch.manual_seed(0)
    envs, replay = make("--gym-id=ALE/Breakout-v5", "--num-envs=2", "--threads=1", "--buffer-size=40")
    replay.begin(envs.obs)
    lives, seen = [envs.info["lives"][0]], []
    while envs.episodes < 3:
        slots, obs, before, actions = replay.latest, envs.obs, envs.info["lives"].copy(), torch.randint(4, (2,))
        result = envs.step(actions)
        replay.add(actions, result, envs.obs)
        lives.append(envs.info["lives"][0])
        seen.append((slots, obs["image0"], envs.info["lives"] != before, envs.obs["image0"]))
        slots, obs, lost, next_obs = seen.pop(0) if len(seen) == 19 else seen[0]  # in the end, the oldest still kept
        batch = replay.batch(slots)
        assert torch.equal(batch.obs["image0"], obs) and torch.equal(batch.next_obs["image0"][~lost], next_obs[~lost])
        assert np.array_equal(batch.discounts == 0, lost)
    assert [count for count, _ in itertools.groupby(lives)][:6] == [5, 4, 3, 2, 1, 5]


@pytest.mark.parametrize(("flags", "most"), [([], 7.08e3), (["--rainbow"], 7.11e3)])
def test_a_million_atari_transitions_take_7_gigabytes(flags, most):
    _, replay = make("--gym-id=ALE/Pong-v5", "--num-envs=1", "--buffer-size=20000", *flags)  # no page is touched
    arrays = [x for x in vars(replay).values() if isinstance(x, np.ndarray)] + ([replay.tree.nodes] if flags else [])
    assert 84 * 84 < sum(array.nbytes for array in arrays) / 20_000 < most


@pytest.mark.parametrize("size", [2, 3, 8, 13])
def test_the_sum_tree_finds_what_a_running_sum_finds(size):
    dice, tree, priorities = np.random.default_rng(size), dqn.SumTree(size), np.zeros(size)
    for _ in range(20):
        slots = dice.integers(size, size=4)  # some of them twice
        priorities[slots] = new = dice.random(4) * [0, 1, 1, 1]
        tree.set(slots, new)
        fractions = np.append(dice.random(50), 0)
        assert np.array_equal(
            tree.find(fractions), priorities.cumsum().searchsorted(fractions * sum(priorities), "right")
        )
        assert tree.find(np.ones(1)) == priorities.nonzero()[0][-1]  # rounding can give a fraction of 1


def test_uniform_draws_are_uniform():
    game = Game(num_envs=3, frame_stack=2, buffer_size=12).play(20)
    counts = np.bincount(game.replay.sample(50_000))[list(game.kept())]
    assert counts / 50_000 == pytest.approx(1 / len(counts), rel=0.06)


@pytest.mark.parametrize(("alpha", "beta"), [(0, 0.4), (0.5, 0.4), (0.7, 0), (1, 1)])
def test_draws_and_importance_weights_follow_the_priorities(alpha, beta):
    """Equation 1 and section 3.4 of arXiv 1511.05952."""
    game = Game(num_envs=3, frame_stack=2, buffer_size=12, prioritized=True, priority_alpha=alpha).play(20)
    slots = np.array(list(game.kept()))
    errors = np.arange(1.0, len(slots) + 1)
    game.reprioritize(slots, errors)
    chances = errors**alpha / sum(errors**alpha)
    draws = np.array([game.replay.sample(32) for _ in range(300)])
    assert np.bincount(draws.ravel())[slots] / draws.size == pytest.approx(chances, abs=0.004)
    assert all(abs((draws == slot).sum(1) - 32 * chance).max() < 2 for slot, chance in zip(slots, chances))  # strata
    weights = (len(slots) * chances[1:]) ** -beta
    assert np.allclose(game.replay.weights(slots[1:], beta), weights / weights.max())


def test_a_transition_without_error_can_still_be_drawn():
    game = Game(num_envs=2, buffer_size=8, prioritized=True).play(5)
    game.reprioritize(list(game.kept()), [0.0] * len(game.kept()))
    check(game)
