"""`rightnet advise_check`. Its code is in tools/advise/check.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.advise.check")
