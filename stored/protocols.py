"""What the tools need of a training script. tools/conformance.py has mypy hold each script to this.

A script's functions take that script's own settings, environments and agent. A tool does not know which script it has,
so it hands a `Script` only what came from it. What only some scripts have is a protocol of its own, which a tool asks
for with `isinstance`.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, TypeAlias, runtime_checkable

if TYPE_CHECKING:  # these take seconds to import, and the report needs none of them
    import gymnasium as gym
    import numpy as np
    import torch
    from gymnasium.envs.registration import EnvSpec
    from torch import Tensor, nn
    from typing_extensions import TypeIs

Json: TypeAlias = dict[str, Any]  # an object that is read from JSON, or will be written as JSON
StateDict: TypeAlias = dict[str, Any]  # a checkpoint, or a part of one
SpaceValue: TypeAlias = Any  # an observation or an action, or a batch of them: the task's space decides the type
Info: TypeAlias = dict[str, Any]  # what an environment returns beside its observation
Tensors: TypeAlias = "dict[str, Tensor]"
Refusal: TypeAlias = type[Exception]  # a script's own UsageError
Own: TypeAlias = Any  # what a script has made, and is handed back

# ------------------------------------------------------ Settings ------------------------------------------------------


class ScriptArgs(Protocol):
    """The settings that every script has, in a dataclass."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    gym_id: str
    env_kwargs: str
    max_episode_steps: int | None
    episodic_life: bool
    frame_stack: int
    observe_reward: bool
    action_mask: bool
    clip_rewards: bool
    seed: int
    total_timesteps: int
    num_envs: int
    learning_rate: float
    hidden_dim: int
    cuda: bool
    device: str
    threads: int | None
    env_workers: int
    env_backend: Literal["auto", "python"]
    resume: str | None
    track: bool
    capture_video: bool


@runtime_checkable
class ScanArgs(Protocol):
    """The settings of a core that has a choice of kernels."""

    @property
    def scan(self) -> str: ...


@runtime_checkable
class AttentionArgs(Protocol):
    trxl_num_heads: int


@runtime_checkable
class CoreArgs(Protocol):
    """The settings of the script that takes any core."""

    core: str


@runtime_checkable
class ReplayArgs(Protocol):
    buffer_size: int


# ---------------------------------------------------- Environments ----------------------------------------------------


class Observer(Protocol):
    """Turns a batch of the task's observations into the agent's."""

    frozen: bool
    space: Any
    maskers: Any  # what it asks for masks: a `Task` for each environment, or none
    stats: Any
    image_stats: dict[str, Any]
    stacks: dict[str, np.ndarray]

    def __call__(self, raw: SpaceValue, starts: np.ndarray, /) -> Tensors: ...
    def remember(self, actions: SpaceValue, reward: np.ndarray, /) -> None: ...
    def frames(self, raw: SpaceValue, starts: np.ndarray, learn: bool, /) -> dict[str, np.ndarray]: ...


class BatchOfEnvs(Protocol):
    """What any script's environments have before their first reset."""

    vector: gym.vector.VectorEnv  # the raw ones, which a tool may wrap
    action_space: Any
    shapes: dict[str, Any]

    @property
    def args(self) -> ScriptArgs: ...
    @property
    def observer(self) -> Observer: ...


class ScriptEnvs(BatchOfEnvs, Protocol):
    """A batch of environments as the agent meets them."""

    device: torch.device
    atari: bool
    obs: Tensors
    starts: Tensor

    def reset(self, step: int, /) -> None: ...
    def step(self, actions: Tensor, /) -> object: ...
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, saved: StateDict, /) -> None: ...


@runtime_checkable
class FaithfulEnvs(BatchOfEnvs, Protocol):
    """Those that honour a task's units and masks, and can show the last step. A user's own script may lack that."""

    units: tuple[Any, ...]  # for each entry of a Box action, its middle, half its width, and any bend in its map
    normalisers: dict[str, Any]


@runtime_checkable
class Task(Protocol):
    """One environment of such a batch. It has an `info` only from its first reset on."""

    info: Info

    def legal(self) -> Any: ...


# ------------------------------------------------------- Agents -------------------------------------------------------


class Network(Protocol):
    """As much of torch.nn.Module as the tools use."""

    def parameters(self) -> Iterator[nn.Parameter]: ...
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, saved: StateDict, /) -> object: ...
    def to(self, device: torch.device, /) -> Self: ...
    def eval(self) -> Self: ...


class AgentWithoutMemory(Network, Protocol):
    def act(self, obs: Tensors, greedy: bool, /) -> Tensor: ...


class MemoryCore(Protocol):
    def initial_state(self, batch: int, /) -> Tensors: ...


class AgentWithMemory(Network, Protocol):
    @property
    def core(self) -> MemoryCore: ...
    def act(self, obs: Tensors, state: Tensors, starts: Tensor, greedy: bool, /) -> tuple[Tensor, Tensors]: ...


ScriptAgent: TypeAlias = AgentWithoutMemory | AgentWithMemory


def has_memory(agent: ScriptAgent) -> TypeIs[AgentWithMemory]:
    """Whether `act` takes a state. `isinstance` would not do: from Python 3.12 on, it misses a module's children."""
    return len(inspect.signature(agent.act).parameters) > 2


# ------------------------------------------------------ Scripts -------------------------------------------------------


class TrainingRun(Protocol):
    """What owns the run folder while a script trains."""

    folder: Path
    stop_signal: int
    wandb: Any  # its run, under --track
    agent: nn.Module
    envs: Own
    meters: Own
    logger: Own


class Script(Protocol):
    """A training script, as a module."""

    __file__: str | None
    ALIASES: dict[str, str]
    FORMAT_VERSION: int

    # Settings
    @property
    def UsageError(self) -> type[Exception]: ...
    def Args(self) -> ScriptArgs: ...
    def parse_args(self, argv: list[str], /) -> ScriptArgs: ...
    def check_ranges(self, args: Own, /) -> None: ...
    def check_args(self, args: Own, /) -> None: ...

    # The machine
    def pick_device(self, args: Own, /) -> torch.device: ...
    def usable_cores(self) -> int: ...
    def to_device(self, tensors: Tensors, device: torch.device, /) -> Tensors: ...
    def prepare_opengl(self, gym_id: str, /) -> None: ...

    # The task
    def Envs(self, args: Own, device: torch.device, /) -> ScriptEnvs: ...
    def set_up(self, args: Own, /) -> ScriptEnvs: ...
    def find_task(self, gym_id: str, /) -> tuple[EnvSpec, str]: ...
    def make_vector_env(self, args: Own, render_mode: str | None = None, /) -> gym.vector.VectorEnv: ...
    def to_env_actions(self, space: gym.Space, actions: Tensor, units: tuple[Any, ...] = ..., /) -> SpaceValue: ...

    # Training
    def Agent(self, args: Own, envs: Own, /) -> ScriptAgent: ...
    def Run(self, args: Own, envs: Own, agent: nn.Module, /) -> TrainingRun: ...
    def main(self, argv: list[str], /) -> None: ...

    # The run folder
    def load_checkpoint(self, folder: Path, /) -> StateDict: ...
    def saved_args(self, checkpoint: StateDict, /) -> ScriptArgs: ...
    def write_atomically(self, path: Path, data: bytes, /) -> None: ...
    def source_digest(self, text: str, /) -> str: ...


def file_of(script: Script) -> Path:
    return Path(str(script.__file__))


@runtime_checkable
class SelfDescribing(Protocol):
    """A script that can tell whether it has been edited."""

    def describe_source(self) -> Mapping[str, object]: ...


@runtime_checkable
class WithCore(Protocol):
    """A script whose memory core can be built by itself."""

    def Core(self, args: Own, /) -> MemoryCore: ...


@runtime_checkable
class WithSpans(Protocol):
    """A script that sizes its rollout from the task's episodes."""

    def is_to_be_sized(self, args: Own, /) -> bool: ...
    def measure_episodes(self, envs: Own, /) -> int: ...
    def fitted_spans(self, args: Own, length: int, /) -> dict[str, int]: ...


@runtime_checkable
class WithReplay(Protocol):
    """A script with a replay, which refuses to be built if it would not fit in memory."""

    def Replay(self, args: Own, envs: Own, /) -> object: ...


@runtime_checkable
class MetaLearner(Protocol):
    """A script whose agent adapts to each new task before it is scored. Its world is a batch seen as several tasks."""

    def make_world(self, args: Own, /) -> Own: ...
    def draw_tasks(self, world: Own, seed: int, number: int, /, *, held_out: bool) -> None: ...
    def adapt(self, agent: Own, world: Own, args: Own, /) -> tuple[Sequence[Tensors], object]: ...
    def run_episodes(self, agent: Own, weights: Tensors, world: Own, args: Own, greedy: bool, /) -> Own: ...


@runtime_checkable
class Predictor(Protocol):
    """A script whose agent has a world model, which predicts observations from actions."""

    CONTEXT: int

    def play_unseen(self, agent: Own, trained_on: Own, step: int, /) -> Own: ...
    def predict(self, agent: Own, batch: Own, actions: Tensor, /) -> Tensor: ...
    def guesses_of(self, truth: Tensor, imagined: Tensor, /) -> Tensors: ...
    def as_floats(self, obs: Tensor, /) -> Tensor: ...
