"""A setting of RLlib's is honoured or refused, and never ignored."""

import importlib
import inspect
import re
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from external_env import ConfigurationError, PolicyServer
from external_env.rllib import internals, recipe
from external_env.rllib.runners.settings import HONOURED, REFUSED
from external_env.testing import Rig
from tests.helpers import NUMBER, Script, creator, passive_env, play

RLLIBS_RUNNERS = {
    "new": "env.env_runner env.single_agent_env_runner env.multi_agent_env_runner",
    "old": "evaluation.rollout_worker evaluation.sampler",
}


def settings_read_on(stack):
    names = [*RLLIBS_RUNNERS[stack].split(), *(["env.env_runner_group"] * (stack == "old"))]
    source = "".join(inspect.getsource(importlib.import_module(f"ray.rllib.{n}")) for n in names)
    read = re.findall(r'config(?:\.get\(\s*"|\.|\[")(\w+)', source)
    return set(read) & set(vars(AlgorithmConfig()))


@pytest.mark.parametrize("stack", ["new", "old"])
def test_each_setting_that_rllibs_runners_read_is_listed(stack):
    read = settings_read_on(stack)
    assert {"batch_mode", "num_envs_per_env_runner"} <= read
    assert read - set(HONOURED[stack]) - set(REFUSED[stack]) == set()
    assert set(HONOURED[stack]) & set(REFUSED[stack]) == set()


@pytest.mark.parametrize(
    ("stack", "name"), [(stack, name) for stack in REFUSED for name in REFUSED[stack]]
)
def test_a_refused_setting_is_named_with_its_reason(stack, name):
    with pytest.raises(ConfigurationError, match=f"^{name}=2: .{{20}}"):
        Rig(passive_env(), stack, configure=lambda config: setattr(config, name, 2))


def test_output_on_the_new_stack_points_to_record_to(tmp_path):
    with pytest.raises(ConfigurationError, match="record_to"):
        Rig(passive_env(), configure=lambda config: config.offline_data(output=str(tmp_path)))


@pytest.mark.parametrize("stack", ["new", "old"])
def test_a_failed_env_is_replaced_if_the_config_asks_for_that(build_algo, stack):
    def crash_after_one_episode(env):
        play(env, [1] * 10)
        raise OSError("valve stuck")

    config = recipe("pg", stack=stack).training(train_batch_size=30)
    config.fault_tolerance(restart_failed_sub_environments=True)
    algo = build_algo(config.environment(creator(lambda: Script(crash_after_one_episode))))
    assert algo.train()["env_runners"]["num_episodes"] == 3


class _Server(PolicyServer):
    built = ExitStack()

    def __init__(self, config):
        super().__init__(NUMBER, NUMBER, port=config["port"])
        self.built.callback(self.close)


@pytest.mark.parametrize("stack", ["new", "old"])
def test_evaluation_on_the_port_of_the_training_server_is_refused_at_once(build_algo, stack):
    with closing(PolicyServer(NUMBER, NUMBER, port=0)) as probe:
        port = probe.port
    config = recipe("pg", stack=stack).evaluation(evaluation_interval=1)

    with _Server.built, pytest.raises(ConfigurationError, match="evaluation_config"):
        build_algo(config.environment(_Server, env_config={"port": port}))


@pytest.mark.parametrize("stack", ["new", "old"])
def test_every_private_name_that_we_use_exists(stack, monkeypatch):
    assert internals.missing_names(stack) == []
    monkeypatch.setitem(internals.USED[stack], "algorithms.algorithm:Algorithm", "_no_such_name")
    assert internals.missing_names(stack) == ["Algorithm._no_such_name"]


@pytest.mark.slow
def test_the_new_stack_does_not_import_our_code_for_the_old_one():
    code = (
        "import sys; from external_env.rllib import recipe; recipe('pg');"
        "print([m for m in sys.modules if m.startswith('external_env.rllib._old_stack')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_layers_that_would_undo_a_mask_are_refused():
    config = recipe("dqn", stack="old", masked=True).training(dueling=True)
    with pytest.raises(ConfigurationError, match="after the mask"):
        config.validate()


def test_n_step_may_be_a_range():
    (config := recipe("dqn").training(n_step=(1, 4))).validate()
    assert config.n_step == (1, 4)
