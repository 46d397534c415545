"""The rollout buffer: every step is a row of preallocated arrays. It takes no lock."""

import time
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from external_env._core.records import Event, Fragment, Info, Observations, Trajectory
from external_env._spaces.layout import Batch
from external_env._spaces.spaces import Layouts, Spaces

# The names of the columns. Leaf i of a nested value is in the column (name, i).
OBSERVATION, ACTION, UNCLIPPED = "observation", "action", "unclipped"
LOGP, VERSION, REWARD = "logp", "version", "reward"
ORDER = "order"
"""While recording: numbers the rows in the order that they were written."""
TIME = "time"
"""While recording: the Unix time at which the row was written."""
ENV_STEP, COMPLETES_ENV_STEP = "env_step", "completes_env_step"
"""These exist only with many agents. The second belongs to the previous row's step."""

_FIRST_ROWS = 16
# Arrays of more bytes than this are given back to the system whenever they are empty.
_LARGE = 2**26

_Values = np.ndarray | float
"""An entry for each row, or one number for all of them."""


class _Table:
    """The rows of all agents that share their spaces. A column appears with its first value."""

    def __init__(self, layouts: Layouts) -> None:
        self.observation_keys = [(OBSERVATION, i) for i in range(len(layouts.observation.leaves))]
        action_keys = [(ACTION, i) for i in range(len(layouts.action.leaves))]
        self.step_keys: list[Hashable] = [*self.observation_keys, *action_keys, LOGP, VERSION]
        self.unclipped_keys = [
            (UNCLIPPED, i) for _, i in action_keys if layouts.action.has_continuous
        ]
        self.columns: dict[Hashable, np.ndarray] = {}
        self.capacity = 0
        self._free: list[int] = []

    def allocate(self, count: int) -> list[int]:
        if len(self._free) < count:
            self._grow(max(_FIRST_ROWS, 2 * self.capacity, self.capacity + count))
        rows = self._free[-count:]
        del self._free[-count:]
        return rows

    def free(self, rows: list[int]) -> None:
        self._free += rows
        is_empty = len(self._free) == self.capacity
        if is_empty and sum(column.nbytes for column in self.columns.values()) > _LARGE:
            self.columns, self.capacity, self._free = {}, 0, []

    def write(self, rows: list[int], keys: Iterable[Hashable], values: Iterable[_Values]) -> None:
        # NumPy assigns to a slice several times as fast as to a list of rows.
        index = slice(rows[0], rows[0] + 1) if len(rows) == 1 else np.array(rows)
        columns = self.columns
        for key, value in zip(keys, values):  # noqa: B905  (The check would double the time.)
            try:
                columns[key][index] = value
            except KeyError:
                array = np.asarray(value)
                columns[key] = np.zeros((self.capacity, *array.shape[1:]), array.dtype)
                columns[key][index] = value

    def _grow(self, capacity: int) -> None:
        for key, old in self.columns.items():
            self.columns[key] = np.zeros((capacity, *old.shape[1:]), old.dtype)
            self.columns[key][: len(old)] = old
        self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self.capacity = capacity


class RolloutBuffer:
    """Holds each step from its action until both the trainer and the recorder have had it.

    A row is written once its action is known, so nothing ever needs to be undone. A trajectory's
    last observation has a row without an action.
    """

    def __init__(self, spaces: Spaces, reward_window: int) -> None:
        self.lookback = 0
        """How many steps stay after they were sampled, to precede the next fragment."""
        self.holds_episodes = False
        """Whether all of a trajectory's steps stay until it has ended."""
        self.is_recorded = False
        self.num_unrecorded = 0
        """About how many rows are waiting for the recorder."""
        self.held_back = 1 + reward_window
        """How many of a trajectory's latest actions are not final steps yet."""
        self._tables = {layouts: _Table(layouts) for layouts in spaces.layouts.values()}
        self._has_many_agents = spaces.is_multi_agent
        self._unrecorded: dict[Trajectory, None] = {}
        self._num_written = 0

    def add(self, observations: Observations) -> None:
        """Writes the observations and their actions, which the episode table has counted."""
        output, trajectories = observations.output, observations.trajectories
        assert output is not None
        table = self._tables[observations.layouts]
        keys = [*table.step_keys, *output.extras]
        values = [
            *observations.values,
            *output.actions,
            output.logp,
            output.version,
            *output.extras.values(),
        ]
        if table.unclipped_keys:
            keys += table.unclipped_keys
            values += output.unclipped or output.actions
        self._append(table, trajectories, keys, values)

    def add_reward(
        self, trajectory: Trajectory, reward: float, info: Info | None, step: int | None
    ) -> None:
        if step is None:
            episode = trajectory.episode
            if episode.state == "waiting":
                episode.deferred_rewards = (*episode.deferred_rewards, (trajectory, reward, info))
                return
            trajectory.rewards[-1] += reward
            step = trajectory.num_actions - 1
        else:
            trajectory.rewards[step - trajectory.first] += reward
            trajectory.amended |= {step}
        if info:  # A new dict, because an event may hold the one before.
            trajectory.infos[step] = trajectory.infos.get(step, {}) | info

    def finish(self, trajectory: Trajectory, observation: Batch | None) -> Event:
        """Stores the end of a trajectory. Without an observation, the one before is repeated."""
        table = self._tables[trajectory.layouts]
        if observation is None and not trajectory.is_abandoned:
            observation = [table.columns[k][trajectory.rows[-1:]] for k in table.observation_keys]
        event = self.event(trajectory, trajectory.num_actions, observation)
        event.ending = trajectory.ending
        rewards = trajectory.rewards[: trajectory.length - trajectory.first]
        trajectory.total_reward = sum(rewards, trajectory.total_reward)
        trajectory.episode.total_reward += trajectory.total_reward
        if observation is not None:
            self._append(table, (trajectory,), [*table.observation_keys], [*observation])
        elif self.is_recorded:
            self._unrecorded[trajectory] = None
        return self.confirm(event)

    def event(self, trajectory: Trajectory, t: int, observation: Batch | None) -> Event:
        """Describes the observation that follows ``t`` actions."""
        reward = trajectory.rewards[t - 1 - trajectory.first] if t else 0.0
        return Event(trajectory, t, observation, reward, trajectory.infos.get(t - 1, {}))

    def confirm(self, event: Event) -> Event:
        """Completes an event whose rows have just been written."""
        trajectory = event.trajectory
        event.rows = trajectory.rows[-len(event.observation[0]) :] if event.observation else []
        event.num_final = self.num_final(trajectory)
        event.completes_env_step = trajectory.completes_env_step and event.completes_step
        if trajectory.amended:
            event.amended = [
                (t, trajectory.rewards[t - trajectory.first], trajectory.infos.get(t, {}))
                for t in sorted(trajectory.amended)
            ]
            trajectory.amended = frozenset()
        return event

    def complete(self, event: Event) -> None:
        """Stores what the policy has added to an event, and gives it what it has asked for."""
        trajectory = event.trajectory
        if event.extras:
            self._tables[trajectory.layouts].write(event.rows, event.extras, event.extras.values())
        if self.holds_episodes and event.ending is not None and trajectory.length:
            event.all_steps = Fragment(trajectory, 0, trajectory.length, event.ending)
            self.gather([event.all_steps], 0, with_rows=True)

    def num_final(self, trajectory: Trajectory) -> int:
        if trajectory.ending is not None:
            return trajectory.length
        return max(0, trajectory.num_actions - self.held_back)

    def completes_env_step(self, trajectory: Trajectory, step: int) -> bool:
        column = self._tables[trajectory.layouts].columns[COMPLETES_ENV_STEP]
        return bool(column[trajectory.rows[step + 1 - trajectory.first]])

    def gather(self, fragments: Iterable[Fragment], lookback: int, *, with_rows: bool) -> None:
        """Copies the fragments' steps out, with one read of each column.

        Without ``with_rows``, only the infos, the rewards and the weights versions are copied.
        """
        reads: dict[Layouts, tuple[dict[Hashable, np.ndarray], list[int], list[float]]] = {}
        for fragment in fragments:
            trajectory = fragment.trajectory
            fragment.lookback = min(lookback, fragment.start)
            begin = fragment.start - fragment.lookback
            if infos := trajectory.infos:
                steps = range(begin - 1, fragment.stop)
                fragment.infos = {t: infos[t] for t in steps if t in infos}
            if trajectory.layouts not in reads:
                reads[trajectory.layouts] = {}, [], []
            fragment.columns, rows, rewards = reads[trajectory.layouts]
            fragment.offset = len(rows)
            span = slice(begin - trajectory.first, fragment.stop + 1 - trajectory.first)
            rows += trajectory.rows[span]
            rewards += trajectory.rewards[span]
        for layouts, (columns, rows, rewards) in reads.items():
            index = np.array(rows)
            for key, column in self._tables[layouts].columns.items():
                if with_rows or key == VERSION:
                    columns[key] = column.take(index, axis=0)
            columns[REWARD] = np.array(rewards)

    def take_unrecorded(self) -> list[Fragment]:
        """Returns the final steps that the recorder has not had yet.

        A trajectory that was abandoned after its last step had been taken gets an empty fragment.
        """
        trajectories, self._unrecorded, self.num_unrecorded = self._unrecorded, {}, 0
        fragments = [
            Fragment(trajectory, trajectory.num_recorded, stop, trajectory.ending)
            for trajectory in trajectories
            if (stop := self.num_final(trajectory)) > trajectory.num_recorded
            or (stop and trajectory.is_abandoned)
        ]
        self.gather(fragments, 0, with_rows=True)
        for fragment in fragments:
            fragment.trajectory.num_recorded = fragment.stop
        for trajectory in trajectories:
            self.release(trajectory)
        return fragments

    def release(self, trajectory: Trajectory) -> None:
        """Frees the rows of a trajectory that nobody needs any more."""
        done = trajectory.num_sampled
        if self.is_recorded:
            done = min(done, trajectory.num_recorded)
        if trajectory.is_all_ready and done == trajectory.length:
            count = len(trajectory.rows)
        elif self.holds_episodes and not trajectory.is_all_ready:
            return
        else:
            count = min(done, trajectory.num_sampled - self.lookback) - trajectory.first
        if count <= 0:
            return
        if trajectory.ending is None:
            trajectory.total_reward = sum(trajectory.rewards[:count], trajectory.total_reward)
        self._tables[trajectory.layouts].free(trajectory.rows[:count])
        del trajectory.rows[:count], trajectory.rewards[:count]
        if trajectory.infos:  # The info before the first row stays, since RLlib stores it there.
            for t in range(trajectory.first - 1, trajectory.first + count - 1):
                trajectory.infos.pop(t, None)
        trajectory.first += count
        if trajectory.amended:
            trajectory.amended = frozenset(t for t in trajectory.amended if t >= trajectory.first)

    def _append(
        self,
        table: _Table,
        trajectories: Sequence[Trajectory],
        keys: list[Hashable],
        values: list[_Values],
    ) -> None:
        count = len(trajectories)
        if self._has_many_agents:
            keys += ENV_STEP, COMPLETES_ENV_STEP
            values.append(np.array([each.env_step for each in trajectories]))
            values.append(np.array([each.completes_env_step for each in trajectories]))
        if self.is_recorded:
            keys += TIME, ORDER
            values.append(time.time() if count == 1 else np.full(count, time.time()))
            first, self._num_written = self._num_written, self._num_written + count
            values.append(first if count == 1 else np.arange(first, first + count))
            self._unrecorded.update(dict.fromkeys(trajectories))
            self.num_unrecorded += count
        rows = table.allocate(count)
        table.write(rows, keys, values)
        for i, trajectory in enumerate(trajectories):
            trajectory.rows.append(rows[i])
            trajectory.rewards.append(0.0)
