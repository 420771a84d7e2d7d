"""Time the rollout that feeds a GPU, without one, beside the emulator alone.

    python scripts/speed_turns.py --gym-id ALE/Breakout-v5

The network is a stand-in that sleeps as long as a GPU takes to act, and plays at random. The emulator alone is ALE's
batch with random actions, stepped in each way that it has. All take turns. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv

from rightnet.fast.gpu import ppo_turns as turns
from rightnet.fast.simulators import games
from rightnet.fast.trust import Trust
from rightnet.stored.catalogue import load_script
from rightnet.stored.usage import count

ACTING_SECONDS = 0.0004
WARM_UP = 8  # rollouts, after which the games no longer end together
OURS = "our rollout"
Rollout = Callable[[], object]


def our_rollout(script: Any, args: Any) -> Rollout:
    random = np.random.default_rng(args.seed)
    envs = script.set_up(args)
    envs.vector = games.Games(num_envs=args.num_envs, **ale_settings(script, args))
    envs.reset()

    class SleepingGroup(turns.Group):
        def capture(self, uses_cache: bool) -> Callable[[], None]:
            self.act(uses_cache)  # which makes its buffers
            self.record["images"] = self.record["images"][:, :, :1, :1]  # joining the frames is the GPU's work
            return self.sleep

        def sleep(self) -> None:
            time.sleep(ACTING_SECONDS)
            self.actions.numpy()[:, 0] = random.integers(envs.action_space.n, size=len(self.games))

    def last_values(obs: object) -> tuple[None, torch.Tensor]:
        time.sleep(ACTING_SECONDS)
        return None, torch.zeros(args.num_envs)

    agent, shape = script.Agent(args, envs), envs.shapes["image0"]
    loop = turns.Turns(script.collect_rollout, vars(script), Trust("the stand-in"))
    loop.agent, loop.act = agent, last_values
    loop.groups = [SleepingGroup(agent, part, shape, args.num_steps) for part in turns.split(args.num_envs)]
    return lambda: loop.assemble(envs, {}, loop.play(envs, {}, args, script.Meters(envs.device)), args)


def ale_settings(script: Any, args: Any) -> dict[str, Any]:
    registered = script.find_task(args.gym_id)[0].kwargs
    return {name: registered[name] for name in ("game", "repeat_action_probability")} | {"stack_num": 1}


def emulator_alone(script: Any, args: Any, parts: int) -> Rollout:
    """With several parts, each call steps as many games as a part has, whichever are ready first."""
    random, size = np.random.default_rng(args.seed), args.num_envs // parts
    batch = AtariVectorEnv(
        num_envs=args.num_envs,
        batch_size=size,
        num_threads=script.usable_cores(),
        autoreset_mode="SameStep",
        **ale_settings(script, args),
    )
    batch.reset(seed=args.seed)
    actions: Any = batch.single_action_space
    return lambda: [batch.step(random.integers(actions.n, size=size)) for _ in range(parts * args.num_steps)]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gym-id", default="ALE/Breakout-v5", help="the game (ALE/Breakout-v5)")
    parser.add_argument("--num-envs", type=count, default=64, metavar="N", help="games, an even number (64)")
    parser.add_argument("--repeats", type=count, default=20, metavar="N", help="rollouts of each side (20)")
    options = parser.parse_args(argv)
    script: Any = load_script("ppo")
    if options.num_envs % 2 or script.find_task(options.gym_id)[1] != "atari":
        sys.exit("error: give an Atari game as --gym-id, and an even --num-envs")
    args = script.parse_args([f"--gym-id={options.gym_id}", f"--num-envs={options.num_envs}", "--device=cpu"])
    sides = {
        "ALE, all together": emulator_alone(script, args, 1),
        "ALE, the half that is ready": emulator_alone(script, args, 2),
        OURS: our_rollout(script, args),
    }
    torch.set_num_threads(1)  # as on a GPU
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(WARM_UP + options.repeats):
        for name, rollout in sides.items():
            began = time.perf_counter()
            rollout()
            speeds[name].append(args.num_envs * args.num_steps / (time.perf_counter() - began))
            time.sleep(0.05)  # what a side left running must not slow the next
    medians = {name: median(found[WARM_UP:]) for name, found in speeds.items()}
    for name, speed in medians.items():
        print(f"{name}: {speed:,.0f} steps/s")
    best = max(speed for name, speed in medians.items() if name != OURS)
    print(f"{OURS} reaches {medians[OURS] / best:.2f} of the emulator's best, on {script.usable_cores()} cores")
    return 0
