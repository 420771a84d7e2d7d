"""Fill DQN's replay with known transitions."""

import json
import random
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rightnet import dqn_atari as dqn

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
        untouched = {"norm_obs": False, "norm_reward": False, "rescale_obs": False, "centre_rewards": False}
        untouched["rescale_rewards"] = False
        self.args = dqn.Args("Puppet-v0", gamma=0.9, **untouched, **settings)
        self.args.env_kwargs = json.dumps({"parts": parts})
        self.envs = dqn.RawEnvs(self.args, CPU)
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


def make(*flags):
    args = dqn.parse_args(["--no-norm-obs", *map(str, flags)])
    envs = dqn.RawEnvs(args, CPU)
    envs.reset()
    return envs, (dqn.PrioritizedReplay if args.prioritized else dqn.Replay)(args, envs)
