"""PPO's own `collect_rollout` and `learn_minibatch`, on traces."""

from functools import partial
from typing import Any

from rightnet.fast import stock
from rightnet.fast.stand_ins import Function

from .differentiable import TracedForward
from .traced import Traced
from .whole import TracedActing, TracedLearning


class AgentLike:
    """Stands in for the agent. All but these methods is the agent's own."""

    def __init__(self, agent: Any, **methods: Traced) -> None:
        vars(self).update({name: partial(method, agent) for name, method in methods.items()}, agent=agent)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        call = vars(self).get("call", self.agent)
        return self.agent(*inputs, **named) if named else call(*inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["agent"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.agent, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is one of the agent."""
        return self.agent.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.agent)


def call(agent: Any, *inputs: Any) -> Any:
    return agent(*inputs)


def step(agent: Any, *inputs: Any) -> Any:
    return agent.step(*inputs)


class TracedRollout:
    """Takes and returns what the lesson's `collect_rollout` does."""

    def __init__(self, plain: Function, agent: Any) -> None:
        self.plain = plain
        self.method = step if hasattr(agent, "step") else call
        self.acting = TracedActing(self.method, "traced acting")
        self.is_stock = stock.is_stock(plain)  # an edited one may change the network between two steps

    def __call__(self, agent: Any, *others: Any, **named: Any) -> Any:
        self.acting.era = object() if self.is_stock else None
        return self.plain(AgentLike(agent, **{self.method.__name__: self.acting}), *others, **named)


class TracedStep:
    """Takes and returns what `learn_minibatch` does. If that cannot be traced whole, the network within it still is."""

    def __init__(self, plain: Function) -> None:
        self.plain = plain
        self.whole = TracedLearning(plain, "the traced update", otherwise=self.in_parts)
        self.network = TracedForward(call, "the traced network")

    def in_parts(self, agent: Any, *others: Any, **named: Any) -> Any:
        return self.plain(AgentLike(agent, call=self.network), *others, **named)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        has_idle_steps = any("idle" in getattr(x, "obs", ()) for x in inputs if isinstance(x, tuple))  # so no one shape
        return self.in_parts(*inputs, **named) if named or has_idle_steps else self.whole(*inputs)
