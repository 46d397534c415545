"""Takes the public calls, has their arguments checked, and passes them on to a backend."""

import inspect
import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from external_env import errors
from external_env._core.arguments import Arguments, Site, check_step, copy_info, is_absent
from external_env._core.records import Call, Ending, Info, Observations, PolicyOutput
from external_env._messages import brief, call_error, where
from external_env._spaces.layout import Value, join
from external_env._spaces.spaces import EVERYONE, Agent, Spaces, builtin_id, is_agent_id

# RLlib's key for the part of an info that concerns every agent.
_COMMON = "__common__"


class Backend(Protocol):
    """Where checked calls go: to the collector, or through a client to a server."""

    def start(self, episode_id: Hashable, training_enabled: bool) -> None: ...
    def require(self, call: str, episode_id: Hashable) -> None: ...
    def request(self, call: Call) -> None: ...
    def log(self, call: Call) -> None: ...
    def end(self, call: Call, ending: Ending) -> None: ...
    def add_reward(
        self, episode_id: Hashable, reward: float, info: Info | None, step: int | None
    ) -> bool: ...
    def add_rewards(
        self,
        episode_id: Hashable,
        rewards: Mapping[Agent, float],
        infos: Mapping[Agent, Info],
        endings: Mapping[Agent, Ending],
        step: int | None,
    ) -> None: ...


class CallValidator:
    """The calls of an env with one agent. Any thread may use it.

    Args:
        largest: No reward, and no number where its space has no bound, may be further from 0.
        on_warning: Hears every warning, in place of Python's warnings, which get each kind once.
    """

    def __init__(
        self,
        backend: Backend,
        spaces: Spaces,
        *,
        strict: bool,
        largest: float | None = None,
        on_warning: Callable[[str], object] | None = None,
    ) -> None:
        self.spaces, self._backend, self._on_warning = spaces, backend, on_warning
        by_layouts = {
            layouts: Arguments(
                layouts, strict=strict, largest=largest, on_out_of_bounds=self._out_of_bounds
            )
            for layouts in set(spaces.layouts.values())
        }
        self._by_agent = {agent: by_layouts[each] for agent, each in spaces.layouts.items()}
        self._arguments = next(iter(self._by_agent.values()))
        self._warned: dict[str, object] = {}

    def start_episode(self, episode_id: Hashable | None, training_enabled: bool) -> Any:
        if episode_id is None:
            episode_id = os.urandom(16).hex()
        self._backend.start(episode_id, bool(training_enabled))
        return episode_id

    def get_action(self, episode_id: Hashable, observation: Value) -> Value:
        call = self.observed("get_action", episode_id, observation)
        self._backend.request(call)
        (observed,) = call.observations
        assert observed.output is not None
        return observed.layouts.action.value(observed.output.actions)

    def get_actions(self, observations: Any) -> dict[Any, Value]:
        if not isinstance(observations, Mapping):
            raise errors.InvalidCall(
                f"get_actions: got {brief(observations)}. Pass a dict from episode ids to "
                "observations."
            )
        if not observations:
            return {}
        call = self.observed_in_many(list(observations), list(observations.values()))
        self._backend.request(call)
        return self.actions(call)

    def log_action(
        self, episode_id: Hashable, observation: Value, action: Value, action_logp: Any
    ) -> None:
        self.log(self.logged(episode_id, observation, action, action_logp))

    def log_returns(
        self,
        episode_id: Hashable,
        reward: Any,
        info: Any,
        step: Any,
        multiagent_done_dict: Any = None,
        truncated_dict: Any = None,
    ) -> None:
        largest = self._arguments.largest_reward
        is_usual = type(reward) is float and -largest <= reward <= largest and step is None
        if not (is_usual and (info is None or (type(info) is dict and not info))):
            site = Site("log_returns", episode_id)
            step = None if step is None else check_step(site, step)
            reward, info = self._arguments.reward(site, reward), copy_info(site, info)
        if multiagent_done_dict is not None or truncated_dict is not None:
            text = "only an env with many agents takes dicts of flags."
            raise call_error(errors.InvalidCall, "log_returns", episode_id, text)
        if not self._backend.add_reward(episode_id, reward, info, step):
            self._warn_of_early_reward(Site("log_returns", episode_id))

    def end_episode(self, episode_id: Hashable, observation: Value, truncated: bool) -> None:
        self.end(self.observed("end_episode", episode_id, observation), truncated)

    # The parts of those calls, for a server, which cannot wait for the backend.

    def observed(self, name: str, episode_id: Hashable, observation: Value) -> Call:
        arguments, ids = self._arguments, (episode_id,)
        values = arguments.value(arguments.observations, observation, name, episode_id)
        return Call(name, ids, [Observations(ids, arguments.layouts, values)])

    def observed_in_many(self, ids: list[Any], observations: list[Value]) -> Call:
        arguments = self._arguments
        values = arguments.observations.stack(observations) or join(
            [
                arguments.value(arguments.observations, observation, "get_actions", episode_id)
                for episode_id, observation in zip(ids, observations, strict=True)
            ]
        )
        return Call("get_actions", ids, [Observations(ids, arguments.layouts, values)])

    def logged(self, episode_id: Hashable, observation: Value, action: Value, logp: Any) -> Call:
        call = self.observed("log_action", episode_id, observation)
        call.observations[0].output = self._output(Site(call.name, episode_id), action, logp)
        return call

    def log(self, call: Call) -> None:
        self._backend.log(call)

    def end(self, call: Call, truncated: bool) -> None:
        self._backend.end(call, Ending.TRUNCATED if truncated else Ending.TERMINATED)

    def actions(self, call: Call) -> dict[Any, Value]:
        """Returns copies of an answered request's actions, by episode id."""
        output = call.observations[0].output
        assert output is not None
        actions = self._arguments.layouts.action.values(output.actions)
        return dict(zip(call.episode_ids, actions, strict=True))

    def arguments(self, agent: Agent) -> Arguments:
        return self._by_agent[self.spaces.key(agent)]

    def warn_of_finished_agents(self, call: Call) -> None:
        for each in call.ignored:
            self._warn_once(
                "finished agent",
                Site(call.name, each.episode_ids[0], each.agent),
                "the agent was marked as done, so it gets no more actions. "
                "Give an agent that comes back a new id, or mark it as done only at its end.",
            )

    def _output(self, site: Site, action: Value, logp: Any) -> PolicyOutput:
        arguments = self.arguments(site.agent)
        checked_logp = arguments.logp(site, logp)
        return PolicyOutput(arguments.value(arguments.actions, action, *site), checked_logp)

    def _out_of_bounds(self, site: Site, what: str, problem: str) -> None:
        if what in self._warned:
            return
        self._backend.require(site.call, site.episode_id)  # Or a refused call uses up the warning.
        self._warn_once(
            what,
            site,
            f"{problem}. It is kept as it is, though a learner may fail on a discrete value that "
            f"does not exist. Widen the {what}_space, or pass strict=True to refuse it.",
        )

    def _warn_of_early_reward(self, site: Site) -> None:
        self._warn_once(
            "early reward",
            site,
            "the episode has no action yet, so this reward belongs to no step. It counts in the "
            "return, but is not learned from. Log each reward after the action that earned it.",
        )

    def _warn_once(self, topic: str, site: Site, text: str) -> None:
        message, mine = f"{where(*site)}: {text}", object()
        if self._on_warning is not None:
            self._on_warning(message)
        elif self._warned.setdefault(topic, mine) is mine:  # Atomic, so one thread wins.
            message += " (Said once.)"
            warnings.warn(message, errors.ExternalEnvWarning, stacklevel=callers_stack_level())


class AgentsCallValidator(CallValidator):
    """The calls of an env with many agents, whose values come and go in dicts by agent."""

    def get_action(self, episode_id: Hashable, observation: Value) -> Value:
        call = self.observed("get_action", episode_id, observation)
        self._backend.request(call)
        return self.actions(call)[episode_id]

    def log_returns(
        self,
        episode_id: Hashable,
        reward: Any,
        info: Any,
        step: Any,
        multiagent_done_dict: Any = None,
        truncated_dict: Any = None,
    ) -> None:
        site = Site("log_returns", episode_id)
        step = None if step is None else check_step(site, step)
        given = _by_agent(site, "reward_dict", reward, errors.InvalidReward)
        given_infos = _if_given(site, "info_dict", info, errors.InvalidInfo)
        rewards, infos = {}, {}
        for key in {**given, **given_infos}:
            if key == _COMMON:
                continue
            (agent, arguments), value = self._find(site, key), given.get(key, 0.0)
            is_usual = type(value) is float and abs(value) <= arguments.largest_reward
            if given_infos or not is_usual:
                own = site._replace(agent=agent)
                infos[agent] = copy_info(own, given_infos.get(key))
                if _COMMON in given_infos:
                    infos[agent] |= copy_info(own, {_COMMON: given_infos[_COMMON]})
                value = arguments.reward(own, value)
            rewards[agent] = value
        endings = self._flagged(
            site, "multiagent_done_dict", multiagent_done_dict, Ending.TERMINATED
        )
        endings |= self._flagged(site, "truncated_dict", truncated_dict, Ending.TRUNCATED)
        self._backend.add_rewards(episode_id, rewards, infos, endings, step)

    def observed(self, name: str, episode_id: Hashable, observation: Value) -> Call:
        site, ids, checked = Site(name, episode_id), (episode_id,), []
        given = _by_agent(site, "observation_dict", observation, errors.InvalidObservation)
        for key, value in given.items():
            agent, arguments = self._find(site, key)
            values = arguments.value(arguments.observations, value, name, episode_id, agent)
            checked.append(Observations(ids, arguments.layouts, values, agent))
        return Call(name, ids, checked)

    def observed_in_many(self, ids: list[Any], observations: list[Value]) -> Call:
        calls = map(self.observed, ["get_actions"] * len(ids), ids, observations)
        return Call("get_actions", ids, [each for call in calls for each in call.observations])

    def logged(self, episode_id: Hashable, observation: Value, action: Value, logp: Any) -> Call:
        call, site = (
            self.observed("log_action", episode_id, observation),
            Site("log_action", episode_id),
        )
        actions = _by_agent(site, "action_dict", action, errors.InvalidAction)
        logps = _if_given(site, "action_logp", logp, errors.InvalidAction)
        for agent in logps.keys() - actions.keys():
            problem = "there is an action_logp, but no action"
            raise site._replace(agent=agent).refuse(errors.InvalidCall, problem, "pass both")
        by_agent = {each.agent: each for each in call.observations}
        for key, value in actions.items():
            agent, arguments = self._find(site, key)
            if agent not in by_agent:  # The episode table refuses this.
                by_agent[agent] = Observations(call.episode_ids, arguments.layouts, [], agent)
            by_agent[agent].output = self._output(site._replace(agent=agent), value, logps.get(key))
        call.observations = list(by_agent.values())
        return call

    def end(self, call: Call, truncated: bool) -> None:
        super().end(call, truncated)
        for trajectory, last_observation in call.finished:
            if last_observation is None and trajectory.ending is Ending.TRUNCATED:
                self._warn_once(
                    "no last observation",
                    Site(call.name, call.episode_ids[0], trajectory.agent),
                    "the agent is truncated without a last observation, so the learner bootstraps "
                    "from the one before. Pass one for every agent.",
                )

    def actions(self, call: Call) -> dict[Any, Value]:
        """An agent that has finished gets no action."""
        actions: dict[Any, Any] = {episode_id: {} for episode_id in call.episode_ids}
        for each in call.observations:
            assert each.output is not None
            actions[each.episode_ids[0]][each.agent] = each.layouts.action.value(
                each.output.actions
            )
        self.warn_of_finished_agents(call)
        return actions

    def _flagged(self, site: Site, name: str, flags: Any, ending: Ending) -> dict[Agent, Ending]:
        return {
            agent if agent == EVERYONE else self._find(site, agent)[0]: ending
            for agent, flag in _if_given(site, name, flags, errors.InvalidCall).items()
            if flag
        }

    def _find(self, site: Site, agent: Any) -> tuple[Agent, Arguments]:
        """Returns an agent's id as Python's own string or integer, and the checks of its values."""
        if type(agent) in (str, int) and (known := self._by_agent.get(agent)) is not None:
            return agent, known
        if not is_agent_id(agent):
            remedy = "name agents by strings or integers"
        elif (arguments := self._by_agent.get(self.spaces.key(agent))) is None:
            remedy = f"the agents are {brief(list(self._by_agent))}"
        else:
            return builtin_id(agent), arguments
        raise site.refuse(errors.UnknownAgent, f"there is no agent {brief(agent)}", remedy)


def validator_for(backend: Backend, spaces: Spaces, **options: Any) -> CallValidator:
    """Returns the calls for one agent or for many. ``options`` are those of ``CallValidator``."""
    kind = AgentsCallValidator if spaces.is_multi_agent else CallValidator
    return kind(backend, spaces, **options)


def callers_stack_level() -> int:
    """Returns the ``stacklevel`` that points a warning at the first line outside this package."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("external_env."):
        level, frame = level + 1, frame.f_back
    return level


def _if_given(
    site: Site, name: str, value: Any, kind: type[errors.InvalidCall]
) -> Mapping[Any, Any]:
    return {} if is_absent(value) else _by_agent(site, name, value, kind)


def _by_agent(
    site: Site, name: str, value: Any, kind: type[errors.InvalidCall]
) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        problem = f"{name} is {brief(value)}, but this env has many agents"
        raise site.refuse(kind, problem, "pass a dict by agent id")
    return value
