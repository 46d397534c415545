"""What the replay buffers hand to the learner."""

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer, PrioritizedReplayBuffer

from external_env.gate.checks import Verdict
from external_env.gate.checks._fixed_configs import fixed_config
from external_env.gate.checks._fixed_steps import STEPS
from external_env.gate.checks._repeatable import training
from external_env.gate.results import CheckResult, CheckStatus

_DRAWS = 600
_COLUMNS = ("obs", "new_obs", "rewards", "terminateds", "n_step", "weights")


def drawn(stack: str, variant: str) -> CheckResult:
    """The distinct transitions that reach the loss, with the weights that their errors give them.

    The networks stay as they are, and a batch is so large that it misses no transition.
    """
    config = fixed_config(stack, "dqn", "agents" if variant == "agents" else "discrete")
    buffer = {"alpha": 0.3, "beta": 0.7, "capacity": STEPS - 3 * (variant == "full")}
    config.training(lr=0.0, target_network_update_freq=10**6, tau=0.0, replay_buffer_config=buffer)
    config.training(train_batch_size=_DRAWS, train_batch_size_per_learner=_DRAWS)
    # RLlib's buffer for many agents hangs if a fragment is shorter than n_step.
    config.training(n_step=1 if variant == "agents" else 2)
    if variant == "n-step-range":
        config.replay_buffer_config = {"type": "EpisodeReplayBuffer", "capacity": STEPS}
        config.training(n_step=(1, 4))
    config.training(
        num_steps_sampled_before_learning_starts=0, training_intensity=4 * _DRAWS / STEPS
    )
    config.env_runners(rollout_fragment_length=STEPS // 2)
    config.reporting(min_sample_timesteps_per_iteration=0, min_time_s_per_iteration=0)
    with training(config, draws_at_random=True) as run:
        run.fix_weights()
        run.train()
        run.train()
    # With many agents, the new stack's weights depend on the order of a set of their ids.
    names = _COLUMNS[:-1] if (stack, variant) == ("new", "agents") else _COLUMNS
    values = {}
    for policy, (*_, batch) in run.batches.items():
        columns = (np.atleast_2d(batch[name].T).sum(0).tolist() for name in names if name in batch)
        distinct = {row[:3]: list(row) for row in zip(*columns, strict=True)}
        values[f"transitions of {policy}"] = sorted(distinct.values())
    return CheckResult(CheckStatus.PASSED, values=values)


def priorities(stack: str) -> CheckResult:
    """The importance weight of each step in a prioritised replay buffer, by the step's reward."""
    rewards = np.arange(1.0, 5.0)
    if stack == "new":
        buffer = PrioritizedEpisodeReplayBuffer(capacity=4, alpha=0.7)
        episode = SingleAgentEpisode(
            observations=[*rewards, 5.0],
            actions=[0] * 4,
            rewards=list(rewards),
            len_lookback_buffer=0,
        )
        buffer.add(episode)

        def draw() -> tuple[np.ndarray, np.ndarray]:
            drawn = buffer.sample(400, n_step=1, beta=0.6)
            weights = [each.get_extra_model_outputs("weights", -1) for each in drawn]
            return np.array([each.get_rewards(-1) for each in drawn]), np.array(weights)

        buffer.update_priorities(draw()[0] ** 2)
    else:
        buffer = PrioritizedReplayBuffer(capacity=4, alpha=0.7)
        for reward in rewards:
            buffer.add(SampleBatch({"rewards": np.array([reward])}))
        buffer.update_priorities(list(range(4)), rewards**2)

        def draw() -> tuple[np.ndarray, np.ndarray]:
            drawn = buffer.sample(400, beta=0.6)
            return drawn["rewards"], drawn["weights"]

    seen, weights = draw()
    if np.mean(seen == 4) < 2 * np.mean(seen == 1):  # It should be seven times as often.
        raise Verdict("a step with a high priority is not drawn more often")
    return CheckResult(
        CheckStatus.PASSED, values={"weights": [float(weights[seen == r][0]) for r in rewards]}
    )
