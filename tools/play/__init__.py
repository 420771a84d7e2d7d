"""`rightnet evaluate` and `collect`: the tools that play a trained agent."""
