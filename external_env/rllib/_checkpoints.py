"""Builds a runner with a checkpoint's policy, for any env, without an algorithm and without Ray."""

import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from external_env.env import ExternalEnv, has_many_agents
from external_env.errors import ConfigurationError, ExternalEnvError
from external_env.rllib import _internals
from external_env.rllib.env_runner import ExternalEnvRunner
from external_env.rllib.multi_agent_runner import ExternalMultiAgentEnvRunner

_MODULES = "learner_group/learner/rl_module"
_LIFETIME = "num_env_steps_sampled_lifetime"
_CONNECTORS = ("env_to_module_connector", "module_to_env_connector")


@dataclass(frozen=True)
class Checkpoint:
    """The files of an algorithm's checkpoint that its policy needs. It can be sent to a worker."""

    path: Path
    files: dict[str, bytes]

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        """Takes an RLlib checkpoint, or the folder of a run of ours."""
        path = Path(path).absolute()
        folder = path / "checkpoint" if (path / "checkpoint").is_dir() else path
        if not (folder / "algorithm_state.pkl").is_file():
            raise ConfigurationError(f"There is no checkpoint of an RLlib algorithm in {path}.")
        files = [folder / "algorithm_state.pkl", *folder.glob("policies/**/*")]
        if (folder / _MODULES).is_dir():
            files = [folder / "class_and_ctor_args.pkl"]
            for part in _MODULES, "env_runner", *_CONNECTORS:
                files += (folder / part).rglob("*")
        return cls(
            path, {f.relative_to(folder).as_posix(): f.read_bytes() for f in files if f.is_file()}
        )

    def runner(self, env: ExternalEnv, *, explore: bool) -> Any:
        """Local, and with the checkpoint's connectors, whose statistics no longer change."""
        try:
            is_old = "algorithm_state.pkl" in self.files
            runner = self._worker(env, explore) if is_old else self._env_runner(env, explore)
        except ExternalEnvError:
            raise
        except Exception as error:
            raise ConfigurationError(
                f"The policy in {self.path} cannot be restored for the spaces "
                f"{env.observation_space} and {env.action_space}: {type(error).__name__}: {error}"
            ) from error
        return runner

    def _env_runner(self, env: ExternalEnv, explore: bool) -> Any:
        (state,), _ = pickle.loads(self.files["class_and_ctor_args.pkl"])["ctor_args_and_kwargs"]
        runner = bare_runner(AlgorithmConfig.from_state(state), env, explore=explore)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for relative, data in self.files.items():
                (folder / relative).parent.mkdir(parents=True, exist_ok=True)
                (folder / relative).write_bytes(data)
            modules = folder / _MODULES
            runner.module.restore_from_path(
                modules if has_many_agents(env) else modules / "default_policy"
            )
            pipelines = _internals.env_to_module(runner), _internals.module_to_env(runner)
            for part, pipeline in zip(_CONNECTORS, pipelines, strict=True):
                for place in folder / "env_runner" / part, folder / part:
                    if place.is_dir():
                        pipeline.restore_from_path(place)
        if own := self.files.get("env_runner/state.pkl"):  # Exploration schedules run on this.
            runner.set_state({_LIFETIME: pickle.loads(own).get(_LIFETIME, 0)})
        return runner

    def _worker(self, env: ExternalEnv, explore: bool) -> Any:
        from external_env.rllib.rollout_worker import ExternalRolloutWorker

        state = pickle.loads(self.files["algorithm_state.pkl"])
        algorithm = state["algorithm_class"]
        config = _alone(algorithm.get_default_config().update_from_dict(state["config"]), explore)
        worker = ExternalRolloutWorker(
            config=config,
            env_creator=lambda _: env,
            default_policy_class=algorithm.get_default_policy_class(config),
        )
        for policy_id, policy in worker.policy_map.items():
            stored = pickle.loads(self.files[f"policies/{policy_id}/policy_state.pkl"])
            own_config = policy.config
            policy.set_state(stored)
            policy.config = own_config
            policy.agent_connectors.in_eval()
        return worker


def bare_runner(config: Any, env: ExternalEnv, *, explore: bool) -> Any:
    """A new-stack runner for a training config, with fresh weights."""
    runner_class = ExternalMultiAgentEnvRunner if has_many_agents(env) else ExternalEnvRunner
    runner = runner_class(config=_alone(config, explore), env_creator=lambda _: env)
    _internals.freeze_filters(
        _internals.learning_filters(_internals.env_to_module(runner).connectors)
    )
    return runner


def _alone(trained_with: Any, explore: bool) -> Any:
    config = trained_with.copy(copy_frozen=False).debugging(seed=None)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=1, explore=explore)
    config.in_evaluation, config.output = False, None
    # The user's callbacks are about training, and may expect its env.
    for name, default in vars(AlgorithmConfig()).items():
        if name.startswith("callbacks_"):
            setattr(config, name, default)
    return config
