import gymnasium as gym
import pytest

from external_env.testing import AdapterSuite, ServingEnvSuite, assert_learns
from external_env.testing._report import ADAPTER_RULES, SERVING_RULES
from mock_envs import BanditEnv, SlowEnv, WithheldRewards
from serving_adapters import PartOffPolicyServing, SimpleServing

pytestmark = pytest.mark.slow


class TestAsUsersWouldCheckAnAdapter(AdapterSuite):
    options = {"stacks": ["new"], "timeout_s": 60}  # noqa: RUF012

    def wrap(env):
        return PartOffPolicyServing(env, 0.5, seed=0)


class TestAsUsersWouldCheckAServingEnv(ServingEnvSuite):
    options = {"stacks": ["old"], "timeout_s": 60, "steps": 200}  # noqa: RUF012
    name = "CartPole-v1"

    def make(self):
        return PartOffPolicyServing(gym.make(self.name), 0.5, seed=0)


def test_merely_installed_the_plugin_imports_nothing_heavy(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_unrelated():
            assert "external_env.testing.plugin" in sys.modules
            assert not {"ray", "torch", "gymnasium", "numpy"} & set(sys.modules)
        """
    )
    pytester.runpytest_subprocess("-p", "no:randomly").assert_outcomes(passed=1)


def test_a_suite_is_one_test_for_each_rule(pytester):
    pytester.makepyfile(
        """
        from external_env.testing import AdapterSuite, ServingEnvSuite
        from serving_adapters import SimpleServing

        class Doubles(SimpleServing):
            def log_returns(self, episode_id, reward, info=None):
                super().log_returns(episode_id, 2 * reward)

        class TestDoubles(AdapterSuite):
            wrap = Doubles

        class TestUnfinished(ServingEnvSuite):
            pass
        """
    )
    result = pytester.runpytest_subprocess()
    # With no reward right, nothing shows that the episodes are kept apart either.
    result.assert_outcomes(failed=1 + len(SERVING_RULES), skipped=3, passed=len(ADAPTER_RULES) - 4)
    result.stdout.fnmatch_lines_random(
        ["*TestDoubles.test_rule?rewards-match?*", "*logged twice*", "Set TestUnfinished.make*"]
    )


def small_batches(config):
    config.training(train_batch_size=30, lr=0.01)


def test_assert_learns_passes_on_learning(private_ray, api_stack):
    def make(seed):
        return SimpleServing(BanditEnv([0, 1]), seed=seed)

    steps = assert_learns(
        make, stop_return=0.9, max_steps=900, stack=api_stack, configure=small_batches
    )
    assert 100 <= steps < 900


def test_assert_learns_fails_with_the_curve(private_ray):
    with pytest.raises(
        AssertionError, match=r"PPO did not reach .* 0.9: it was 0.0 after 150 steps"
    ):
        assert_learns(
            lambda: SimpleServing(WithheldRewards(BanditEnv([0, 1]))),
            stop_return=0.9,
            max_steps=150,
            configure=small_batches,
        )


def test_assert_learns_gives_up_in_time(private_ray):
    with pytest.raises(AssertionError, match=r"in 0\.2 s"):
        assert_learns(
            lambda: SimpleServing(SlowEnv(10**9, 0.01)), stop_return=1, max_steps=99, timeout_s=0.2
        )


@pytest.mark.parametrize("sign", [1, -1])
def test_assert_learns_by_the_simulators_score_finds_a_negated_reward(private_ray, sign):
    class Scored(SimpleServing):
        def log_returns(self, episode_id, reward, info=None):
            self.won = reward
            super().log_returns(episode_id, sign * reward)

    def learn():
        return assert_learns(
            lambda seed: Scored(BanditEnv([0, 1]), seed=seed),
            max_steps=300,
            score=lambda env: env.won,
            configure=small_batches,
        )

    if sign > 0:
        assert learn() == 300
    else:
        with pytest.raises(AssertionError, match="scores 0 and a random policy"):
            learn()
