"""The rules that change one action of a run, and look at where and when that shows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from external_env._spaces.spaces import Agent
from external_env.testing._call_log import Entry
from external_env.testing._control import Place
from external_env.testing._replay import Difference, Replays
from external_env.testing._report import Result, passed, suspect
from external_env.testing._rules import actions, rewards
from external_env.testing._steps import LONGEST_DELAY, Steps

_CHANGES = 20
_SPAN_OF_FLEETS = 1000


@dataclass(frozen=True)
class _Effect:
    """What one changed action has changed. A delay counts steps, and ``None`` means never."""

    place: Place
    calls: list[Entry]
    observation_delay: int | None
    reward_delay: int | None
    foreign: set[str]
    """Whether it changed the ``"reward"`` or the ``"observation"`` of another trajectory."""
    changes_a_state: bool
    pays_only_others: bool
    """Whether, at any time, it changed the rewards of a concurrent episode and never its own."""


def check(replays: Replays) -> Iterator[Result]:
    asked = [
        (step.entries[0].order, Place(*key, t))
        for key, each in replays.trajectories.items()
        for t, step in enumerate(each.complete_steps)
        if not step.is_logged
    ]
    places = [place for _, place in sorted(asked, key=lambda pair: pair[0])]
    at_once, declared = replays.at_once, replays.groups[0].delay
    # A mix-up of ids may begin only when the first episodes have been replaced.
    span = 150 + 2 * at_once + (_SPAN_OF_FLEETS if at_once > 2 else 0)
    picks = np.random.default_rng(0).permutation(min(len(places), span))
    more_steps = (LONGEST_DELAY + declared) * at_once
    tried = (_change_one(replays, places[i], more_steps) for i in picks)
    effects = list(itertools.islice(filter(None, tried), _CHANGES))
    yield from _stay_home(effects)
    yield from _unseen_agents(replays, effects)
    if not (seen := [each for each in effects if each.observation_delay is not None]):
        return
    delay = min(each.observation_delay or 0 for each in seen)
    if delay and len(seen) >= 4:
        yield actions.timing(delay, declared, f"each of {len(seen)} changed actions", seen[0].calls)
        return
    yield passed("actions-on-time")
    paid = [each.reward_delay for each in effects if each.reward_delay is not None]
    if len(paid) >= 3 and all(paid):
        for steps in filter(_pays_for_the_state_before, replays.groups):
            actual = "a changed action shows in the next observation, but only in later rewards"
            yield rewards.late_reward(steps, actual)


def _pays_for_the_state_before(steps: Steps) -> bool:
    """A reward may also be slow because the action moves a speed, and the position is paid for."""
    if (rows := steps.is_midway).sum() < 50:
        return False
    before, after = (
        steps.unexplained(each, steps.rewards, rows)
        for each in (steps.observations, steps.next_observations)
    )
    return bool(before < 0.5 * min(after, 1))


def _change_one(replays: Replays, place: Place, more_steps: int) -> _Effect | None:
    found = replays.with_one_change(place, more_steps)
    if found is None:
        return None
    own = found.pop(place[:2], Difference())
    calls = replays.step_at(place).entries
    # Only the others' steps that were under way can have been changed directly.
    done_at = calls[-1].order
    foreign, paid_elsewhere = set(), []
    for key, other in found.items():
        steps = replays.trajectories[key].steps
        began = [t for t, step in enumerate(steps) if step.entries[0].order < done_at]
        # Agents with other spaces have other roles, and one may be there to inform another.
        if replays.layouts_of(key[1]) != replays.layouts_of(place.agent):
            continue
        if (
            began
            and key[0] != place.episode
            and other.reward is not None
            and other.observation is None
        ):
            paid_elsewhere.append(key)
        # A move in a game with turns is meant to change what the opponent sees next.
        is_with_it = key[0] == place.episode and any(steps[t].entries[0] is calls[0] for t in began)
        is_opponent = key[0] == place.episode and not is_with_it
        if other.observation and other.observation - 1 in began and not is_opponent:
            foreign.add("observation")
        # Where the other's state has changed too, its reward may follow from that.
        if other.reward in began and (
            is_with_it or (other.observation or np.inf) > (other.reward or 0) + 1
        ):
            foreign.add("reward")
    return _Effect(
        place,
        calls,
        None if own.observation is None else max(0, own.observation - 1 - place.t),
        None if own.reward is None else max(0, own.reward - place.t),
        foreign,
        any(each.size for each in [own, *found.values()]),
        own.reward is None and bool(paid_elsewhere),
    )


def _stay_home(effects: list[_Effect]) -> Iterator[Result]:
    """A mix-up may touch only some of the ids, so each agent is also judged alone."""
    groups = [effects, *_by_agent(effects).values()]
    for what, own in itertools.product(("reward", "observation"), groups):
        at_home = [each for each in own if getattr(each, f"{what}_delay") == 0]
        astray = [each for each in own if what in each.foreign and each not in at_home]
        # Episodes share at most a random generator, but agents share a world.
        is_between_episodes = all(each.place.agent is None for each in own)
        least = max(3, (0.5 if is_between_episodes else 1.5) * len(at_home))
        # In an auction, some of a bidder's changes move only the price that the winner pays.
        if len(astray) >= (least if own is effects else max(4, 0.8 * len(own))):
            yield suspect(
                "effects-stay-home",
                f"a changed action changes its own {what}",
                f"{len(astray)} of {len(own)} changed only the {what} of another episode or agent",
                "Ids are paired with the wrong actions, observations or rewards. In a game with "
                "turns, log the mover's reward before the turn passes on.",
                astray[0].calls,
                "log_returns" if what == "reward" else "",
            )
            return
    astray = [each for each in effects if each.pays_only_others]
    if len(astray) >= max(4, 3 * sum(each.reward_delay is not None for each in effects)):
        yield suspect(
            "effects-stay-home",
            "a changed action changes its own rewards",
            f"{len(astray)} of {len(effects)} changed only the rewards of another episode",
            "Rewards are logged under the id of another episode that is open.",
            astray[0].calls,
            "log_returns",
        )
        return
    paid = [each for each in effects if each.place.agent is None and each.reward_delay == 0]
    if 3 <= len(paid) <= 0.6 * len(effects) and all("reward" in each.foreign for each in paid):
        yield suspect(
            "effects-stay-home",
            "a changed action changes its own reward",
            f"{len(paid)} of {len(effects)} changed the reward of other episodes too, and the rest "
            "did not change their own",
            "All episodes get the reward of one, as when a variable is left over from an earlier "
            "loop. Log each episode's own.",
            paid[0].calls,
            "log_returns",
        )
    elif effects:
        yield passed("effects-stay-home")


def _by_agent(effects: list[_Effect]) -> dict[Agent, list[_Effect]]:
    grouped: dict[Agent, list[_Effect]] = {}
    for each in effects:
        grouped.setdefault(each.place.agent, []).append(each)
    return grouped


def _unseen_agents(replays: Replays, effects: list[_Effect]) -> Iterator[Result]:
    """Of agents that are alike, one's actions show in the observations, and another's never do."""
    by_agent = _by_agent(effects)
    seen = [agent for agent, own in by_agent.items() if any(e.changes_a_state for e in own)]
    for agent, own in by_agent.items():
        is_alike = any(replays.layouts_of(agent) == replays.layouts_of(other) for other in seen)
        paid = [each for each in own if each.reward_delay is not None]
        if is_alike and agent not in seen and len(paid) >= 3:
            yield suspect(
                "effects-stay-home",
                "a changed action changes its own observation",
                f"{len(paid)} changed actions of {agent!r} changed its rewards, and no observation",
                "The agent gets another agent's observation. Read each one's own.",
                paid[0].calls,
                subject=str(agent),
            )


def check_resets(replays: Replays, steps: Steps) -> Iterator[Result]:
    """Changes an action near the end of an episode, and looks at the episode that follows."""
    if len(pairs := steps.successors) < 4:
        return
    last_rows, first_rows = steps.seams
    ends = steps.next_observations[last_rows][:, ~steps.is_clock]
    starts = steps.observations[first_rows][:, ~steps.is_clock]
    if steps.is_cut[pairs[:, 0]].all() and np.array_equal(ends, starts):
        yield passed("episodes-reset")  # It is one process, cut into episodes.
        return
    with np.errstate(all="ignore"):
        correlations = np.array(
            [np.corrcoef(a, b)[0, 1] for a, b in zip(ends.T, starts.T, strict=True)]
        )
    is_carried = np.abs(correlations) > max(0.3, np.tanh(4 / np.sqrt(len(pairs) - 3)))
    # Another action may use more random numbers, and so change all that follows. That would show
    # in a random first observation, though not in that of a player who moves later.
    opens = _opens_its_episode(replays, steps)
    openings = starts[opens[pairs[:, 1]]]
    has_random_start = len(openings) and np.ptp(openings, axis=0).any()
    leaks, at_once = [], replays.at_once
    for before, after in pairs[:6]:
        ended, following = steps.trajectories[before], steps.trajectories[after]
        place = Place(ended.serial, ended.agent, max(0, len(ended.steps) - 2))
        found = replays.with_one_change(place, 10 * at_once + 10) or {}
        if next_one := found.get((following.serial, following.agent)):
            is_seen = next_one.observation == 0
            if (is_carried.any() and is_seen) or (
                has_random_start and opens[after] and not is_seen and at_once <= 2
            ):
                leaks.append((ended, following))
    if len(leaks) < 2:
        yield passed("episodes-reset")
        return
    labels = np.array(steps.columns.labels)[~steps.is_clock][is_carried]
    yield suspect(
        "episodes-reset",
        "an episode that does not depend on the actions of the one before",
        f"changing one of those actions changed {labels[0] if len(labels) else 'the next episode'}",
        "Part of the simulator's state, or of the loop's, is not reset between episodes.",
        [leaks[0][0].steps[-1].entries[-1], *leaks[0][1].steps[0].entries[:1]],
    )


def _opens_its_episode(replays: Replays, steps: Steps) -> np.ndarray:
    """For each trajectory, whether it has a part in its episode's first action."""
    firsts: dict[int, float] = {}
    for each in filter(lambda own: own.steps, replays.trajectories.values()):
        firsts[each.serial] = min(firsts.get(each.serial, np.inf), each.steps[0].entries[0].order)
    return np.array(
        [e.steps[0].entries[0].order == firsts.get(e.serial) for e in steps.trajectories]
    )
