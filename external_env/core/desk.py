"""Takes the calls of one agent or many: checks and copies their values, and warns."""

import uuid
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from external_env.core import values
from external_env.core.broker import Broker
from external_env.core.intake import Call, Intake
from external_env.core.play import EVERYONE, Observations, Returns
from external_env.core.records import ONLY_AGENT, Agent, Choice, Chooser, Ending, Exit
from external_env.core.spaces import Spaces, is_agent_id, plain_id
from external_env.errors import ExternalEnvWarning, InvalidCall, UnknownAgent

# From a method of the desk up to the user's line, past the env's method and its tap.
_CALLERS_LEVEL = 5


class Desk:
    """Any thread may use it. Every dict is by agent."""

    def __init__(self, broker: Broker, spaces: Spaces, *, strict: bool) -> None:
        self.spaces = spaces
        self._broker = broker
        self._intakes = {
            agent: Intake(*pair, strict=strict, on_out_of_bounds=self._out_of_bounds)
            for agent, pair in spaces.pairs.items()
        }
        self._warned: dict[str, object] = {}

    def start(self, episode_id: Hashable | None, training_enabled: bool) -> Any:
        if episode_id is None:
            episode_id = uuid.uuid4().hex
        self._broker.start(Call("start_episode", episode_id), bool(training_enabled))
        return episode_id

    def ask(
        self, name: str, observed: Sequence[tuple[Any, Observations]]
    ) -> dict[Any, dict[Agent, Any]]:
        """The actions, by episode id. Agents that have finished get none."""
        checked = []
        for episode_id, observations in observed:
            call = Call(name, episode_id)
            checked.append((call, self._observations(call, observations)))
        decided = self._broker.ask(checked) if checked else ()
        actions: dict[Any, dict[Agent, Any]] = {episode_id: {} for episode_id, _ in observed}
        for turn, choice in decided:
            actions[turn.episode.id][turn.agent] = values.copy(choice.action)
        return actions

    def log(
        self,
        episode_id: Hashable,
        observations: Observations,
        actions: Mapping[Agent, Any],
        logps: Mapping[Agent, Any],
    ) -> None:
        call, choices = Call("log_action", episode_id), {}
        observations = self._observations(call, observations)
        for agent in logps.keys() - actions.keys():
            raise InvalidCall(
                f"{call.about(agent)}: there is an action_logp, but no action. The episode is "
                "unchanged; pass both."
            )
        for agent, action in actions.items():
            own, intake = self._intake(call, agent)
            logp = intake.action_logp(own, logps.get(agent))
            choices[own.agent] = Choice(intake.action(own, action), Chooser.CALLER, logp)
        self._broker.log(call, observations, choices)

    def reward(
        self,
        episode_id: Hashable,
        rewards: Mapping[Agent, Any],
        infos: Mapping[Agent, Any],
        endings: Mapping[Agent, Ending],
        step: Any,
    ) -> None:
        call, earned = Call("log_returns", episode_id), {}
        for agent in {**rewards, **infos}:
            own, intake = self._intake(call, agent)
            reward = intake.reward(own, rewards.get(agent, 0.0))
            earned[own.agent] = reward, intake.info(own, infos.get(agent))
        if endings:
            endings = {
                agent if agent == EVERYONE else self._intake(call, agent)[0].agent: ending
                for agent, ending in endings.items()
            }
        returns = Returns(earned, endings, None if step is None else Intake.step(call, step))
        for agent in self._broker.reward(call, returns):
            # Games pay every agent on every move, mostly nothing.
            if agent is ONLY_AGENT or earned[agent][0]:
                self._warn_once(
                    "early reward",
                    f"{call.about(agent)}: the {'episode' if agent is ONLY_AGENT else 'agent'} has "
                    "no action yet, so this reward belongs to no step and is left out. Log each "
                    "reward after the action that earned it.",
                )

    def end(self, episode_id: Hashable, observations: Observations, truncated: bool) -> None:
        call = Call("end_episode", episode_id)
        ending = Ending.TRUNCATED if truncated else Ending.TERMINATED
        for event in self._broker.end(call, self._observations(call, observations), ending):
            if (
                isinstance(event, Exit)
                and event.ending is Ending.TRUNCATED
                and event.agent not in observations
            ):
                self._warn_once(
                    "no last observation",
                    f"{call.about(event.agent)}: the agent is truncated without a last "
                    "observation, so the learner bootstraps from the one before. Pass one for "
                    "every agent.",
                )

    def _observations(self, call: Call, observations: Observations) -> Observations:
        checked = {}
        for agent, observation in observations.items():
            own, intake = self._intake(call, agent)
            checked[own.agent] = intake.observation(own, observation)
        return checked

    def _intake(self, call: Call, agent: Any) -> tuple[Call, Intake]:
        if not self.spaces.is_multi_agent:
            return call, self._intakes[ONLY_AGENT]
        if not is_agent_id(agent):
            remedy = "name agents by strings or integers"
        elif (intake := self._intakes.get(self.spaces.key(agent))) is None:
            remedy = f"the agents are {values.brief(list(self._intakes))}"
        else:
            return call.about(plain_id(agent)), intake
        raise UnknownAgent(
            f"{call}: there is no agent {values.brief(agent)}. The episode is unchanged; {remedy}."
        )

    def _out_of_bounds(self, call: Call, what: str, problem: str) -> None:
        if what in self._warned:
            return
        self._broker.require(call)  # A call that is going to fail must not use up the warning.
        self._warn_once(
            what,
            f"{call}: {problem}. It is kept as it is, though a learner may fail on a discrete "
            f"value that does not exist. Widen the {what}_space, or pass strict=True to refuse it.",
            _CALLERS_LEVEL + (4 if what == "observation" else 3),
        )

    def _warn_once(self, topic: str, message: str, stacklevel: int = _CALLERS_LEVEL) -> None:
        mine = object()
        if self._warned.setdefault(topic, mine) is mine:  # Atomic, so one thread wins.
            warnings.warn(f"{message} (Said once.)", ExternalEnvWarning, stacklevel=stacklevel)


def by_episode(observations: Any) -> Iterable[tuple[Any, Any]]:
    """The items of what ``get_actions`` was given."""
    if not isinstance(observations, Mapping):
        raise InvalidCall(
            f"get_actions: got {values.brief(observations)}. "
            "Pass a dict from episode ids to observations."
        )
    return observations.items()
