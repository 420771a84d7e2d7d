"""The suite's own arrangements: what the quick target leaves out, and how a background job starts."""

import signal
import subprocess
import sys

import pytest
from slow_tests import SLOW, TESTS


def test_every_line_of_the_slow_list_still_names_a_test():
    def exists(line):
        file, _, name = line.partition("::")
        return (TESTS / file).is_file() and f"\ndef {name}" in (TESTS / file).read_text(encoding="utf-8")

    assert [line for line in SLOW if not exists(line)] == [], "mend or remove these lines of tests/slow.txt"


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
