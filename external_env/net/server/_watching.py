"""Shows a program's calls to the conformance kit, as if a loop in this process had made them."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, cast

from external_env import errors
from external_env._core.collector import Collector
from external_env._core.hooks import CallHook, RemoteCaller
from external_env._messages import brief
from external_env.net._wire import codec
from external_env.net._wire import protocol as wire
from external_env.net.server._clients import Key, Link
from external_env.net.server._guests import Guest, GuestHandler
from external_env.net.server._tasks import Task

_Show = Callable[[Any], Any]
"""Takes a call's result or its error. Returns the result that the program gets, or raises."""


class WatchedHandler(GuestHandler):
    """Makes each call as any server does, and then hands its outcome to the hook.

    The hook may replace an action, which is how the kit repeats a run or changes one step of it.
    """

    def __init__(self, collector: Collector, welcome: wire.Welcome, hook: CallHook) -> None:
        super().__init__(collector, welcome)
        self._hook = hook
        self._numbers: dict[Key, int] = {}
        self._num_started = 0
        self._num_calls: Counter[Key] = Counter()
        self._first_user_of_id: dict[str | int, str] = {}

    @property
    def is_training(self) -> bool:
        return False

    def _start_episode(self, name: str, call: wire.StartEpisode, link: Link) -> str | int:
        outcome: Any
        try:
            episode_id = super()._start_episode(name, call, link)
        except errors.ExternalEnvError as error:
            outcome, key = error, self.clients.key(name, call.episode_id or "")
        else:
            outcome = self._name(key := self.clients.key(name, episode_id))
            self._numbers[key], self._num_calls[key] = self._num_started, 0
            self._num_started += 1
        chosen = None if call.episode_id is None else self._name(key)
        arguments = {"episode_id": chosen, "training_enabled": call.training_enabled}
        self._shower("start_episode", key, link, arguments)(outcome)
        return episode_id

    def _get_action(self, name: str, call: wire.GetAction, link: Link) -> Task[Any]:
        show = self._observing("get_action", name, call, link)
        served = yield from _refusal_shown(super()._get_action(name, call, link), show)
        return self._encoded(show(self._value("action", served)), link)

    def _get_actions(self, name: str, call: wire.GetActions, link: Link) -> Task[Any]:
        keys = [self.clients.key(name, each) for each in call.episode_ids]
        if not keys:
            return (yield from super()._get_actions(name, call, link))
        for key in keys:
            self._withdraw_unconfirmed(key)
        names = list(map(self._name, keys))
        observations = [self._value("observation", each) for each in call.observations]
        arguments = {"observations": dict(zip(names, observations, strict=False))}
        show = self._shower("get_actions", keys[0], link, arguments)
        served = yield from _refusal_shown(super()._get_actions(name, call, link), show)
        actions = show({n: self._value("action", a) for n, a in zip(names, served, strict=True)})
        return [self._encoded(actions[each], link) for each in names]

    def _log_action(self, name: str, call: wire.LogAction, link: Link) -> Task[None]:
        action, logp = self._value("action", call.action), self._codec.find_agents(call.action_logp)
        show = self._observing("log_action", name, call, link, action=action, action_logp=logp)
        show((yield from _refusal_shown(super()._log_action(name, call, link), show)))

    def _end_episode(self, name: str, call: wire.EndEpisode, link: Link) -> Task[None]:
        show = self._observing("end_episode", name, call, link, truncated=call.truncated)
        show((yield from _refusal_shown(super()._end_episode(name, call, link), show)))

    def _log_returns(self, name: str, call: wire.LogReturns, link: Link) -> None:
        key, outcome = self.clients.key(name, call.episode_id), None
        fields = "reward", "info", "step", "multiagent_done_dict", "truncated_dict"
        given = {each: self._codec.find_agents(getattr(call, each)) for each in fields}
        try:
            super()._log_returns(name, call, link)
        except errors.ExternalEnvError as error:
            outcome = error
        self._shower("log_returns", key, link, {"episode_id": self._name(key), **given})(outcome)

    def _observing(self, what: str, client: str, call: Any, link: Link, **more: Any) -> _Show:
        self._withdraw_unconfirmed(key := self.clients.key(client, call.episode_id))
        observation = self._value("observation", call.observation)
        arguments = {"episode_id": self._name(key), "observation": observation, **more}
        return self._shower(what, key, link, arguments)

    def _shower(self, what: str, key: Key, link: Link, arguments: dict[str, Any]) -> _Show:
        guest = cast(Guest, link.guest)
        self._num_calls[key] += 1
        place = f"the program's {what}, with the id {brief(key.id)}"
        if key in self._numbers:
            place = (
                f"the program's {what}, call {self._num_calls[key]:,} of episode "
                f"{self._numbers[key]:,} (id {brief(key.id)})"
            )
        # Requests that overlap come from different threads of the program.
        caller = RemoteCaller(place, thread=hash((guest.copy, guest.requests_in_progress)))

        def show(outcome: Any) -> Any:
            def make(**_: Any) -> Any:
                if isinstance(outcome, errors.ExternalEnvError):
                    raise outcome
                return outcome

            return self._hook.on_call(what, arguments, make, self._spaces.is_multi_agent, caller)

        return show

    def _withdraw_unconfirmed(self, key: Key) -> None:
        if key in self.clients.provisional(key):
            self._hook.on_late_action(self._name(key))

    def _name(self, key: Key) -> Hashable:
        """The program's own id, unless another of its clients has used the same."""
        first = self._first_user_of_id.setdefault(key.id, key.client)
        return key.id if first == key.client else key

    def _value(self, what: str, sent: Any) -> Any:
        """A value that does not fit is shown as it was sent."""
        try:
            return self._codec.decode(what, "", None, sent)
        except errors.InvalidCall:
            return self._codec.find_agents(sent)

    def _encoded(self, action: Any, link: Link) -> Any:
        is_many, encoded = self._spaces.is_multi_agent, {}
        for agent, own in action.items() if is_many else self._codec.by_agent(action).items():
            layout = self._spaces.layouts[agent].action
            encoded[agent] = codec.encode(layout, layout.batch(own), binary=link.is_binary)
        return self._codec.name_agents(encoded)


def _refusal_shown(task: Task[Any], show: _Show) -> Task[Any]:
    try:
        return (yield from task)
    except errors.ExternalEnvError as error:
        return show(error)
