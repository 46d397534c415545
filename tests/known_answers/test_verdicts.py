"""``evaluate`` and ``estimate`` cover the exact value of a trained policy as it is deployed."""

import numpy as np
import pytest

from external_env import Policy
from external_env.env import drive, record
from external_env.offline import estimate_value, evaluate
from external_env.policy.loading import load_policy
from external_env.training import train
from tests.known_answers.loop import serving
from tests.known_answers.problems import PROBLEMS, Table

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::external_env.ExternalEnvWarning"),
]


def exact_value(problem, policy):
    """Works out the undiscounted return from the rules, whether the policy is good or not."""

    def value(state, steps):
        if state is None or not steps:
            return 0.0
        action = policy.act(problem.observe(state))
        outcomes = (
            problem.outcomes[state][action] if is_table else [problem.step(state, action, None)]
        )
        return np.mean([reward + value(after, steps - 1) for reward, after in outcomes])

    is_table = isinstance(problem, Table)
    return np.mean(
        [value(s, problem.length) for s in range(len(problem.outcomes) if is_table else 1)]
    )


@pytest.mark.parametrize("name", ["delayed", "arms", "masked", "machine", "valve"])
@pytest.mark.extended("arms", "machine")
def test_both_cover_the_deployed_value(private_ray, tmp_path, name):
    """After one update the policy still explores much, so exploring would give another value."""
    run, config = tmp_path / "run", {"problem": name}
    options = {"env_config": config, "masked": name == "masked", "max_steps": 1}
    train(serving="tests.known_answers.loop:serving", out=run, **options)
    truth = exact_value(PROBLEMS[name][None], Policy.load(run))

    played = evaluate(run, serving, range(300), env_config=config).mean_return
    assert played.low - 1e-6 <= truth <= played.high + 1e-6

    record(env := serving(name, seed=0), tmp_path / "steps")
    steps = iter(range(3000))
    drive(env, load_policy("random"), lambda _: next(steps, None) is None)
    env.close()
    estimates = estimate_value(tmp_path / "steps", run)
    trusted = [
        each
        for each in ("dr", "wpdis", "fqe")
        if each in estimates.keys() - estimates.doubts.keys()
    ]
    deciding = estimates[trusted[0]]  # The verdict comes from this one.
    assert deciding.low - 1e-6 <= truth <= deciding.high + 1e-6
