"""Run folders with chosen figures, in the format of a stored real one."""

import csv
import json
from pathlib import Path
from unittest.mock import patch

from tiny_runs import ROOT

from rightnet.stored.migrations import migrate_config
from rightnet.tools.report import command, figures

STORED = ROOT / "tests/fixtures/format-1/lstm"
CONFIG, SUMMARY = (json.loads((STORED / f"{name}.json").read_text()) for name in ("config", "summary"))
CONFIG = migrate_config(CONFIG | {"args": CONFIG["args"] | {"legacy_init": False}})
PPO_ARGS = {name: value for name, value in CONFIG["args"].items() if not name.startswith(("rnn_", "num_layers"))}
PPO_ARGS |= {"gym_id": "CartPole-v1", "masked_indices": [], "env_kwargs": "{}", "total_timesteps": 1000}
PPO_ARGS |= {"max_episode_steps": None, "learning_rate": 1e-3}
SCRIPTS = {
    "ppo-1": ("ppo", {}),
    "ppo-4": ("ppo", {"frame_stack": 4}),
    "lstm": ("ppo_lstm", {"rnn_type": "lstm"}),
    "gru": ("ppo_lstm", {"rnn_type": "gru"}),
    "trxl": ("ppo_trxl", {"gating": False}),
    "gtrxl": ("ppo_trxl", {"gating": True}),
    "mamba": ("ppo_mamba", {"mamba_version": "v1"}),
    "mamba2": ("ppo_mamba", {"mamba_version": "v2"}),
}


def make_run(folder, architecture="lstm", final=1.0, seconds=60, start=0.0, rows=10, config=(), summary=(), **args):
    """Its return rises in a straight line from `start` to `final`, which it reaches after the share `climb` of it."""
    climb, kls = args.pop("climb", 1), args.pop("kls", ())
    script, own = SCRIPTS[architecture]
    args = PPO_ARGS | own | args
    steps, folder = args["total_timesteps"], Path(folder)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"script": script, "args": args} | dict(config)))
    figures = {"global_step": steps, "final_return": final, "train_seconds": seconds, "sps": steps / seconds}
    (folder / "summary.json").write_text(json.dumps(SUMMARY | {"status": "finished"} | figures | dict(summary)))
    lines = [
        {
            "global_step": steps * (n + 1) // rows,
            "metrics/train_seconds": seconds * (n + 1) / rows,
            "charts/episodic_return": start + (final - start) * min(n / climb, rows - 1) / (rows - 1),
        }
        for n in range(rows)
    ]
    for line, kl in zip(lines, kls):
        line["losses/approx_kl"] = kl
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def make_runs(architecture, finals, folder="runs", first_seed=1, climb=0.4, **options):
    """Unless `climb` says otherwise, they have levelled off."""
    for seed, final in enumerate(finals, first_seed):
        count = len(list(Path(folder).glob("*")))
        make_run(Path(folder, f"{count:04}"), architecture, final, seed=seed, climb=climb, **options)


def write_report(*words):
    """With blank pictures, as drawing is most of a report's time."""
    with patch.object(figures, "as_png", return_value=b""):
        command.main([*words] or ["runs"])


def results(folder="runs"):
    with Path(folder, "report/results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def markdown(folder="runs"):
    return Path(folder, "report/results.md").read_text("utf-8")
