"""Compares RLlib with a few lines of NumPy, and so finds a fault that both releases have."""

import tempfile
from typing import Any

import numpy as np
import torch
from scipy import special, stats

from external_env.gate.checks import Verdict, expect_close
from external_env.gate.checks._fixed_configs import GAMMA, LAMBDA, fixed_config
from external_env.gate.checks._fixed_steps import ACTIONS, EPISODES, OBSERVATIONS, REWARDS, STEPS
from external_env.gate.checks._outputs import logits_and_values, q_values
from external_env.gate.checks._repeatable import Training, importance_weight, in_one_batch, training

_SEEN = np.concatenate([each[:-1] for each in OBSERVATIONS])
_FOLLOWING = np.concatenate([each[1:] for each in OBSERVATIONS])
_CHOSEN, _PAID = np.concatenate(ACTIONS["discrete"]), np.concatenate(REWARDS)
_IS_LAST = np.concatenate([np.arange(n) == n - 1 for n, _ in EPISODES])
_GOES_ON = np.concatenate([(np.arange(n) < n - 1) | truncated for n, truncated in EPISODES])


def _config(stack: str, algo: str, variant: str = "discrete") -> Any:
    return in_one_batch(fixed_config(stack, algo, variant), STEPS)


def _advantages(run: Training) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns generalised advantage estimates, and the logits and values that they come from."""
    logits, values = logits_and_values(run, _SEEN)
    errors = _PAID + GAMMA * _GOES_ON * logits_and_values(run, _FOLLOWING)[1] - values
    advantages = errors.copy()
    for t in reversed(np.flatnonzero(~_IS_LAST)):
        advantages[t] += GAMMA * LAMBDA * advantages[t + 1]
    return advantages, logits, values


def _by_step(batch: dict[str, Any], name: str) -> np.ndarray:
    """Puts a shuffled batch's column back into the order of the steps."""
    rows = [np.abs(batch["obs"] - each).sum(axis=1).argmin() for each in _SEEN]
    return np.asarray(batch[name][rows])


def gae(stack: str) -> None:
    with training(_config(stack, "ppo")) as run:
        run.fix_weights()
        advantages, _, values = _advantages(run)
        run.train()
    expect_close(
        "the value targets", _by_step(run.first_batch, "value_targets"), advantages + values
    )


def ppo_loss(stack: str) -> None:
    """In a first epoch every ratio is 1. The second shows that a step has lowered the loss."""
    config = _config(stack, "ppo").training(num_epochs=1, lr=1e-3)
    with training(config) as run:
        run.fix_weights()
        logits, values = logits_and_values(run, _SEEN)
        run.train()
        later = logits_and_values(run, _SEEN)[0]
    advantages, targets = (_by_step(run.first_batch, n) for n in ("advantages", "value_targets"))
    value_loss = np.minimum((values - targets) ** 2, config.vf_clip_param).mean()
    entropy = stats.entropy(special.softmax(logits, axis=1), axis=1).mean()
    loss = -advantages.mean() + config.vf_loss_coeff * value_loss - config.entropy_coeff * entropy
    expect_close("PPO's loss", run.terms["loss" if run.is_new else "total_loss"][0], loss)
    gains = (special.log_softmax(later, axis=1) - special.log_softmax(logits, axis=1))[
        np.arange(STEPS), _CHOSEN
    ]
    expect_close("the sign of the policy's improvement", np.sign(gains @ advantages), 1.0)


def dqn_loss(stack: str) -> None:
    """Double Q-learning's error, and the target network's move towards the trained one."""
    config = _config(stack, "dqn").training(n_step=1, target_network_update_freq=0)
    with training(config) as run:
        run.fix_weights()
        rows, best = np.arange(STEPS), q_values(run, _FOLLOWING).argmax(axis=1)
        following = q_values(run, _FOLLOWING, of_target=True)[rows, best]
        errors = q_values(run, _SEEN)[rows, _CHOSEN] - _PAID - GAMMA * _GOES_ON * following
        before = np.array(run.weights(of_targets=True))
        run.train()
        after = np.array(run.weights(of_targets=True))
        approached = before + (after - before) / config.tau
        expect_close(
            "the weights that the targets move to", np.sort(approached), np.sort(run.weights())
        )
    if run.is_new:
        losses = importance_weight(_PAID) * special.huber(1, errors)
        expect_close("DQN's loss", run.terms["loss"][0], losses.mean())
    else:
        expect_close("DQN's mean error", run.terms["td_error"][0], errors.mean())


def vtrace(stack: str) -> None:
    rng = np.random.RandomState(0)
    log_ratios, rewards, values = rng.normal(0, 0.7, (3, 6, 2)).astype(np.float32)
    last, discounts = np.array([0.5, -1], "f"), (GAMMA * (rng.rand(6, 2) > 0.2)).astype("f")
    ratios, following = np.exp(log_ratios), np.vstack([values[1:], last])
    corrections = np.minimum(ratios, 1.1) * (rewards + discounts * following - values)
    for t in reversed(range(5)):
        corrections[t] += discounts[t] * np.minimum(ratios[t], 1) * corrections[t + 1]
    targets = values + corrections
    advantages = np.minimum(ratios, 1.3) * (
        rewards + discounts * np.vstack([targets[1:], last]) - values
    )
    given = {"discounts": discounts, "rewards": rewards, "values": values}
    options: dict[str, Any] = {name: torch.as_tensor(each) for name, each in given.items()}
    options |= {"clip_rho_threshold": 1.1, "clip_pg_rho_threshold": 1.3}
    if stack == "new":
        from ray.rllib.algorithms.impala.torch.vtrace_torch_v2 import vtrace_torch

        theirs = vtrace_torch(
            target_action_log_probs=torch.as_tensor(log_ratios),
            behaviour_action_log_probs=torch.zeros(6, 2),
            bootstrap_values=torch.as_tensor(last),
            **options,
        )
    else:
        from ray.rllib.algorithms.impala.vtrace_torch import from_importance_weights

        theirs = from_importance_weights(
            torch.as_tensor(log_ratios), bootstrap_value=torch.as_tensor(last), **options
        )
    expect_close("V-trace's targets", np.asarray(theirs[0]), targets)
    expect_close("V-trace's advantages", np.asarray(theirs[1]), advantages)


def distributions(stack: str) -> None:
    """Log-probabilities, entropies, divergences, best actions and the spread of samples."""
    inputs, others = np.random.RandomState(0).normal(0, 0.7, (2, 5, 4)).astype(np.float32)
    for kind in "discrete", "continuous":
        with training(_config(stack, "ppo", kind)) as run:
            width = 3 if kind == "discrete" else 4
            one, other, many = (
                run.distribution(each[:, :width]) for each in (inputs, others, inputs[[0] * 20_000])
            )
        if kind == "discrete":
            p, q = (special.softmax(each[:, :3], axis=1) for each in (inputs, others))
            action, best = np.arange(5) % 3, p.argmax(axis=1)
            expected = (
                np.log(p[np.arange(5), action]),
                stats.entropy(p, axis=1),
                stats.entropy(p, q, axis=1),
            )
            mean = p[0] @ np.arange(3)
            spread = np.sqrt(p[0] @ (np.arange(3) - mean) ** 2)
        else:
            best, deviation, action = inputs[:, :2], np.exp(inputs[:, 2:]), others[:, :2]
            ratio, gap = deviation / np.exp(others[:, 2:]), (best - action) / np.exp(others[:, 2:])
            normal = stats.norm(best, deviation)
            parts = (
                normal.logpdf(action),
                normal.entropy(),
                (ratio**2 + gap**2 - 1) / 2 - np.log(ratio),
            )
            expected, mean, spread = (
                tuple(each.sum(axis=1) for each in parts),
                best[0],
                deviation[0],
            )
        actual = one.logp(torch.as_tensor(action)), one.entropy(), one.kl(other)
        for name, ours, theirs in zip(("logp", "entropy", "KL"), expected, actual, strict=True):
            expect_close(f"the {kind} {name}", np.asarray(theirs), ours)
        expect_close(f"the best {kind} action", run.greedy_action(one), best)
        drawn = (np.asarray(many.sample(), float) - mean) / spread
        moments = np.array([drawn.mean(axis=0), drawn.std(axis=0) - 1])
        expect_close(f"the {kind} samples' errors, in tenths", np.round(10 * moments), 0 * moments)


def resume(stack: str) -> None:
    """PPO's KL coefficient is held still, since RLlib leaves it out of a checkpoint."""
    config = _config(stack, "ppo").training(kl_coeff=0.0)
    with tempfile.TemporaryDirectory() as folder:
        with training(config) as unbroken:
            unbroken.fix_weights()
            unbroken.train()
            unbroken.algo.save(folder)
            unbroken.train()
        with training(config) as resumed:
            resumed.algo.restore(folder)
            resumed.train()
    expect_close("the weights of a resumed run", resumed.weights(), unbroken.weights())


def exploration(stack: str) -> None:
    """DQN's share of random actions follows its schedule, and they obey the mask."""
    config, rows = _config(stack, "dqn", "masked"), 4000
    if stack == "new":
        config.training(epsilon=[[0, 0.9], [100, 0.1]])
    else:
        schedule = {"initial_epsilon": 0.9, "final_epsilon": 0.1, "epsilon_timesteps": 100}
        config.env_runners(exploration_config=schedule)
    observations = np.tile(np.array([1, 0, 1, 0.5, -1, 2], np.float32), (rows, 1))
    with training(config) as run:
        run.fix_weights()
        best = q_values(run, observations[:1]).argmax()
        for t, epsilon in (0, 0.9), (25, 0.7), (500, 0.1):
            if run.is_new:
                batch = {"obs": torch.as_tensor(observations)}
                actions = np.asarray(
                    run.algo.get_module().forward_exploration(batch, t=t)["actions"]
                )
            else:
                policy = run.algo.get_policy()
                actions = policy.compute_actions(observations, explore=True, timestep=t)[0]
            expect_close("the number of actions that the mask rules out", np.sum(actions == 1), 0)
            if abs((share := 2 * np.mean(actions != best)) - epsilon) > 0.08:
                raise Verdict(
                    f"at step {t}, {share:.0%} of the actions are random, not {epsilon:.0%}"
                )
