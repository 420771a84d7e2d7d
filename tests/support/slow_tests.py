"""Read tests/slow.txt, the list of the tests that `make test-quick` leaves out."""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
SLOW = tuple(line for line in (TESTS / "slow.txt").read_text().splitlines() if line and not line.startswith("#"))


def is_slow(test_id):
    return test_id.removeprefix("tests/").startswith(SLOW)
