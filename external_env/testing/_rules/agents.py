"""The rules on many agents: each one, in each role, is paid and gets its ending."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from external_env.testing._report import Result, note, passed, suspect
from external_env.testing._reported import ReportedEpisode
from external_env.testing._steps import Steps, reward_calls

_RULE, _AT = "rewards-reach-all", "log_returns"
_FEWEST_GAMES = 8

Episode = list[ReportedEpisode]
"""The agents' trajectories, in the order of their last actions."""


def check(groups: Sequence[Steps]) -> Iterator[Result]:
    trajectories = [each for steps in groups for each in steps.trajectories]
    if len({each.agent for each in trajectories}) < 2:
        return
    episodes: dict[int, Episode] = {}
    for each in sorted(trajectories, key=_last_move):
        if each.end is not None:
            episodes.setdefault(each.serial, []).append(each)
    shared = [episode for episode in episodes.values() if len(episode) > 1]
    yield from _vanished(shared)
    if back := [each for each in trajectories if each.late_requests]:
        yield suspect(
            "episodes-closed",
            "no request for an agent that has finished",
            f"{len(back):,} agents were asked for an action after their end, and got none",
            "Leave a finished agent out once its last observation is passed. An agent that comes "
            "back, or takes its place, needs a new id.",
            [*back[0].steps[-1].entries, back[0].late_requests[0]],
            subject="finished agents",
        )
    if any(steps.rewards.any() for steps in groups):
        yield from _by_name(trajectories)
        yield from _by_role(list(filter(_has_turns, shared)))
        yield passed(_RULE)


def _last_move(trajectory: ReportedEpisode) -> int:
    return trajectory.steps[-1].entries[0].order


def _has_turns(episode: Episode) -> bool:
    moves = [step.entries[0].order for each in episode for step in each.steps]
    return len(set(moves)) == len(moves)


def _is_paid(trajectory: ReportedEpisode) -> bool:
    return any(step.reward for step in trajectory.steps)


def _is_told_the_outcome(trajectory: ReportedEpisode, last_move: int) -> bool:
    return any(call.order > last_move for call in reward_calls(trajectory.steps[-1].entries))


def _by_name(trajectories: list[ReportedEpisode]) -> Iterator[Result]:
    counts: Counter[object] = Counter()
    paid: Counter[object] = Counter()
    for each in trajectories:
        counts[each.agent] += len(each.complete_steps)
        paid[each.agent] += sum(step.reward != 0 for step in each.complete_steps)
    usual = np.median([paid[agent] / count for agent, count in counts.items() if paid[agent]])
    for agent, count in counts.items():
        if not paid[agent] and usual * count >= 15:
            yield suspect(
                _RULE,
                "a reward for every agent",
                f"agent {agent!r} got none in {count:,} steps, while others did",
                "Its key is missing from the reward dict, or another agent gets its reward.",
                next(each for each in trajectories if each.agent == agent).steps[0].entries,
                _AT,
                str(agent),
            )


def _by_role(games: list[Episode]) -> Iterator[Result]:
    """In a game with turns, each name wins at times. So this compares roles, not names."""
    games = [game for game in games if any(map(_is_paid, game))]
    if len(games) < _FEWEST_GAMES:
        return
    calls = games[0][-1].steps[-1].entries
    last_moves = {game[-1].serial: _last_move(game[-1]) for game in games}
    roles = {
        "the last mover": [game[-1] for game in games],
        "the other players": [each for game in games for each in game[:-1]],
    }
    for role, own in roles.items():
        if not any(map(_is_paid, own)):
            wanted, actual = "the outcome for every player", f"{role} got 0 in {len(games):,} games"
            if all(_is_told_the_outcome(each, last_moves[each.serial]) for each in own):
                yield note(_RULE, wanted, actual, "A loss then counts as much as a draw.")
                return
            cause = (
                "Only one player is in the last reward dict. When the game ends, log every "
                "player's reward, the loser's too."
            )
            yield suspect(_RULE, wanted, actual, cause, calls, _AT, role)
            return
    outcomes = [[each.steps[-1].reward for each in game] for game in games]
    by_name = {frozenset((e.agent, sum(s.reward for s in e.steps)) for e in game) for game in games}
    if len(by_name) == 1 and len(games) >= 4 * _FEWEST_GAMES and len(set(outcomes[0])) > 1:
        yield suspect(
            "rewards-vary",
            "an outcome that depends on the game",
            f"each player got the same return in all {len(games):,} games",
            "The rewards go to fixed names. Pay whoever has won.",
            calls,
            _AT,
            "outcomes",
        )
    decided = [own for own in outcomes if min(own) < 0 < max(own)]
    if len(decided) >= max(_FEWEST_GAMES, len(games) / 2) and all(own[-1] < 0 for own in decided):
        yield suspect(
            _RULE,
            "the mover's own reward, under its own id",
            f"the last mover lost, and another player won, in all {len(decided):,} decided games",
            "The turn has passed on before the rewards are logged, so the mover gets the "
            "opponent's reward. If the last move really loses this game, accept the finding.",
            calls,
            _AT,
            "the last mover",
        )


def _vanished(episodes: list[Episode]) -> Iterator[Result]:
    """Finds agents that drop out of the dicts in mid-episode, and that nobody calls done."""
    gone = [
        each
        for episode in episodes
        for each in episode[:-1]
        if not each.is_marked_done
        and each.steps[-1].next_observation is each.steps[-1].observation
        and sum(step.entries[0].order > _last_move(each) for step in episode[-1].steps) >= 2
    ]
    # Whoever is paid for every other step should be for its last one too.
    harmed = [
        each
        for each in gone
        if each.is_truncated
        or [bool(reward_calls(step.entries)) for step in each.steps[-2:]] == [True, False]
    ]
    if len(harmed) >= 5:
        yield suspect(
            "episodes-closed",
            "a last reward and a done flag for an agent that leaves",
            f"{len(harmed):,} agents left in mid-episode without a done flag",
            "The agent is removed before its last step is reported. In that step's log_returns, "
            "give it its last reward, and True in multiagent_done_dict.",
            harmed[0].steps[-1].entries,
            _AT,
            "agents",
        )
