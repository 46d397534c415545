"""What an expert would look for in a run. ``docs/diagnosis.md`` has a row for each finding."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from external_env._diagnosis.measurement import Measurement, coarsened, pool
from external_env._messages import number

# A difference counts if it is so many times its standard error.
_SIGNIFICANT = 2.5
FEWEST_STRETCHES, _FEWEST_EPISODES = 5, 10
# Without a step budget, a return is given so many steps to rise.
_PATIENCE = 30_000
_EARLY_STEPS = 5000
_LEAST_EXPLORATION = 0.12
_LEAST_DIVERGENCE = 1e-5


@dataclass(frozen=True)
class RunFinding:
    id: str
    message: str
    """The evidence, and what to try."""


@dataclass(frozen=True)
class Learner:
    """What the findings depend on of a run's config."""

    gamma: float = 0.99
    needs_own_actions: bool = True
    normalizes: bool = True
    scales_rewards: bool = True
    is_warm_started: bool = False


class _Evidence:
    """A run's measurements, and the stretches of them that the findings compare."""

    def __init__(self, stretches: Sequence[Measurement], learner: Learner, is_due: bool) -> None:
        self.learner, self.is_due, self.stretches = learner, is_due, stretches
        self.whole, self.tenths = pool(stretches), coarsened(stretches, 10)
        self.late = pool(self.tenths[-2:])
        self.has_episodes = self.whole.episodes >= _FEWEST_EPISODES
        self.what = "return" if self.has_episodes else "reward of a step"

    @functools.cached_property
    def scores(self) -> list[Measurement]:
        """The run's returns in up to ten stretches. If few episodes end, rewards stand for them."""
        stretches = self.stretches
        if not self.has_episodes:
            stretches = [
                replace(m, episodes=1, return_mean=m.reward_mean, return_square=m.reward_mean**2)
                for m in stretches
                if m.reward_mean is not None
            ]
        count = min(10, sum(each.episodes for each in stretches) // 3)
        is_policys = (self.whole.own_share or 0) >= 0.2
        return (
            [each for each in coarsened(stretches, count) if each.episodes]
            if is_policys and count > 1
            else []
        )

    @functools.cached_property
    def is_flat(self) -> bool:
        """Whether the return has had its time, and at no point rose above its start."""
        if not (self.is_due and len(self.scores) > 1):
            return False
        if self.is_frozen:  # Whatever its return did was chance.
            return True
        start = next(each for each in self.stretches if each.episodes or not self.has_episodes)
        firsts = [self.scores[0], *[start] * (start.episodes > 2)]
        laters = [pool(self.scores[i:]) for i in range(1, len(self.scores))]
        halves = pool(self.scores[-2:]), pool(self.scores[: len(self.scores) // 2])
        return not any(_exceeds(*pair) for pair in [*itertools.product(laters, firsts), halves])

    @functools.cached_property
    def is_frozen(self) -> bool:
        moves = self.series("divergence")
        return bool(len(moves) and moves.max() < _LEAST_DIVERGENCE)

    def series(self, name: str, stretches: Sequence[Measurement] | None = None) -> np.ndarray:
        values = (getattr(each, name) for each in stretches or self.stretches)
        return np.array([each for each in values if each is not None])


def _exceeds(one: Measurement, other: Measurement) -> bool:
    return _mean(one) - _mean(other) > _margin(one, other) + 1e-9 * abs(_mean(other))


def _margin(one: Measurement, other: Measurement) -> float:
    return _SIGNIFICANT * math.hypot(one.return_error, other.return_error)


def _mean(stretch: Measurement) -> float:
    return stretch.return_mean or 0.0


def _return_collapsed(run: _Evidence) -> str | None:
    if len(run.scores) < FEWEST_STRETCHES:
        return None
    first, best, last = run.scores[0], max(run.scores, key=_mean), pool(run.scores[-2:])
    lost, gained = _mean(best) - _mean(last), _mean(best) - _mean(first)
    has_been_good = run.learner.is_warm_started or _exceeds(best, first)
    if not (run.is_due and has_been_good and _exceeds(best, last) and lost > 0.7 * gained):
        return None
    if best is first and lost < 2 * _margin(best, last):
        return None
    return (
        f"The {run.what} reached {number(_mean(best))} and has fallen to {number(_mean(last))}. "
        "Lower lr, and keep the best checkpoint with --eval-every."
    )


def _return_flat(run: _Evidence) -> str | None:
    may_be_good = run.learner.is_warm_started and not run.is_frozen
    if not run.is_flat or may_be_good or _return_collapsed(run):
        return None
    first, last = run.scores[0], pool(run.scores[1:][-2:])
    advice = (
        "No update has moved the policy by more than a thousandth of what is usual. Raise lr."
        if run.is_frozen
        else f"Chance could hide a gain of {number(_margin(first, last))}, which `external-env "
        "evaluate --against random` would show. Any other finding is a likely cause. Run "
        "`external-env check` on the loop, and then try more steps or another lr."
    )
    return (
        f"The policy has learned nothing that shows: the {run.what} went from "
        f"{number(_mean(first))} to {number(_mean(last))} in {run.whole.steps:,} steps. {advice}"
    )


def _rewards_constant(run: _Evidence) -> str | None:
    mean, square = run.whole.reward_mean or 0.0, run.whole.reward_square or 0.0
    is_constant = square - mean**2 <= 1e-12 * square
    if not (run.is_due and is_constant and (mean == 0 or run.whole.return_error == 0)):
        return None
    return (
        f"All {run.whole.steps:,} steps paid {number(mean)}, whatever was done, so there is "
        "nothing to learn from. Check that the loop calls log_returns, or reward progress towards "
        "the goal."
    )


def _critic_explains_nothing(run: _Evidence) -> str | None:
    explained = run.series("explained_variance", run.tenths)
    has_states = run.whole.observation_spread and (run.whole.episode_length or 2) > 1
    if not (run.is_due and has_states and len(explained) >= FEWEST_STRETCHES):
        return None
    # A critic's own values are part of its targets, so even an untrained one explains a little.
    if np.sort(explained)[-2] > 0.3 or _rewards_constant(run):
        return None
    # Where the returns are mostly luck, a sound critic explains about 0, and the policy learns.
    if np.median(explained) > (0.05 if run.is_flat else -0.03):
        return None
    return (
        f"The critic explains {max(0, np.median(explained)):.0%} of the variance of the returns, "
        "so every update is mostly noise. Leave scale_rewards, vf_loss_coeff and vf_clip_param at "
        "their defaults. If they are, the observation may lack what the rewards depend on."
    )


def _values_diverge(run: _Evidence) -> str | None:
    values, gamma = run.series("value"), run.learner.gamma
    horizon = 1 / (1 - gamma) if gamma < 1 else 2 * (run.whole.episode_length or run.whole.steps)
    most = (run.whole.largest_reward or 0) * horizon
    late = abs(values[len(values) // 2 :])
    # A new network's own outputs, of about 1, are no divergence.
    if not (
        most and len(values) >= FEWEST_STRETCHES and late.max() > 3 * max(most, abs(values[0]))
    ):
        return None
    return (
        f"The critic's values have reached {number(late.max())} in size, although the rewards "
        f"cannot add up to more than {number(most)}. Lower lr or gamma, or update the target "
        "network less often."
    )


def _entropy_gone(run: _Evidence) -> str | None:
    steps = 0
    for i, each in enumerate(run.stretches):
        steps += round(each.steps * (each.own_share or 0))
        if each.exploration is None or each.exploration > _LEAST_EXPLORATION:
            continue
        later = run.series("exploration", run.stretches[i:])
        is_early = steps <= _EARLY_STEPS and steps <= run.whole.steps / 3
        # An easy problem is solved at once, and then nothing is left to explore.
        is_solved = i > 0 and not run.is_flat and (run.whole.episode_length or 2) <= 5
        if not is_early or is_solved or np.median(later) > _LEAST_EXPLORATION:
            return None
        cause = "A clone of a rule has almost none. " * run.learner.is_warm_started
        return (
            f"After only {steps:,} steps the policy had all but stopped exploring, with an entropy "
            f"of {number(each.entropy or 0)}, so it cannot find anything better. {cause}Raise "
            "entropy_coeff, or lower lr."
        )
    return None


def _actions_at_bound(run: _Evidence) -> str | None:
    if (share := run.late.bound_share or 0) < 0.75:
        return None
    return (
        f"A continuous action sits at one of its bounds in {share:.0%} of the latest steps. If "
        "that is not the best thing to do, check the reward's sign and lower lr. If it is, the "
        "bound may be too tight."
    )


def _actions_constant(run: _Evidence) -> str | None:
    share, has_failed = run.late.commonest_share or 0, run.is_flat or _return_collapsed(run)
    if not (share >= 0.95 and has_failed and run.whole.observation_spread):
        return None
    return (
        f"The policy takes the same action in {share:.0%} of the latest steps, whatever it "
        "observes. Lower lr, and check that the observation shows what the best action depends on."
    )


def _updates_too_large(run: _Evidence) -> str | None:
    moves = run.series("divergence")
    # After one huge update, a policy may be too certain to move again.
    if not (len(moves) and (moves[:FEWEST_STRETCHES].max() > 0.5 or np.median(moves) > 0.1)):
        return None
    return (
        f"An update has moved the policy by a KL divergence of {number(moves.max())}, where 0.01 "
        "is usual. Lower lr or num_epochs."
    )


def _observations_unscaled(run: _Evidence) -> str | None:
    size = run.whole.observation_size or 1
    if run.learner.normalizes or 0.01 <= size <= 50:
        return None
    return (
        f"The largest numbers in the observations are about {number(size)}, and a network learns "
        "from numbers near 1. Turn normalize on, or scale them for a network of your own."
    )


def _rewards_unscaled(run: _Evidence) -> str | None:
    size = math.sqrt((run.whole.reward_square or 0) / (run.whole.paid_share or 1))
    if run.learner.scales_rewards or not size or 0.003 <= size <= 100:
        return None
    return (
        f"A typical reward is {number(size)} in size, and a critic learns from rewards near 1. "
        "Turn scale_rewards on, or scale them for a network of your own."
    )


def _horizon_too_short(run: _Evidence) -> str | None:
    gamma, length = run.learner.gamma, run.whole.episode_length or 0
    horizon, paid = 1 / (1 - gamma) if gamma < 1 else math.inf, run.whole.paid_share or 0
    if paid and (run.whole.paid_at_end_share or 0) >= 0.8 * paid and length > 4 * horizon:
        wait = f"The rewards come at the end of episodes of {number(length)} steps"
    elif run.is_flat and horizon <= 5 and length > 10 * horizon:
        wait = f"Episodes have {number(length)} steps"
    else:
        return None
    return (
        f"{wait}, but with gamma={gamma:g} the learner looks only {number(horizon)} steps ahead. "
        f"Set gamma to about {1 - 1 / length:.{math.ceil(math.log10(length)) + 1}f}."
    )


def _few_own_actions(run: _Evidence) -> str | None:
    share = run.whole.own_share
    if share is None or not run.learner.needs_own_actions:
        return None
    if max(share, run.late.own_share or 0) > 0.2:
        return None
    return (
        f"The policy chose only {share:.0%} of the actions, and this algorithm learns from no "
        "others. Let it act more often, or use dqn or sac, which learn from logged actions too."
    )


def _trainer_waits(run: _Evidence) -> str | None:
    whole, late = run.whole, run.late
    is_slow = all(m.waiting_s > max(0.8 * m.seconds, 0.005 * m.steps) for m in (whole, late))
    if not (is_slow and whole.seconds > 10):
        return None
    return (
        f"The trainer spent {min(1, whole.waiting_s / whole.seconds):.0%} of its time waiting for "
        f"steps, which came at {number(whole.steps / whole.seconds)} a second. Run more copies of "
        "the simulator, as with --runners, or get more out of each step with dqn or sac."
    )


_RULES: list[Callable[[_Evidence], str | None]] = [
    _return_flat,
    _return_collapsed,
    _rewards_constant,
    _critic_explains_nothing,
    _values_diverge,
    _entropy_gone,
    _actions_at_bound,
    _actions_constant,
    _updates_too_large,
    _observations_unscaled,
    _rewards_unscaled,
    _horizon_too_short,
    _few_own_actions,
    _trainer_waits,
]
IDS = [rule.__name__.strip("_").replace("_", "-") for rule in _RULES]


def diagnose(
    stretches: Sequence[Measurement], learner: Learner, steps_left: float = 0
) -> list[RunFinding]:
    """Returns nothing for a healthy run, and for one that is too short to judge.

    Args:
        steps_left: What remains of the step budget. A run that has far to go may still improve.
    """
    if len(stretches) < FEWEST_STRETCHES:
        return []
    steps = sum(each.steps for each in stretches)
    run = _Evidence(stretches, learner, steps_left <= steps / 4 or steps >= _PATIENCE)
    pairs = zip(IDS, _RULES, strict=True)
    return [RunFinding(name, message) for name, rule in pairs if (message := rule(run))]
