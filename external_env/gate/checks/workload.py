"""A team's own experiment and policy."""

import dataclasses
import os
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tree

from external_env._core.records import Observations
from external_env._importing import load, search_current_folder
from external_env._recording.reader import RecordingFiles
from external_env._spaces.layout import join
from external_env.env import drive, record, require_external_env
from external_env.gate.checks import Verdict
from external_env.gate.checks._repeatable import in_one_batch
from external_env.gate.checks.updates import fingerprint
from external_env.gate.results import CheckResult, CheckStatus
from external_env.policy.loading import load_policy
from external_env.policy.networks import NetworkPolicy
from external_env.policy.player import Player
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from external_env.rllib.checkpoints.export import sample_observation
from external_env.testing.scripts import creator
from external_env.training.config import config_for
from external_env.training.envs import build_env, with_fitting_env
from external_env.training.settings import SERVER, Settings, gather

_STEPS, _ITERATIONS = 64, 4
_OBSERVATIONS = 64


def _settings(experiment: str) -> Settings:
    return Settings(**gather(Path(experiment), (), {}))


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
        steps = []

        def has_enough(part: Any) -> bool:
            steps.append(part.length * part.episode.training_enabled)
            return sum(steps) >= _STEPS * _ITERATIONS

        drive(env, load_policy("random"), has_enough)
    Path(f"{folder}.partial").rename(folder)


def update(experiment: str, folder: str, cwd: str) -> CheckResult:
    """Trains the team's config on that recording, in batches of 64 steps."""
    os.chdir(cwd)
    settings = dataclasses.replace(_settings(experiment), runners=0, aggregators=0)
    config = config_for(settings, RecordingFiles.open(folder).spaces).evaluation(
        evaluation_interval=None
    )
    config.environment(creator(lambda: load("serving_adapters:ReplayServing")(folder, epochs=None)))
    return CheckResult(
        CheckStatus.PASSED,
        values=fingerprint(in_one_batch(config.learners(num_learners=0), _STEPS)),
    )


def policy(checkpoint: str, cwd: str) -> CheckResult:
    """What the policy makes of fixed observations, in episodes of four steps."""
    os.chdir(cwd)
    search_current_folder()
    stored = Checkpoint.read(checkpoint)
    in_rllib, fastest, values = stored.in_pipeline(), load_policy(stored), dict[str, Any]()
    exported = fastest.export() if isinstance(fastest, NetworkPolicy) else None
    for place, (key, layouts) in enumerate(in_rllib.spaces.layouts.items()):
        agent, rng = "any" if in_rllib.spaces.takes_any_agent else key, np.random.default_rng(0)
        actor = exported.actors[exported.actor_of_agent[place]] if exported else None
        rows = [sample_observation(layouts, actor, rng) for _ in range(_OBSERVATIONS)]
        whose, player = "" if key is None else f" of {key}", Player(in_rllib)
        requests = [Observations((), layouts, row, agent) for row in rows]
        actions = [player.act(i // 4, [each])[0].actions for i, each in enumerate(requests)]
        values[f"best actions{whose}"] = np.hstack([*map(np.ravel, tree.flatten(actions))]).tolist()
        if isinstance(fastest, NetworkPolicy):
            outputs = np.nan_to_num(fastest.outputs(join(rows), key))
            values[f"network's outputs{whose}"] = outputs.ravel().tolist()
    return CheckResult(CheckStatus.PASSED, values=values)
