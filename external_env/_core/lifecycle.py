"""Decides which calls are legal, and counts each agent's actions. An env and a client both run it.

It stores no values and takes no lock. A method that raises has changed nothing.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

from external_env import errors
from external_env._core.records import Call, Ending, EpisodeState, Trajectory
from external_env._messages import call_error, unchanged
from external_env._spaces.layout import Batch
from external_env._spaces.spaces import ONLY_AGENT, Spaces

TRANSITIONS = {
    "request": {"open": "waiting"},
    "respond": {"waiting": "open"},
    "cancel": {"waiting": "open"},
    "log": {"open": "open"},
    "reward": {"open": "open", "waiting": "waiting"},
    "end": {"open": "ended"},
}
"""For each event, an episode's next state by its present one. Any other pair is ``EpisodeBusy``."""

# So many ended episodes are remembered, only to tell a late call why its episode is gone.
_REMEMBERED_ENDINGS = 1024


class EpisodeTable:
    """The open episodes of an env with one agent. No call costs more because many are open."""

    def __init__(
        self,
        spaces: Spaces,
        *,
        max_concurrent: int | None = None,
        timeout_s: float | None = None,
        reward_window: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.spaces, self.timeout_s, self.reward_window = spaces, timeout_s, reward_window
        self.clock = clock
        self.open: dict[Hashable, EpisodeState] = {}
        self.on_start: Callable[[EpisodeState], object] | None = None
        self._max_concurrent = max_concurrent
        self._serials = itertools.count()
        # When each episode without a blocked call was last used, oldest first.
        self._idle_since: OrderedDict[EpisodeState, float] = OrderedDict()
        self._how_ended: OrderedDict[Hashable, str] = OrderedDict()

    def start(self, episode_id: Hashable, training_enabled: bool) -> EpisodeState:
        if self._find("start_episode", episode_id) is not None:
            text = "an episode with this id is open. End it first, or choose another id."
            raise call_error(errors.DuplicateEpisode, "start_episode", episode_id, text)
        if len(self.open) == self._max_concurrent:
            text = (
                f"max_concurrent={self._max_concurrent} episodes are open already. End one first, "
                "or raise max_concurrent."
            )
            raise call_error(errors.TooManyEpisodes, "start_episode", episode_id, text)
        episode = self._new_episode(episode_id, training_enabled, next(self._serials), self.clock())
        self.open[episode_id] = episode
        if self.on_start is not None:
            self.on_start(episode)
        self._touch(episode)
        return episode

    def get(self, call: str, episode_id: Hashable, event: str = "reward") -> EpisodeState:
        """Returns an open episode, if the event is legal in its present state."""
        try:
            episode = self.open[episode_id]
        except (KeyError, TypeError):
            raise self._why_not_open(call, episode_id) from None
        if episode.state not in TRANSITIONS[event]:
            text = (
                "another thread is waiting for an action in this episode. Let that call return "
                "first, or give each thread its own episode."
            )
            raise call_error(errors.EpisodeBusy, call, episode_id, text)
        return episode

    def request(self, call: Call) -> None:
        """Begins to wait for actions in each episode, or in none. ``settle`` must follow."""
        following, episodes = TRANSITIONS["request"], []
        for episode_id in call.episode_ids:
            episodes.append(self.get(call.name, episode_id, "request"))
        call.episodes = episodes
        self._find_trajectories(call)
        for episode in episodes:
            episode.state = following[episode.state]
        if self.timeout_s is not None:
            for episode in episodes:
                self.hold(episode)

    def settle(self, call: Call, event: str) -> None:
        """Ends the wait, with ``"respond"`` if the actions were chosen or else ``"cancel"``."""
        following = TRANSITIONS[event]
        for episode in call.episodes:
            episode.state = following[episode.state]
        if event == "respond":
            self._count_actions(call)
        if self.timeout_s is not None:
            for episode in call.episodes:
                self.release(episode)

    def log(self, call: Call) -> None:
        """An episode's id is repeated in the call for each of its consecutive steps."""
        episode = self.get(call.name, call.episode_ids[0], "log")
        call.episodes = (episode,) * len(call.episode_ids)
        self._find_trajectories(call)
        self._count_actions(call)
        self._touch(episode)

    def reward(self, episode_id: Hashable, step: int | None) -> Trajectory | None:
        """Returns the trajectory that gets a reward, or ``None`` if it has no action yet."""
        if step is None:
            episode = self.get("log_returns", episode_id)
        else:
            episode = self._get_for_late_reward(episode_id)
            self._require_reachable(episode.trajectories[ONLY_AGENT], step)
        if self.timeout_s is not None:
            self._touch(episode)
        trajectory = episode.trajectories[ONLY_AGENT]
        return trajectory if trajectory.num_actions else None

    def end(self, call: Call, ending: Ending) -> None:
        episode = self.get(call.name, call.episode_ids[0], "end")
        call.episodes = (episode,)
        self._finish_all(call, ending)
        call.observations = []
        self._forget(episode, "has ended")

    def abandon(self, episode_id: Hashable, how: str) -> Call | None:
        """Ends an episode as truncated, unless it is not open or is waiting for an action.

        Its last action has no next observation, and so makes no step.
        """
        episode = self.open.get(episode_id)
        if episode is None or episode.state not in TRANSITIONS["end"]:
            return None
        call = Call("abandon", (episode_id,), [], (episode,))
        self._finish_all(call, None)
        self._forget(episode, how)
        return call

    def expire(self) -> list[Call]:
        """Abandons the episodes that nobody has called for ``timeout_s``."""
        now, calls = self.clock(), []
        while (due := self.next_expiry()) is not None and due <= now:
            how = f"was truncated after episode_timeout_s={self.timeout_s} without a call"
            calls.append(self.abandon(next(iter(self._idle_since)).id, how))
        return [call for call in calls if call is not None]

    def next_expiry(self) -> float | None:
        if self.timeout_s is None or not self._idle_since:
            return None
        return next(iter(self._idle_since.values())) + self.timeout_s

    def hold(self, episode: EpisodeState) -> None:
        """Keeps an episode from timing out until ``release``, because its caller is blocked."""
        episode.num_waiting += 1
        self._idle_since.pop(episode, None)

    def release(self, episode: EpisodeState) -> None:
        episode.num_waiting -= 1
        if episode.state != "ended":  # Another thread may have ended it.
            self._touch(episode)

    # The next four methods are what differs with many agents.

    def _new_episode(
        self, episode_id: Hashable, training_enabled: bool, serial: int, now: float
    ) -> EpisodeState:
        episode = EpisodeState(episode_id, training_enabled, serial, now)
        layouts = self.spaces.layouts[ONLY_AGENT]
        episode.trajectories[ONLY_AGENT] = Trajectory(episode, ONLY_AGENT, layouts)
        return episode

    def _find_trajectories(self, call: Call) -> None:
        call.observations[0].trajectories = [e.trajectories[ONLY_AGENT] for e in call.episodes]

    def _count_actions(self, call: Call) -> None:
        for trajectory in call.observations[0].trajectories:
            trajectory.num_actions += 1

    def _finish_all(self, call: Call, ending: Ending | None) -> None:
        """Sums up the call's episode. An ``ending`` of ``None`` abandons it."""
        (episode,) = call.episodes
        trajectory = episode.trajectories[ONLY_AGENT]
        if trajectory.num_actions:
            last = call.observations[0].values if ending else None
            call.finished = (finish(trajectory, ending, last),)
        episode.length, episode.ending = trajectory.length, ending or Ending.TRUNCATED

    def _touch(self, episode: EpisodeState) -> None:
        if self.timeout_s is not None and not episode.num_waiting:
            self._idle_since[episode] = self.clock()
            self._idle_since.move_to_end(episode)

    def _forget(self, episode: EpisodeState, how: str) -> None:
        episode.state = TRANSITIONS["end"][episode.state]
        episode.seconds = self.clock() - episode.started
        del self.open[episode.id]
        self._idle_since.pop(episode, None)
        self._how_ended[episode.id] = how
        if len(self._how_ended) > _REMEMBERED_ENDINGS:
            self._how_ended.popitem(last=False)

    def _find(self, call: str, episode_id: Hashable) -> EpisodeState | None:
        try:
            return self.open.get(episode_id)
        except TypeError:
            text = "the id is not hashable. Use a string, a number or a tuple."
            raise call_error(errors.InvalidCall, call, episode_id, text) from None

    def _why_not_open(self, call: str, episode_id: Hashable) -> errors.InvalidCall:
        self._find(call, episode_id)
        if how := self._how_ended.get(episode_id):
            text = f"this episode {how}. Begin another with start_episode()."
            return call_error(errors.EpisodeEnded, call, episode_id, text)
        text = "no open episode has this id. Use the id that start_episode() returned."
        return call_error(errors.UnknownEpisode, call, episode_id, text)

    def _get_for_late_reward(self, episode_id: Hashable) -> EpisodeState:
        if not self._find("log_returns", episode_id) and episode_id in self._how_ended:
            text = (
                f"this episode {self._how_ended[episode_id]}, and reward_window holds steps back "
                "only until then. Log late rewards before end_episode()."
            )
            raise call_error(errors.EpisodeEnded, "log_returns", episode_id, text)
        return self.get("log_returns", episode_id)

    def _require_reachable(self, trajectory: Trajectory, step: int) -> None:
        count, window = trajectory.num_actions, self.reward_window
        kind: type[errors.InvalidReward] = errors.InvalidReward
        if step >= count:
            text = unchanged(
                f"step={step}, but there have been {count} actions", "count them from 0"
            )
        elif step < count - 1 - window:
            kind = errors.StepGone
            text = unchanged(
                f"step {step} has gone to the learner, since reward_window={window}",
                f"for a reward this late, build the env with reward_window={count - 1 - step} or "
                "more",
            )
        else:
            return
        raise call_error(kind, "log_returns", trajectory.episode.id, text, trajectory.agent)


def finish(
    trajectory: Trajectory, ending: Ending | None, last_observation: Batch | None
) -> tuple[Trajectory, Batch | None]:
    """Ends a trajectory, or with no ``ending`` abandons it. Returns its entry for a call."""
    trajectory.ending = ending or Ending.TRUNCATED
    trajectory.length = trajectory.num_actions - (ending is None)
    return trajectory, last_observation
