"""`rightnet look_back`. Its code is in tools/play/look_back.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.play.look_back")
