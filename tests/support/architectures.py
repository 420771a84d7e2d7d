"""The eight architectures by name, each as its script and the flags that select it."""

import importlib

from scripts import architectures

ARCHITECTURES = {
    name: (importlib.import_module(script), list(flags))
    for name, (script, flags) in architectures.ARCHITECTURES.items()
}
WITH_MEMORY = architectures.MEMORY_CORES
ONE_PER_SCRIPT = ["ppo-1", "lstm", "trxl", "mamba"]
