"""``check``, ``train`` and ``evaluate`` on a program."""

import json
import signal
from pathlib import Path

import psutil
import pytest

from external_env import ProgramEnv
from external_env._recording.reader import RecordingFiles
from external_env.gate.checks import workload
from external_env.testing import Status, check_serving_env
from tests.helpers import assert_one_line, wait_until
from tests.program.test_program_env import is_gone
from tests.program.walker import SPACES, TEAM
from tests.program.walker import command as walker

pytestmark = pytest.mark.slow


@pytest.fixture
def program(tmp_path):
    (tmp_path / "spaces.json").write_text(json.dumps(SPACES))
    return lambda fault="": ("--command", walker(fault), "--spaces", "spaces.json")


def checked(fault, spaces=SPACES):
    def make(seed):
        return ProgramEnv(walker(fault), spaces, seed=seed)

    return check_serving_env(make, steps=300, stacks=["new"], timeout_s=30)


def findings(report):
    return {each.rule for each in report if each.status in (Status.FAILED, Status.SUSPECT)}


@pytest.mark.extended
def test_a_correct_program_passes_every_rule_with_the_replays(run, program):
    result = run("check", *program(), "--steps", 300, "--strict", "--timeout", 30)
    assert result.returncode == 0, result.stdout
    for rule in "seed-repeats", "seeds-differ", "actions-matter", "episodes-reset":
        assert f"passed        {rule}:" in result.stdout


@pytest.mark.extended
@pytest.mark.parametrize(("fault", "spaces"), [("team", TEAM), ("falls-back", SPACES)])
def test_many_agents_and_late_actions_draw_no_finding(fault, spaces):
    report = checked(fault, spaces)
    assert not findings(report), report
    assert report["one-call-per-step"].status is Status.PASSED


@pytest.mark.extended("ignores-actions", "pays-nothing", "team-ignores-b")
@pytest.mark.parametrize("fault", ["team-ignores-b", "pays-nothing", "ignores-actions"])
def test_a_finding_names_the_call_and_the_episode(fault):
    report = checked(fault, TEAM if "team" in fault else SPACES)
    result = report["rewards-present" if fault == "pays-nothing" else "actions-matter"]
    assert report["seed-repeats"].status is Status.PASSED
    assert result.status in (Status.FAILED, Status.SUSPECT)
    assert result.location.startswith("the program's ")
    assert " of episode " in result.location


def test_a_refused_call_and_the_crash_that_follows_are_findings():
    report = checked("sends-null")
    assert "get_action, call 12 of episode 0" in report["observations-in-space"].location
    assert "exited with status 1" in report["loop-runs"].actual


def test_a_run_trains_copies_and_remembers_its_command(command, private_ray, program, tmp_path):
    result = command("train", *program(), "--copies", 2, "--max-steps", 3000, "--out", "run")
    assert result.returncode == 0, result.stderr
    logs = [each.read_text() for each in sorted((tmp_path / "run/programs").iterdir())]
    assert [each.count("with the seed 0.") for each in logs] == [1, 0]
    (tmp_path / "spaces.json").unlink()
    result = command("train", "--resume", "run", "--copies", 3, "--max-steps", 3500)
    assert "Resuming PPO on 3 copies of" in result.stderr
    assert (tmp_path / "run/programs/copy-2.log").is_file()
    against = "--against-command", walker("idles"), "--require-better"
    # The idle walker's return varies so much that a dozen scenarios barely show the best policy to
    # be better. With these, the difference is about ten standard errors.
    result = command("evaluate", "run", *against, "--episodes", 100, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"]) == (0, "better")
    assert (report["logged_share"], report["against"]["logged_share"]) == (0, 1)


def test_a_rule_that_asks_for_actions_is_refused(command, program):
    result = command(
        "evaluate", "random", *program(), "--against-command", walker(), "--episodes", 2
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert "The rule asked for 100.0% of its actions" in result.stderr


@pytest.mark.extended
@pytest.mark.parametrize("runners", [0, 1])
def test_repeated_crashes_stop_the_run_in_order(run, program, tmp_path, runners):
    result = run("train", *program("crashes"), "--runners", runners, "--out", "run")
    assert result.returncode == 3
    assert "status 7. It has failed 3 times in a row" in result.stderr
    assert "Traceback" not in result.stderr
    assert (tmp_path / "run/checkpoint").is_dir()


@pytest.mark.extended
@pytest.mark.timeout(300)
@pytest.mark.parametrize("runners", [0, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_program_outlives_its_run(spawn, program, tmp_path, runners, number):
    more = "--copies", 2, "--runners", runners, "--max-steps", 10**7, "--out", "run"
    trainer = psutil.Process(spawn("train", *program("clings"), *more).pid)
    metrics = tmp_path / "run/metrics.csv"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 2)
    family = trainer.children(recursive=True)
    programs = [each for each in family if each.name() == "sleep" or "clings" in each.cmdline()]
    seeds = {each.environ()["EXTERNAL_ENV_SEED"] for each in programs}
    assert len(seeds) == 2 * max(runners, 1)
    trainer.send_signal(number)
    wait_until(lambda: all(map(is_gone, [trainer, *programs])))


def test_the_gate_records_a_program_as_its_workload(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("experiment.yaml").write_text(json.dumps({"command": walker(), "spaces": "spaces.json"}))
    workload.sample("experiment.yaml", "steps", str(tmp_path))
    assert RecordingFiles.open("steps").count_steps()[0] >= 256


@pytest.mark.extended
@pytest.mark.timeout(300)
def test_the_suite_and_the_learning_test_take_a_program(pytester):
    pytester.makepyfile(f"""
        import functools
        from external_env import ProgramEnv
        from external_env.testing import ServingEnvSuite, assert_learns

        program = functools.partial(ProgramEnv, {walker()!r}, {SPACES})

        class TestWalker(ServingEnvSuite):
            make, options = program, dict(steps=300, stacks=["old"], strict=True)

        def test_it_learns():
            assert_learns(program, stop_return=-15, max_steps=10_000)
    """)
    # Three rules need logged actions, and one needs a score.
    pytester.runpytest_subprocess().assert_outcomes(passed=29, skipped=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --command true", "with --spaces FILE"),
        ("train --copies 2", "--copies is for a program"),
        ("train --command true --spaces spaces.json --env CartPole-v1", "leave out --env"),
        ("check --command ./missing --spaces spaces.json", "Cannot run './missing'"),
        ("evaluate random --env CartPole-v1 --against-command true", "leave out --env"),
    ],
)
def test_options_that_cannot_work_are_refused(command, program, arguments, message):
    assert_one_line(command(*arguments.split()), message)
