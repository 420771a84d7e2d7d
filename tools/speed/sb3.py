"""Times Stable-Baselines3, given the settings and the layers of one of our scripts.

`args` holds that script's resolved settings. The script itself is never imported here, nor counted against the peer.
"""

from __future__ import annotations

import importlib.metadata
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize
from torch import Tensor, nn

from rightnet.stored.protocols import Json

from .clock import ENDLESS, Clock, TimeIsUp

Keywords = dict[str, Any]  # for one of SB3's constructors


def is_atari(args: SimpleNamespace) -> bool:
    return args.gym_id.startswith("ALE/")


def wrap_atari(env: gym.Env, args: SimpleNamespace) -> gym.Env:
    """AtariWrapper's parts. It would press FIRE after each lost life, at a cost; like ours, these do so once a game."""
    env = atari_wrappers.NoopResetEnv(env, args.noop_max)
    env = atari_wrappers.FireResetEnv(atari_wrappers.MaxAndSkipEnv(env, skip=4))
    env = atari_wrappers.WarpFrame(atari_wrappers.EpisodicLifeEnv(env) if args.episodic_life else env)
    return atari_wrappers.ClipRewardEnv(env) if args.clip_rewards else env


def make_envs(args: SimpleNamespace) -> VecEnv:
    envs: VecEnv
    if is_atari(args):
        # The id skips 4 frames itself, which with the wrapper's 4 would make 16. Its sticky actions stay.
        wrapper = partial(wrap_atari, args=args)
        envs = make_vec_env(f"ale_py:{args.gym_id}", args.num_envs, wrapper_class=wrapper, env_kwargs={"frameskip": 1})
    else:
        envs = make_vec_env(args.gym_id, args.num_envs)
        if args.norm_obs or args.norm_reward:
            envs = VecNormalize(envs, norm_obs=args.norm_obs, norm_reward=args.norm_reward, gamma=args.gamma)
    return VecFrameStack(envs, args.frame_stack) if args.frame_stack > 1 else envs


class VectorEncoder(BaseFeaturesExtractor):
    """The first layer, shared by actor and critic as in our scripts. By default each would have its own."""

    def __init__(self, observation_space: gym.spaces.Box, features_dim: int) -> None:
        super().__init__(observation_space, features_dim)
        self.linear = nn.Linear(observation_space.shape[0], features_dim)

    def forward(self, obs: Tensor) -> Tensor:
        return self.linear(obs).tanh()


def common_settings(args: SimpleNamespace, **network: object) -> Keywords:
    encoder = {
        "features_extractor_class": NatureCNN if is_atari(args) else VectorEncoder,
        "features_extractor_kwargs": {"features_dim": args.hidden_dim},
        "activation_fn": nn.ReLU if is_atari(args) else nn.Tanh,
    }
    same = {name: getattr(args, name) for name in ("learning_rate", "gamma", "max_grad_norm", "seed", "device")}
    return same | {"env": make_envs(args), "policy_kwargs": encoder | network}


def ppo_settings(args: SimpleNamespace, **memory: object) -> Keywords:
    return common_settings(args, net_arch=[args.hidden_dim], **memory) | {
        "n_steps": args.num_steps,
        "batch_size": args.num_envs * args.num_steps // args.num_minibatches,
        "n_epochs": args.update_epochs,
        "gae_lambda": args.gae_lambda,
        "normalize_advantage": args.norm_adv,
        "clip_range": args.clip_coef,
        "clip_range_vf": args.clip_coef if args.clip_vloss else None,
        "ent_coef": args.ent_coef,
        "vf_coef": args.vf_coef / 2,  # our value loss has a factor ½
        "target_kl": args.target_kl,
    }


def make_ppo(args: SimpleNamespace) -> BaseAlgorithm:
    return PPO("MlpPolicy", **ppo_settings(args))


def make_recurrent_ppo(args: SimpleNamespace) -> BaseAlgorithm:
    from sb3_contrib import RecurrentPPO

    width = args.rnn_hidden_dim or args.hidden_dim
    settings = ppo_settings(args, lstm_hidden_size=width, shared_lstm=True, enable_critic_lstm=False)
    return RecurrentPPO("MlpLstmPolicy", **settings)


def update_ratio(args: SimpleNamespace) -> Keywords:
    """SB3 counts a step of all environments as one."""
    period, envs = args.train_frequency, args.num_envs
    return {"train_freq": max(1, period // envs), "gradient_steps": max(1, envs // period)}


def make_dqn(args: SimpleNamespace) -> BaseAlgorithm:
    return DQN(
        "CnnPolicy",
        **common_settings(args, net_arch=[], optimizer_kwargs={"eps": args.adam_eps}),
        buffer_size=args.buffer_size,
        learning_starts=args.learning_starts,
        batch_size=args.batch_size,
        **update_ratio(args),
        target_update_interval=args.target_network_frequency,
        exploration_initial_eps=args.start_e,
        exploration_final_eps=args.end_e,
        exploration_fraction=args.exploration_steps / ENDLESS,
    )


def make_sac(args: SimpleNamespace) -> BaseAlgorithm:
    names = ("learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "seed", "device")
    return SAC(
        "MlpPolicy",
        make_envs(args),
        **{name: getattr(args, name) for name in names},
        **update_ratio(args),
        policy_kwargs={"net_arch": [args.hidden_dim] * args.num_layers},
    )


PEERS = {"PPO": make_ppo, "RecurrentPPO": make_recurrent_ppo, "DQN": make_dqn, "SAC": make_sac}


class Ticker(BaseCallback):
    """Ticks the clock where a rollout begins, which is where the update before it has ended."""

    def __init__(self, clock: Clock, period: int) -> None:
        super().__init__()
        self.clock = clock
        self.period = period

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps and self.model.num_timesteps % self.period == 0:
            self.clock.tick(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True


def time_calls(owner: object, method: str, clock: Clock) -> list[float]:
    """Returns a list that will collect the seconds of each call to the method after the warm-up."""
    original, durations = getattr(owner, method), []

    def timed(*args: object, **kwargs: object) -> object:
        began = clock.now()
        result = original(*args, **kwargs)
        if clock.marks:
            durations.append(clock.now() - began)
        return result

    setattr(owner, method, timed)
    return durations


def count_parameters(model: BaseAlgorithm) -> int:
    """Those that learn, which leaves out the target networks."""
    if isinstance(model, SAC):
        optimizers = list(filter(None, [model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer]))
    else:
        optimizers = [model.policy.optimizer]
    return sum(p.numel() for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])


def time_training(order: Json, clock: Clock) -> Json:
    args = SimpleNamespace(**order["args"] | {"device": order["device"]})
    off_policy = order["peer"] in ("DQN", "SAC")
    torch.set_num_threads(order["threads"])
    model = PEERS[order["peer"]](args)
    model.set_logger(Logger(folder=None, output_formats=[]))
    acting = time_calls(model.policy, "_predict" if off_policy else "forward", clock)
    with suppress(TimeIsUp):
        model.learn(ENDLESS, Ticker(clock, args.log_interval if off_policy else args.num_envs * args.num_steps))
    packages = ["stable-baselines3"] + ["sb3-contrib"] * (order["peer"] == "RecurrentPPO")
    return {
        "latency_ms": 1000 * sum(acting) / len(acting),
        "parameters": count_parameters(model),
        "versions": {package: importlib.metadata.version(package) for package in packages},
    }
