"""`rightnet evaluate`, `look_back` and `collect`: the tools that play a trained agent."""
