"""Each ready-made loop fills batches of the right size, and logged actions reach the learner."""

import pytest

from external_env import ExternalEnvWarning
from mock_envs import MockEnv
from serving_adapters import (
    MultiServing,
    PartOffPolicyServing,
    SimpleOffPolicyServing,
    SimpleServing,
)

LOOPS = {
    "simple": lambda make: SimpleServing(make()),
    "off-policy": lambda make: SimpleOffPolicyServing(make(), 1),
    "part-off-policy": lambda make: PartOffPolicyServing(make(), 0.5, seed=0),
    "multi": lambda make: MultiServing(make, seed=0),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("mode", "size"), [("complete_episodes", 50), ("truncate_episodes", 40)])
def test_episodes_of_25_steps_fill_batches_of_40(make_rig, loop, mode, size):
    rig = make_rig(LOOPS[loop](lambda: MockEnv(25)), batch_mode=mode, fragment_length=40)
    assert [len(rig.sample()) for _ in range(3)] == [size] * 3


@pytest.mark.parametrize(
    ("loop", "least", "most"),
    [("simple", 0, 0), ("multi", 0, 0), ("off-policy", 200, 200), ("part-off-policy", 70, 130)],
)
def test_logged_actions_are_marked_as_such(make_rig, loop, least, most):
    steps = make_rig(LOOPS[loop](lambda: MockEnv(25)), fragment_length=200).sample()
    assert least <= sum(step.logged for step in steps) <= most


def test_a_logged_action_is_kept_even_outside_its_space_with_one_warning(make_rig):
    rig = make_rig(SimpleOffPolicyServing(MockEnv(25), 42), batch_mode="complete_episodes")
    with pytest.warns(ExternalEnvWarning, match="action is 42, outside") as caught:
        batches = [rig.sample() for _ in range(3)]
    assert [[step.action for step in batch] for batch in batches] == [[42] * 50] * 3
    assert sum(warning.category is ExternalEnvWarning for warning in caught) == 1
