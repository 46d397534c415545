"""What a runner in another process holds after a sync, and after a restore."""

import tempfile
from typing import Any

from external_env.gate.checks import Verdict, expect_close
from external_env.gate.checks._fixed_configs import fixed_config, with_filter
from external_env.gate.checks._fixed_steps import STEPS
from external_env.gate.checks._outputs import numbers, weights_of
from external_env.gate.checks._repeatable import Training, in_one_batch, training
from external_env.gate.checks._targets import built
from external_env.gate.results import CheckResult, CheckStatus
from external_env.rllib import internals

_MOST_ITERATIONS_TO_SYNC = 300


def _filter_of(runner: Any) -> list[float]:
    if hasattr(runner, "policy_map"):
        stats = runner.filters["default_policy"].running_stats
    else:
        connectors = internals.learning_filters(internals.env_to_module(runner).connectors)
        stats = internals.filter_of(connectors[0], None).running_stats
    return [float(stats.n), *stats.mean.tolist(), *stats.std.tolist()]


def remote(stack: str, algo_name: str) -> CheckResult:
    """``"recipe"`` is PPO just as users get it. The others also have RLlib's observation filter."""
    if algo_name == "recipe":
        config = fixed_config(stack, "ppo", "recipe")
    else:
        config = fixed_config(stack, algo_name, "discrete")
    config = in_one_batch(config, STEPS)
    if algo_name == "impala":
        return _remote_in_time(config.training(broadcast_interval=1))
    has_filter = algo_name != "recipe"
    config = (with_filter(config) if has_filter else config).env_runners(num_env_runners=1)
    with tempfile.TemporaryDirectory() as folder:
        with training(config) as run:
            run.fix_weights()
            for _ in range(3):
                run.train()
            values = _held_remotely(run, "", has_filter)
            run.algo.save(folder)
        if (stack, algo_name) == ("new", "ppo"):  # One is enough, since a runner is slow to start.
            with training(config) as resumed:
                # RLlib's own class drops a sync while the last is under way.
                resumed.algo.env_runner_group.foreach_env_runner(weights_of)
                resumed.algo.restore(folder)
                values |= _held_remotely(resumed, " after a restore", has_filter)
    return CheckResult(CheckStatus.PASSED, values=values)


def _held_remotely(run: Training, when: str, has_filter: bool) -> dict[str, Any]:
    def ask(function: Any) -> Any:
        return run.algo.env_runner_group.foreach_env_runner(function, local_env_runner=False)[0]

    held = ask(weights_of)
    if run.is_new:
        trained = run.learner.module["default_policy"].get_state()
    else:
        trained = run.algo.get_policy().get_weights()
    for name in held.keys() & trained.keys():
        expect_close(f"the remote runner's {name}{when}", held[name], trained[name])
    seen = {f"remote filter{when}": ask(_filter_of)} if has_filter else {}
    return {f"weights{when}": run.weights(), **seen}


def _remote_in_time(config: Any) -> CheckResult:
    """IMPALA syncs whenever its learner's thread gets to it, so only the arrival is checked."""
    with built(config.env_runners(num_env_runners=1)) as algo:

        def held() -> list[float]:
            return numbers(
                algo.env_runner_group.foreach_env_runner(weights_of, local_env_runner=False)
            )

        algo.train()
        first = held()
        for _ in range(_MOST_ITERATIONS_TO_SYNC):
            algo.train()
            if held() != first:
                return CheckResult(CheckStatus.PASSED)
    raise Verdict(f"the remote runner got no new weights in {_MOST_ITERATIONS_TO_SYNC} iterations")
