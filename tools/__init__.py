"""The tools behind the commands in scripts/, a package for each."""
