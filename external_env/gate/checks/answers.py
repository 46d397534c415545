"""Trains on problems whose answers are known, with RLlib's own class and with our recipe."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from external_env.env import ExternalEnv
from external_env.gate.catalogue import RECIPE, STOCK
from external_env.gate.checks import Verdict
from external_env.gate.checks._fixed_configs import stock, with_small_networks
from external_env.gate.checks._outputs import actions_of, logits_and_values, q_values
from external_env.gate.checks._repeatable import Training, training
from external_env.gate.results import CheckResult, CheckStatus
from external_env.rllib import recipe

_GAMMA = 0.5
_STATES = np.eye(3, dtype=np.float32)
# For each state and action: the reward, and the next state or None for a termination. In state 0,
# running a machine pays 1 until it is cut off, and breaking it pays 1.5. In state 1, waiting for
# state 2 is better than a small reward now.
_OUTCOMES = (((1.0, 0), (1.5, None)), ((0.2, None), (0.0, 2)), ((1.0, None), (0.0, None)))
_BEST_ACTIONS, _VALUES = (0, 1, 0), (1 / (1 - _GAMMA), _GAMMA, 1.0)
_WIDE_OPEN = 0.7
_TOLERANCE = 0.15

_OPEN_EPISODES, _BATCH = 8, 64
# A value that grows without bound passes through the right one, so the answer has to stay.
_RIGHT_IN_A_ROW = 4
# A sound run needs 10 to 30 iterations, and SAC about 8. A failure of RLlib's own is common and
# costs all that it is given, so that gets less.
_MOST_ITERATIONS = {RECIPE: 120, STOCK: 45}


class _Choices(ExternalEnv):
    """Has several episodes open, so that fragments end in mid-episode."""

    def __init__(self, config: Any) -> None:
        super().__init__(Discrete(2), Box(0, 1, (3,)), max_backlog=_BATCH)

    def run(self) -> None:
        for _ in zip(*map(self._play, range(_OPEN_EPISODES)), strict=True):
            pass

    def _play(self, number: int) -> Iterator[None]:
        while True:
            episode, state = self.start_episode(), (number := number + 1) % 3
            while True:
                reward, after = _OUTCOMES[state][self.get_action(episode, _STATES[state])]
                self.log_returns(episode, reward)
                yield
                if after in (None, state):
                    self.end_episode(episode, _STATES[state], truncated=after == state)
                    break
                state = after


class _Valve(ExternalEnv):
    """One step, which pays as much as the valve is opened."""

    def __init__(self, config: Any) -> None:
        super().__init__(Box(-1, 1, (1,)), Box(0, 1, (3,)), max_backlog=_BATCH)

    def run(self) -> None:
        while True:
            episode = self.start_episode()
            self.log_returns(episode, self.get_action(episode, _STATES[0])[0])
            self.end_episode(episode, _STATES[0])


def learned(stack: str, algo: str, whose: str) -> CheckResult:
    """``whose`` is ``"stock"`` or ``"recipe"``. Small networks and batches keep it short."""
    config = recipe(algo, stack=stack, seed=0).environment(_Valve if algo == "sac" else _Choices)
    config.training(gamma=_GAMMA, train_batch_size=_BATCH, train_batch_size_per_learner=_BATCH)
    config.reporting(min_sample_timesteps_per_iteration=_BATCH, min_time_s_per_iteration=0)
    if algo in ("dqn", "sac"):
        config.training(num_steps_sampled_before_learning_starts=_BATCH, n_step=1)
        config.training(target_network_update_freq=0).env_runners(rollout_fragment_length=16)
    else:
        config.env_runners(rollout_fragment_length=_BATCH)
    if algo == "ppo":
        config.training(minibatch_size=_BATCH, num_epochs=3)
    config = with_small_networks(config, algo, width=16)
    with training(stock(algo, config) if whose == STOCK else config, draws_at_random=True) as run:
        in_a_row, latest = 0, ""
        for iteration in range(_MOST_ITERATIONS[whose] // (3 if algo == "sac" else 1)):
            run.algo.train()
            run.batches.clear()
            wrong = "; ".join(_wrong_opening(run) if algo == "sac" else _wrong_choices(run, algo))
            in_a_row, latest = 0 if wrong else in_a_row + 1, wrong or latest
            if in_a_row == _RIGHT_IN_A_ROW:
                return CheckResult(CheckStatus.PASSED, f"after {iteration + 1} iterations")
    raise Verdict(latest)


def _wrong_opening(run: Training) -> Iterator[str]:
    greedy = actions_of(run.algo, _STATES[:1]).item()
    learned = np.median(actions_of(run.algo, _STATES[[0] * 2000], explore=True))
    if learned < _WIDE_OPEN:
        yield f"the usual opening is {learned:.2f}, although a wider one pays more"
    elif abs(greedy - learned) > _TOLERANCE / 2:
        yield f"the greedy action is {greedy:.2f}, but the one that was learned is {learned:.2f}"


def _wrong_choices(run: Training, algo: str) -> Iterator[str]:
    if algo == "dqn":
        owner = run.networks()["default_policy"] if run.is_new else run.algo.get_policy()
        unit = getattr(getattr(owner, "reward_scale", None), "unit", 1)
        values = q_values(run, _STATES).max(axis=1) * float(unit)
    else:
        values = logits_and_values(run, _STATES)[1]
    names = "before a truncation", "before a later reward", "before a termination"
    for name, action, best, value, right in zip(
        names, actions_of(run.algo, _STATES), _BEST_ACTIONS, values, _VALUES, strict=True
    ):
        if abs(value - right) > _TOLERANCE:
            yield f"the value {name} is {value:.2f}, not {right:g}"
        elif action != best:
            yield f"the action {name} is not the best one"
