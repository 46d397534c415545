"""A team's own experiment and policy."""

import dataclasses
import os
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
import tree

from external_env import _loading
from external_env._core.batching import BatchRules, BatchSize, Unit
from external_env._core.sampler import Sampler
from external_env._recording.reader import RecordingFiles
from external_env._spaces.layout import join
from external_env.env import record, require_external_env, start_loop, state_of
from external_env.gate.checks import Verdict
from external_env.gate.checks._repeatable import in_one_batch
from external_env.gate.checks.updates import fingerprint
from external_env.gate.results import CheckResult, CheckStatus
from external_env.policy._policy import Policy, as_policy, source_of, step
from external_env.policy._serving import Served
from external_env.policy._sources import InRllib, Networks
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from external_env.rllib.checkpoints.export import sample_observation
from external_env.testing.scripts import creator
from external_env.training.config import config_for
from external_env.training.envs import build_env
from external_env.training.launch import with_fitting_env
from external_env.training.settings import SERVER, Settings, gather

_STEPS, _ITERATIONS = 64, 4
_OBSERVATIONS = 64


def _settings(experiment: str) -> Settings:
    return Settings(**gather(Path(experiment), (), {})[0])


def sample(experiment: str, folder: str, cwd: str) -> None:
    """Records the team's env with random actions, once for both sides."""
    os.chdir(cwd)
    settings = _settings(experiment)
    if settings.serving == SERVER:
        raise Verdict("a server has no loop to record. Name a serving env in the experiment file")
    with closing(
        require_external_env(build_env(with_fitting_env(settings, is_env_given=False)))
    ) as env:
        record(env, f"{folder}.partial")
        served = Served(as_policy("random"), explore=False)
        sampler = Sampler(state_of(env).collector, served, BatchRules())
        start_loop(env)
        sampler.sample(BatchSize(_STEPS * _ITERATIONS, Unit.STEPS))
    Path(f"{folder}.partial").rename(folder)


def update(experiment: str, folder: str, cwd: str) -> CheckResult:
    """Trains the team's config on that recording, in batches of 64 steps."""
    os.chdir(cwd)
    settings = dataclasses.replace(_settings(experiment), runners=0, aggregators=0)
    config = config_for(settings, RecordingFiles.open(folder).spaces).evaluation(
        evaluation_interval=None
    )
    config.environment(
        creator(lambda: _loading.load("serving_adapters:ReplayServing")(folder, epochs=None))
    )
    return CheckResult(
        CheckStatus.PASSED,
        values=fingerprint(in_one_batch(config.learners(num_learners=0), _STEPS)),
    )


def policy(checkpoint: str, cwd: str) -> CheckResult:
    """What the policy makes of fixed observations, in episodes of four steps."""
    os.chdir(cwd)
    _loading.search_current_folder()
    stored = Checkpoint.read(checkpoint)
    spaces, values = stored.spaces(), dict[str, Any]()
    exported, in_rllib = source_of(as_policy(checkpoint, spaces)), Policy(InRllib(stored, spaces))
    for key, layouts in spaces.layouts.items():
        agent, rng = "any" if spaces.takes_any_agent else key, np.random.default_rng(0)
        number = exported.actor_of_agent[key] if isinstance(exported, Networks) else None
        actor = None if number is None else cast(Networks, exported).actors[number]
        rows = [sample_observation(layouts, actor, rng) for _ in range(_OBSERVATIONS)]
        whose = "" if key is None else f" of {key}"
        actions = [
            step(in_rllib, i // 4, agent, layouts, row).actions for i, row in enumerate(rows)
        ]
        values[f"best actions{whose}"] = np.hstack(
            list(map(np.ravel, tree.flatten(actions)))
        ).tolist()
        if number is not None:
            outputs = cast(Networks, exported).outputs(
                number, layouts, join(rows), _first_states(actor)
            )
            values[f"network's outputs{whose}"] = np.nan_to_num(outputs[0]).ravel().tolist()
    return CheckResult(CheckStatus.PASSED, values=values)


def _first_states(actor: Any) -> list[np.ndarray]:
    return [each.repeat(_OBSERVATIONS, 0) for each in actor.initial_state]
