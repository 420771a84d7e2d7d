"""What the tools need of a training script. mypy holds each script to this, in the last lines of the file.

A script's functions take that script's own `Args` and `Envs`, so `ScriptOf` is generic in the two. A tool does not know
which script it has. It sees a `Script`, and hands it only the settings and environments that came from it.

What only some scripts have is a protocol of its own, which a tool asks for with `isinstance`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, TypeAlias, TypeVar, runtime_checkable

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

# ------------------------------------------------------ Settings ------------------------------------------------------


class ScriptArgs(Protocol):
    """The settings that every script has, in a dataclass."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    gym_id: str
    env_kwargs: str
    max_episode_steps: int | None
    episodic_life: bool
    frame_stack: int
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

    @property
    def space(self) -> gym.Space: ...
    def __call__(self, raw: SpaceValue, starts: np.ndarray, /) -> Tensors: ...


class ScriptEnvs(Protocol):
    """A batch of environments as the agent meets them."""

    vector: gym.vector.VectorEnv  # the raw ones, which a tool may wrap
    device: torch.device
    atari: bool
    obs: Tensors
    starts: Tensor

    @property
    def args(self) -> ScriptArgs: ...
    @property
    def observer(self) -> Observer: ...
    @property
    def action_space(self) -> gym.Space: ...
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...
    def reset(self, step: int, /) -> None: ...
    def step(self, actions: Tensor, /) -> object: ...
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, saved: StateDict, /) -> None: ...


class FaithfulObserver(Observer, Protocol):
    """An observer that also shows the task's mask, and the last action and reward."""

    maskers: Any  # what it asks for masks: a `Task` for each environment, or none
    stats: Any
    image_stats: dict[str, Any]
    stacks: dict[str, np.ndarray]

    def remember(self, actions: np.ndarray, reward: np.ndarray, /) -> None: ...
    def frames(self, raw: SpaceValue, starts: np.ndarray, learn: bool, /) -> dict[str, np.ndarray]: ...


class FaithfulArgs(ScriptArgs, Protocol):
    action_mask: bool
    legacy_envs: bool
    observe_reward: bool


@runtime_checkable
class FaithfulEnvs(Protocol):
    """The environments of any script but a copy of version 0.1.0. It lists only what is there before a reset."""

    vector: gym.vector.VectorEnv
    units: tuple[Any, Any]  # the middle and half the width of each entry of a Box action
    normalisers: dict[str, Any]

    @property
    def args(self) -> FaithfulArgs: ...
    @property
    def observer(self) -> FaithfulObserver: ...
    @property
    def action_space(self) -> gym.Space: ...
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...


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


# --------------------------------------------------- A run under way --------------------------------------------------


class Meters(Protocol):
    global_step: int


class WandbRun(Protocol):
    def log(self, data: dict[str, object], /, *, commit: bool) -> None: ...


class Logger(Protocol):
    @property
    def wandb(self) -> WandbRun | None: ...


class TrainingRun(Protocol):
    """What owns the run folder while a script trains."""

    folder: Path
    stop_signal: int

    @property
    def agent(self) -> Network: ...
    @property
    def envs(self) -> ScriptEnvs: ...
    @property
    def meters(self) -> Meters: ...
    @property
    def logger(self) -> Logger: ...


# ------------------------------------------------------- Scripts ------------------------------------------------------

ArgsT = TypeVar("ArgsT", bound=ScriptArgs)
EnvsT = TypeVar("EnvsT", bound=ScriptEnvs)
WorldT = TypeVar("WorldT", bound="World")
ArgsT_contra = TypeVar("ArgsT_contra", bound=ScriptArgs, contravariant=True)
EnvsT_contra = TypeVar("EnvsT_contra", bound=ScriptEnvs, contravariant=True)
AgentT_contra = TypeVar("AgentT_contra", bound=ScriptAgent, contravariant=True)


class ScriptOf(Protocol[ArgsT, EnvsT]):
    """A training script, as a module."""

    @property
    def __file__(self) -> str | None: ...

    # Settings
    @property
    def ALIASES(self) -> Mapping[str, str]: ...
    @property
    def Args(self) -> Callable[[], ArgsT]: ...
    @property
    def UsageError(self) -> type[Exception]: ...
    def parse_args(self, argv: list[str], /) -> ArgsT: ...
    def check_ranges(self, args: ArgsT, /) -> None: ...
    def check_args(self, args: ArgsT, /) -> None: ...

    # The machine
    def pick_device(self, args: ArgsT, /) -> torch.device: ...
    def usable_cores(self) -> int: ...
    def to_device(self, tensors: Tensors, device: torch.device, /) -> Tensors: ...
    def prepare_opengl(self, gym_id: str, /) -> None: ...  # version 0.1.0's does not guard EGL

    # The task
    @property
    def Envs(self) -> Callable[[ArgsT, torch.device], EnvsT]: ...
    def set_up(self, args: ArgsT, /) -> EnvsT: ...
    def find_task(self, gym_id: str, /) -> tuple[EnvSpec, str]: ...
    def make_vector_env(self, args: ArgsT, render_mode: str | None = None, /) -> gym.vector.VectorEnv: ...
    def to_env_actions(self, space: gym.Space, actions: Tensor, units: tuple[Any, Any] = ..., /) -> np.ndarray: ...

    # Training
    @property
    def Agent(self) -> Callable[[ArgsT, EnvsT], ScriptAgent]: ...
    @property
    def Run(self) -> Callable[[ArgsT, EnvsT, nn.Module, str], TrainingRun]: ...
    def main(self, argv: list[str], /) -> None: ...

    # The run folder
    @property
    def FORMAT_VERSION(self) -> int: ...
    def load_checkpoint(self, folder: Path, /) -> StateDict: ...
    def saved_args(self, checkpoint: StateDict, /) -> ArgsT: ...
    def write_atomically(self, path: Path, data: bytes, /) -> None: ...
    def describe_source(self) -> Mapping[str, object]: ...  # version 0.1.0 lacks these two as well
    def source_digest(self, text: str, /) -> str: ...


Script: TypeAlias = ScriptOf[ScriptArgs, ScriptEnvs]


def file_of(script: Script) -> Path:
    return Path(str(script.__file__))


@runtime_checkable
class SelfDescribing(Protocol):
    """Any script but a copy of version 0.1.0."""

    def describe_source(self) -> Mapping[str, object]: ...


@runtime_checkable
class WithCore(Protocol[ArgsT_contra]):
    """A script whose memory core can be built by itself."""

    @property
    def Core(self) -> Callable[[ArgsT_contra], MemoryCore]: ...


@runtime_checkable
class WithReplay(Protocol[ArgsT_contra, EnvsT_contra]):
    """A script with a replay, which refuses to be built if it would not fit in memory."""

    @property
    def Replay(self) -> Callable[[ArgsT_contra, EnvsT_contra], object]: ...


class World(Protocol):
    """A batch of environments, seen as several tasks."""

    @property
    def envs(self) -> ScriptEnvs: ...


class Episodes(Protocol):
    """The totals of each task's episodes, as [tasks, episodes]."""

    @property
    def returns(self) -> Tensor: ...
    @property
    def lengths(self) -> Tensor: ...


@runtime_checkable
class MetaLearnerOf(Protocol[ArgsT_contra, AgentT_contra, WorldT]):
    """A script whose agent adapts to each new task before it is scored."""

    def make_world(self, args: ArgsT_contra, /) -> WorldT: ...
    def draw_tasks(self, world: WorldT, seed: int, number: int, /, *, held_out: bool) -> None: ...
    def adapt(self, agent: AgentT_contra, world: WorldT, args: ArgsT_contra, /) -> tuple[Sequence[Tensors], object]: ...
    def run_episodes(
        self, agent: AgentT_contra, weights: Tensors, world: WorldT, args: ArgsT_contra, greedy: bool, /
    ) -> Episodes: ...


MetaLearner: TypeAlias = MetaLearnerOf[ScriptArgs, ScriptAgent, World]


class Sequences(Protocol):
    """Stretches of play, as [steps, sequences, ...]."""

    @property
    def obs(self) -> Tensor: ...
    @property
    def actions(self) -> Tensor: ...
    @property
    def starts(self) -> Tensor: ...


SequencesT = TypeVar("SequencesT", bound=Sequences)


@runtime_checkable
class PredictorOf(Protocol[AgentT_contra, EnvsT_contra, SequencesT]):
    """A script whose agent has a world model, which predicts observations from actions."""

    CONTEXT: int

    def play_unseen(self, agent: AgentT_contra, trained_on: EnvsT_contra, step: int, /) -> SequencesT: ...
    def predict(self, agent: AgentT_contra, batch: SequencesT, actions: Tensor, /) -> Tensor: ...
    def guesses_of(self, truth: Tensor, imagined: Tensor, /) -> Tensors: ...
    def as_floats(self, obs: Tensor, /) -> Tensor: ...


Predictor: TypeAlias = PredictorOf[ScriptAgent, ScriptEnvs, Sequences]

# ------------------------------------------- mypy checks each assignment here -----------------------------------------

if TYPE_CHECKING:
    from rightnet import (
        a2c,
        apex_dqn,
        cql,
        dqn_atari,
        dreamer,
        impala,
        maml,
        mbmpo,
        ppo,
        ppo_core,
        ppo_lstm,
        ppo_mamba,
        ppo_trxl,
        sac,
    )

    _a2c: ScriptOf[a2c.Args, a2c.Envs] = a2c
    _apex_dqn: ScriptOf[apex_dqn.Args, apex_dqn.Envs] = apex_dqn
    _cql: ScriptOf[cql.Args, cql.Envs] = cql
    _dqn_atari: ScriptOf[dqn_atari.Args, dqn_atari.Envs] = dqn_atari
    _dreamer: ScriptOf[dreamer.Args, dreamer.Envs] = dreamer
    _impala: ScriptOf[impala.Args, impala.Envs] = impala
    _maml: ScriptOf[maml.Args, maml.Envs] = maml
    _mbmpo: ScriptOf[mbmpo.Args, mbmpo.Envs] = mbmpo
    _ppo: ScriptOf[ppo.Args, ppo.Envs] = ppo
    _ppo_core: ScriptOf[ppo_core.Args, ppo_core.Envs] = ppo_core
    _ppo_lstm: ScriptOf[ppo_lstm.Args, ppo_lstm.Envs] = ppo_lstm
    _ppo_mamba: ScriptOf[ppo_mamba.Args, ppo_mamba.Envs] = ppo_mamba
    _ppo_trxl: ScriptOf[ppo_trxl.Args, ppo_trxl.Envs] = ppo_trxl
    _sac: ScriptOf[sac.Args, sac.Envs] = sac

    # Were one of these renamed in its script, `isinstance` would just say no, and a tool would skip its work.
    _faithful_envs: type[FaithfulEnvs] = ppo.Envs
    _task: type[Task] = ppo.Task
    _scan_args: ScanArgs = ppo_mamba.Args()
    _attention_args: AttentionArgs = ppo_trxl.Args()
    _core_args: CoreArgs = ppo_core.Args()
    _replay_args: list[ReplayArgs] = [apex_dqn.Args(), dqn_atari.Args(), dreamer.Args(), sac.Args()]
    _mamba_core: WithCore[ppo_mamba.Args] = ppo_mamba
    _apex_dqn_replay: WithReplay[apex_dqn.Args, apex_dqn.Envs] = apex_dqn
    _dqn_atari_replay: WithReplay[dqn_atari.Args, dqn_atari.Envs] = dqn_atari
    _dreamer_replay: WithReplay[dreamer.Args, dreamer.Envs] = dreamer
    _sac_replay: WithReplay[sac.Args, sac.Envs] = sac
    _meta_learner: MetaLearnerOf[maml.Args, maml.Agent, maml.World] = maml
    _predictor: PredictorOf[dreamer.Agent, dreamer.Envs, dreamer.Steps] = dreamer
