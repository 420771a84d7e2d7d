"""Times the recurrent SAC of Ni et al.'s pomdp-baselines, run from the user's own checkout, which is not changed.

Only its updates are timed, on a replay of random play, while our side also acts and steps the task. It imports the old
Gym, a logger that needs Python 3.9 and a codec for f-strings, and gets stand-ins for them.
"""

from __future__ import annotations

import codecs
import importlib
import itertools
import sys
from contextlib import suppress
from typing import Any
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import torch

from rightnet.stored.protocols import Json

from .clock import Clock, TimeIsUp

EPISODES = 10


def load(checkout: str, module: str) -> Any:
    sys.dont_write_bytecode = True
    sys.path.insert(0, checkout)
    sys.modules.update({"gym": gym, "gym.spaces": gym.spaces, "utils.logger": MagicMock()})
    codecs.register(lambda name: codecs.lookup("utf-8") if name == "future_fstrings" else None)
    return importlib.import_module(module)


def random_episode(env: gym.Env) -> Json:
    steps = []
    obs, _ = env.reset()
    is_over = False
    while not is_over:
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, [reward], [terminated], following))
        obs = following
        is_over = terminated or truncated
    names = ("observations", "actions", "rewards", "terminals", "next_observations")
    return dict(zip(names, map(np.array, zip(*steps))))


def time_training(order: Json, clock: Clock) -> Json:
    args, checkout = order["args"], order["pomdp_baselines"]
    torch.set_num_threads(order["threads"])
    utilities = load(checkout, "torchkit.pytorch_utils")
    utilities.set_gpu_mode(order["device"].startswith("cuda"))
    env: Any = gym.make(args["gym_id"])
    sizes = env.observation_space.shape[0], env.action_space.shape[0]
    kind = load(checkout, "buffers.seq_replay_buffer_vanilla").SeqReplayBuffer
    replay = kind(10_000, *sizes, args["batch_length"], sample_weight_baseline=0)
    for _ in range(EPISODES):
        replay.add_episode(**random_episode(env))
    width = args["hidden_dim"]
    agent = load(checkout, "policies.models.policy_rnn").ModelFreeOffPolicy_Separate_RNN(
        *sizes,
        encoder=args["core"],
        algo_name="sac",
        action_embedding_size=width // 4,  # together, these three are as wide as our encoder
        observ_embedding_size=width // 2,
        reward_embedding_size=width // 4,
        rnn_hidden_size=width,
        dqn_layers=[args["mlp_dim"]] * 2,
        policy_layers=[args["mlp_dim"]] * 2,
        sac={},
    )
    agent.to(utilities.device)
    with suppress(TimeIsUp):
        for count in itertools.count(1):
            agent.update(utilities.np_to_pytorch_batch(replay.random_episodes(args["batch_size"])))
            if count % args["log_interval"] == 0:
                clock.tick(count)
    return {"parameters": sum(x.numel() for part in (agent.actor, agent.critic) for x in part.parameters())}
