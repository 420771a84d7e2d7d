"""Why a task cannot be found or built."""

from __future__ import annotations

import difflib
import importlib.util
import json
import re
import sys
from contextlib import suppress
from functools import cache

import gymnasium as gym

from ..protocols import Refusal, ScriptArgs


def suggest_task(refusal: Refusal, name: str) -> str:
    """The registered id that was probably meant."""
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


def suggest_package(refusal: Refusal, gym_id: str, error: Exception) -> str | None:
    cause = error.__cause__ or error
    name = (cause.name or "").split(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
    if gym_id.startswith((f"{name}:", f"{name}.")):
        return f"run from the folder that holds {name}, or install it"
    return f"pip install {name.lower()}" if name else None


def explain_construction(refusal: Refusal, args: ScriptArgs, error: Exception) -> None:
    """Refuse what the flags or a missing package caused. A fault in the environment keeps its traceback."""
    if isinstance(error, refusal):
        return
    kwargs = None
    with suppress(ValueError):
        kwargs = json.loads(args.env_kwargs)
    if not isinstance(kwargs, dict):
        raise refusal(f"""--env-kwargs {args.env_kwargs} is no JSON object: write '{{"length": 8}}'""") from None
    if isinstance(error, (ImportError, gym.error.DependencyNotInstalled)):
        fix = suggest_package(refusal, args.gym_id, error) or "install what it needs"
        raise refusal(f"--gym-id {args.gym_id} cannot be loaded: {error}; {fix}") from None
    words = re.findall(r"\w+", str(error.__context__ or error))
    if isinstance(error, (TypeError, ValueError, gym.error.Error)) and kwargs.keys() & words:
        raise refusal(f"--env-kwargs {args.env_kwargs} does not suit {args.gym_id}: {error}") from None


def show_mujoco_warnings_once(refusal: Refusal) -> None:
    mujoco = sys.modules.get("mujoco")
    if mujoco and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(cache(lambda text: print(f"warning: MuJoCo: {text}", file=sys.stderr)))
