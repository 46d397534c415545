"""Measures how many of the corpus's wrong loops the kit finds, and how often it is wrong.

Run ``make kit-power``. Any arguments are the seeds.
"""

import sys

from external_env.testing import Status, check_serving_env
from external_env.testing._check_run import CheckRun
from external_env.testing._checks import check_data, sampling_limit
from external_env.testing._control import RandomChooser
from external_env.testing._report import REPLAY_RULES, SERVING_RULES
from external_env.testing._rules import protocol
from external_env.testing._summary import summarise
from tests.testing import blind
from tests.testing.corpus import MISTAKES, correct_loops, wrong_loops
from tests.testing.systems import SYSTEMS, WRONG

_FOUND_BY_REPLAY = {*REPLAY_RULES, "actions-matter", "actions-on-time", "rewards-on-time"}


def is_found(make, mistake, seed):
    """Unusual sizes are only worth a note, since training scales them."""
    rules = set(MISTAKES[mistake].split())
    own = results(make, seed, replays=bool(rules & _FOUND_BY_REPLAY))
    wanted = (Status.NOTE,) if rules == {"scales-learnable"} else (Status.FAILED, Status.SUSPECT)
    return any(own[rule].status in wanted for rule in rules)


def results(make, seed, *, replays=True, score=None, delay=0):
    """Returns each rule's result. It leaves out RLlib's runners, to save time."""

    def build(own_seed):
        return make(seed=10 * seed + own_seed)

    first = CheckRun(RandomChooser(seed), sampling_limit(None, 5000, False), 60, score=score)
    first.run(lambda: build(0))
    found = [*protocol.check(first), *check_data(first, build, is_seeded=replays, delay=delay)]
    return {each.rule: each for each in summarise(SERVING_RULES, found)}


def findings(make, seed, **options):
    """Returns what would fail the check, by rule."""
    own = results(make, seed, **options).values()
    return {each.rule: each for each in own if each.status in (Status.FAILED, Status.SUSPECT)}


def of_system(name, mistake, seed):
    return findings(SYSTEMS[name].factory(mistake), seed, **SYSTEMS[name].options)


def measure_blind_set():
    def fails(make):
        return not check_serving_env(make, stacks=("new",)).ok

    visible = {name: make for name, (make, _, is_visible) in blind.WRONG.items() if is_visible}
    missed = [name for name, make in visible.items() if not fails(make)]
    alarms = [name for name, make in blind.CORRECT.items() if fails(make)]
    print(f"blind set: {len(visible) - len(missed)} of {len(visible)} visible mistakes found")
    print(f"  missed: {missed}\n  correct loops that fail: {alarms}", flush=True)


def main(seeds):
    measure_blind_set()
    is_good = True
    for seed in seeds:
        wrong = {name: is_found(make, name[1], seed) for name, make in wrong_loops().items()}
        for name, mistake in WRONG:
            rule, _ = SYSTEMS[name].mistakes[mistake]
            wrong[name, mistake] = rule in of_system(name, mistake, seed)
        missed = [name for name, is_seen in wrong.items() if not is_seen]
        print(f"seed {seed}: {len(wrong) - len(missed)} of {len(wrong)} wrong loops found")
        print(f"  missed: {missed}", flush=True)
        correct = {name: findings(make, seed) for name, make in correct_loops().items()}
        correct |= {name: of_system(name, None, seed) for name in SYSTEMS}
        alarms = {name: found for name, found in correct.items() if found}
        print(f"  {len(alarms)} of {len(correct)} correct loops had findings")
        for name, found in alarms.items():
            print(f"  {name}: { {rule: each.actual for rule, each in found.items()} }", flush=True)
        is_good &= len(missed) <= 0.1 * len(wrong) and not alarms
    return is_good


if __name__ == "__main__":
    sys.exit(not main([int(each) for each in sys.argv[1:]] or [0, 1, 2]))
