"""One script goes down every path with real networks, and all give the same training data.

Each path is compared with the script, with the first path, and with RLlib's own runner.
"""

from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.evaluation.rollout_worker import RolloutWorker

from external_env.testing._rig import build_quickly, sampled_steps
from tests.differential.paths import Path, distributions_in, follow, set_weights
from tests.differential.scenarios import Move, Scenario, scenarios

OTHER_PATHS = [
    Path(callback="step"),
    Path(callback="end"),
    Path(many_agents=True, callback="step"),
    Path("remote"),
    Path("local"),
    Path(many_agents=True),
    Path("remote", many_agents=True),
    Path("local", many_agents=True),
]


def assert_close(actual, expected, what):
    for ours, theirs in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        ours, theirs = (np.asarray(each, float) for each in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=what)


def moves_of(scenario, *halves):
    return [move for half in halves for moves in scenario.rounds[half] for move in moves]


def on_the_envs_scale(space, stored, normalize):
    """What an action in a batch means, worked out without the package's own code."""
    if isinstance(space, gym.spaces.Dict):
        return {key: on_the_envs_scale(space[key], stored[key], normalize) for key in space}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(
            on_the_envs_scale(*pair, normalize) for pair in zip(space, stored, strict=True)
        )
    stored = np.reshape(stored, space.shape)
    if not isinstance(space, gym.spaces.Box):
        return stored + getattr(space, "start", 0)
    if space.dtype.kind != "f":
        return space.low + stored
    if normalize and space.is_bounded():
        stored = space.low + (stored + 1) / 2 * (space.high - space.low)
    return np.clip(stored, space.low, space.high)


def nested(stored, policy_space):
    """The old stack joins the parts of an action into one vector."""
    parts = tree.flatten(_struct(policy_space))
    if policy_space.shape is not None or isinstance(stored, dict | tuple):
        return stored
    ends = np.cumsum([int(np.prod(part.shape)) for part in parts])
    pieces = zip(np.split(np.ravel(stored), ends[:-1]), parts, strict=True)
    return tree.unflatten_as(
        _struct(policy_space), [piece.reshape(p.shape).astype(p.dtype) for piece, p in pieces]
    )


def _struct(space):
    if isinstance(space, gym.spaces.Dict):
        return {key: _struct(child) for key, child in space.items()}
    return tuple(map(_struct, space)) if isinstance(space, gym.spaces.Tuple) else space


def assert_follows_the_script(scenario, outcome):
    moves = moves_of(scenario, 0, 1)
    assert sorted(outcome.steps) == [move.reward for move in moves]
    for episode, (_, truncated) in enumerate(scenario.endings):
        own = [move for move in moves if move.episode == episode]
        for t, move in enumerate(own):
            step, executed = outcome.steps[move.reward], outcome.executed[move.reward]
            is_last = move is own[-1]
            assert (step.t, step.info, step.logged) == (
                t,
                {"id": move.reward},
                move.logged is not None,
            )
            assert (step.terminated, step.truncated) == (
                is_last and not truncated,
                is_last and truncated,
            )
            assert scenario.action_space.contains(executed)
            stored = nested(step.action, outcome.shown_spaces[1])
            meant = on_the_envs_scale(scenario.action_space, stored, scenario.normalize)
            assert_close(meant, executed, "action")
            if not is_last and step.next_observation is not None:
                following = outcome.steps[own[t + 1].reward]
                assert_close(step.next_observation, following.observation, "next observation")


def assert_each_probability_is_its_actions(scenario, outcome):
    """SAC's density is left out: at the bounds, it depends on how RLlib clamps an action."""
    if (scenario.stack, scenario.algo) == ("old", "appo"):
        return  # Its batch holds the distribution alone.
    for reward, inputs in outcome.distributions.items():
        step = outcome.steps[reward]
        if scenario.algo not in ("dqn", "sac") and (scenario.explore or step.logged):
            stored = nested(step.action, outcome.shown_spaces[1])
            actions = tree.map_structure(lambda a: torch.as_tensor(np.array(a))[None], stored)
            expected = outcome.distribution(inputs[None]).logp(actions).detach().item()
            assert_close(step.action_logp, expected, "log-probability")


def assert_agree(scenario, path, outcome, first):
    is_local = path.inference == "local"
    if is_local and scenario.has_filter:
        return  # A client's statistics stand still between two updates.
    earlier = {move.reward for move in moves_of(scenario, 0)}
    assert outcome.distributions.keys() == first.distributions.keys()
    for reward, step in outcome.steps.items():
        assert_close(step.observation, first.steps[reward].observation, "observation")
        if step.logged or not scenario.explore:
            assert_close(outcome.executed[reward], first.executed[reward], "executed action")
            assert_close(step.action, first.steps[reward].action, "stored action")
        # A server sees a local client's logged steps later, when it has other weights.
        is_scored_later = is_local and step.logged and (reward in earlier or scenario.is_recurrent)
        if reward in first.distributions and not is_scored_later:
            assert_close(
                outcome.distributions[reward], first.distributions[reward], f"inputs on {path}"
            )


class Replay(gym.Env):
    """Shows these observations, whatever the actions, and pays the moves' rewards."""

    def __init__(self, scenario, moves):
        self.action_space = scenario.action_space
        self.observation_space = scenario.observation_space
        self._moves = moves

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return self._observe(), {}

    def step(self, action):
        self._t += 1
        is_over = self._t == len(self._moves)
        return self._observe(), self._moves[self._t - 1].reward, is_over, False, {}

    def _observe(self):
        return _ordered(self._moves[min(self._t, len(self._moves) - 1)].observation)


def _ordered(value):
    """The old stack pairs a dict's sorted keys with the space's own order."""
    if isinstance(value, dict):
        return OrderedDict((key, _ordered(part)) for key, part in value.items())
    return tuple(map(_ordered, value)) if isinstance(value, tuple) else value


def assert_as_rllibs_own_runner(scenario, first):
    """It is asked only where it takes the spaces as they are."""
    declared = scenario.observation_space, scenario.action_space
    if scenario.has_filter or first.shown_spaces != declared:
        return
    moves = [move for move in moves_of(scenario, 0) if move.episode == 0]
    config = scenario.config().environment(disable_env_checking=True)
    if scenario.stack == "new":
        config.environment(lambda _: Replay(scenario, moves))
        stock = build_quickly(SingleAgentEnvRunner, config=config)
    else:
        stock = RolloutWorker(
            env_creator=lambda _: Replay(scenario, moves),
            config=config,
            default_policy_class=config.algo_class.get_default_policy_class(config),
        )
    set_weights(stock, scenario.weights_seed, 1)
    sample = stock.sample()
    stock.stop()
    distributions = dict(distributions_in(sample))
    for theirs in sampled_steps(sample):
        ours = first.steps[theirs.reward]
        assert_close(ours.observation, theirs.observation, "observation")
        if not (scenario.explore or ours.logged):
            assert_close(ours.action, theirs.action, "action")
        if theirs.reward in distributions:
            assert_close(first.distributions[ours.reward], distributions[ours.reward], "inputs")


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:.*Overriding environment rllib", "ignore:Do not use the `random"
)
@pytest.mark.parametrize("algo", ["pg", "ppo", "dqn", "sac", "appo", "impala"])
@pytest.mark.parametrize("stack", ["new", "old"])
# An example builds eight runners, so shrinking one would take many minutes.
@settings(max_examples=max(4, settings().max_examples // 10), phases=[Phase.generate])
@given(data=st.data())
@pytest.mark.extended("old-sac", "old-appo", "old-impala", "old-pg")
def test_every_path_gives_the_same_training_data(stack, algo, data):
    assert_every_path_agrees(data.draw(scenarios(stack, algo)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Overriding environment rllib", "ignore:.*Box action space")
@pytest.mark.parametrize(
    "space",
    [gym.spaces.Box(np.float32([0, 3]), np.float32([1, 3])), gym.spaces.MultiDiscrete([9] * 16)],
    ids=["a part that is fixed", "no action is likely"],
)
def test_greedy_actions_agree_on_every_path(space):
    rounds = [[[Move(i, 0, None, 1 + i + 3 * half) for i in range(3)]] for half in range(2)]
    settings = {"explore": False, "normalize": True, "has_filter": False, "weights_seed": 0}
    script = {"rounds": rounds, "endings": [(0, False)] * 3}
    model, seen = {"fcnet_hiddens": [8]}, gym.spaces.Discrete(2)
    assert_every_path_agrees(Scenario("new", "ppo", space, seen, model, **settings, **script))


def expected_policy(scenario, path):
    if scenario.stack == "old":
        is_direct = not (path.callback == "step" or scenario.is_recurrent or scenario.has_filter)
        return "DirectModels" if is_direct else "OldStackPolicy"
    kind = "ConnectorPolicy" if path.callback == "step" else "DirectModules"
    return f"Agents{kind}" if path.many_agents else kind


def assert_every_path_agrees(scenario):
    first = follow(scenario, Path())
    assert first.policy == expected_policy(scenario, Path())
    assert_follows_the_script(scenario, first)
    assert_each_probability_is_its_actions(scenario, first)
    assert_as_rllibs_own_runner(scenario, first)
    for path in OTHER_PATHS:
        outcome = follow(scenario, path)
        assert outcome.policy == expected_policy(scenario, path)
        assert_follows_the_script(scenario, outcome)
        assert_each_probability_is_its_actions(scenario, outcome)
        assert_agree(scenario, path, outcome, first)
