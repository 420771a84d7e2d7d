"""Encoders for `--encoder`, written as a user would write theirs."""
