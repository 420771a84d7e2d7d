"""Why a task cannot be found or built."""

from __future__ import annotations

import difflib
import importlib.util
import json
import platform
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NoReturn

import gymnasium as gym

from rightnet.assistant.batches.registry import SUITES, load_suite
from rightnet.stored.protocols import Refusal, ScriptArgs

PORT = (
    "replace `import gym` by `import gymnasium as gym`, take the spaces and `register` from gymnasium too, and return "
    "`obs, info` from `reset(self, *, seed=None, options=None)` and five values from `step`"
)
# What Gymnasium says when it cannot use a task, and what that means.
BROKEN_RULES = {
    "Gym is incompatible with Gymnasium, please update the environment class": f"is a class of the old Gym API: {PORT}",
    "Gym is incompatible with Gymnasium": "has a space from the old Gym API: write `from gymnasium import spaces`",
    "The environment must inherit from the gymnasium.Env|Expected env to be a `gymnasium.Env`": (
        "is no gymnasium.Env: make its class a subclass of that, and have the entry point return an instance. If it "
        f"is written for the old Gym API, {PORT}"
    ),
    r"(action|observation) space does not inherit from|The space provided to `batch_space` is not|"
    r"Dict space element is not an instance of Space|.* does not inherit from `gymnasium.Space`": (
        "has a space that is not Gymnasium's, perhaps from the old Gym API: write `from gymnasium import spaces`, and "
        "build observation_space and action_space from those"
    ),
    "The environment must specify an (action|observation) space": (
        "lacks a space: set self.observation_space and self.action_space in its constructor"
    ),
    r"SyncVectorEnv\(.*spaces are not equivalent|Sub-environment action space doesn't": (
        "has other spaces in one environment than in the next: declare the same spaces in every instance, wide enough "
        "for them all"
    ),
}
# The extra of pyproject.toml that brings each package.
EXTRAS = {
    "Box2D": "box2d",
    "dm_control": "dm-control",
    "shimmy": "dm-control",
    "popgym": "popgym",
    "vizdoom": "vizdoom",
}
# A command names these, so that it works in any folder: rightnet is not on PyPI, and its checkout may be gone.
PINS = {
    "box2d": "box2d==2.3.10",
    "dm-control": "dm-control==1.0.54 shimmy==2.1.0",
    "popgym": "popgym==1.0.7",
    "vizdoom": "vizdoom==1.3.3",
}


@contextmanager
def explaining_absence(refusal: Refusal, gym_id: str) -> Iterator[None]:
    """Round a script's search for a task."""
    name = gym_id.rpartition(":")[2]
    if name == gym_id and name not in gym.registry:  # a module of the user's may register the same name
        importlib.import_module("rightnet.envs")
    try:
        yield
    except gym.error.UnregisteredEnv:
        raise refusal(f"--gym-id {gym_id} is not registered: {suggest_task(name)}") from None
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        refuse_missing_package(refusal, gym_id, error)


def refuse_missing_package(refusal: Refusal, gym_id: str, error: Exception) -> NoReturn:
    fix = suggest_package(refusal, gym_id, error) or "install what it needs"
    raise refusal(f"--gym-id {gym_id} cannot be loaded: {error}; {fix}") from None


def suggest_task(name: str) -> str:
    """The registered id that was probably meant."""
    old_registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    if name in getattr(old_registry, "env_specs", old_registry):
        return f"it is registered with the old Gym API, not with Gymnasium; {PORT}"
    namespace, _, inner = name.partition("/")
    if namespace == "vector" and inner in gym.registry:
        return f"{inner} has no vector_entry_point, so drop `vector/`"
    if namespace in SUITES:
        nearest = difflib.get_close_matches(inner, load_suite(namespace).task_names(), cutoff=0.5)
        return f"did you mean {namespace}/{nearest[0]}?" if nearest else f"{namespace} has no such task"
    namesakes = [known for known, spec in gym.registry.items() if spec.name.lower() == name.split("-v")[0].lower()]
    namesakes.sort(key=lambda known: (known[-1], -len(known)), reverse=True)  # the newest, then the plainest
    nearest = namesakes or difflib.get_close_matches(name, gym.registry)
    fix = f"did you mean {nearest[0]}?" if nearest else "name a task of your own as my_module:MyEnv-v0"
    absent = [package for package in ("ale_py", "minigrid") if not is_installed(package)]
    return fix + "".join(f" (for the tasks of {package}: pip install {package})" for package in absent)


def is_installed(package: str) -> bool:
    with suppress(ImportError):
        return importlib.util.find_spec(package) is not None
    return False


def install_command(extra: str) -> str:
    """How to get an extra's packages on this machine, for which some have no wheel."""
    box2d_has_wheel = sys.version_info < (3, 14) and (
        sys.platform == "darwin" or platform.machine() in ("x86_64", "AMD64")
    )
    if extra == "box2d" and not box2d_has_wheel:  # an isolated build could not run the swig that pip installs
        return (
            "Box2D has no wheel for this machine and Python. With a C++ compiler, run `pip install swig setuptools` "
            "and then `pip install --no-build-isolation box2d-py`"
        )
    if extra == "dm-control" and sys.version_info >= (3, 13):
        return (
            "its labmaze has no wheel for this Python, but only the locomotion tasks need that. Run `pip install "
            f"dm-env dm-tree lxml requests` and then `pip install --no-deps {PINS[extra]}`"
        )
    return f"pip install {PINS[extra]}"


def suggest_package(refusal: Refusal, gym_id: str, error: Exception) -> str | None:
    """The fix for a missing package. An extra is refused outright, as Gymnasium's error has advice of its own."""
    cause = error.__cause__ or error
    name = (cause.name or "").split(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
    if name in EXTRAS and not is_installed(name):
        extra = EXTRAS[name]
        raise refusal(f"--gym-id {gym_id} needs rightnet's extra `{extra}`: {install_command(extra)}") from None
    if name == "gymnax":  # it would replace Gymnasium with an older one
        return "pip install jax flax seaborn, and then pip install --no-deps gymnax"
    if name == "gym":  # installing it would mostly lead to the next error
        return f"it needs the old Gym API. If the code is yours, {PORT}. Otherwise, pip install gym"
    if gym_id.startswith((f"{name}:", f"{name}.")):
        return f"run from the folder that holds {name}, or install it"
    return f"pip install {name.lower()}" if name else None


def explain_construction(refusal: Refusal, args: ScriptArgs, error: Exception) -> None:
    """Refuse what the flags or a missing package caused. A fault in the environment keeps its traceback."""
    if isinstance(error, refusal):
        return
    view = getattr(args, "agent_view_size", None)
    if isinstance(error, AssertionError) and view is not None and (view < 3 or view % 2 == 0):  # MiniGrid's own check
        raise refusal(f"--agent-view-size {view} must be odd and at least 3") from None
    kwargs = None
    with suppress(ValueError):
        kwargs = json.loads(args.env_kwargs)
    if not isinstance(kwargs, dict):
        raise refusal(f"""--env-kwargs {args.env_kwargs} is no JSON object: write '{{"length": 8}}'""") from None
    if isinstance(error, (ImportError, gym.error.DependencyNotInstalled)):
        refuse_missing_package(refusal, args.gym_id, error)
    if is_a_batch(error):
        fix = "register that function as its vector_entry_point, and let it take num_envs"
        raise refusal(f"--gym-id {args.gym_id} has an entry point that returns a VectorEnv: {fix}") from None
    for symptom, meaning in BROKEN_RULES.items():
        if re.match(symptom, str(error)):
            raise refusal(f"--gym-id {args.gym_id} {meaning}") from None
    words = re.findall(r"\w+", str(error.__context__ or error))
    if isinstance(error, (TypeError, ValueError, gym.error.Error)) and kwargs.keys() & words:
        raise refusal(f"--env-kwargs {args.env_kwargs} does not suit {args.gym_id}: {error}") from None


def is_a_batch(error: Exception) -> bool:
    """Whether `gym.make` has failed on one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is gym.make.__code__]
    return any(isinstance(frame.f_locals.get("env"), gym.vector.VectorEnv) for frame in frames)


def show_mujoco_warnings_once() -> None:
    """MuJoCo would repeat a warning for each environment, and also write it to a file in the working directory."""
    mujoco = sys.modules.get("mujoco")
    if mujoco and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(cache(lambda text: print(f"warning: MuJoCo: {text}", file=sys.stderr)))
