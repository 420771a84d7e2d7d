"""`rightnet report` and `export`: what a tree of runs shows."""
