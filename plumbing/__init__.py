"""The one source of the scripts' second halves. scripts/sync.py copies from here; no script imports this package.

In a script all these definitions share one namespace, and SCRIPT is the script's path. A module that sets SCRIPTS is
only for those scripts, and there its definitions replace any others of the same names. docs/development.md has more.
"""
