"""Every private name of RLlib's that we use. The gate checks that each one still exists.

No other module reads such a name. Those that override one are listed in ``USED`` all the same.
"""

import copy
import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2

_RUNNER = "_callbacks _env_to_module _module_to_env _weights_seq_no _sample"
_METRICS = "_log_episode_metrics _increase_sampled_metrics"
_TIMES = "_start_time _last_step_time"
_NOTES = "_custom_data", "_temporary_timestep_data"

USED = {
    "new": {
        "algorithms.algorithm:Algorithm": (
            "_get_env_id_and_creator _create_local_replay_buffer_if_necessary"
        ),
        "algorithms.algorithm_config:AlgorithmConfig": (
            "_env_to_module_connector _module_to_env_connector _learner_connector _model_config "
            "_model_config_auto_includes"
        ),
        "algorithms.impala.impala:IMPALA": "_pre_queue_episode_refs",
        "algorithms.impala.impala_learner:IMPALALearner": "_learner_thread",
        "core.learner.learner:Learner": "_learner_connector _update _weights_seq_no",
        "core.learner.learner_group:LearnerGroup": "_learner",
        "core.learner.torch.torch_learner:TorchLearner": (
            "_params _optimizer_parameters _lr_scheduler_classes _grad_scalers"
        ),
        "connectors.env_to_module:MeanStdFilter": "_filters _init_new_filters _update_stats",
        "connectors.module_to_env:NormalizeAndClipActions": "_action_space_struct",
        "core.rl_module.rl_module:RLModule": "_forward _forward_exploration _forward_train",
        "env.multi_agent_env_runner:MultiAgentEnvRunner": f"{_RUNNER} {_METRICS}",
        "env.multi_agent_episode:MultiAgentEpisode": f"_agent_to_module_mapping _get {_TIMES}",
        "env.single_agent_episode:SingleAgentEpisode": _TIMES,
        "env.single_agent_env_runner:SingleAgentEnvRunner": f"{_RUNNER} {_METRICS}",
    },
    "old": {
        "algorithms.algorithm:Algorithm": "_counters",
        "algorithms.algorithm_config:AlgorithmConfig": "_disable_preprocessor_api",
        "algorithms.impala.impala:IMPALA": "_learner_thread",
        "connectors.agent.obs_preproc:ObsPreprocessorConnector": "_preprocessor",
        "connectors.connector:Connector": "_is_training",
        "evaluation.episode_v2:EpisodeV2": (
            "_agent_to_policy _agent_to_index _last_infos _last_terminateds _last_truncateds"
        ),
        "evaluation.rollout_worker:RolloutWorker": (
            "_get_input_creator_from_config _original_kwargs"
        ),
        "models.torch.fcnet:FullyConnectedNetwork": "_hidden_layers _logits",
        "policy.torch_policy:TorchPolicy": "_loss",
        "policy.torch_policy_v2:TorchPolicyV2": "_initialize_loss_from_dummy_batch",
    },
}
"""By API stack, and then by class under ``ray.rllib``."""

ONLY_AGENT_NAME = "agent0"
"""What the old API stack calls the one agent of an env."""


def missing_names(stack: str) -> list[str]:
    """Returns the names in ``USED`` that the installed RLlib lacks."""
    missing = []
    for path, names in USED[stack].items():
        cls = pkgutil.resolve_name(f"ray.rllib.{path}")
        source = inspect.getsource(cls)
        missing += [
            f"{cls.__name__}.{name}"
            for name in names.split()
            if not (hasattr(cls, name) or f"self.{name}" in source)
        ]
    return missing


def learner_thread(owner: Any) -> Any:
    """The learner of APPO or IMPALA owns it, or on the old API stack the algorithm."""
    return owner._learner_thread


def count_writes(networks: Iterable[Any]) -> int:
    """Returns a number that changes whenever a torch network's weights are written to."""
    tensors = (each for own in networks for each in getattr(own, "parameters", tuple)())
    return sum(each._version for each in tensors)


# The new API stack.


def keep_env_runners(config: Any) -> None:
    """Has an offline algorithm build its env runners, as it does anyway on older releases."""
    config._is_online = True


def env_to_module(runner: Any) -> ConnectorPipelineV2:
    return runner._env_to_module


def module_to_env(runner: Any) -> ConnectorPipelineV2:
    return runner._module_to_env


def callbacks(runner: Any) -> list[RLlibCallback]:
    return list(runner._callbacks)


def weights_version(runner_or_learner: Any) -> int:
    return int(runner_or_learner._weights_seq_no)


def set_weights_version(runner: Any, version: int) -> None:
    runner._weights_seq_no = version


def set_update_event(learner: Any, event: Any) -> None:
    """Replaces the event on which ``update`` waits for the learner's thread. Ray 2.44 has none."""
    learner._agg_event = event


def local_learner(group: Any) -> Any:
    return group._learner


def update_without_metrics(learner: Any, **arguments: Any) -> None:
    """The learner keeps its metrics until they are reduced."""
    learner.update(**arguments, _no_metrics_reduce=True)


def plain_optimizers(learner: Any) -> list[Any] | None:
    """Returns a learner's optimizers, unless it has torch's schedulers or scales its gradients."""
    is_plain = learner._lr_scheduler_classes is None and learner._grad_scalers is None
    return list(learner._optimizer_parameters) if is_plain else None


def parameter_of(learner: Any, reference: Any) -> Any:
    return learner._params[reference]


def log_episode(runner: Any, *figures: Any) -> None:
    runner._log_episode_metrics(*figures)


def log_steps(runner: Any, *counts: Any) -> None:
    runner._increase_sampled_metrics(*counts)


def env_creator(algorithm_class: Any, config: Any) -> Any:
    return algorithm_class._get_env_id_and_creator(config.env, config)[1]


def own_model_config(config: Any) -> dict[str, Any]:
    """Returns the model's options without those that the algorithm adds from its other settings."""
    return dict(config._model_config)


def connector_factories(config: Any) -> tuple[Any, Any]:
    """Returns the user's functions that make env-to-module and module-to-env connectors."""
    return config._env_to_module_connector, config._module_to_env_connector


def learner_connector_factory(config: Any) -> Any:
    return config._learner_connector


def forward_exploration(module: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the checks round the public method, which tracing cannot pass."""
    return dict(module._forward_exploration(batch))


def has_forward_hooks(module: Any) -> bool:
    return any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())


def filter_of(connector: Any, agent: Any) -> Any:
    """Returns the running statistics that a ``MeanStdFilter`` connector keeps for an agent."""
    if connector._filters is None:
        connector._init_new_filters()
    return connector._filters[agent]


def learning_filters(connectors: Iterable[Any]) -> list[Any]:
    """Returns the connectors that update statistics of the observations."""
    return [each for each in connectors if getattr(each, "_update_stats", False)]


def freeze_filters(connectors: Iterable[Any], *, is_frozen: bool = True) -> None:
    for connector in connectors:
        connector._update_stats = not is_frozen


@contextmanager
def frozen_filters(connectors: Iterable[Any]) -> Iterator[None]:
    learning = learning_filters(connectors)
    freeze_filters(learning)
    try:
        yield
    finally:
        freeze_filters(learning, is_frozen=False)


def flattens_everything(connector: Any) -> bool:
    """Whether a ``FlattenObservations`` leaves out no key and no agent."""
    return not any(getattr(connector, name, None) for name in ("_keys_to_remove", "_agent_ids"))


def modules_by_agent(episode: Any) -> dict[Any, str]:
    modules: dict[Any, str] = episode._agent_to_module_mapping
    return modules


def copy_identity(source: Any, target: Any) -> None:
    """Tells a slice of an episode whose it is, and what callbacks have noted on it."""
    for name in "agent_id", "module_id", "multi_agent_episode_id":
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))
    for name in _NOTES:
        if hasattr(source, name):
            setattr(target, name, copy.deepcopy(getattr(source, name)))


def share_notes(source: Any, target: Any) -> None:
    """Has what a callback notes on one episode show on another."""
    vars(target).update({name: vars(source)[name] for name in _NOTES if name in vars(source)})


def set_duration(episode: Any, seconds: float) -> None:
    episode._start_time, episode._last_step_time = 0.0, seconds


def admit_any_agent(pipeline: ConnectorPipelineV2) -> None:
    """Connectors look up each agent's space in a dict that they made before it joined."""
    for connector in pipeline.connectors:
        for name in "_action_space_struct", "_input_obs_base_struct":
            if isinstance(structs := getattr(connector, name, None), dict):
                setattr(connector, name, _SameForAll(structs))


class _SameForAll(dict[Any, Any]):
    def __missing__(self, key: Any) -> Any:
        return next(iter(self.values()))


# The old API stack.


def counters(algo: Any) -> dict[str, int]:
    counts: dict[str, int] = algo._counters
    return counts


def has_preprocessors(config: Any) -> bool:
    return not config._disable_preprocessor_api and config.preprocessor_pref is not None


def preprocessor_of(connector: Any) -> Any:
    return connector._preprocessor


def actor_layers(network: Any) -> list[Any]:
    """Returns the parts of a ``FullyConnectedNetwork`` that lead to its outputs."""
    return [each for each in (network._hidden_layers, network._logits) if each is not None]


def is_training(connector: Any) -> bool:
    return bool(connector._is_training)


def set_policy_of_agent(episode: Any, agent: Any, policy_id: str) -> None:
    episode._agent_to_policy[agent] = policy_id


def set_ending_of_agent(episode: Any, agent: Any, *, is_terminated: bool) -> None:
    episode._last_terminateds[agent] = is_terminated
    episode._last_truncateds[agent] = not is_terminated


def forget_agent(episode: Any, agent: Any) -> None:
    episode.agent_rewards.pop((agent, episode._agent_to_policy.pop(agent, None)), None)
    for name in "_agent_to_index", "_last_infos", "_last_terminateds", "_last_truncateds":
        getattr(episode, name).pop(agent, None)


def training_parts(policy: Any) -> list[Any]:
    """Returns an old-stack torch policy's optimizers and target networks."""
    return [*getattr(policy, "_optimizers", ()), *getattr(policy, "target_models", {}).values()]
