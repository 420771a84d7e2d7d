"""Kills a run that has been asked to stop, and whose task holds the GIL. deadline.py starts this beside each run.

Its standard input is a socket. On it come the number of each signal that the run gets, and the news below, a byte
each. It imports next to nothing, so that it starts in milliseconds, and it ends when the run does.
"""

import os
import select
import sys

ALIVE, SAVING, SAVED, CONCLUDING = range(200, 204)
SIGHUP, SIGINT, SIGKILL, SIGTERM = 1, 2, 9, 15
TICK = 0.25  # silence is counted in these, not by the clock, so that a suspended run is not taken for a hung one


def keep_watch(run: int, seconds: float, folder: str) -> None:
    is_stopping = is_saving = is_concluding = False
    silence = 0.0
    while os.getppid() == run:
        if select.select([0], [], [], TICK)[0]:
            if not (news := os.read(0, 4096)):
                return
            for item in news:
                is_stopping |= item in (SIGHUP, SIGINT, SIGTERM)
                is_saving = item == SAVING or (is_saving and item != SAVED)
                is_concluding |= item == CONCLUDING
                silence = 0.0 if item >= ALIVE else silence
            os.write(0, bytes(item for item in news if item < ALIVE))
        elif is_stopping and not is_saving and not is_suspended(run):
            silence += TICK
        if silence >= seconds:
            kill(run, seconds, None if is_concluding else folder)
            return


def is_suspended(run: int) -> bool:
    try:
        with open(f"/proc/{run}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


def kill(run: int, seconds: float, folder: str | None) -> None:
    try:
        if folder:
            write_summary(folder)  # first, while the run still holds the folder's lock
        print(f"The task has blocked Python for {seconds:.0f} s, so the run is killed.", file=sys.stderr, flush=True)
    finally:
        os.kill(run, SIGKILL)


def write_summary(folder: str) -> None:
    """As much of it as can be known from outside."""
    import json
    import re

    with open(os.path.join(folder, "metrics.jsonl"), "rb") as file:
        steps = re.findall(rb'"global_step": (\d+),', file.read())
    path = os.path.join(folder, "summary.json")
    with open(f"{path}.tmp", "w") as summary:
        json.dump({"status": "interrupted", "global_step": int(steps[-1]) if steps else 0}, summary, indent=2)
    os.replace(f"{path}.tmp", path)


if __name__ == "__main__":
    try:  # noqa: SIM105
        keep_watch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
    except ConnectionError:  # the run has ended
        pass
