"""Trains an algorithm so that no random number and no thread's timing affects the result."""

import re
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.numpy import convert_to_numpy
from torch.overrides import TorchFunctionMode

from external_env.gate.checks import Verdict
from external_env.gate.checks._targets import built
from external_env.rllib.algorithms.transitions import ArrayBuffer
from external_env.rllib.runners.actions import ACTION_LOGGED

_UPDATE_LIMIT_S = 20.0
# A replay buffer is asked for so many times its steps, so that no step is missed.
_DRAWS_FOR_EACH_STEP = 40
_TERM = re.compile("loss|kl|entropy|td_error|alpha|q_mean|mean_q|qf_m")
# RLlib sets these from its config, and does not initialise them at random.
_NOT_RANDOM = re.compile("alpha|target_entropy|const")


def in_one_batch(config: Any, steps: int) -> Any:
    """Makes an iteration one update on so many steps, in which their order does not matter."""
    is_new = config.enable_env_runner_and_connector_v2
    config.env_runners(rollout_fragment_length=steps, batch_mode="truncate_episodes")
    config.reporting(min_sample_timesteps_per_iteration=0, min_time_s_per_iteration=0)
    config.training(train_batch_size=steps, train_batch_size_per_learner=steps)
    config.callbacks(_AsOwnActions)
    if getattr(config, "vtrace", False):
        config.training(broadcast_interval=10**6)
        if is_new and hasattr(config, "circular_buffer_num_batches"):
            config.training(circular_buffer_num_batches=1, circular_buffer_iterations_per_batch=1)
            config.training(target_network_update_freq=0)
        return config.callbacks(_EarlierPolicy)
    if hasattr(config, "num_steps_sampled_before_learning_starts"):
        config.training(num_steps_sampled_before_learning_starts=0, training_intensity=None)
        # Our recipes' buffer draws alike on every release.
        if config.replays_arrays() and not config.replay_buffer_config["alpha"]:
            return config
        kinds = "EpisodeReplayBuffer", "MultiAgentEpisodeReplayBuffer"
        kind = kinds[config.is_multi_agent] if is_new else "MultiAgentReplayBuffer"
        config.replay_buffer_config = {"type": kind, "capacity": steps if is_new else 2 * steps}
        config.replay_buffer_config |= {} if is_new else {"replay_sequence_length": 1}
        return config
    # The new stack adds a row to each episode, so a minibatch of so many rows would leave some out.
    return config.training(minibatch_size=None if is_new or not config.minibatch_size else steps)


class _AsOwnActions(RLlibCallback):
    """Has logged actions count as the policy's, since an actor learns only from those."""

    def on_sample_end(self, *, samples: Any, **_: Any) -> None:
        if isinstance(samples, list):
            chunks = [c for e in samples for c in getattr(e, "agent_episodes", {0: e}).values()]
            tables = [{k: v.data for k, v in c.extra_model_outputs.items()} for c in chunks]
        else:
            tables = list(samples.as_multi_agent().policy_batches.values())
        for table in tables:
            self.change(table)

    def change(self, table: Any) -> None:
        if ACTION_LOGGED in table:
            table[ACTION_LOGGED][:] = np.zeros_like(table[ACTION_LOGGED])


class _EarlierPolicy(_AsOwnActions):
    """Also changes their probabilities, as if a policy that lags behind had chosen them."""

    def change(self, table: Any) -> None:
        super().change(table)
        for name in {"action_logp", "action_dist_inputs"} & set(table):
            table[name] += 0.4 * _noise(np.shape(table[name])).numpy()


def _noise(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.sin(1 + 2.4 * torch.arange(int(np.prod(shape)))).reshape(shape)


class _FixedNoise(TorchFunctionMode):
    """Gives a loss that samples, as SAC's does, the same numbers whatever the generator's state."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.Tensor.normal_, torch.randn, torch.randn_like):
            return result.copy_(_noise(result.shape))
        if func in (torch.rand, torch.rand_like):
            return result.copy_((1 + _noise(result.shape)) / 2)
        if func is torch.normal:
            given = dict(zip(("mean", "std"), args, strict=False)) | kwargs
            return given["mean"] + given["std"] * _noise(result.shape)
        return result


class Training:
    """Follows an algorithm whose config is ``in_one_batch``.

    Attributes:
        batches: For each policy, the columns that reached the loss each time.
        terms: Every value that each term of the loss has had.
    """

    def __init__(self, algo: Any, *, draws_at_random: bool = False) -> None:
        self.algo, self.is_new = algo, algo.config.enable_env_runner_and_connector_v2
        self.batches: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.terms: dict[str, list[float]] = {}
        self._updates = threading.Semaphore(0)
        if self.is_new:
            algo.learner_group.foreach_learner(self._watch_learner)
        else:
            self._watch_policies()
        buffer = algo.local_replay_buffer
        is_kept = draws_at_random or (self.is_new and algo.config.is_multi_agent)
        if not (is_kept or isinstance(buffer, ArrayBuffer | None)):
            _sample_each_step_once(buffer, algo.config.train_batch_size)

    @property
    def first_batch(self) -> dict[str, Any]:
        if not self.batches:
            raise Verdict("no batch reached the loss")
        return self.batches[min(self.batches)][0]

    def networks(self) -> dict[str, Any]:
        if self.is_new:
            return dict(self.learner.module.items())
        networks = {}
        for name, policy in self.algo.env_runner.policy_map.items():
            networks[name] = policy.model
            if (target := getattr(policy, "target_model", None)) is not None:
                networks[f"{name}.target"] = target
        return networks

    def parameters(self) -> dict[str, torch.Tensor]:
        named = {
            f"{owner}.{name}": each
            for owner, network in self.networks().items()
            for name, each in network.named_parameters()
        }
        return dict(sorted(named.items()))

    def weights(self, *, of_targets: bool = False) -> list[float]:
        is_target = re.compile("target(?!_entropy)|_old_").search
        own = [p for name, p in self.parameters().items() if bool(is_target(name)) == of_targets]
        return [number for each in own for number in each.detach().ravel().tolist()]

    def distribution(self, inputs: np.ndarray) -> Any:
        """Returns the distribution of actions that the policy makes of a network's outputs."""
        network, tensor = self.networks()["default_policy"], torch.as_tensor(inputs)
        if self.is_new:
            return network.get_exploration_action_dist_cls().from_logits(tensor)
        return self.algo.get_policy().dist_class(tensor, network)

    def greedy_action(self, distribution: Any) -> np.ndarray:
        if self.is_new:
            return np.asarray(distribution.to_deterministic().sample())
        return np.asarray(distribution.deterministic_sample())

    def fix_weights(self) -> None:
        """Sets weights that depend on their place alone. Target networks get other ones."""
        for i, (name, each) in enumerate(self.parameters().items()):
            if not _NOT_RANDOM.search(name):
                rng = np.random.RandomState(zlib.crc32(repr((i, tuple(each.shape))).encode()))
                size = 0.8 / np.sqrt(each[0].numel()) if each.ndim > 1 else 0.2
                with torch.no_grad():
                    each.copy_(torch.as_tensor(rng.normal(0, size, tuple(each.shape))))
        group = self.algo.env_runner_group
        if self.is_new:
            state = {"rl_module": _runners_part(self)}
            group.foreach_env_runner(lambda runner: runner.set_state(state))
        else:
            group.sync_weights()

    def train(self) -> None:
        with _FixedNoise():
            result = self.algo.train()
        if self.is_new and not self._updates.acquire(timeout=_UPDATE_LIMIT_S):
            raise Verdict("an iteration made no update")
        for policy, info in () if self.is_new else result["info"]["learner"].items():
            for name, value in (info | info.get("learner_stats", {})).items():
                self._note(policy, name, value)

    def _note(self, policy: object, name: str, value: Any) -> None:
        name += f"/{policy}" if self.algo.config.is_multi_agent else ""
        if _TERM.search(name) and isinstance(value, torch.Tensor | np.ndarray | np.generic | float):
            self.terms.setdefault(name, []).append(float(np.mean(convert_to_numpy(value))))

    def _watch_learner(self, learner: Any) -> None:
        self.learner = learner

        def note_loss(loss: Any, *, module_id: str, batch: Any, **_: Any) -> None:
            columns = {k: convert_to_numpy(batch[k]) for k in batch if k != "infos"}
            self.batches[module_id].append(columns)
            self._note(module_id, "loss", loss)

        def note_terms(_: Any, values: Any, *__: Any, key: Any = None, **___: Any) -> None:
            for name, value in values.items() if isinstance(values, dict) else ():
                self._note(key, str(name), value)

        after(learner, "compute_loss_for_module", note_loss)
        after(learner.metrics, "log_dict", note_terms)
        after(learner, "after_gradient_based_update", lambda *_, **__: self._updates.release())

    def _watch_policies(self) -> None:
        def note_batch(_: Any, *, policy: Any, train_batch: Any, **__: Any) -> None:
            columns = {k: np.array(train_batch[k]) for k in train_batch if k != "infos"}
            self.batches[names[id(policy)]].append(columns)

        policies = dict(self.algo.env_runner.policy_map.items())
        names = {id(policy): name for name, policy in policies.items()}
        for policy in policies.values():
            after(policy.callbacks, "on_learn_on_batch", note_batch)
        if (thread := getattr(self.algo, "_learner_thread", None)) is not None:

            def wait_for_the_update(*_: Any, **__: Any) -> None:
                deadline = time.monotonic() + _UPDATE_LIMIT_S
                while thread.outqueue.empty() and thread.is_alive() and time.monotonic() < deadline:
                    time.sleep(0.002)

            after(thread.inqueue, "put", wait_for_the_update)


@contextmanager
def training(config: Any, *, draws_at_random: bool = False) -> Iterator[Training]:
    with built(config) as algo:
        yield Training(algo, draws_at_random=draws_at_random)


def after(owner: Any, method: str, hear: Callable[..., object]) -> None:
    """Has one object's method pass its result and its arguments to ``hear``."""
    original = getattr(owner, method)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hear(result, *args, **kwargs)
        return result

    setattr(owner, method, call)


def _runners_part(run: Training) -> Any:
    state = run.learner.module.get_state(inference_only=True)
    return state if run.algo.config.is_multi_agent else state["default_policy"]


def importance_weight(reward: Any) -> Any:
    """Stands in for prioritised replay, so that the loss must weight its steps."""
    return 1 + 0.5 * np.tanh(reward)


def _sample_each_step_once(buffer: Any, steps: int) -> None:
    """RLlib's buffer still builds the transitions, but chance no longer decides which are used."""
    sample = buffer.sample

    def sample_all(*_: Any, **options: Any) -> Any:
        options.pop("num_items", None)
        drawn = sample(_DRAWS_FOR_EACH_STEP * steps, **options)
        if isinstance(drawn, list):
            keys = [_key(each.get_observations(), each.get_actions()) for each in drawn]
            chosen = [drawn[i] for i in _firsts(keys, steps)]
            for each in chosen:
                weights = each.extra_model_outputs["weights"]
                weights.data = np.full(len(weights.data), importance_weight(each.get_rewards(-1)))
            return chosen
        batches = {}
        for name, batch in drawn.policy_batches.items():
            rows = _firsts(list(map(_key, batch["obs"], batch["actions"], batch["new_obs"])), steps)
            batches[name] = SampleBatch({key: batch[key][rows] for key in batch})
            batches[name]["weights"] = np.float32(importance_weight(batches[name]["rewards"]))
        return MultiAgentBatch(batches, steps)

    buffer.sample = sample_all
    buffer.get_metrics = dict  # They are not compared, and Ray 2.44 fails to add them up.


def _key(*values: Any) -> bytes:
    return b"".join(np.asarray(leaf).tobytes() for leaf in tree.flatten(values))


def _firsts(keys: list[bytes], count: int) -> list[int]:
    """Returns so many places of different keys, in an order that depends on the keys alone."""
    places = {key: i for i, key in enumerate(keys)}
    return np.resize([places[key] for key in sorted(places)], count).tolist()
