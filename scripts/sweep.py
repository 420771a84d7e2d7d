"""`rightnet sweep`. Its code is in tools/sweep/command.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.sweep.command")
