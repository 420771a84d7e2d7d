"""PPO's own `collect_rollout` on a GPU, given an agent whose step is a CUDA graph.

The lesson draws the actions outside the graph, so a run has the same random numbers as without one. Atari games take
turns instead, in ppo_turns.py.
"""

from functools import partial
from typing import Any

from rightnet.fast.stand_ins import Function

from .graphed import Graphed
from .ppo_turns import Turns


def act(agent: Any, *inputs: Any) -> Any:
    return agent.step(*inputs) if hasattr(agent, "core") else agent(*inputs)


class GraphedAgent:
    """Stands in for the agent. All but its step is the agent's own."""

    def __init__(self, agent: Any, graphed: Graphed) -> None:
        self.agent = agent
        self.step = partial(graphed, agent)

    def __call__(self, *inputs: Any) -> Any:
        return self.agent(*inputs) if hasattr(self.agent, "core") else self.step(*inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)


class GraphedRollout:
    """Takes and returns what the lesson's does. `lesson` holds the script's globals."""

    def __init__(self, plain: Function, lesson: dict[str, Any]) -> None:
        self.plain = plain
        self.graphed = Graphed(act)
        self.turns = Turns(plain, lesson, self.graphed.trust)

    def __call__(self, agent: Any, envs: Any, *arguments: Any) -> Any:
        actor = GraphedAgent(agent, self.graphed)
        collect = self.turns if hasattr(envs.vector, "spares") else self.plain
        return collect(actor, envs, *arguments)
