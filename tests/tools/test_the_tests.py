"""The suite's own arrangements: the Makefile, the forks, and how a background job starts."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import forking
import pytest

from rightnet.tools.speed.cases import GROUPS

ROOT = Path(__file__).resolve().parents[2]


def test_the_gpu_target_names_real_files_and_speed_groups():
    makefile = (ROOT / "Makefile").read_text("utf-8")
    files = re.findall(r"tests/\S+\.py", makefile)
    assert files and all((ROOT / file).is_file() for file in files)
    assert set(re.search(r"speed\.py (.+?) --", makefile)[1].split()) <= GROUPS.keys()


DESCRIBE = """
import os, sys
print(__name__, sys.argv[1:], sys.path[:2], os.getcwd(), os.environ["COLOUR"], os.getppid(), input())
print(os.getsid(0) == os.getpid(), os.getpgid(0) == os.getpid(), file=sys.stderr)
sys.exit("the end")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere nothing is forked")
@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["-c", DESCRIBE], {}),
        (["program.py"], {"start_new_session": True}),
        (["-P", "program.py"], {"process_group": 0}),
    ],
    ids=["code", "a file", "-P"],
)
def test_a_fork_is_as_a_fresh_process_but_for_what_it_has_loaded(words, options, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "program.py").write_text(DESCRIBE)
    options = options | {"cwd": home, "env": os.environ | {"COLOUR": "red"}, "input": b"hi", "capture_output": True}
    fresh, fork = (start([sys.executable, *words, "a b"], **options) for start in (subprocess.run, forking.run))
    assert (fork.returncode, fork.stdout, fork.stderr) == (fresh.returncode, fresh.stdout, fresh.stderr)
    assert b"red" in fork.stdout
    assert forking.run([sys.executable, "-c", "import sys; sys.modules['torch']"]).returncode == 0


def test_a_child_process_hears_ctrl_c():
    program = "import signal; print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_it_does_so_even_when_the_suite_starts_with_ctrl_c_ignored():
    test = f"{__file__}::test_a_child_process_hears_ctrl_c"
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", test]
        done = subprocess.run(command, capture_output=True, text=True)
    finally:
        signal.signal(signal.SIGINT, before)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
