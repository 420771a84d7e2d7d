"""One task, written twice: as an ordinary environment, and as a batch in each convention.

An agent walks 0, 1 or 2 a step. Its episode terminates at 7 or more, and is cut off after five steps.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

SEEN = spaces.Box(-np.inf, np.inf, (3,), np.float32)
SPACE = spaces.Dict({"policy": SEEN, "parity": spaces.Discrete(2), "critic": spaces.Box(-np.inf, np.inf, (1,))})
GOAL = 7
LIMIT = 5


class Walk(gym.Env):
    observation_space = SPACE
    action_space = spaces.Discrete(3)

    def show(self):
        seen = np.float32([self.place, self.time, self.episode])
        obs = {"policy": seen, "parity": self.place % 2, "critic": np.float32([GOAL - self.place])}
        return obs, {"state": np.float32([self.place**2, self.time]), "is_success": self.place >= GOAL}

    def reset(self, *, seed=None, options=None):
        self.episode = 0 if seed is not None else self.episode + 1
        self.place = self.time = 0
        return self.show()

    def step(self, action):
        self.place += int(action)
        self.time += 1
        obs, info = self.show()
        return obs, self.place - 2.5, self.place >= GOAL, self.time >= LIMIT, info


class WalkBatch(gym.vector.VectorEnv):
    """It never reads a tensor's values, and hands out the same buffer each time."""

    single_observation_space = SPACE
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs, mode="SameStep", library="torch", final="final_obs"):
        self.num_envs, self.mode, self.library, self.final = num_envs, mode, library, final
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode else {}
        self.begin("cpu")

    def begin(self, device):
        self.place, self.time, self.episode = torch.zeros(3, self.num_envs, dtype=torch.long, device=device)
        self.ended = torch.zeros(self.num_envs, dtype=torch.bool, device=device)
        self.buffer = torch.zeros(self.num_envs, 3, device=device)

    def given(self, x):
        if isinstance(x, dict):
            return {key: self.given(part) for key, part in x.items()}
        return x.numpy() if self.library == "numpy" else x

    def taken(self, x):
        assert isinstance(x, np.ndarray if self.library == "numpy" else torch.Tensor)
        return torch.as_tensor(x)

    def show(self):
        self.buffer.copy_(torch.stack([self.place, self.time, self.episode], 1))
        obs = {"policy": self.buffer, "parity": self.place % 2, "critic": (GOAL - self.place[:, None]).float()}
        return obs, {"state": torch.stack([self.place**2, self.time], 1).float(), "is_success": self.place >= GOAL}

    def restart(self, rows):
        self.place, self.time, self.episode = self.place * ~rows, self.time * ~rows, self.episode + rows

    def reset(self, *, seed=None, options=None):
        if options and self.mode == "Disabled":
            self.restart(self.taken(options["reset_mask"]))
        elif seed is None:
            self.ended = torch.zeros_like(self.ended)
            self.restart(~self.ended)
        else:
            self.begin(self.place.device)
        return tuple(map(self.given, self.show()))

    def step(self, actions):
        self.place, self.time = self.place + self.taken(actions), self.time + 1
        reward = self.place - 2.5
        if self.mode == "NextStep":
            reward = reward * ~self.ended
            self.restart(self.ended)
        terminated, truncated = self.place >= GOAL, self.time >= LIMIT
        self.ended = terminated | truncated
        obs, info = self.show()
        if self.mode == "SameStep":
            finals = {self.final: obs | {"policy": obs["policy"].clone()}, "final_info": info} if self.final else {}
            self.restart(self.ended)
            obs, info = self.show()
            info |= finals
        return tuple(map(self.given, (obs, reward, terminated, truncated, info)))


def by_gymnasium(num_envs, mode, wrapped=False):
    batch = gym.vector.SyncVectorEnv([Walk] * num_envs, autoreset_mode=AutoresetMode(mode))
    return gym.vector.VectorWrapper(batch) if wrapped else batch  # which may not pass the reset of a row on


class ManagerBasedRLEnv(gym.Env):
    """As Isaac Lab's class of this name: a gym.Env that is a batch, and need not declare its mode."""

    def __init__(self, num_envs):
        self.batch = WalkBatch(num_envs)
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = SPACE, self.batch.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.batch.reset(seed=seed)

    def step(self, action):
        return self.batch.step(action)


class Faulty(WalkBatch):
    def __init__(self, num_envs, fault):
        super().__init__(num_envs + (fault == "count"), "Disabled", "numpy")
        self.fault = fault
        if fault == "mode":
            self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options=None if self.fault == "mask" else options)

    def step(self, actions):
        obs, reward, *flags, info = super().step(actions)
        changes = {"shape": {"policy": obs["policy"][:, :2]}, "range": {"parity": obs["parity"] + 2}}
        changes["nan"] = {"policy": obs["policy"] * np.nan}
        result = obs | changes.get(self.fault, {}), reward.sum() if self.fault == "reward" else reward, *flags, info
        return result[1:] if self.fault == "old" else result


class Masked(WalkBatch):
    """Only the action that equals the time, modulo 3, is legal."""

    def show(self):
        obs, info = super().show()
        return obs, info | {"action_mask": torch.arange(3) == self.time[:, None] % 3}

    def step(self, actions):
        is_idle = self.ended & (self.mode == "NextStep")
        assert ((self.taken(actions) == self.time % 3) | is_idle).all()
        return super().step(actions)


gym.register("Walk-v0", Walk)
gym.register("WalkBatch-v0", vector_entry_point=WalkBatch)
gym.register("WalkClass-v0", WalkBatch)
gym.register("WalkFunction-v0", lambda: WalkBatch(2))
gym.register("WalkByGymnasium-v0", vector_entry_point=by_gymnasium)
gym.register("WalkAsIsaac-v0", vector_entry_point=lambda num_envs: gym.Wrapper(ManagerBasedRLEnv(num_envs)))
gym.register("FaultyBatch-v0", vector_entry_point=Faulty)
gym.register("MaskedBatch-v0", vector_entry_point=Masked)
