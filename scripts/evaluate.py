"""`rightnet evaluate`. Its code is in tools/play/evaluate.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.play.evaluate")
