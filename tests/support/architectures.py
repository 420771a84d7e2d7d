"""The eight architectures by name, each as its script and the flags that select it."""

from rightnet.stored import architectures
from rightnet.stored.catalogue import load_script

ARCHITECTURES = {
    name: (load_script(script), list(flags)) for name, (script, flags) in architectures.ARCHITECTURES.items()
}
WITH_MEMORY = architectures.MEMORY_CORES
ONE_PER_SCRIPT = ["ppo-1", "lstm", "trxl", "mamba"]
