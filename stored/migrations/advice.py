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


def find_plan(plans: Json, about: Json) -> str:
    """The key of this question's plan. Release 0.3 did not note a core's code, so its plan takes today's."""
    unnoted = digest({name: value for name, value in about.items() if name != "cores"})
    if digest(about) not in plans and unnoted in plans:
        plans[digest(about)] = plans.pop(unnoted) | {"about": about}
    return digest(about)


def migrate_question(about: Json) -> Json:
    settings = {
        architecture: {name: value for name, value in migrate_args(stored).items() if name not in INCIDENTAL}
        for architecture, stored in about["settings"].items()
    }
    return about | {"settings": settings}
