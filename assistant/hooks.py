"""Checks and explanations that a script looks up through `diagnose`, and that a lone copy does without.

Each function is given the script's own UsageError first, as `refusal`, and raises that for what the user can mend.
"""

from rightnet.assistant.machine.details import add_details, check_wandb, explain_full_disk, own_peak_memory
from rightnet.assistant.machine.devices import settle_device
from rightnet.assistant.machine.sizes import check_replay_size, check_size
from rightnet.assistant.runs.cores import check_core_reloads, examine_core
from rightnet.assistant.runs.init_from import take_normalisers
from rightnet.assistant.runs.q_learning import check_q_learning
from rightnet.assistant.runs.watch import make_recorder, prepare_resume, prepare_run, watch
from rightnet.assistant.runs.way_back import return_to_finished, step_to_return_to
from rightnet.assistant.tasks.guard import check_masked_indices, guard
from rightnet.assistant.tasks.loading import (
    choose_opengl,
    explain_construction,
    show_mujoco_warnings_once,
    suggest_package,
    suggest_task,
)
from rightnet.assistant.workers.joining import make_in_workers
from rightnet.stored.files import replace_file
from rightnet.stored.migrations import migrate_checkpoint


def migrate(refusal: type[Exception], checkpoint: dict) -> dict:
    return migrate_checkpoint(checkpoint)


__all__ = [
    "add_details",
    "check_core_reloads",
    "check_masked_indices",
    "check_q_learning",
    "check_replay_size",
    "check_size",
    "check_wandb",
    "choose_opengl",
    "examine_core",
    "explain_construction",
    "explain_full_disk",
    "guard",
    "make_in_workers",
    "make_recorder",
    "own_peak_memory",
    "prepare_resume",
    "prepare_run",
    "replace_file",
    "return_to_finished",
    "settle_device",
    "show_mujoco_warnings_once",
    "step_to_return_to",
    "suggest_package",
    "suggest_task",
    "take_normalisers",
    "watch",
]
