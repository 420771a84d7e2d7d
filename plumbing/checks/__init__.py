"""Each script's `check_args`, which refuses settings that cannot work together."""
