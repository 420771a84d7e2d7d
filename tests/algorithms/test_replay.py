"""The replay, against a list that keeps every transition whole."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from replay_games import ENDINGS, Game, make

from rightnet import dqn_atari as dqn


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


@pytest.mark.parametrize(("flags", "discount"), [(["--max-episode-steps=2"], 0.99), (['--env-kwargs={"length":2}'], 0)])
def test_an_episode_ends_on_its_own_last_frame_and_only_a_time_limit_bootstraps(flags, discount):
    settings = ["--num-envs=1", "--buffer-size=8", "--gamma=0.99", "--n-step=1"]
    envs, replay = make("--gym-id=toy_envs:Counter-v0", *settings, *flags)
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
