"""Turns what an earlier release stored into today's terms, in data: real settings and converted statistics.

This happens in memory, as a file is read. A folder changes only when its run, its sweep or its advice goes on.
"""

from .advice import find_plan, migrate_advice
from .runs import migrate_checkpoint, migrate_config
from .scales import migrate_replay_files
from .sweeps import RELEASES, Release

__all__ = [
    "RELEASES",
    "Release",
    "find_plan",
    "migrate_advice",
    "migrate_checkpoint",
    "migrate_config",
    "migrate_replay_files",
]
