"""`rightnet advise`. Its code is in tools/advise/command.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.advise.command")
