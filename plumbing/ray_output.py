"""Shows the warnings of actors on Ray, which Ray itself would keep in its logs or repeat for each actor."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

SCRIPTS = ("impala", "apex_dqn")

MOST_LINES = 1000  # a task may write a new one at every step


class Overheard:
    """An actor's `sys.stderr`, which also keeps what is written."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.text = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self.text += text
        return self.stream.write(text)

    def take_lines(self) -> list[str]:
        whole, _, self.text = self.text.rpartition("\n")
        return whole.splitlines()


def show_once(lines: list[str], shown: set[str]) -> None:
    for line in lines:
        if line.strip() and line not in shown and len(shown) < MOST_LINES:
            shown.add(line)
            tqdm.write(f"actor: {line}", sys.stderr)
