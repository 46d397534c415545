import pytest
from gymnasium.spaces import Box, Discrete

from external_env import ExternalEnv
from external_env.offline import record_only
from tests.helpers import assert_one_line

PLANT = """
from mock_envs import MockEnv
from serving_adapters import SimpleServing

def endless():
    print("the plant is starting")
    return SimpleServing(MockEnv(10**9))

class NeverTruncates(SimpleServing):
    def end_episode(self, episode_id, observation, truncated):
        super().end_episode(episode_id, observation)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "line"),
    [
        ("plant:endless --endless --no-strict", 0, "not exercised episodes-fill"),
        ("plant:endless --max-steps 100", 1, "failed        episodes-fill"),
        ("plant:NeverTruncates", 1, "failed        endings-match"),
    ],
)
def test_the_report_is_printed(command, tmp_path, arguments, status, line):
    (tmp_path / "plant.py").write_text(PLANT)
    result = command("check", *arguments.split(), "--timeout", 60)
    assert (result.returncode, "WARNING" in result.stderr) == (status, False)
    assert result.stdout.startswith("passed        builds")
    assert line in result.stdout
    assert f" {status} failed, " in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere:Env", "No module named 'nowhere'"),
        ("simple --endless", "is an adapter"),
        ("", "Name an env"),
        ("--recording . --endless", "Leave out --endless"),
    ],
)
def test_bad_arguments_get_one_line(command, arguments, message):
    assert_one_line(command("check", *arguments.split()), message)


def test_a_recording_is_checked_and_suspects_fail_by_default(command, tmp_path):
    class Flat(ExternalEnv):
        def run(self):
            for n in range(40):
                episode = self.start_episode()
                for t in range(5):
                    self.log_action(episode, [n + t], t % 2)
                self.end_episode(episode, [n + 5], truncated=True)

    record_only(Flat(Discrete(2), Box(0, 99, (1,)), record_to=tmp_path / "steps"))
    accept = ["--expect", "rewards-present=They are joined in later."]
    results = [
        command("check", "--recording", "steps", *more) for more in (["--no-strict"], [], accept)
    ]
    assert [result.returncode for result in results] == [0, 1, 0]
    assert "suspect       rewards-present" in results[0].stdout
