"""How long the tools wait for an episode to end, on a task that has no time limit."""

from __future__ import annotations

from rightnet.stored.protocols import Script, ScriptArgs, StateDict
from rightnet.stored.usage import UsageError

LONGEST_EPISODE = 100_000
LONGEST_IF_NONE_EVER_ENDED = 10_000  # in the whole of the agent's training
FIXES = "--max-steps N cuts each episode off and counts it as it stands; --max-episode-steps N gives the task a limit"
SUITES_WITH_OWN_LIMITS = ("atari", "minigrid")


def patience(script: Script, args: ScriptArgs, checkpoint: StateDict | None) -> int | None:
    """The steps after which an episode is taken to be endless. None if the task has a time limit."""
    spec, suite = script.find_task(args.gym_id)
    if args.max_episode_steps or spec.max_episode_steps or suite in SUITES_WITH_OWN_LIMITS:
        return None
    saved = checkpoint.get("envs") if checkpoint else None
    none_ended = isinstance(saved, dict) and saved.get("episodes") == 0
    return LONGEST_IF_NONE_EVER_ENDED if none_ended else LONGEST_EPISODE


def endless(steps: int) -> UsageError:
    return UsageError(f"an episode has not ended in {steps:,} steps, and the task has no time limit: {FIXES}")
