"""`rightnet report`. Its code is in tools/report/command.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.report.command")
