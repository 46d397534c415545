"""``ProgramEnv`` with real processes."""

import functools
import json
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest

from external_env import ConfigurationError, ProgramEnv, ProgramFailed, ServingFailed
from external_env.offline import evaluate
from external_env.testing import Rig
from tests.helpers import wait_until
from tests.program.walker import SPACES, STEPS, TEAM, command

pytestmark = pytest.mark.slow


def sample(env, steps=40, stack="new"):
    with Rig(env, stack, fragment_length=steps) as rig:
        return rig.sample()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stack", ["new", "old"])
def test_a_program_gets_its_seed_its_config_and_its_words_as_they_are(stack):
    words = "- 'a b' '$HOME' ';' *"
    env = ProgramEnv(f"{command()} {words}", SPACES, seed=2**31 + 5, env_config={"rooms": "é"})
    steps = sample(env, stack=stack)
    assert [step.t for step in steps] == [*range(STEPS)] * 4
    told = {"seed": 5, "config": {"rooms": "é"}, "words": ["a b", "$HOME", ";", "*"]}
    assert steps[0].info == told | {"pid": steps[0].info["pid"]}
    assert not psutil.pid_exists(steps[0].info["pid"])


def test_a_python_client_needs_no_address(tmp_path):
    (script := tmp_path / "sim.py").write_text(
        "from external_env import PolicyClient\n"
        "with PolicyClient() as client:\n"
        "    while episode := client.start_episode():\n"
        "        client.log_returns(episode, 3 + 0 * client.get_action(episode, [1, 2]))\n"
        "        client.end_episode(episode, [3, 4])\n"
    )
    (spaces := tmp_path / "spaces.json").write_text(json.dumps(SPACES))
    assert {step.reward for step in sample(ProgramEnv([sys.executable, script], spaces))} == {3}


def test_the_same_seed_gives_the_same_steps_across_restarts():
    one, other = (sample(ProgramEnv(command("plays-once"), SPACES, seed=1)) for _ in range(2))
    assert [step.reward for step in one] == [step.reward for step in other]
    assert len({step.info["seed"] for step in one}) == 4


def test_copies_run_at_once_with_distinct_seeds():
    pids = {}
    with Rig(ProgramEnv(command(), TEAM, seed=0, copies=3, env_config={"fault": "team"})) as rig:
        while len(pids) < 3:
            pids |= {step.info["seed"]: step.info["pid"] for step in rig.sample()}
        assert all(map(psutil.pid_exists, pids.values()))
    assert 0 in pids
    assert not any(map(psutil.pid_exists, pids.values()))


def test_only_the_programs_token_is_admitted():
    with Rig(env := ProgramEnv(command(), SPACES)) as rig:
        rig.sample()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="401"):
            opener.open(f"{env.address}/v1/hello")


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("crashes", r"exited with status 7\..*\n  the pump has jammed <token>$"),
        ("unwinds", r"exited with status 1\..*\n  the pump has jammed$"),
        ("hangs", r"no valid call for 3 s, so .* SIGTERM.*\n  waiting for a lock$"),
        ("never-connects", r"did not connect in 3 s.*EXTERNAL_ENV_ADDRESS.*\n  reading the map$"),
        ("does-nothing", r"status 0 before it connected.*It printed nothing"),
        ("sends-null", r"last refused this: get_action.*observation\[1\] is null"),
    ],
    ids=lambda each: each if " " not in each else "",
)
def test_an_evaluation_ends_with_the_first_failure_and_reports_it(fault, report):
    timeout_s = 3 if " 3 s" in report else 60
    make = functools.partial(ProgramEnv, command(fault), SPACES, timeout_s=timeout_s)
    with pytest.raises(ServingFailed, match=f"(?s){report}") as failure:
        evaluate("random", make, [0])
    assert isinstance(failure.value.__cause__, ProgramFailed)


def test_training_goes_on_after_a_crash_and_stops_at_the_third(tmp_path, caplog):
    env = ProgramEnv(command("crashes"), SPACES, output_to=tmp_path)
    with Rig(env, fragment_length=6) as rig:
        steps = [(step.t, step.truncated) for step in rig.sample()]
        with pytest.raises(ServingFailed, match="failed 3 times in a row"):
            rig.sample_all()
    assert steps == [(0, False), (1, False), (2, False), (3, True), (0, False), (1, False)]
    assert caplog.text.count("It is started again with a new seed") == 2
    assert (tmp_path / "copy-0.log").read_text().count("the pump has jammed <token>\n") == 3


@pytest.mark.parametrize("ending", ["close", "SIGKILL"])
def test_nothing_is_left_of_a_program_that_ignores_sigterm_and_has_children(ending):
    trainer = f"""
from external_env import ProgramEnv
from external_env.env import drive
from external_env.policy.loading import load_policy
env = ProgramEnv({command("clings")!r}, {SPACES})
drive(env, load_policy("random"), lambda part: True)
input("sampled\\n")
env.close()
input("closed\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", trainer], **pipes) as process:
        assert process.stdout.readline() == "sampled\n"
        family = psutil.Process(process.pid).children(recursive=True)
        assert [each.name() for each in family].count("sleep") == 2
        if ending == "close":
            process.stdin.write("\n")
            assert process.stdout.readline() == "closed\n"
            assert all(map(is_gone, family))
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"command": ""}, "The command is ''"),
        ({"command": "./missing"}, "there is no such file"),
        ({"command": "sim"}, r"Write \./sim"),
        ({"command": "./sim"}, "not executable"),
        ({"command": "true > log"}, "never given to a shell"),
        ({"command": "FAST=1 true"}, "begin it with `env`"),
        ({"command": "true 'open"}, "No closing quotation"),
        ({"spaces": "missing.json"}, "Cannot read missing.json"),
        ({"copies": 0}, "copies is 0"),
        ({"env_config": {"at": object()}}, "as JSON"),
        ({"port": 9900}, "takes no port"),
    ],
)
def test_what_cannot_work_is_refused_at_once(given, message, tmp_path):
    (tmp_path / "sim").touch()
    with pytest.raises(ConfigurationError, match=message):
        ProgramEnv(**{"command": "true", "spaces": SPACES, "folder": tmp_path} | given)


def test_a_simulator_under_a_script_has_time_to_clean_up(tmp_path):
    (tmp_path / "run.sh").write_text(
        f"(trap 'sleep 0.3; touch released; exit' TERM; {command()} & wait)\necho done\n"
    )
    sample(ProgramEnv("sh run.sh", SPACES, folder=tmp_path))
    assert (tmp_path / "released").exists()


@pytest.mark.parametrize("fault", ["gives-up", "pays-after-abandoning"])
def test_a_program_that_gives_up_earns_nothing_by_it(fault):
    short, whole = (
        evaluate("random", functools.partial(ProgramEnv, command(each), SPACES), [0])
        for each in (fault, "")
    )
    assert whole.mean_return.mean < short.mean_return.mean < 0
    with pytest.raises(ConfigurationError, match="without end_episode"):
        short.minus(whole)
