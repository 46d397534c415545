"""Builds a runner with a checkpoint's policy, for any env, without an algorithm and without Ray."""

import functools
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import ray
from packaging.version import Version
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext

from external_env import _loading
from external_env._messages import describe
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env._storage.checkpoints import (
    ABOUT,
    CONNECTORS,
    CONSTRUCTOR,
    MODULES,
    RUN_FILE,
    STATE,
    not_whole,
    read_latest,
    require_whole,
)
from external_env.env import ExternalEnv, has_many_agents, state_of
from external_env.errors import ConfigurationError, ExternalEnvError
from external_env.multi_agent import env_without_loop
from external_env.policy.loaded import LoadedPolicy
from external_env.rllib import internals
from external_env.rllib.checkpoints import pickles
from external_env.rllib.checkpoints.policy import PipelinePolicy, fastest_policy
from external_env.rllib.env_runner import ExternalEnvRunner
from external_env.rllib.multi_agent_runner import ExternalMultiAgentEnvRunner
from external_env.rllib.runners.sampling import SPACES, create_env

_LIFETIME = "num_env_steps_sampled_lifetime"


@dataclass(frozen=True)
class Checkpoint:
    """The files of an algorithm's checkpoint that its policy needs. It can be sent to a worker."""

    path: Path
    files: dict[str, bytes]
    _missing: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        """Takes an RLlib checkpoint, or the folder of a run of ours. It must be whole."""
        path = Path(path).absolute()
        return read_latest(path, functools.partial(cls._read, path))

    @classmethod
    def _read(cls, path: Path, folder: Path) -> "Checkpoint":
        if not any((folder / name).exists() for name in (STATE, ABOUT, RUN_FILE)):
            raise ConfigurationError(f"There is no checkpoint of an RLlib algorithm in {path}.")
        require_whole(folder)
        files = [folder / STATE, *folder.glob("policies/**/*")]
        if (folder / MODULES).is_dir():
            files = [folder / CONSTRUCTOR]
            for part in MODULES, "env_runner", *CONNECTORS:
                files += (folder / part).rglob("*")
        files += [folder / RUN_FILE, folder / ABOUT, folder / "metadata.json"]
        contents = {f.relative_to(folder).as_posix(): f.read_bytes() for f in files if f.is_file()}
        checkpoint = cls(folder, contents)
        for policy in () if checkpoint.is_old_stack else checkpoint.config().policies:
            if (name := f"{MODULES}/{policy}/module_state.pkl") not in contents:
                raise not_whole(folder, f"{name} is missing")
        return checkpoint

    @property
    def is_old_stack(self) -> bool:
        return STATE in self.files

    @property
    def ray_version(self) -> str:
        about = self.files.get(ABOUT) or self.files.get("metadata.json") or b"{}"
        return str(json.loads(about).get("ray_version", "an unknown release"))

    @property
    def predates_us(self) -> bool:
        """Whether a Ray wrote it whose own ``ExternalEnv`` still worked, or one soon after."""
        with suppress(ValueError):
            return Version(self.ray_version) < Version("2.44")
        return False

    def _external_env_policy(self, spaces: Spaces | None) -> LoadedPolicy:
        policy = fastest_policy(self._runner_for(self.stored_spaces() or spaces or self.spaces()))
        digest = hashlib.sha256(b"".join(data for _, data in sorted(self.files.items())))
        policy.name = f"{self.path}, sha256 {digest.hexdigest()[:12]}"
        return policy

    def in_pipeline(self) -> PipelinePolicy:
        """Returns its policy as RLlib itself runs it."""
        return PipelinePolicy(self._runner_for(self.spaces()))

    def _runner_for(self, spaces: Spaces) -> Callable[[], Any]:
        return functools.partial(_idle_runner, self, spaces)

    def unpickle(self, name: str) -> Any:
        return pickles.load(self.files[name], self._missing)

    def config(self, *, is_whole: bool = False) -> Any:
        """Returns the config that it was trained with.

        Args:
            is_whole: Everything that it names must be importable, as it must for training on.
        """
        if is_whole:
            config = self.config()
            with self._explained():
                if self._missing:
                    raise ImportError("a part of its config is missing")
            return config
        with self._explained():
            if not self.is_old_stack:
                (state,), _ = self.unpickle(CONSTRUCTOR)["ctor_args_and_kwargs"]
                return AlgorithmConfig.from_state(state)
            from external_env.rllib.checkpoints import old_stack

            return old_stack.config_of(self)

    def stored_spaces(self) -> Spaces | None:
        """Returns the env's spaces, unless the checkpoint is from before they were stored."""
        with self._explained():
            stored = (
                json.loads(self.files.get(RUN_FILE, b"{}")).get("spaces") or self._runners_spaces()
            )
        return json_format.from_json(stored) if stored else None

    def spaces(self) -> Spaces:
        """Returns the env's spaces: as stored, or else from the env, or else as RLlib saw them."""
        with self._explained():
            if (stored := self.stored_spaces()) is not None:
                return stored
            config = self.config()
            return self._spaces_of_env(config) or self._spaces_as_shown(config)

    def runner(self, env: ExternalEnv, *, explore: bool) -> Any:
        """Returns a local runner, whose connectors' statistics no longer change."""
        with self._explained(f" for the spaces {env.observation_space} and {env.action_space}"):
            if not self.is_old_stack:
                runner = bare_runner(self.config(), env, explore=explore)
                return self._restored(runner, env)
            from external_env.rllib.checkpoints import old_stack

            return old_stack.worker_of(self, _alone(self.config(), explore), env)

    def weights(self) -> dict[str, dict[str, Any]]:
        """Returns all that was trained, the critics included, by policy and by name."""
        ending = "/policy_state.pkl" if self.is_old_stack else "/module_state.pkl"
        names = [n for n in self.files if n.endswith(ending) and not n.startswith("env_runner")]
        states = {name.split("/")[-2]: self.unpickle(name) for name in names}
        return {
            name: each["weights"] if self.is_old_stack else each for name, each in states.items()
        }

    @contextmanager
    def _explained(self, how: str = "") -> Iterator[None]:
        try:
            yield
        except ExternalEnvError:
            raise
        except Exception as error:
            lacking = ", ".join(dict.fromkeys(self._missing))
            raise ConfigurationError(
                f"The policy in {self.path} cannot be restored{how}: {describe(error)}. It was "
                f"saved by Ray {self.ray_version}, and this is Ray {ray.__version__}."
                + (f" It names {lacking}, which cannot be imported here." if lacking else "")
            ) from error

    def _runners_spaces(self) -> Any:
        if self.is_old_stack:
            return self.unpickle(STATE).get("worker", {}).get(SPACES)
        return "env_runner/state.pkl" in self.files and self.unpickle("env_runner/state.pkl").get(
            SPACES
        )

    def _spaces_of_env(self, config: Any) -> Spaces | None:
        """Builds the env as RLlib would for its spaces, without starting its loop."""
        env = config.env
        if env is _loading.NamedServing and config.env_config.get("spaces"):
            return json_format.from_json(config.env_config["spaces"])
        if not isinstance(env, type) or issubclass(env, pickles.Missing) or self.predates_us:
            return None
        context = EnvContext(config.env_config, worker_index=0)
        with (
            suppress(ConfigurationError),
            closing(cast(Any, create_env(env, config, context))) as built,
        ):
            return state_of(built).spaces
        return None

    def _spaces_as_shown(self, config: Any) -> Spaces:
        if self.is_old_stack:
            from external_env.rllib.checkpoints import old_stack

            return old_stack.spaces_of(self)
        name = next(n for n in self.files if n.endswith(f"{CONNECTORS[0]}/class_and_ctor_args.pkl"))
        arguments, keywords = self.unpickle(name)["ctor_args_and_kwargs"]
        observation, action = arguments[:2] or (
            keywords[f"input_{n}_space"] for n in ("observation", "action")
        )
        if config.is_multi_agent:
            return Spaces.multi(dict(action), dict(observation), None)
        return Spaces.single(action, observation)

    def _restored(self, runner: Any, env: ExternalEnv) -> Any:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for relative, data in self.files.items():
                (folder / relative).parent.mkdir(parents=True, exist_ok=True)
                (folder / relative).write_bytes(data)
            modules = folder / MODULES
            runner.module.restore_from_path(
                modules if has_many_agents(env) else modules / "default_policy"
            )
            pipelines = internals.env_to_module(runner), internals.module_to_env(runner)
            for part, pipeline in zip(CONNECTORS, pipelines, strict=True):
                for place in folder / "env_runner" / part, folder / part:
                    if place.is_dir():
                        pipeline.restore_from_path(place)
        if "env_runner/state.pkl" in self.files:  # Exploration schedules run on this count.
            runner.set_state({_LIFETIME: self.unpickle("env_runner/state.pkl").get(_LIFETIME, 0)})
        return runner


def _idle_runner(checkpoint: Checkpoint, spaces: Spaces) -> Any:
    return checkpoint.runner(env_without_loop(spaces), explore=False)


def bare_runner(config: Any, env: ExternalEnv, *, explore: bool) -> Any:
    """A new-stack runner for a training config, with fresh weights."""
    runner_class = ExternalMultiAgentEnvRunner if has_many_agents(env) else ExternalEnvRunner
    config = _alone(config, explore)
    runner = runner_class(config=config, env_creator=lambda _: env)
    internals.freeze_filters(internals.learning_filters(internals.env_to_module(runner).connectors))
    return runner


def _alone(trained_with: Any, explore: bool) -> Any:
    config = trained_with.copy(copy_frozen=False).debugging(seed=None)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=1, explore=explore)
    config.in_evaluation, config.output, config.input_, config.env = False, None, "sampler", None
    # The user's callbacks are about training, and may expect its env.
    for name, default in vars(AlgorithmConfig()).items():
        if name.startswith("callbacks_"):
            setattr(config, name, default)
    return config
