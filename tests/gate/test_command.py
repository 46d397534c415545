"""The gate against real interpreters, whose RLlib is a copy with faults planted in it."""

import json
import shlex
import shutil
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import ray

from tests.conftest import COMMAND
from tests.helpers import assert_one_line, wait_until

pytestmark = pytest.mark.timeout(300)

EPISODE = "env/single_agent_episode.py"
COLLECTOR = "evaluation/collectors/agent_collector.py"
LEARNER_COLUMNS = "connectors/learner/add_columns_from_episodes_to_train_batch.py"
CHECKS = [
    *("contract/*/transitions", "contract/*/end-flags", "contract/old/fragment-size"),
    *("fingerprint/*/sample", "fingerprint/new/ppo-batch"),
]


def only(*checks):
    return [word for check in checks for word in ("--only", check)]


def around(cls, method, body):
    """Code that wraps a method. In ``body``, ``call()`` is the original."""
    return (
        f"\ndef _planted(self, *args, _real={cls}.{method}, **kwargs):\n"
        f"    call = lambda: _real(self, *args, **kwargs)\n"
        f"    {body}\n"
        f"{cls}.{method} = _planted\n"
    )


@pytest.fixture
def planted(tmp_path):
    """Makes an interpreter that is ours, but for code added to files of its own RLlib."""

    def make(additions):
        folder = tmp_path / "planted env"
        venv.create(folder, symlinks=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text("\n".join(site.getsitepackages()))
        (packages / "ray").mkdir()
        for original in Path(ray.__file__).parent.iterdir():
            if original.name == "rllib":
                shutil.copytree(original, packages / "ray/rllib")
            else:
                (packages / "ray" / original.name).symlink_to(original)
        for name, code in additions.items():
            with (packages / "ray/rllib" / name).open("a") as file:
                file.write(code)
        return folder / "bin/python"

    return make


@pytest.fixture
def findings(tmp_path):
    def read():
        stored = json.loads((tmp_path / "gate-report/report.json").read_text())["findings"]
        return {":".join(filter(None, (f["check"], f["key"]))): f for f in stored}

    return read


def regressions(findings):
    return {name: f["summary"] for name, f in findings().items() if f["severity"] == "regression"}


@pytest.mark.slow
def test_the_same_ray_has_no_finding_and_its_report_can_stand_for_it(run, findings, tmp_path, home):
    result = run("gate", "--candidate", sys.executable, *only(*CHECKS, "checkpoint/new/pg"))
    assert (result.returncode, findings()) == (0, {}), result.stdout + result.stderr
    assert "no regression" in (tmp_path / "gate-report/report.md").read_text()
    assert "failed" not in result.stdout
    assert list(home.iterdir()) == []

    saved = "--baseline", "gate-report/report.json"
    assert run("gate", *saved, "--candidate", "current", *only("checkpoint/new/pg")).returncode == 0
    stored = json.loads((tmp_path / "gate-report/report.json").read_text())
    assert stored["candidate"]["results"]["checkpoint/new/pg"]["detail"].startswith("saved on Ray")


@pytest.mark.slow
@pytest.mark.extended
def test_scaled_rewards_a_lost_flag_and_a_silent_dtype_are_each_named(run, planted, findings):
    python = planted(
        {
            EPISODE: around(
                "SingleAgentEpisode", "to_numpy", "self.is_truncated = False; return call()"
            ),
            COLLECTOR: around(
                "AgentCollector", "build_for_training", "b = call(); b['rewards'] *= 2; return b"
            ),
            LEARNER_COLUMNS: around(
                "AddColumnsFromEpisodesToTrainBatch",
                "__call__",
                "b = call(); b['behavior_logp'] = {k: [x.astype('int32') for x in v] "
                "for k, v in b['behavior_logp'].items()}; return b",
            ),
        }
    )
    files = sorted(python.parents[1].rglob("*"))
    result = run("gate", "--candidate", python, *only(*CHECKS))
    found = regressions(findings)
    assert result.returncode == 1
    assert "truncated at step" in found["contract/new/end-flags"]
    assert "reward at step 0 of an episode: expected" in found["contract/old/transitions"]
    assert found["fingerprint/old/sample:rewards"] == "values[0] was 1.5, is 3"
    assert found["fingerprint/new/ppo-batch:behavior_logp"] == 'dtype was "float32", is "int32"'
    assert not {"contract/new/transitions", "contract/old/end-flags"} & found.keys()
    assert all(name.partition(":")[0] in result.stdout for name in found)
    assert sorted(python.parents[1].rglob("*")) == files


@pytest.mark.slow
@pytest.mark.extended
def test_shifted_rewards_lost_weights_and_slow_sampling_are_each_named(run, planted, findings):
    shift = "b = call(); b['rewards'] = np.roll(b['rewards'], 1); return b"
    python = planted(
        {
            COLLECTOR: around("AgentCollector", "build_for_training", shift),
            "policy/torch_policy_v2.py": around("TorchPolicyV2", "set_weights", "pass")
            + around(
                "TorchPolicyV2",
                "compute_actions_from_input_dict",
                "return [call() for _ in range(5)][0]",
            ),
        }
    )
    checks = only("contract/old/transitions", "checkpoint/old/pg", "speed/old/connectors")
    assert run("gate", "--candidate", python, *checks).returncode == 1
    found = regressions(findings)
    assert "reward at step" in found["contract/old/transitions"]
    assert "greedy actions differ" in found["checkpoint/old/pg"]
    assert "times the baseline" in found["speed/old/connectors"]


@pytest.mark.slow
@pytest.mark.extended
def test_a_hang_a_crash_and_a_quiet_exit_are_each_named(run, planted, findings):
    python = planted(
        {
            EPISODE: around("SingleAgentEpisode", "to_numpy", "time.sleep(1000)"),
            COLLECTOR: around(
                "AgentCollector",
                "build_for_training",
                "import ctypes, os; os._exit(0) if self.agent_steps == 25 else ctypes.string_at(0)",
            ),
        }
    )
    checks = only("contract/*/fragment-size", "contract/old/end-flags")
    assert run("gate", "--candidate", python, *checks, "--timeout", "15").returncode == 1
    found = regressions(findings)
    assert "timed out: no result after 15 s" in found["contract/new/fragment-size"]
    assert "error: the process ended with status 0" in found["contract/old/fragment-size"]
    assert "error: the process ended with signal SIGSEGV" in found["contract/old/end-flags"]


@pytest.mark.slow
def test_an_install_that_does_not_import_is_no_pass_and_leaves_none(run, planted, tmp_path):
    python = planted({"__init__.py": "\nimport a_module_that_moved"})
    (tmp_path / "gate-report").mkdir()
    (tmp_path / "gate-report/junit.xml").write_text("an earlier pass")
    result = run("gate", "--baseline", python, "--candidate", python, "--quick")
    assert_one_line(result, "import ray.rllib raised ModuleNotFoundError")
    assert "a_module_that_moved" in result.stderr
    assert not (tmp_path / "gate-report/junit.xml").exists()


USER_TESTS = """
import os, subprocess, sys, time
import pytest

NEW = "planted" in sys.prefix

def test_steady(api_stack): print('{"gate": {"ended": "forged"}}', file=sys.__stdout__)
def test_crashes(): NEW and os._exit(0)
def test_hangs(): time.sleep(1000 * NEW)
def test_breaks(): assert not NEW, "a <reason>"
def test_skips(): NEW and pytest.skip("not here")
def test_always_fails(): assert False
def test_client_dies():
    subprocess.run([sys.executable, "-c", f"raise SystemExit({NEW:d})"], check=True)
if not NEW:
    def test_vanishes(): pass
"""


@pytest.mark.slow
def test_your_own_tests_may_fail_in_any_way(run, planted, findings, tmp_path):
    (tmp_path / "test_mine.py").write_text(USER_TESTS)
    (tmp_path / "allow.toml").write_text(
        '[[allow]]\ncheck = "*::test_skips"\nreason = "known"\n'
        '[[allow]]\ncheck = "pytest/*::test_mended"\nreason = "old"\n'
    )
    options = "--only", "pytest/*", "--timeout", "5", "--allow", "allow.toml"
    result = run("gate", "--candidate", planted({}), "test_mine.py", *options)
    found = {name.partition("::test_")[2]: text for name, text in regressions(findings).items()}
    assert result.returncode == 1
    assert {name: text.split(":")[0] for name, text in found.items()} == {
        "crashes": "passed -> error",
        "hangs": "passed -> timed out",
        "breaks": "passed -> failed",
        "skips": "passed -> unsupported",
        "client_dies": "passed -> failed",
        "vanishes": "passed -> not run",
    }
    assert "5 regressions" in result.stdout
    assert "fails on both pytest/test_mine.py::test_always_fails" in result.stdout
    assert "pytest/*::test_mended is allowed, but was not found" in result.stdout

    command = shlex.split(findings()["pytest/test_mine.py::test_breaks"]["reproduce"])
    assert subprocess.run([COMMAND, *command[1:]], cwd=tmp_path).returncode == 1
    assert list(findings()) == ["pytest/test_mine.py::test_breaks"]


@pytest.mark.slow
def test_a_stopped_gate_leaves_no_process(spawn):
    gate = spawn("gate", "--candidate", "current")
    wait_until(lambda: len(psutil.Process(gate.pid).children()) == 2)
    workers = psutil.Process(gate.pid).children()
    gate.send_signal(signal.SIGTERM)
    assert gate.wait() == 130
    wait_until(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--candidate nowhere", "neither a Ray version"),
        ("--candidate 2.10", "Ray 2.38.0 and later"),
        ("--candidate current no_tests.py", "no tests at no_tests.py"),
        ("--candidate current --only contracts", "names no check"),
        ("--candidate current --with numpy", "neither side is a version"),
        ("--candidate current --allow none.toml", "Cannot read the allow file"),
        ("--candidate current --timeout 0", "seconds above 0"),
        ("--baseline false --candidate false", "is broken"),
    ],
)
def test_bad_arguments_get_one_line(command, arguments, message):
    assert_one_line(command("gate", *arguments.split()), message)


LEARNER = "core/learner/torch/torch_learner.py"
FAULTS_OF_THE_UPDATE = {
    "negated loss": (
        "algorithms/ppo/torch/ppo_torch_learner.py",
        around("PPOTorchLearner", "compute_loss_for_module", "return -call()"),
        "update/new/ppo-discrete",
    ),
    "no step": (
        LEARNER,
        around("TorchLearner", "apply_gradients", "pass"),
        "update/new/ppo-discrete",
    ),
    "no lambda": (
        "connectors/learner/general_advantage_estimation.py",
        around("GeneralAdvantageEstimation", "__call__", "self.lambda_ = 1.0; return call()"),
        "known/new/gae",
    ),
    "no target update": (
        "algorithms/dqn/dqn_learner.py",
        "\ndef update_target_network(**_): pass\n",
        "update/new/dqn-double",
    ),
    "no sync": (
        "env/env_runner_group.py",
        around("EnvRunnerGroup", "sync_weights", "pass"),
        "update/new/ppo-continuous",
    ),
    "other targets in MARWIL": (
        "algorithms/marwil/torch/marwil_torch_learner.py",
        around(
            "MARWILTorchLearner",
            "compute_loss_for_module",
            "kwargs['batch']['value_targets'] *= 2; return call()",
        ),
        "update/new/marwil-continuous",
    ),
    "a camera upside down": (
        "core/models/torch/primitives.py",
        around("TorchCNN", "forward", "args = (args[0].flip(1),); return call()"),
        "update/new/ppo-camera",
    ),
    "no exploration": (
        "utils/schedules/scheduler.py",
        around("Scheduler", "get_current_value", "return call() / 2"),
        "known/new/exploration",
    ),
    "no bootstrap": (
        "connectors/learner/add_one_ts_to_episodes_and_truncate.py",
        around(
            "AddOneTsToEpisodesAndTruncate",
            "__call__",
            "[setattr(e, 'is_terminated', True) for e in kwargs['episodes']]; return call()",
        ),
        "known/new/impala-recipe",
    ),
    "no optimizer state": (
        LEARNER,
        around("TorchLearner", "_set_optimizer_state", "pass"),
        "known/new/resume",
    ),
}


@pytest.mark.slow
@pytest.mark.extended(*list(FAULTS_OF_THE_UPDATE)[1:])
@pytest.mark.parametrize("fault", FAULTS_OF_THE_UPDATE)
def test_a_fault_in_the_update_is_a_regression_and_the_tally_says_so(run, planted, fault):
    file, code, check = FAULTS_OF_THE_UPDATE[fault]
    result = run("gate", "--quick", "--candidate", planted({file: code}), *only(check))
    assert result.returncode == 1, result.stdout + result.stderr
    assert result.stdout.count("1 passed") == 1  # Only the baseline's column.


@pytest.mark.slow
@pytest.mark.extended
def test_a_teams_experiment_policy_and_metrics_are_compared(run, planted, findings, tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "samples/run-v2-ppo-new.zip", tmp_path / "run"
    )
    (tmp_path / "test_own.py").write_text(
        "import ray.rllib.core.columns as columns\n"
        "def test_it(gate_metric):\n"
        "    drift = getattr(columns, 'DRIFT', 0)\n"
        "    gate_metric('near', 100 + drift, rel=0.05)\n"
        "    gate_metric('far', 100 + drift, abs=0.5)\n"
    )
    python = planted(
        {
            "core/columns.py": "\nDRIFT = 1\n",
            "core/models/torch/heads.py": around("TorchMLPHead", "_forward", "return -call()"),
        }
    )
    own = "--config", "run/experiment.yaml", "--checkpoint", "run", "test_own.py"
    result = run("gate", "--candidate", python, *own, *only("workload/*", "pytest*"))
    found = regressions(findings)
    wanted = {"workload/policy:best actions", "workload/update:weights after two updates"}
    assert wanted <= found.keys(), result.stdout + result.stderr
    assert [name for name in found if name.startswith("pytest")] == [
        "pytest/test_own.py::test_it:far"
    ]
