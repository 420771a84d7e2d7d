"""Parse each command line once. Building tyro's parser takes half of a tiny run, and the tests repeat their flags."""

from copy import deepcopy
from functools import wraps

import tyro


def remember_parses():
    """A line that is refused, or that asks for help, raises an exception, and so is never remembered."""
    parse = tyro.cli
    known = {}

    @wraps(parse)
    def cli(kind, *, args, **options):
        key = (kind, tuple(args), repr(options))
        if key not in known:
            known[key] = parse(kind, args=args, **options)
        return deepcopy(known[key])

    tyro.cli = cli
