"""A command for a checkout. Its code is in tools/speed/compilers.py, and --help lists its flags."""

if __name__ == "__main__":
    from cli import run

    run("tools.speed.compilers")
