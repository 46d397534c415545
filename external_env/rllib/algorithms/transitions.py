"""A replay buffer of arrays, which hands the learner a ready batch."""

import functools
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from external_env._storage.files import require_version
from external_env.rllib.algorithms.ring import NO_STEP, SUCCESSOR, Ring, Table
from external_env.rllib.runners.actions import ACTION_LOGGED

FORMAT_VERSION = 1
_MAX_BYTES, _MAX_SAVED_BYTES = 2**31, 2**28


class ArrayBuffer:
    """Keeps up to ``capacity`` steps for each policy. The policies share the bytes equally."""

    def __init__(self, settings: dict[str, Any], num_policies: int, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)
        self._rings: dict[str, Ring] = {}
        self._saved_bytes = int(settings.get("max_saved_bytes", _MAX_SAVED_BYTES))
        self._new_ring = functools.partial(
            Ring,
            capacity=int(settings["capacity"]),
            max_bytes=int(settings.get("max_bytes", _MAX_BYTES)) // num_policies,
            alpha=settings["alpha"],
            beta=settings.get("beta", 0.0),
        )

    def save(self, file: Path) -> None:
        """Writes the latest steps as NumPy's archive, with a column ``P/NAME`` for policy ``P``."""
        about = {"format_version": FORMAT_VERSION, "policies": list(self._rings)}
        columns: dict[str, Any] = {
            f"{number}/{name}": column
            for number, ring in enumerate(self._rings.values())
            for name, column in ring.latest(self._saved_bytes // len(self._rings)).items()
        }
        np.savez(file, about=json.dumps(about), **columns)

    def load(self, file: Path) -> int:
        """Adds saved steps, which all get the same priority. Returns the most of one policy."""
        with np.load(file) as stored:
            about = json.loads(stored["about"].item())
            require_version(file, about["format_version"], FORMAT_VERSION)
            for number, policy in enumerate(about["policies"]):
                own = [name for name in stored if name.startswith(f"{number}/")]
                steps = {name.partition("/")[2]: stored[name] for name in own}
                if len(steps[SUCCESSOR]):
                    self._ring(policy, steps).add(steps)
        return max(map(len, self._rings.values()), default=0)

    def keep_only(self, policies: Collection[str]) -> None:
        self._rings = {name: ring for name, ring in self._rings.items() if name in policies}

    def _ring(self, policy: str, steps: Table) -> Ring:
        if policy not in self._rings:
            self._rings[policy] = self._new_ring(steps)
        return self._rings[policy]


class TransitionBuffer(ArrayBuffer):
    """For the new API stack. It adds up returns of several steps as it draws them."""

    _drawn: dict[str, np.ndarray]

    def add(self, episodes: list[Any]) -> None:
        for episode in episodes:
            for agent, chunk in getattr(episode, "agent_episodes", {None: episode}).items():
                if len(chunk):
                    steps, is_logged = _steps_of(chunk if chunk.is_numpy else chunk.to_numpy())
                    self._ring(chunk.module_id or DEFAULT_MODULE_ID, steps).add_chunk(
                        (episode.id_, agent), steps, follows=not is_logged, is_last=chunk.is_done
                    )

    def sample(self, config: Any, would_take: Callable[..., Any]) -> MultiAgentBatch:
        """Returns a train batch for each policy, by that policy's own ``n_step`` and ``gamma``.

        Args:
            would_take: Takes a policy's id, observations and actions. A return of several steps
                stops before an action for which it gives False.
        """
        size, batches, self._drawn = config.total_train_batch_size, {}, {}
        for name, ring in self._rings.items():
            own = config.get_config_for_module(name)
            n_step = own.n_step if isinstance(own.n_step, int) else self._rng.integers(*own.n_step)
            self._drawn[name], weights = ring.draw(size, self._rng)
            takes = functools.partial(would_take, name)
            transitions = ring.returns(self._drawn[name], n_step, own.gamma, takes)
            batches[name] = SampleBatch(transitions, weights=weights)
        return MultiAgentBatch(batches, size)

    def update_priorities(self, errors: dict[str, np.ndarray]) -> None:
        """Takes the TD errors of the last sample, by policy."""
        for name, own in errors.items():
            if (priorities := self._rings[name].priorities) is not None:
                priorities.update(self._drawn[name], own)


class BatchBuffer(ArrayBuffer):
    """For the old API stack, whose workers have already added up the returns."""

    def add(self, batch: Any) -> None:
        for name, own in batch.as_multi_agent().policy_batches.items():
            if len(own):
                steps = {key: own[key] for key in own if key != SampleBatch.INFOS}
                steps[SUCCESSOR] = np.full(len(own), NO_STEP)
                self._ring(name, steps).add(steps)

    def sample(self, num_items: int) -> MultiAgentBatch:
        batches = {}
        for name, ring in self._rings.items():
            batches[name] = SampleBatch(ring.rows(ring.draw(num_items, self._rng)[0]))
            del batches[name][SUCCESSOR]
        return MultiAgentBatch(batches, num_items if batches else 0)


def _steps_of(chunk: Any) -> tuple[Table, bool]:
    """Also returns whether the first action was logged."""
    places, observations = np.arange(len(chunk)), chunk.get_observations()
    is_logged = np.zeros(len(chunk), bool)
    if ACTION_LOGGED in chunk.extra_model_outputs:
        is_logged = np.asarray(chunk.get_extra_model_outputs(ACTION_LOGGED), bool)
    return {
        Columns.OBS: observations[:-1],
        Columns.NEXT_OBS: observations[1:],
        Columns.ACTIONS: chunk.get_actions(),
        Columns.REWARDS: np.asarray(chunk.get_rewards(), np.float32),
        Columns.TERMINATEDS: (places == places[-1]) & chunk.is_terminated,
        # A return of several steps stops before a logged action, which the policy may not take.
        SUCCESSOR: np.append(np.where(is_logged[1:], NO_STEP, places[1:]), NO_STEP),
    }, bool(is_logged[0])
