"""The rules that compare what an adapter reported with what the instrumented envs really did.

That the reported steps are the ones in the batches is the serving rules' part.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tree

from external_env.testing._probe import Probes
from external_env.testing._report import Result, Status, failed, passed
from external_env.testing._timeline import show, trace
from external_env.testing._told import ToldEpisode, ToldStep
from mock_envs import Transition

_ALTERED = "The adapter changes the observation, or passes something else in its place."


def judge(told: list[ToldEpisode], probes: Probes) -> Iterator[Result]:
    claims: dict[int, ToldEpisode] = {}
    all_in_step = True
    for episode in told:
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


def _bad_start(episode: ToldEpisode, probes: Probes, claims: dict[int, ToldEpisode]) -> Result:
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
    return failed("observations-match", wanted, show(first.observation), cause, trace(calls))


def _left_behind(claims: dict[int, ToldEpisode], probes: Probes) -> Iterator[Result]:
    """Finds episodes that the adapter has moved on from, without ending or even starting them."""
    numbers_by_env = defaultdict(list)
    for number, env in sorted(probes.env_of_episode.items()):
        numbers_by_env[env].append(number)
    for numbers in numbers_by_env.values():
        reported = [number for number in numbers if number in claims]
        # The latest two may still have been under way when the env was closed.
        for number in numbers[: numbers.index(reported[-2])] if len(reported) > 1 else ():
            last_step = probes.step_entries[number, len(probes.ledger.episodes[number]) - 1]
            if number not in claims:
                yield failed(
                    "steps-match",
                    "every episode of the env is reported",
                    f"no call was made for episode {number}",
                    "The adapter plays some episodes without telling the trainer.",
                    trace([last_step]),
                )
            elif claims[number].end is None:
                following = claims[min(n for n in reported if n > number)]
                yield failed(
                    "episodes-end",
                    "end_episode after the env's last step",
                    "the episode was left open",
                    "end_episode is missing, perhaps for one of terminated and truncated.",
                    trace([*claims[number].steps[-1].entries, last_step, following.start]),
                )


@dataclass(frozen=True)
class _Comparison:
    """Step ``t`` as the adapter told it, and as the env took it in episode ``number``."""

    told: ToldStep
    number: int
    t: int
    probes: Probes

    @property
    def _history(self) -> list[Transition]:
        return self.probes.ledger.episodes[self.number]

    @property
    def _real(self) -> Transition:
        return self._history[self.t]

    def misalignment(self) -> Result | None:
        told = self.told
        stepped = self.probes.step_entries.get((self.number, self.t))
        position = self.probes.position(told.next_observation)
        is_foreign = position is not None and position[0] != self.number
        if not is_foreign and (stepped is None or stepped.order > told.entries[-1].order):
            return self._failed(
                "steps-match",
                "one env.step() for each action",
                "an action that was never executed",
                "get_action and log_action are both called for one step. Call only the one whose "
                "action you execute.",
            )
        if stepped is None:
            return self._crossed(f"observation {show(told.next_observation)}")
        if (self._real.terminated or self._real.truncated) and not told.is_last:
            return self._failed(
                "episodes-end",
                "end_episode after the env's last step",
                "the episode went on",
                "end_episode is missing, perhaps for one of terminated and truncated.",
            )
        if position == (self.number, self.t + 1):
            return None
        wanted, actual = show(self._real.next_observation), show(told.next_observation)
        if position is not None and not is_foreign and position[1] > self.t + 1:
            cause = "The env takes steps that are not reported."
            return self._failed("steps-match", f"{wanted} next", actual, cause)
        if told.is_last:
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
        if self.told.is_last:
            yield from map(passed, ["final-observation", "episodes-end"])
            yield self._ending()

    def _action(self) -> Result:
        told, executed = tree.flatten(self.told.action), tree.flatten(self._real.action)
        if np.allclose(
            np.hstack(list(map(np.ravel, told))), np.hstack(list(map(np.ravel, executed)))
        ):
            return passed("actions-match")
        return self._failed(
            "actions-match",
            f"env.step({show(self.told.action)})",
            f"env.step({show(self._real.action)})",
            "The action is changed, replaced or stale. If you override the policy, call log_action "
            "with what you execute, and not get_action.",
        )

    def _reward(self) -> Result:
        told, real = self.told.reward, self._real.reward
        if told == real:
            return passed("rewards-match")
        so_far = [step.reward for step in self._history[: self.t + 1]]
        previous = so_far[-2] if self.t else None
        causes: dict[float | None, str] = {
            previous: "It is the step before's: log each reward before the next action.",
            sum(so_far): "It is the running total: log each step's own reward.",
            2 * real: "It is logged twice: rewards add up.",
            0.0: "It is dropped, or logged late: log it before the next action or end_episode.",
        }
        if told not in causes and self._is_another_envs_reward(told):
            return self._crossed(f"reward {told:g}")
        cause = causes.get(told, "The adapter changes the reward, or adds another step's to it.")
        return self._failed("rewards-match", f"reward {real:g}", f"reward {told:g}", cause)

    def _is_another_envs_reward(self, reward: float) -> bool:
        envs = self.probes.env_of_episode
        return any(
            step.reward == reward
            for number, env in envs.items()
            if env != envs[self.number]
            for step in self.probes.ledger.episodes[number]
        )

    def _ending(self) -> Result:
        # An adapter may cut an episode short, as long as it calls that truncation.
        if self.told.is_truncated != self._real.terminated:
            return passed("endings-match")
        return self._failed(
            "endings-match",
            f"truncated={not self._real.terminated}",
            f"truncated={self.told.is_truncated}",
            "Pass truncated=not terminated to end_episode: the learner bootstraps from a truncated "
            "episode, and only from that.",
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
            rule, expected, actual, cause, trace(filter(None, [*self.told.entries, stepped]))
        )
