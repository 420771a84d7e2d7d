"""Finds the script that settings belong to."""

from __future__ import annotations

import sys
from typing import Any


def script_of(args: object) -> Any:
    """The script's module, also for a subclass of its `Args`. None if they are not a whole script's."""
    modules = (sys.modules.get(kind.__module__) for kind in type(args).__mro__)
    return next((module for module in modules if hasattr(module, "load_checkpoint") and hasattr(module, "Agent")), None)
