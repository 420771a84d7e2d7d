"""`rightnet speed`. Its code is in tools/speed/command.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.speed.command")
