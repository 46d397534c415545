"""Takes the calls, for one agent or many: checks and copies their values, and warns."""

import uuid
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from external_env.core import values
from external_env.core.intake import Call, Intake
from external_env.core.play import EVERYONE, Observations, Returns
from external_env.core.records import ONLY_AGENT, Agent, Choice, Chooser, Ending, Event, Exit, Turn
from external_env.core.spaces import Spaces, is_agent_id, plain_id
from external_env.errors import (
    ExternalEnvWarning,
    InvalidAction,
    InvalidCall,
    InvalidInfo,
    InvalidObservation,
    InvalidReward,
    UnknownAgent,
)

# RLlib's key for the part of an info that concerns every agent.
_COMMON = "__common__"
# From ``_warn_once`` up to the user's line, past a method of ours, the env's, and its tap.
_CALLERS_LEVEL = 5

Observed = Sequence[tuple[Call, Observations]]
Decided = Iterable[tuple[Turn, Choice]]


class Backend(Protocol):
    """Where checked calls go: the broker, or a client's link to a server."""

    def start(self, call: Call, training_enabled: bool) -> None: ...
    def require(self, call: Call) -> None: ...
    def ask(self, observed: Observed) -> Decided: ...
    def log(
        self, call: Call, observations: Observations, choices: Mapping[Agent, Choice]
    ) -> None: ...
    def reward(self, call: Call, returns: Returns) -> list[Agent]: ...
    def end(self, call: Call, observations: Observations, ending: Ending) -> Sequence[Event]: ...


class Desk:
    """Any thread may use it. With many agents, values come and go in dicts by agent.

    Args:
        largest: No observation, action or reward may be further from 0.
        tell: Hears every warning, in place of Python's warnings, which get each kind once.
    """

    def __init__(
        self,
        backend: Backend,
        spaces: Spaces,
        *,
        strict: bool,
        largest: float | None = None,
        tell: Callable[[str], object] | None = None,
    ) -> None:
        self.spaces = spaces
        self._backend, self._tell = backend, tell
        self._many = spaces.is_multi_agent
        self._intakes = {
            agent: Intake(
                *pair, strict=strict, on_out_of_bounds=self._out_of_bounds, largest=largest
            )
            for agent, pair in spaces.pairs.items()
        }
        self._warned: dict[str, object] = {}

    def start_episode(self, episode_id: Hashable | None, training_enabled: bool) -> Any:
        if episode_id is None:
            episode_id = uuid.uuid4().hex
        self._backend.start(Call("start_episode", episode_id), bool(training_enabled))
        return episode_id

    def get_action(self, episode_id: Hashable, observation: Any) -> Any:
        call = Call("get_action", episode_id)
        observed = [(call, self.observations(call, observation))]
        return self.actions(observed, self._backend.ask(observed))[episode_id]

    def get_actions(self, observations: Any) -> dict[Any, Any]:
        if not isinstance(observations, Mapping):
            raise InvalidCall(
                f"get_actions: got {values.brief(observations)}. "
                "Pass a dict from episode ids to observations."
            )
        observed = []
        for episode_id, observation in observations.items():
            call = Call("get_actions", episode_id)
            observed.append((call, self.observations(call, observation)))
        return self.actions(observed, self._backend.ask(observed) if observed else ())

    def log_action(self, episode_id: Hashable, observation: Any, action: Any, logp: Any) -> None:
        call = Call("log_action", episode_id)
        observations = self.observations(call, observation)
        self._backend.log(call, observations, self.choices(call, action, logp))

    def log_returns(
        self,
        episode_id: Hashable,
        reward: Any,
        info: Any,
        step: Any,
        done: Any = None,
        truncated: Any = None,
    ) -> None:
        call = Call("log_returns", episode_id)
        step = None if step is None else Intake.step(call, step)
        if self._many:
            earned, endings = self._earned(call, reward, info), self._endings(call, done, truncated)
        elif done is None and truncated is None:
            intake, endings = self._intakes[ONLY_AGENT], {}
            earned = {ONLY_AGENT: (intake.reward(call, reward), intake.info(call, info))}
        else:
            raise InvalidCall(f"{call}: only an env with many agents takes dicts of flags.")
        for agent in self._backend.reward(call, Returns(earned, endings, step)):
            if earned[agent][0] or not self._many:  # Games pay all agents always, mostly nothing.
                self._warn_once(
                    "early reward",
                    f"{call.about(agent)}: the {'agent' if self._many else 'episode'} has no "
                    "action yet, so this reward belongs to no step and is left out. Log each "
                    "reward after the action that earned it.",
                )

    def end_episode(self, episode_id: Hashable, observation: Any, truncated: bool) -> None:
        call = Call("end_episode", episode_id)
        observations = self.observations(call, observation)
        ending = Ending.TRUNCATED if truncated else Ending.TERMINATED
        for event in self._backend.end(call, observations, ending):
            is_cut = isinstance(event, Exit) and event.ending is Ending.TRUNCATED
            if is_cut and (agent := getattr(event, "agent", None)) not in observations:
                self._warn_once(
                    "no last observation",
                    f"{call.about(agent)}: the agent is truncated without a last observation, so "
                    "the learner bootstraps from the one before. Pass one for every agent.",
                )

    # The parts of those calls, for a caller that cannot wait for the backend.

    def observations(self, call: Call, value: Any) -> Observations:
        if not self._many:
            return {ONLY_AGENT: self._intakes[ONLY_AGENT].observation(call, value)}
        checked = {}
        for agent, each in _by_agent(call, "observation_dict", value, InvalidObservation).items():
            own, intake = self._intake(call, agent)
            checked[own.agent] = intake.observation(own, each)
        return checked

    def choices(self, call: Call, action: Any, logp: Any) -> dict[Agent, Choice]:
        actions, logps = {ONLY_AGENT: action}, {ONLY_AGENT: logp}
        if self._many:
            actions = dict(_by_agent(call, "action_dict", action, InvalidAction))
            logps = dict(_if_given(call, "action_logp", logp, InvalidAction))
        for agent in logps.keys() - actions.keys():
            raise InvalidCall(
                f"{call.about(agent)}: there is an action_logp, but no action. The episode is "
                "unchanged; pass both."
            )
        choices = {}
        for agent, each in actions.items():
            own, intake = self._intake(call, agent)
            checked_logp = intake.action_logp(own, logps.get(agent))
            choices[own.agent] = Choice(intake.action(own, each), Chooser.CALLER, checked_logp)
        return choices

    def actions(self, observed: Observed, decided: Decided) -> dict[Any, Any]:
        """By episode id. Agents that have finished get none."""
        if not self._many:
            return {turn.episode.id: values.copy(choice.action) for turn, choice in decided}
        actions: dict[Any, Any] = {call.episode_id: {} for call, _ in observed}
        for turn, choice in decided:
            actions[turn.episode.id][turn.agent] = values.copy(choice.action)
        return actions

    def _earned(self, call: Call, reward: Any, info: Any) -> dict[Agent, tuple[float, Any]]:
        rewards = _by_agent(call, "reward_dict", reward, InvalidReward)
        infos, earned = _if_given(call, "info_dict", info, InvalidInfo), {}
        for agent in {**rewards, **infos}:
            if agent != _COMMON:
                own, intake = self._intake(call, agent)
                common = intake.info(own, {_COMMON: infos[_COMMON]}) if _COMMON in infos else {}
                own_info = intake.info(own, infos.get(agent)) | common
                earned[own.agent] = intake.reward(own, rewards.get(agent, 0.0)), own_info
        return earned

    def _endings(self, call: Call, done: Any, truncated: Any) -> dict[Agent, Ending]:
        endings = {}
        for name, flags, ending in (
            ("multiagent_done_dict", done, Ending.TERMINATED),
            ("truncated_dict", truncated, Ending.TRUNCATED),
        ):
            for agent, flag in _if_given(call, name, flags, InvalidCall).items():
                if flag:
                    endings[agent if agent == EVERYONE else self._intake(call, agent)[0].agent] = (
                        ending
                    )
        return endings

    def _intake(self, call: Call, agent: Any) -> tuple[Call, Intake]:
        if not self._many:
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
        self._backend.require(call)  # A call that is going to fail must not use up the warning.
        self._warn_once(
            what,
            f"{call}: {problem}. It is kept as it is, though a learner may fail on a discrete "
            f"value that does not exist. Widen the {what}_space, or pass strict=True to refuse it.",
            _CALLERS_LEVEL + 4,
        )

    def _warn_once(self, topic: str, message: str, stacklevel: int = _CALLERS_LEVEL) -> None:
        mine = object()
        if self._tell is not None:
            self._tell(message)
        elif self._warned.setdefault(topic, mine) is mine:  # Atomic, so one thread wins.
            warnings.warn(f"{message} (Said once.)", ExternalEnvWarning, stacklevel=stacklevel)


def _if_given(call: Call, name: str, value: Any, error: type[InvalidCall]) -> Mapping[Any, Any]:
    is_absent = value is None or (isinstance(value, str) and not value)
    return {} if is_absent else _by_agent(call, name, value, error)


def _by_agent(call: Call, name: str, value: Any, error: type[InvalidCall]) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise error(
            f"{call}: {name} is {values.brief(value)}, but this env has many agents. The episode "
            "is unchanged; pass a dict by agent id."
        )
    return value
