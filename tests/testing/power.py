"""Measures how many of the corpus's wrong loops the kit finds, and how often it is wrong.

Run ``make kit-power``. Any arguments are the seeds.
"""

import sys

from external_env.testing import Status
from external_env.testing._check_run import CheckRun
from external_env.testing._checks import check_data, sampling_limit
from external_env.testing._control import RandomChooser
from external_env.testing._report import REPLAY_RULES
from external_env.testing._rules import protocol
from tests.testing.corpus import MISTAKES, correct_loops, wrong_loops

_FOUND_BY_REPLAY = {*REPLAY_RULES, "actions-matter", "actions-on-time", "rewards-on-time"}


def is_found(make, mistake, seed):
    rules = set(MISTAKES[mistake].split())
    return bool(findings(make, seed, replays=bool(rules & _FOUND_BY_REPLAY)).keys() & rules)


def findings(make, seed, *, replays=True):
    """Returns what is failed or suspect, by rule. It leaves out RLlib's runners, to save time."""

    def build(own_seed):
        return make(seed=10 * seed + own_seed)

    first = CheckRun(RandomChooser(seed), sampling_limit(None, 5000, False), 60).run(
        lambda: build(0)
    )
    results = [
        *protocol.check(first),
        *check_data(first, build, is_seeded=replays and not first.error),
    ]
    return {each.rule: each for each in results if each.status is not Status.PASSED}


def main(seeds):
    is_good = True
    for seed in seeds:
        wrong, correct = wrong_loops(), correct_loops()
        missed = [name for name, make in wrong.items() if not is_found(make, name[1], seed)]
        alarms = {name: found for name, make in correct.items() if (found := findings(make, seed))}
        failed = [
            n for n, f in alarms.items() if any(r.status is Status.FAILED for r in f.values())
        ]
        print(f"seed {seed}: {len(wrong) - len(missed)} of {len(wrong)} wrong loops found")
        print(f"  missed: {missed}")
        print(
            f"  of {len(correct)} correct loops, {len(failed)} failed and {len(alarms)} had "
            "findings"
        )
        for name, found in alarms.items():
            print(f"  {name}: { {rule: each.actual for rule, each in found.items()} }", flush=True)
        is_good &= len(missed) <= 0.1 * len(wrong) and len(alarms) <= 0.05 * len(correct)
        is_good &= not failed
    return is_good


if __name__ == "__main__":
    sys.exit(not main([int(each) for each in sys.argv[1:]] or [0, 1, 2]))
