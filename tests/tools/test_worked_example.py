"""The example in docs/environments.md, run as it is printed."""

import re
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from tiny_runs import ROOT, read

from rightnet import ppo
from rightnet.tools.play import evaluate


@pytest.mark.long
def test_the_auction_is_played_as_the_page_says(monkeypatch, capsys):
    page = (ROOT / "docs" / "environments.md").read_text(encoding="utf-8")
    task, commands, start_up_line = re.findall(r"```\w*\n(.*?)```", page, re.DOTALL)[:3]
    Path("auction.py").write_text(task)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(gym.registry, "Auction-v0", None)
    del gym.registry["Auction-v0"]  # and the patch takes it out again at the end
    training, scoring = (shlex.split(line)[2:] for line in commands.splitlines())
    ppo.main([*training, "--device", "cpu"])
    assert capsys.readouterr().out.splitlines()[1] == start_up_line.strip()
    assert read("summary", "runs/auction")["final_return"] > 1750
    evaluate.main(scoring)
    assert "success_rate" in capsys.readouterr().out
