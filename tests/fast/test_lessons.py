"""fast/ knows the lessons as they are."""

from rightnet import ppo, ppo_core, ppo_lstm, ppo_mamba, ppo_trxl, sac
from rightnet.fast import lessons


def present_digests():
    parts = {ppo: (), ppo_core: (), ppo_lstm: "rnn_numba", ppo_mamba: "mamba_numba", ppo_trxl: "trxl_numba"}
    digests = {}
    for script, player in parts.items():
        for name in (*lessons.ACTING, *lessons.LEARNING, *lessons.STEP, *lessons.PLAYERS.get(player, ())):
            digests.setdefault(name, set()).add(lessons.digest(lessons.find(vars(script), name)))
        for name in (name for name in lessons.CAPTURED if name in vars(script)):
            digests.setdefault(name, set()).add(lessons.digest(vars(script)[name]))
    for core in map(ppo_core.find_core, ppo_core.NAMED_CORES):
        digests[core.__name__] = {lessons.digest_with_helpers(core)}
    for name in lessons.SOFT_LEARNING:
        digests.setdefault(name, set()).add(lessons.digest(vars(sac)[name]))
    return digests


def test_the_digests_are_those_of_the_scripts():
    assert present_digests() == lessons.DIGESTS, f"if fast/ has the same change, set DIGESTS = {present_digests()}"
