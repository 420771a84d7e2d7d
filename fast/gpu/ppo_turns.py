"""PPO's `collect_rollout` for Atari on a GPU, where the emulator is the limit.

The games are split into groups that take turns, so that the others are emulated while the agent acts for one. Every
step is still played by the present weights. The lesson plays the first rollout, which shows what the turns would
bypass. At growing intervals it also plays one of theirs again from a tape, and must give the same.

Shapes: B games, T steps.
"""

from collections import deque
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rightnet.fast import tracing
from rightnet.fast.stand_ins import Function
from rightnet.fast.trust import Declined, Trust, compare, refuse_hooks

from .game_groups import Group, Tensors, step_of
from .game_tapes import Tape
from .graphed import GraphTrust

GROUP_SIZE = 16  # acting for fewer games takes a GPU just as long
FEWEST_GROUPS, MOST_GROUPS = 2, 4


def refuse_settings(envs: Any) -> None:
    if envs.observer.image_stats or envs.observer.last.size:
        raise Declined("--norm-images, --observe-action and --observe-reward need all games at once")
    if envs.vector.frames.ndim != 4 or envs.vector.frames.shape[1] != 1:
        raise Declined("--env-kwargs asks for colour or for ALE's own stacks")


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
    """Takes and returns what `plain` does. The games take turns only while `acting`, the agent's graph, is trusted."""

    def __init__(self, plain: Function, lesson: dict[str, Any], acting: Trust) -> None:
        self.plain = plain
        self.lesson = lesson
        self.acting = acting
        self.trust = GraphTrust("games that take turns")
        self.calls = tracing.Calls()  # those of the lesson's own rollout
        self.groups: list[Group] = []

    def __call__(self, actor: Any, envs: Any, *arguments: Any) -> Any:
        if not (self.trust.holds and self.acting.holds):
            return self.plain(actor, envs, *arguments)
        self.agent, self.act = actor.agent, actor.step
        *memory, args, meters = arguments
        if self.trust.watch.sees_change([self.agent]):
            return self.begin(actor, envs, arguments)
        state = memory[0] if memory else {}
        if not self.trust.is_due([self.agent]):
            return self.assemble(envs, state, self.play(envs, state, args, meters), args)
        tape = Tape(envs, args.num_steps)
        played = self.assemble(envs, state, self.play(envs, state, args, meters, tape), args)
        with self.trust.examining([self.agent], self.calls):
            self.check(played, envs, tape, memory, args)
        if self.trust.holds:
            return played
        envs.reset(meters.global_step + 1)  # new episodes clear any state
        return self.plain(actor, envs, *arguments)

    def begin(self, actor: Any, envs: Any, arguments: tuple[Any, ...]) -> Any:
        """The lesson plays this rollout, and the groups' graphs are captured for the next."""
        args = arguments[-2]
        with tracing.traced() as self.calls:
            played = self.plain(actor, envs, *arguments)
        if self.acting.holds:
            with self.trust.examining([self.agent], self.calls):
                refuse_hooks([self.agent])
                refuse_settings(envs)
                self.trust.refuse_edits(self.calls)
                shape = envs.shapes["image0"]
                self.groups = [Group(self.agent, games, shape, args.num_steps) for games in split(args.num_envs)]
        return played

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
        replayed = self.plain(tape.dub(self.agent), tape.envs, *memory, args, meters)
        ours, theirs = (comparable(*side) for side in ((played, envs), (replayed, tape.envs)))
        for name in ours:
            for our, their in zip(tree_leaves(ours[name]), tree_leaves(theirs[name]), strict=True):
                compare(name, our, their)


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
