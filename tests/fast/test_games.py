"""Atari games with an emulator each, beside ALE's own batch."""

import json
import os
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

from rightnet.fast.simulators import games

SETTINGS = {"stack_num": 1, "repeat_action_probability": 0.25, "reward_clipping": False}
SEEDS = np.array([5, 6])


def play(batch, steps, seeds=SEEDS, pause=0):
    """For each environment, its finished games, each as the list of its actions and what they gave."""
    frames, info = batch.reset(seed=seeds)
    under_way = [[(frame.tobytes(), lives)] for frame, lives in zip(frames, info["lives"])]
    finished = [[] for _ in frames]
    for _ in range(steps):
        time.sleep(pause)
        frames, *results, info = batch.step(np.array([len(game) // 3 % 4 for game in under_way]))
        for game, frame, *rest in zip(under_way, frames, *results, info["lives"]):
            game.append((frame.tobytes(), *rest))
        if (over := results[1] | results[2]).any():
            frames, info = batch.reset(options={"reset_mask": over})
            for n in over.nonzero()[0]:
                finished[n].append(under_way[n])
                under_way[n] = [(frames[n].tobytes(), info["lives"][n])]
    return finished


@pytest.mark.parametrize(("limit", "steps"), [(108_000, 1200), (40, 60)], ids=["lost", "cut off"])
def test_every_game_is_one_that_ales_own_batch_plays(limit, steps):
    settings = SETTINGS | {"max_num_frames_per_episode": limit}
    ours = play(games.Games("breakout", 2, **settings), steps)
    seeds = np.array([*SEEDS, *np.random.default_rng(SEEDS).integers(2**31, size=1)])  # the last is the spare's
    theirs = play(AtariVectorEnv("breakout", 3, **settings), steps, seeds)
    assert [played[0] for played in ours] == [played[0] for played in theirs[:2]]
    assert all(len(played) >= 2 for played in ours)  # so emulators that had retired have played again
    unplayed = [game for played in theirs for game in played]
    for game in (game for played in ours for game in played):
        assert game in unplayed
        unplayed.remove(game)


def test_a_seed_fixes_the_games_whatever_the_timing_and_the_past():
    batch = games.Games("breakout", 2, **SETTINGS, max_num_frames_per_episode=20)
    first = play(batch, 20)
    assert play(batch, 20, pause=0.005) == first
    assert play(batch, 20, seeds=SEEDS + 2) != first


def test_no_game_waits_for_a_reset():
    batch = games.Games("breakout", 1, **SETTINGS, max_num_frames_per_episode=8)
    batch.reset(seed=1)
    emulator = batch.playing[0]
    for _ in range(2):
        *_, truncated, _ = batch.step(np.zeros(1, int))
    batch.reset(options={"reset_mask": truncated})
    batch.step(np.zeros(1, int))
    assert batch.busy == {emulator} and batch.playing[0] is not emulator  # its reset has not been asked for yet


def test_a_game_under_way_is_not_reset_in_silence():
    batch = games.Games("breakout", 1, **SETTINGS)
    batch.reset(seed=1)
    with pytest.raises(ValueError, match="only games that are over"):
        batch.reset(options={"reset_mask": np.ones(1, bool)})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives each thread a priority")
def test_only_the_emulators_give_way():
    before, ours = set(os.listdir("/proc/self/task")), os.nice(0)
    batch = games.Games("breakout", 1, **SETTINGS)
    started = set(os.listdir("/proc/self/task")) - before
    assert len(started) >= len(batch.ale) and os.nice(0) == ours
    assert os.getpriority(os.PRIO_PROCESS, max(map(int, started))) == min(19, ours + games.NICENESS)


@pytest.mark.parametrize(
    ("threads", "kwargs", "cause"),
    [(None, {"img_height": 64}, None), (2, {}, "--threads"), (None, {"continuous": True}, "--env-kwargs continuous")],
)
def test_ales_own_batch_takes_over_where_it_must(threads, kwargs, cause):
    obstacle = games.obstacle(SimpleNamespace(threads=threads, env_kwargs=json.dumps(kwargs)))
    assert cause in obstacle if cause else obstacle is None
