"""Scores --baseline: a policy of the user's, as module:function, or a plain number."""

from __future__ import annotations

import argparse
import importlib
import inspect
import math
import re
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rightnet.assistant.playing.counters import keeping_counters
from rightnet.assistant.playing.generators import own_generators
from rightnet.assistant.playing.patience import LONGEST_EPISODE
from rightnet.assistant.playing.policy import make_single_env
from rightnet.plumbing.registry import search_here_first
from rightnet.stored.protocols import Script, ScriptArgs
from rightnet.stored.runs import Baseline
from rightnet.stored.settings import portable
from rightnet.stored.usage import UsageError, require, translated_errors

HELP = "a policy of yours to compare with, as my_module:my_function, or a score"
EPISODES, FEWEST_EPISODES, SECONDS = 1000, 5, 10.0

Act = Callable[[Any], Any]


def score_or_policy(word: str) -> float | str:
    with suppress(ValueError):
        if abs(float(word)) <= 1e100:
            return float(word)
    if re.fullmatch(r"\w[\w.-]*(?<!\.py):\w+", word):
        return word
    raise argparse.ArgumentTypeError(f"{word} is no number, and no my_module:my_function without a folder or .py")


def find_policy(name: str) -> Callable[[], Act]:
    """What makes the policy for an episode. A function without arguments does so itself, and may give it a memory."""
    module, _, attribute = name.partition(":")
    search_here_first(module)
    function = getattr(importlib.import_module(module), attribute)
    try:
        inspect.signature(function).bind()
    except TypeError:
        return lambda: function
    return function


def check_choice(action: Any, space: gym.Space) -> None:
    """Many tasks take any number for a choice, and would score it. An amount out of bounds is theirs to clip."""
    if isinstance(space, gym.spaces.Discrete) and action not in range(space.start, space.start + space.n):
        raise UsageError(f"it gave the action {action!r}, which is not in {space}")


def play_episode(env: gym.Env, act: Act, seed: int | None) -> float:
    obs, _ = env.reset(seed=seed)
    score = 0.0
    for _ in range(LONGEST_EPISODE):
        action = act(obs)
        check_choice(action, env.action_space)
        obs, reward, terminated, truncated, _ = env.step(action)
        score += float(reward)
        if terminated or truncated:
            return score
    raise UsageError(f"an episode has not ended in {LONGEST_EPISODE:,} steps: give -- --max-episode-steps N")


def play(name: str, script: Script, args: ScriptArgs) -> list[float]:
    returns: list[float] = []
    with translated_errors(script), own_generators(0), keeping_counters(script, args):
        make_policy = find_policy(name)
        with closing(make_single_env(script, portable(args, threads=1), None)) as env:
            end = time.monotonic() + SECONDS
            while len(returns) < FEWEST_EPISODES or (len(returns) < EPISODES and time.monotonic() < end):
                returns.append(play_episode(env, make_policy(), None if returns else 0))
    return returns


def measure_baseline(given: float | str, script: Script, args: ScriptArgs) -> Baseline:
    if isinstance(given, float):
        return Baseline(given, since=time.time())
    try:
        returns = play(given, script, args)
    except UsageError as error:
        raise UsageError(f"--baseline {given}: {error}") from None
    except Exception as error:  # a user's code raises all kinds
        form = "it must map an observation to an action, or take no argument and return a function that does"
        last = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{error!r}, at line {last.lineno} of {Path(last.filename).name}"
        raise UsageError(f"--baseline {given} cannot play {args.gym_id} ({cause}): {form}") from None
    require(np.isfinite(returns).all(), f"--baseline {given} gets a return that is no finite number: check its actions")
    error_of_mean = float(np.std(returns, ddof=1)) / math.sqrt(len(returns))
    return Baseline(float(np.mean(returns)), given, error_of_mean, len(returns), time.time())
