"""Every algorithm, with its default settings, finds answers that can be worked out exactly.

``make test`` runs ``SAMPLE``. ``make test-all`` adds each problem for each algorithm and stack, in
one of the situations in turn. ``make known-answers`` runs them in every situation.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from external_env.policy import Policy
from external_env.training import train
from tests.known_answers.critics import value_of
from tests.known_answers.problems import GAMMA, PROBLEMS, problems_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("private_ray")]

STEPS = {"pg": 10_000, "ppo": 6000, "appo": 6000, "impala": 10_000, "dqn": 1600, "sac": 1200}
VALUE_TOLERANCE = 0.2


@dataclass(frozen=True)
class Situation:
    env_config: dict = field(default_factory=dict)
    runners: int = 0
    resumes: bool = False
    more_steps: float = 1


SITUATIONS = {
    "plain": Situation(),
    "many-open": Situation({"open_episodes": 50}),
    "half-logged": Situation({"logged_share": 0.5, "open_episodes": 3}, more_steps=1.5),
    "mostly-logged": Situation({"logged_share": 0.9}, more_steps=2),
    "remote": Situation(runners=1),
    # Its rate has fallen to a tenth by the time it is resumed. This makes the rates' sum the same.
    "resumed": Situation(resumes=True, more_steps=1.7),
}
SAMPLE = [
    "delayed-impala-new-many-open",
    "machine-appo-new-plain",
    "delayed-impala-old-many-open",
    "arms-ppo-new-mostly-logged",
    "delayed-ppo-new-mostly-logged",
    "machine-pg-new-plain",
    "valve-sac-new-resumed",
    "valve-ppo-new-remote",
    "valve-impala-new-plain",
    "recall-ppo-new-plain",
    "masked-dqn-new-half-logged",
    "agents-dqn-new-many-open",
    "masked-dqn-old-resumed",
]


def is_offered(problem, algo, stack):
    """The other combinations are refused when they are built."""
    if problem == "recall":
        return algo != "sac" and (algo, stack) != ("dqn", "old")
    return (problem, algo) not in {("valve", "dqn"), ("masked", "sac")}


def pytest_generate_tests(metafunc):
    if "situation" not in metafunc.fixturenames:
        return
    cases = []
    for (i, problem), (j, (algo, stack)), (k, situation) in itertools.product(
        enumerate(PROBLEMS),
        enumerate(itertools.product(STEPS, ("new", "old"))),
        enumerate(SITUATIONS),
    ):
        name = "-".join(case := (problem, algo, stack, situation))
        is_run = (i + j) % len(SITUATIONS) == k or metafunc.config.getoption("--whole-matrix")
        if is_offered(problem, algo, stack) and (is_run or name in SAMPLE):
            marks = () if name in SAMPLE else pytest.mark.extended
            cases.append(pytest.param(*case, id=name, marks=marks))
    metafunc.parametrize(("problem", "algo", "stack", "situation"), cases)


@pytest.fixture
def wrong_answers(tmp_path_factory, learning_seed):
    """Trains as a user would, and returns what the deployed policy or its critic gets wrong."""

    def find(problem, algo, stack, situation, **changes):
        run = tmp_path_factory.mktemp("run")
        steps = int(STEPS[algo] * situation.more_steps)
        train(
            serving="tests.known_answers.loop:serving",
            env_config={"problem": problem, **situation.env_config},
            **{"algo": algo, "stack": stack, "seed": learning_seed, "gamma": GAMMA},
            **{"runners": situation.runners, "out": run} | settings_for(problem) | changes,
            max_steps=steps // 2 if situation.resumes else steps,
        )
        if situation.resumes:
            train(resume=run, max_steps=steps)
        trained = Policy.load(run)
        trained.export(run / "policy.onnx")
        policies = {"act": trained, "file": Policy.load(run / "policy.onnx")}
        wrong = []
        for agent, own in problems_of(problem).items():
            for question in own.questions():
                actions = {name: answer(p, agent, question) for name, p in policies.items()}
                wrong += [f"{n} gives {a}" for n, a in actions.items() if not question.is_best(a)]
                action = actions["act"] / 50 - 1 if problem == "valve" else actions["act"]
                name = agent or "default_policy"
                if not changes:  # A control's networks differ, and its actions say enough.
                    value = value_of(run, algo, name, question.observations, action)
                    if abs(value - question.value) > VALUE_TOLERANCE:
                        wrong.append(f"the critic gives {value:.2f} for {question.value:.2f}")
        return wrong

    return find


def settings_for(problem):
    """What a user has to say about such a problem. Nothing here is tuning."""
    return {
        "masked": {"masked": True},
        "recall": {"model": {"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 2}},
        "agents": {"policies": {"left": ["left"], "right": ["right"]}},
    }.get(problem if isinstance(problem, str) else None, {})


def answer(policy, agent, question):
    policy.reset()
    for observation in question.observations:
        action = policy.act(observation if agent is None else {agent: observation})
    return action if agent is None else action[agent]


def test_the_best_actions_and_their_values_are_learned(
    wrong_answers, problem, algo, stack, situation
):
    assert wrong_answers(problem, algo, stack, SITUATIONS[situation]) == []


CONTROLS = {
    "delayed": ({"mistake": "withholds the later reward"}, {}),
    "machine": ({"mistake": "never truncates"}, {}),
    "masked": ({}, {"masked": False}),
    "recall": ({}, {"model": {"use_lstm": False}}),
    "agents": ({}, {"policies": {"both": ["*"]}}),
    "arms": ({"mistake": "logs costs as rewards"}, {}),
    "valve": ({}, {"normalize_actions": False, "clip_actions": True}),
}


@pytest.mark.parametrize("problem", CONTROLS)
@pytest.mark.extended("masked", "recall", "agents", "arms", "valve")
def test_a_control_comes_out_wrong(wrong_answers, problem):
    env_config, changes = CONTROLS[problem]
    wrong = wrong_answers(problem, "ppo", "new", Situation(env_config, more_steps=0.5), **changes)
    assert any(each.startswith("act") for each in wrong)
    assert any(each.startswith("file") for each in wrong)


@st.composite
def tables(draw):
    states, actions = draw(st.integers(2, 4)), draw(st.integers(2, 3))
    rng = np.random.default_rng(draw(st.integers(1, 2**32)))

    def outcome():
        after = int(rng.integers(states + 1))
        return [float(rng.choice([-1, 0, 0.5, 1])), None if after == states else after]

    return [
        [[outcome() for _ in range(rng.integers(1, 3))] for _ in range(actions)]
        for _ in range(states)
    ]


@pytest.mark.parametrize("algo", STEPS)
@pytest.mark.extended("pg", "appo", "impala", "dqn", "sac")
def test_tables_that_value_iteration_solves(wrong_answers, algo, request):
    count = 12 if request.config.getoption("--whole-matrix") else 2

    @settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(tables(), st.sampled_from(["new", "old"]), st.sampled_from(["many-open", "half-logged"]))
    def check(table, stack, name):
        situation = Situation(SITUATIONS[name].env_config, more_steps=2)
        assert wrong_answers(table, algo, stack, situation) == []

    check()
