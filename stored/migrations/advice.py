"""An advise.json of format 1, which release 0.3 wrote, as one of format 2."""

from __future__ import annotations

from ..protocols import Json
from ..settings import INCIDENTAL, digest
from .runs import migrate_args


def migrate_advice(contents: Json) -> Json:
    """A plan is filed under the digest of what was asked, which holds each architecture's settings."""
    if contents["format"] != 1:
        return contents
    plans = {}
    for key, plan in contents["plans"].items():
        try:
            about = migrate_question(plan["about"])
        except (LookupError, TypeError, AttributeError):  # nothing can ask for a damaged plan, so it stays as it is
            plans[key] = plan
        else:
            plans[digest(about)] = plan | {"about": about}
    return contents | {"format": 2, "plans": plans}


def migrate_question(about: Json) -> Json:
    settings = {
        architecture: {name: value for name, value in migrate_args(stored).items() if name not in INCIDENTAL}
        for architecture, stored in about["settings"].items()
    }
    return about | {"settings": settings}
