"""Up to release 0.3, a sweep named a task's folder after all its --env-kwargs, credentials too."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..protocols import Json
from ..settings import keywords_of, settings_of, slug, task_name


def public_names(configs: Iterable[Json]) -> dict[str, str]:
    """For the task's folder of each of these runs, the name that it would get today."""
    names = {}
    for config in configs:
        with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):  # it may be damaged
            settings = settings_of(config["args"])
            then = settings | {"env_kwargs": keywords_of(config["args"])}
            names[slug(task_name(then))] = slug(task_name(settings))
    return names


def renamed(path: Path, names: dict[str, str]) -> Path:
    return Path(*(names.get(part, part) for part in path.parts))
