"""A script's preprocessing as torch modules, with its statistics held still. They can be exported, or put on a GPU."""
