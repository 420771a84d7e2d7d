"""`rightnet export`. Its code is in tools/report/export.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.report.export")
