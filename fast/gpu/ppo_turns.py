"""PPO's `collect_rollout` for Atari on a GPU, where the emulator is the limit.

The games are split into groups that take turns, so that the others are emulated while the agent acts for one. Every
step is still played by the present weights. At growing intervals, the lesson's own `collect_rollout` plays a rollout
again from a tape of it, and must give the same.

Shapes: B games, T steps.
"""

import sys
from collections import deque
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rightnet.fast import lessons

from . import graph_checks
from .game_groups import Group, Tensors, step_of
from .game_tapes import Tape

GROUP_SIZE = 16  # acting for fewer games takes a GPU just as long
FEWEST_GROUPS, MOST_GROUPS = 2, 4
BYPASSED = ("step", "observe")  # the methods of `Envs`


def obstacle(envs: Any, lesson: dict[str, Any]) -> str | None:
    """Why the games cannot take turns, if they cannot."""
    if edited := [name for name in lessons.STEP if not lessons.are_unedited(lesson, (name,))]:
        return f"the script's {edited[0]} is edited"
    if type(envs) is not lesson["Envs"] or any(name in vars(envs) for name in BYPASSED):
        return "the script's Envs is edited"
    if envs.observer.image_stats or envs.observer.last.size:
        return "--norm-images, --observe-action and --observe-reward need all games at once"
    if envs.vector.frames.ndim != 4 or envs.vector.frames.shape[1] != 1:
        return "--env-kwargs asks for colour or for ALE's own stacks"
    return None


def split(count: int) -> list[range]:
    groups = min(count, int(np.clip(count // GROUP_SIZE, FEWEST_GROUPS, MOST_GROUPS)))
    return [range(*ends) for ends in pairwise(count * n // groups for n in range(groups + 1))]


class Results:
    """What the games gave in one rollout, as [T, B]."""

    def __init__(self, steps: int, games: int, device: torch.device) -> None:
        self.rewards = np.zeros((steps, games), np.int32)
        self.terminated = np.zeros((steps, games), bool)  # a lost life too
        self.over = np.zeros((steps, games), bool)
        self.final_values = torch.zeros(steps, games, device=device)  # where a time limit cut an episode off


class Turns:
    """`act` is the agent's step for all games at once."""

    def __init__(self, agent: Any, act: Any) -> None:
        self.agent = agent
        self.act = act
        self.lesson = lessons.names_of(agent)
        self.groups: list[Group] = []
        self.declined = False
        self.rollouts = 0
        self.checked_rollouts = graph_checks.CHECKED_CALLS

    def decline(self, reason: str) -> None:
        print(f"warning: the games do not take turns, which is slower: {reason}", file=sys.stderr)
        self.declined = True
        self.groups = []

    def collect_rollout(self, envs: Any, *arguments: Any) -> Any:
        """Takes and returns what the lesson's does. Returns None if the lesson must play this rollout."""
        *memory, args, meters = arguments
        state = memory[0] if memory else {}
        if self.declined or not hasattr(envs.vector, "spares") or not (self.groups or self.prepare(envs, args)):
            return None
        self.rollouts += 1
        if self.rollouts not in self.checked_rollouts:
            return self.assemble(envs, state, self.play(envs, state, args, meters), args)
        tape = Tape(envs, args.num_steps)
        played = self.assemble(envs, state, self.play(envs, state, args, meters, tape), args)
        try:
            self.check(played, envs, tape, memory, args)
        except Exception as error:
            self.decline(f"their rollout failed its check ({graph_checks.describe(error)})")
            envs.reset(meters.global_step + 1)  # new episodes clear any state
            return None
        return played

    def prepare(self, envs: Any, args: Any) -> bool:
        if reason := obstacle(envs, self.lesson):
            self.decline(reason)
            return False
        try:
            shape = envs.shapes["image0"]
            self.groups = [Group(self.agent, games, shape, args.num_steps) for games in split(args.num_envs)]
        except Exception as error:  # drivers raise all kinds
            self.decline(f"their graph could not be captured ({graph_checks.describe(error)})")
        return bool(self.groups)

    def play(self, envs: Any, state: Tensors, args: Any, meters: Any, tape: Tape | None = None) -> Results:
        results = Results(args.num_steps, args.num_envs, envs.device)
        starts = envs.starts.cpu().numpy()
        for group in self.groups:
            group.begin(envs.observer.stacks["image0"], starts, state)
        # With more than two groups, the host can fetch the next one's frames while the GPU acts for the last.
        lead = 1 if len(self.groups) > 2 else 0
        acting: deque[tuple[Group, int]] = deque()
        for step in range(args.num_steps):
            for group in self.groups:
                if step:
                    self.receive(envs, group, step - 1, results, tape)
                with meters.acting:
                    group.launch(step)
                acting.append((group, step))
                if len(acting) > lead:
                    self.send(envs, *acting.popleft(), tape)
        if acting:
            self.send(envs, *acting.popleft(), tape)
        for group in self.groups:
            self.receive(envs, group, args.num_steps - 1, results, tape)
        return results

    def send(self, envs: Any, group: Group, step: int, tape: Tape | None) -> None:
        actions = self.lesson["to_env_actions"](envs.action_space, group.wait(), envs.units)
        envs.vector.send(group.games, actions)
        if tape:
            tape.actions[step, group.rows] = actions

    def receive(self, envs: Any, group: Group, step: int, results: Results, tape: Tape | None) -> None:
        """What `Envs.step` does once the games have stepped, but for the rewards, which `assemble` books."""
        games, rows = envs.vector, group.rows
        lives = games.lives[rows].copy()
        games.receive(group.games)
        if tape:
            tape.note_step(step, rows, games)
        over = games.terminated[rows] | games.truncated[rows]
        terminated = games.terminated[rows] | envs.loses_life(lives, games.lives[rows])
        results.rewards[step, rows] = games.rewards[rows]
        results.terminated[step, rows] = terminated
        results.over[step, rows] = over
        if np.count_nonzero(over):
            if np.count_nonzero(over & ~terminated):
                results.final_values[step, rows] = group.value_of(games.frames[rows])
            games.replace((rows.start + over.nonzero()[0]).tolist())
        if tape:
            tape.note_reset(step, rows, games)
        group.see(games.frames[rows], over | terminated)

    @torch.no_grad()
    def assemble(self, envs: Any, state: Tensors, results: Results, args: Any) -> Any:
        """Bring `envs` up to date, and make the lesson's `Rollout`."""
        dones = results.over | results.terminated
        learned = [envs.book_reward(*step) for step in zip(results.rewards, results.terminated, results.over, dones)]
        images = np.concatenate([group.images.numpy() for group in self.groups])
        envs.observer.stacks = {"image0": images}
        envs.info = {"lives": envs.vector.lives.copy()}
        arrays = dict(images=images, rewards=np.array(learned), dones=dones, cuts=dones & ~results.terminated)
        sent = self.lesson["to_device"]({name: torch.from_numpy(x) for name, x in arrays.items()}, envs.device)
        envs.obs = {"image0": sent["images"]}
        envs.starts = sent["dones"][-1]

        record = joined([group.record for group in self.groups])
        last_state = joined([group.state for group in self.groups])
        _, last_value, _ = step_of(self.agent, self.act, sent["images"], last_state, envs.starts)
        rewards = sent["rewards"] + args.gamma * sent["cuts"] * results.final_values
        lam = args.gae_lambda if args.gae else 1
        values = record["values"]
        advantages = self.lesson["estimate_advantages"](rewards.T, values, sent["dones"].T, last_value, args.gamma, lam)
        logprobs, _ = self.agent.distribution.logprob_and_entropy(record["policies"], record["actions"])
        steps = record["images"], record["actions"], logprobs, values, advantages
        if not hasattr(self.agent, "core"):
            seen, *rest = (x.flatten(0, 1) for x in steps)
            return self.lesson["Rollout"]({"image0": seen}, *rest)
        first_state = {name: state[name] for name in last_state}
        return self.lesson["Rollout"]({"image0": steps[0]}, *steps[1:], record["starts"], first_state), last_state

    def check(self, played: Any, envs: Any, tape: Tape, memory: list[Tensors], args: Any) -> None:
        meters = self.lesson["Meters"](torch.device("cpu"))
        replayed = self.lesson["collect_rollout"](tape.dub(self.agent), tape.envs, *memory, args, meters)
        ours, theirs = (comparable(*side) for side in ((played, envs), (replayed, tape.envs)))
        for name in ours:
            for our, their in zip(tree_leaves(ours[name]), tree_leaves(theirs[name]), strict=True):
                graph_checks.compare(name, our.cpu(), their.cpu())


def joined(parts: list[Tensors]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def comparable(played: Any, envs: Any) -> dict[str, Tensor | Tensors]:
    """All that a rollout gives, and what it leaves for the next."""
    rollout, state = (played, {}) if hasattr(played, "_fields") else played
    parts = rollout._asdict() | {"next observation": envs.obs, "next starts": envs.starts}
    parts["scores"] = torch.tensor([*envs.score, *envs.recent_returns])
    parts["state"] = dict(sorted(parts.get("state", {}).items()))
    parts["next state"] = {name: state[name] for name in parts["state"]}  # without the cache
    return {f"its {name}": part for name, part in parts.items()}
