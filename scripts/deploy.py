"""`rightnet deploy`. Its code is in tools/deploy/command.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.deploy.command")
