"""The eight architectures by name, each as its script and the flags that select it."""

import ppo
import ppo_lstm
import ppo_mamba
import ppo_trxl

ARCHITECTURES = {
    "ppo-1": (ppo, []),
    "ppo-4": (ppo, ["--frame-stack", "4"]),
    "lstm": (ppo_lstm, ["--rnn-type", "lstm"]),
    "gru": (ppo_lstm, ["--rnn-type", "gru"]),
    "trxl": (ppo_trxl, []),
    "gtrxl": (ppo_trxl, ["--gating"]),
    "mamba": (ppo_mamba, ["--mamba-version", "v1"]),
    "mamba2": (ppo_mamba, ["--mamba-version", "v2"]),
}
WITH_MEMORY = [name for name, (script, _) in ARCHITECTURES.items() if script is not ppo]
ONE_PER_SCRIPT = ["ppo-1", "lstm", "trxl", "mamba"]
