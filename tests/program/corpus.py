"""Compares the kit's findings on loops of the corpus, in process and as programs.

Run ``make kit-programs``. The argument is how many loops are drawn. As a program, a loop makes its
calls through a ``PolicyClient``.
"""

import functools
import os
import random
import sys
from contextlib import closing

from external_env import PolicyClient, ProgramEnv
from external_env._spaces import json_format
from external_env.env import state_of
from tests.testing.corpus import correct_loops, wrong_loops

LOOPS = correct_loops() | {", ".join(name): make for name, make in wrong_loops().items()}


def run_as_program(name):
    loop = LOOPS[name](seed=int(os.environ["EXTERNAL_ENV_SEED"]))
    with PolicyClient() as client:
        state_of(loop).calls = client._external_env.calls
        loop.run()


def both_findings(name):
    from tests.testing.power import findings

    with closing(LOOPS[name](seed=0)) as loop:
        spaces, window = state_of(loop).spaces, state_of(loop).collector.episodes.reward_window
    command = [sys.executable, "-m", __spec__.name, "--loop", name]
    program = functools.partial(
        ProgramEnv, command, json_format.to_json(spaces), reward_window=window, strict=False
    )
    return sorted(findings(LOOPS[name], 0)), sorted(findings(program, 0))


def main(count):
    num_same = 0
    for name in random.Random(0).sample(sorted(LOOPS), count):
        in_process, as_program = both_findings(name)
        num_same += in_process == as_program
        other = "" if in_process == as_program else f", but as a program {as_program}"
        print(f"{name}: {in_process}{other}", flush=True)
    print(f"{num_same} of {count} loops have the same findings.")
    return num_same == count


if __name__ == "__main__":
    if sys.argv[1:2] == ["--loop"]:
        run_as_program(sys.argv[2])
    else:
        sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 8))
