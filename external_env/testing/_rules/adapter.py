"""The rules that compare what an adapter reported with what the instrumented envs really did.

That the reported steps are the ones in the batches is the serving rules' part.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tree

from external_env.testing._call_log import Entry, show
from external_env.testing._probe import Probes
from external_env.testing._report import Result, Status, failed, passed
from external_env.testing._reported import ReportedEpisode, ReportedStep
from mock_envs import Transition

_ALTERED = "The adapter changes the observation, or passes something else in its place."


def check(reported: list[ReportedEpisode], probes: Probes) -> Iterator[Result]:
    yield from _seeds(probes)
    claims: dict[int, ReportedEpisode] = {}
    all_in_step = True
    for episode in reported:
        if not episode.steps:
            continue
        first = episode.steps[0]
        position = probes.position(first.observation)
        if position is None or position[1] != 0 or position[0] in claims:
            all_in_step = False
            yield _bad_start(episode, probes, claims)
            continue
        claims[position[0]] = episode
        for t, step in enumerate(episode.complete_steps):
            comparison = _Comparison(step, position[0], t, probes)
            # Once the two are out of step, whatever else differs is only a consequence.
            if (problem := comparison.misalignment()) is not None:
                all_in_step = False
                yield problem
                break
            yield from comparison.results()
    if all_in_step:
        yield from _left_behind(claims, probes)


def _seeds(probes: Probes) -> Iterator[Result]:
    first_use: dict[int, Entry] = {}
    for number in sorted(probes.env_of_episode):
        reset = probes.resets[number]
        seed = reset.arguments["seed"]
        if seed is not None and first_use.setdefault(seed, reset) is not reset:
            yield failed(
                "seeds-once",
                "each env is seeded once, with a seed of its own",
                f"two episodes were reset with seed={seed}",
                "They replay the same scenario. Pass a seed only to each env's first reset().",
                [first_use[seed], reset],
            )
            return
    if len(probes.env_of_episode) > 1:
        yield passed("seeds-once")


def _bad_start(
    episode: ReportedEpisode, probes: Probes, claims: dict[int, ReportedEpisode]
) -> Result:
    first = episode.steps[0]
    position = probes.position(first.observation)
    calls = [episode.start, first.entries[0]]
    cause = "The result of reset() is not used, or the episode was ended too early."
    if position is None:
        cause = _ALTERED
    elif position[1] == 0:
        calls.append(claims[position[0]].steps[0].entries[0])
        cause = "Two episodes start from one observation: it is stale, or is reported twice."
    wanted = "an episode starts with the observation from reset()"
    return failed("observations-match", wanted, show(first.observation), cause, (calls))


def _left_behind(claims: dict[int, ReportedEpisode], probes: Probes) -> Iterator[Result]:
    """Finds episodes that the adapter has moved on from, without ending or even starting them."""
    numbers_by_env = defaultdict(list)
    for number, env in sorted(probes.env_of_episode.items()):
        numbers_by_env[env].append(number)
    for numbers in numbers_by_env.values():
        reported = [number for number in numbers if number in claims]
        # The latest two may still have been under way when the env was closed.
        for number in numbers[: numbers.index(reported[-2])] if len(reported) > 1 else ():
            last_step = probes.step_entries[number, len(probes.episodes[number]) - 1]
            if number not in claims:
                yield failed(
                    "steps-match",
                    "every episode of the env is reported",
                    f"no call was made for episode {number}",
                    "The adapter plays some episodes without telling the trainer.",
                    ([last_step]),
                )
            elif claims[number].end is None:
                following = claims[min(n for n in reported if n > number)]
                yield failed(
                    "episodes-end",
                    "end_episode after the env's last step",
                    "the episode was left open",
                    "end_episode is missing, perhaps for one of terminated and truncated.",
                    ([*claims[number].steps[-1].entries, last_step, following.start]),
                )


@dataclass(frozen=True)
class _Comparison:
    """Step ``t`` as the adapter reported it, and as the env took it in episode ``number``."""

    reported: ReportedStep
    number: int
    t: int
    probes: Probes

    @property
    def _history(self) -> list[Transition]:
        return self.probes.episodes[self.number]

    @property
    def _real(self) -> Transition:
        return self._history[self.t]

    def misalignment(self) -> Result | None:
        reported = self.reported
        stepped = self.probes.step_entries.get((self.number, self.t))
        position = self.probes.position(reported.next_observation)
        is_foreign = position is not None and position[0] != self.number
        if not is_foreign and (stepped is None or stepped.order > reported.entries[-1].order):
            return self._failed(
                "steps-match",
                "one env.step() for each action",
                "an action that was never executed",
                "get_action and log_action are both called for one step. Call only the one whose "
                "action you execute.",
            )
        if stepped is None:
            return self._crossed(f"observation {show(reported.next_observation)}")
        if (self._real.terminated or self._real.truncated) and not reported.is_last:
            return self._failed(
                "episodes-end",
                "end_episode after the env's last step",
                "the episode went on",
                "end_episode is missing, perhaps for one of terminated and truncated.",
            )
        if position == (self.number, self.t + 1):
            return None
        wanted, actual = show(self._real.next_observation), show(reported.next_observation)
        if position is not None and not is_foreign and position[1] > self.t + 1:
            cause = "The env takes steps that are not reported."
            return self._failed("steps-match", f"{wanted} next", actual, cause)
        if reported.is_last:
            cause = _ALTERED if position is None else "It is the one from before the last step."
            if is_foreign:
                cause = "It is from the next episode: call end_episode before you use reset()'s."
            return self._failed("final-observation", wanted, actual, cause)
        if is_foreign:
            return self._crossed(f"observation {actual}")
        cause = _ALTERED if position is None else "It is stale: step()'s observation is not used."
        return self._failed("observations-match", wanted, actual, cause)

    def results(self) -> Iterator[Result]:
        reward = self._reward()
        yield from map(passed, ["steps-match", "observations-match"])
        yield from (self._action(), reward)
        if reward.status is Status.PASSED:
            yield passed("episodes-separate")
        if self.reported.is_last:
            yield from map(passed, ["final-observation", "episodes-end"])
            yield self._ending()

    def _action(self) -> Result:
        reported, executed = tree.flatten(self.reported.action), tree.flatten(self._real.action)
        if np.allclose(
            np.hstack(list(map(np.ravel, reported))), np.hstack(list(map(np.ravel, executed)))
        ):
            return passed("actions-match")
        return self._failed(
            "actions-match",
            f"env.step({show(self.reported.action)})",
            f"env.step({show(self._real.action)})",
            "The action is changed, replaced or stale. If you override the policy, call log_action "
            "with what you execute, and not get_action.",
        )

    def _reward(self) -> Result:
        reported, real = self.reported.reward, self._real.reward
        if math.isclose(reported, real, rel_tol=1e-6):
            return passed("rewards-match")
        so_far = [step.reward for step in self._history[: self.t + 1]]
        previous = so_far[-2] if self.t else None
        causes: dict[float | None, str] = {
            previous: "It is the step before's: log each reward before the next action.",
            sum(so_far): "It is the running total: log each step's own reward.",
            2 * real: "It is logged twice: rewards add up.",
            0.0: "It is dropped, or logged late: log it before the next action or end_episode.",
        }
        if reported not in causes and self._is_another_envs_reward(reported):
            return self._crossed(f"reward {reported:g}")
        cause = causes.get(
            reported, "The adapter changes the reward, or adds another step's to it."
        )
        return self._failed("rewards-match", f"reward {real:g}", f"reward {reported:g}", cause)

    def _is_another_envs_reward(self, reward: float) -> bool:
        envs = self.probes.env_of_episode
        return any(
            step.reward == reward
            for number, env in envs.items()
            if env != envs[self.number]
            for step in self.probes.episodes[number]
        )

    def _ending(self) -> Result:
        # An adapter may cut an episode short, as long as it calls that truncation.
        if self.reported.is_truncated != self._real.terminated:
            return passed("endings-match")
        return self._failed(
            "endings-match",
            f"truncated={not self._real.terminated}",
            f"truncated={self.reported.is_truncated}",
            "Pass truncated=not terminated to end_episode: the learner bootstraps from a truncated "
            "episode, and only from that. An env may set both flags at once.",
        )

    def _crossed(self, what: str) -> Result:
        return self._failed(
            "episodes-separate",
            f"a value of the env's episode {self.number}",
            f"{what}, of another episode",
            "Episode ids and envs are paired up wrongly.",
        )

    def _failed(self, rule: str, expected: str, actual: str, cause: str) -> Result:
        stepped = self.probes.step_entries.get((self.number, self.t))
        return failed(
            rule, expected, actual, cause, (filter(None, [*self.reported.entries, stepped]))
        )
