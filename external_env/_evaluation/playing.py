"""Plays one scenario, on a new env and with every generator seeded."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from external_env._core.buffer import ACTION, OBSERVATION, REWARD, VERSION
from external_env._core.policy import BasePolicy, FunctionPolicy
from external_env._core.records import NO_VERSION, EpisodePart, EpisodeState, Observations
from external_env._evaluation.results import EpisodeResult, Scenario
from external_env._spaces.layout import Batch
from external_env._spaces.sampling import random_action
from external_env._spaces.spaces import ONLY_AGENT, Spaces
from external_env._spaces.validation import Validator
from external_env.env import ExternalEnv, close_for_runner, drive, require_external_env, state_of
from external_env.errors import ConfigurationError
from external_env.policy.loading import load_policy
from external_env.policy.player import Player

# The policy's draws must not be those of an env that seeds a generator with the same number.
_POLICY_STREAM = 0x504F4C


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    max_steps: int
    is_probe: bool = False
    """The policy draws nothing, so that whatever differs between two trials comes from the env."""
    later_episodes: int = 0
    """How many more episodes the same env plays, which do not count."""


@dataclass
class _Tally:
    """One episode so far."""

    digest: Any = field(default_factory=hashlib.sha256)
    start: str = ""
    total: float = 0.0
    length: int = 0
    actions: int = 0
    logged: int = 0
    is_over: bool = False
    is_abandoned: bool = False

    def note(self, arrays: Iterable[Any]) -> None:
        for each in arrays:
            self.digest.update(np.ascontiguousarray(each).tobytes())
        self.start = self.start or self.digest.hexdigest()


@dataclass(frozen=True)
class PlayedTrial:
    result: EpisodeResult
    later_differ: bool | None
    """Whether a later episode was unlike those that count. ``None`` if there was none."""
    later_starts_differ: bool


@dataclass(frozen=True)
class Playing:
    """What all the trials of an evaluation share. It can be sent to a worker."""

    make_env: Callable[[int], Any]
    policy: Any
    explore: bool
    mask: str

    def play_all(self, trials: Iterable[Trial]) -> Iterator[PlayedTrial]:
        policy = None
        for trial in trials:
            seed = trial.scenario.seed
            with _seeded(seed), closing(self.make_env(seed)) as env:
                is_serving = isinstance(env, ExternalEnv)
                spaces = Spaces.single(env.action_space, env.observation_space)
                spaces = state_of(require_external_env(env)).spaces if is_serving else spaces
                if policy is None:
                    with _seeded(0):  # Building a network draws random numbers.
                        policy = load_policy(self.policy, spaces, mask=self.mask)
                policy.explore = self.explore and not trial.is_probe
                policy.reseed([seed, _POLICY_STREAM])
                acting: BasePolicy = policy
                if trial.is_probe and not policy.is_deterministic:
                    acting = FunctionPolicy(self._same_draw)
                play = _serve if is_serving else _step
                counted, later = play(acting, env, spaces, trial)
            yield _sum_up(trial, counted, later)

    def _same_draw(self, request: Observations) -> Batch:
        layouts, rng = request.layouts, np.random.default_rng
        seen = layouts.observation.values(request.values)
        rows = [random_action(layouts.action, each, rng(0), self.mask) for each in seen]
        return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


def _sum_up(trial: Trial, counted: list[_Tally], later: list[_Tally]) -> PlayedTrial:
    if not counted:
        raise ConfigurationError("The env's loop ended without playing a step.")
    hashes = [each.digest.hexdigest() for each in counted]
    result = EpisodeResult(
        trial.scenario.seed,
        sum(each.total for each in counted) / len(counted),
        sum(each.length for each in counted),
        hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest(),
        len(counted),
        sum(each.logged for each in counted) / max(1, sum(each.actions for each in counted)),
        counted[0].start,
        any(each.length >= trial.max_steps for each in counted),
        any(each.is_abandoned for each in counted),
    )
    differ = any(each.digest.hexdigest() not in hashes for each in later)
    new_starts = {each.start for each in later} - {each.start for each in counted}
    return PlayedTrial(result, differ if later else None, bool(new_starts))


def _step(
    policy: BasePolicy, env: Any, spaces: Spaces, trial: Trial
) -> tuple[list[_Tally], list[_Tally]]:
    """Plays a gymnasium env."""
    layouts, player = spaces.layouts[ONLY_AGENT], Player(policy)
    validator, tallies = Validator(layouts.observation), []
    for seed in [trial.scenario.seed, *[None] * trial.later_episodes]:
        tallies.append(tally := _Tally())
        tally.note(
            row := validator.check(env.reset(seed=seed, options=trial.scenario.options)[0], [])
        )
        while not (tally.is_over or tally.length >= trial.max_steps):
            (output,) = player.act(None, [Observations((), layouts, row)])
            observation, reward, *endings, _ = env.step(layouts.action.value(output.actions))
            row = validator.check(observation, [])
            tally.note([*output.actions, float(reward), *row])
            player.reward(None, float(reward))
            tally.total, tally.length = tally.total + float(reward), tally.length + 1
            tally.is_over = any(endings)
        player.end(None)
    return tallies[:1], tallies[1:]


def _serve(
    policy: BasePolicy, env: ExternalEnv, spaces: Spaces, trial: Trial
) -> tuple[list[_Tally], list[_Tally]]:
    if trial.scenario.options:
        raise ConfigurationError("Only a gymnasium env takes reset options. Use an env config.")
    first = _FirstEpisodes(env, trial)
    try:
        drive(env, policy, first.has_enough)
        if first.is_cut_short:
            state_of(env).collector.raise_failure()
    finally:
        close_for_runner(env)
    return first.tallies()


class _FirstEpisodes:
    """Follows the episodes that start before any has ended. All their agents' rewards add up."""

    def __init__(self, env: ExternalEnv, trial: Trial) -> None:
        table = state_of(env).collector.episodes
        self._trial, self._counted = trial, {each: _Tally() for each in table.open.values()}
        self._later: dict[EpisodeState, _Tally] = {}
        self._pending = list(self._counted)
        self._steps = self._later_ends = 0
        self._has_ended_at_start = False
        table.on_start = self._note_start

    def has_enough(self, part: EpisodePart) -> bool:
        episode, most = part.episode, self._trial.max_steps
        tally = self._counted.get(episode) or self._later.setdefault(episode, _Tally())
        self._steps += part.length
        self._later_ends += part.is_last and episode in self._later
        if not tally.is_over:
            _add(tally, part)
            tally.is_over = part.is_last or tally.length >= most
        while self._pending and self._is_settled(self._pending[0]):
            self._pending.pop(0)
        later = self._trial.later_episodes
        is_done = not self._pending and self._later_ends >= later
        return is_done or self._steps >= most * (len(self._counted) + later)

    @property
    def is_cut_short(self) -> bool:
        """Whether an episode that counts was abandoned, as it is when the loop fails."""
        return any(t.is_abandoned for each in self._counted for t in each.trajectories.values())

    def tallies(self) -> tuple[list[_Tally], list[_Tally]]:
        for episode, tally in self._counted.items():
            if episode.state == "ended" and not episode.length:  # It may have been paid even so.
                tally.total = episode.total_reward
        counted = [each for each in self._counted.values() if each.actions or each.total]
        return counted, [each for each in self._later.values() if each.is_over]

    def _note_start(self, episode: EpisodeState) -> None:
        """Runs on the loop's thread, so what counts depends on the order of its calls alone."""
        self._has_ended_at_start = self._has_ended_at_start or any(
            each.state == "ended" and each.length for each in self._counted
        )
        if not self._has_ended_at_start:
            self._counted[episode] = _Tally()
            self._pending.append(episode)

    def _is_settled(self, episode: EpisodeState) -> bool:
        """An episode that has stood idle through a whole later one is not waited for."""
        tally = self._counted[episode]
        is_empty = episode.state == "ended" and not episode.length
        return tally.is_over or is_empty or bool(self._later_ends and not tally.actions)


def _add(tally: _Tally, part: EpisodePart) -> None:
    for fragment in part.fragments:
        first, stop = fragment.offset, fragment.offset + fragment.size
        by_kind = [(k[0], v) for k, v in fragment.columns.items() if isinstance(k, tuple)]
        tally.note(v[first : stop + 1][:1] for kind, v in by_kind if kind == OBSERVATION)
        tally.note(v[first + 1 : stop + 1] for kind, v in by_kind if kind == OBSERVATION)
        tally.note(v[first:stop] for kind, v in by_kind if kind == ACTION)
        tally.note([rewards := fragment.columns[REWARD][first:stop]])
        tally.total += float(rewards.sum())
        tally.actions += fragment.size
        tally.logged += int((fragment.columns[VERSION][first:stop] == NO_VERSION).sum())
    tally.length += part.length
    if part.is_last:  # This has the rewards from before the first action too.
        tally.total = part.episode.total_reward
        tally.is_abandoned = any(each.is_abandoned for each in part.episode.trajectories.values())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, and afterwards leaves them as they were.

    Torch also gets one thread, since the number of threads changes the last bits of a sum.
    """
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.default_generator.manual_seed(seed)
            torch.set_num_threads(1)
        yield
