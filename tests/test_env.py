"""What a caller sees of the calls, with no trainer."""

import copy
import queue
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
from gymnasium import spaces

import external_env as ee
from external_env.env import start_loop
from tests.helpers import LONG_WAIT_S, NUMBER, passive_env, wait_until_queued, wait_until_slowed

CALLS = {
    "get_action": lambda env, episode: env.get_action(episode, [0]),
    "get_actions": lambda env, episode: env.get_actions({episode: [0]}),
    "log_action": lambda env, episode: env.log_action(episode, [0], 0),
    "log_returns": lambda env, episode: env.log_returns(episode, 1),
    "end_episode": lambda env, episode: env.end_episode(episode, [0]),
}


@pytest.mark.parametrize("package", ["external_env", "serving_adapters", "mock_envs"])
def test_importing_loads_no_heavy_library(package):
    code = f"import sys, {package}; print(*{{'ray', 'torch', 'pytest'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_error_codes_are_stable():
    classes = {name: getattr(ee, name) for name in ee.__all__}
    assert {name: cls.code for name, cls in classes.items() if hasattr(cls, "code")} == {
        "ActionTimeout": "action_timeout",
        "BadRequest": "bad_request",
        "CannotExport": "cannot_export",
        "ConfigurationError": "configuration",
        "ProgramFailed": "program_failed",
        "RecordingFailed": "recording_failed",
        "ServerUnreachable": "server_unreachable",
        "Unauthorized": "unauthorized",
        "DuplicateEpisode": "duplicate_episode",
        "EnvClosed": "env_closed",
        "EpisodeBusy": "episode_busy",
        "EpisodeEnded": "episode_ended",
        "ExternalEnvError": "external_env_error",
        "InvalidAction": "invalid_action",
        "InvalidCall": "invalid_call",
        "InvalidInfo": "invalid_info",
        "InvalidObservation": "invalid_observation",
        "InvalidReward": "invalid_reward",
        "PolicyFailed": "policy_failed",
        "ServingFailed": "serving_failed",
        "ServingFinished": "serving_finished",
        "StepGone": "step_gone",
        "TooManyEpisodes": "too_many_episodes",
        "UnknownAgent": "unknown_agent",
        "UnknownEpisode": "unknown_episode",
    }


@pytest.mark.parametrize("episode_id", ["line-3", "", 0, ("site", 7), frozenset([1]), 2.5])
def test_any_hashable_id_is_the_callers_to_choose_and_to_use_again(episode_id):
    env = passive_env()
    for _ in range(2):
        assert env.start_episode(episode_id) is episode_id
        env.end_episode(episode_id, [0])


def test_generated_ids_differ():
    env = passive_env()
    assert len({env.start_episode() for _ in range(100)}) == 100


@pytest.mark.parametrize("call", CALLS)
def test_an_unknown_or_ended_episode_is_refused_by_name(call):
    env = passive_env()
    with pytest.raises(ee.UnknownEpisode, match=rf"^{call}\(episode 'x'\): no open.*start_episode"):
        CALLS[call](env, "x")
    env.end_episode(env.start_episode("x"), [0])
    with pytest.raises(ee.EpisodeEnded, match=rf"^{call}\(episode 'x'\): this episode has ended"):
        CALLS[call](env, "x")


def test_an_open_id_cannot_be_started_again():
    env = passive_env()
    env.start_episode(7)
    with pytest.raises(ee.DuplicateEpisode, match=r"^start_episode\(episode 7\).*another id"):
        env.start_episode(7)


def test_an_unhashable_id_is_a_value_error():
    with pytest.raises(ValueError, match=r"start_episode\(episode \[1\]\): the id is not hashable"):
        passive_env().start_episode([1])


def test_get_actions_takes_a_dict_even_an_empty_one():
    env = passive_env()
    assert env.get_actions({}) == {}
    with pytest.raises(ee.InvalidCall, match="Pass a dict from episode ids"):
        env.get_actions([[0]])


def test_an_error_names_the_call_the_episode_the_path_and_the_remedy():
    env = passive_env(observation_space=spaces.Dict(temps=spaces.Box(0, 1, (3,))))
    with pytest.raises(ee.InvalidObservation) as raised:
        env.get_action(env.start_episode("line-3"), {"temps": np.zeros(4)})
    assert str(raised.value) == (
        "get_action(episode 'line-3'): observation['temps'] has shape (4,), but the space is "
        "Box(0.0, 1.0, (3,), float32). The episode is unchanged; fix the value or the declared "
        "observation_space."
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.nan,), ee.InvalidReward, "reward holds NaN. .*pass one finite number"),
        ((np.inf,), ee.InvalidReward, "reward holds infinity"),
        ((-1e39,), ee.InvalidReward, "float32 cannot represent"),
        ((None,), ee.InvalidReward, "reward is None"),
        (("1",), ee.InvalidReward, "not numeric"),
        (([1, 2],), ee.InvalidReward, r"reward has shape \(2,\)"),
        ((1, "note"), ee.InvalidInfo, "info is 'note'. .*pass a dict"),
        ((1, {"lock": threading.Lock()}), ee.InvalidInfo, "info cannot be copied.*plain data"),
    ],
)
def test_bad_returns_are_refused(arguments, error, message):
    env = passive_env()
    env.log_action(env.start_episode("e"), [0], 0)
    with pytest.raises(error, match=rf"^log_returns\(episode 'e'\): .*{message}"):
        env.log_returns("e", *arguments)


@pytest.mark.parametrize("logp", [np.nan, -np.inf, 0.25, "low"])
def test_an_impossible_log_probability_is_refused(logp):
    env = passive_env()
    with pytest.raises(ee.InvalidAction, match=r"action_logp .*pass the log of the probability"):
        env.log_action(env.start_episode(), [0], 0, action_logp=logp)


def test_strict_refuses_what_is_out_of_bounds():
    env = passive_env(observation_space=spaces.Box(0, 1, (1,)), strict=True)
    episode = env.start_episode()
    with pytest.raises(ee.InvalidAction, match=r"action is 42, outside Discrete\(4\), and strict"):
        env.log_action(episode, [0], 42)
    with pytest.raises(ee.InvalidObservation, match=r"observation\[0\] is 2.0, outside"):
        env.end_episode(episode, [2])


@pytest.fixture
def caught():
    """The warnings of a loop that makes each kind of slip twice."""
    env = passive_env(observation_space=spaces.Box(0, 1, (1,)))
    with pytest.raises(ee.UnknownEpisode):
        env.log_action("not started", [0], 42)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for episode in "ab":
            env.start_episode(episode)
            env.log_returns(episode, 1)
            env.log_action(episode, [0], 42)
            env.end_episode(episode, [2])
    return caught


def test_each_kind_of_slip_draws_one_warning(caught):
    assert [str(warning.message).split(".")[0] for warning in caught] == [
        "log_returns(episode 'a'): the episode has no action yet, so this reward belongs to no "
        "step",
        "log_action(episode 'a'): action is 42, outside Discrete(4)",
        "end_episode(episode 'a'): observation[0] is 2",
    ]


def test_warnings_point_at_the_caller(caught):
    assert {(w.category, w.filename) for w in caught} == {(ee.ExternalEnvWarning, __file__)}


@pytest.mark.parametrize(
    "option",
    [
        {"max_concurrent": 0},
        {"max_concurrent": 1.5},
        {"max_backlog": 0},
        {"max_backlog": None},
        {"action_timeout_s": 0},
        {"action_timeout_s": "1"},
        {"episode_timeout_s": -1},
        {"episode_timeout_s": np.nan},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ee.ConfigurationError, match=f"^{next(iter(option))} is "):
        passive_env(**option)


def test_action_timeout_is_a_queue_empty_and_says_how_to_go_on():
    env = passive_env(action_timeout_s=0.01)
    with pytest.raises(queue.Empty, match=r"get_action\(episode 'e'\).*0.01.*log_action") as raised:
        env.get_action(env.start_episode("e"), [0])
    assert raised.type is ee.ActionTimeout


@pytest.mark.parametrize("call", ["get_action", "get_actions", "log_action", "end_episode"])
def test_a_second_thread_cannot_act_in_an_episode_that_is_waiting(call, in_thread):
    env = passive_env()
    in_thread(env.get_action, env.start_episode("e"), [0])
    wait_until_queued(env, 1)
    with pytest.raises(ee.EpisodeBusy, match=rf"^{call}\(episode 'e'\): another thread"):
        CALLS[call](env, "e")
    env.close()


def test_close_wakes_every_waiter(in_thread):
    env = passive_env(max_backlog=1, action_timeout_s=np.inf)
    waiting = [in_thread(env.get_action, env.start_episode(), [0]) for _ in range(2)]
    wait_until_queued(env, 2)
    waiting += [
        in_thread(CALLS[c], env, env.start_episode()) for c in ("log_action", "end_episode")
    ]
    wait_until_slowed(env, 2)
    env.close()
    assert [type(call.exception(LONG_WAIT_S)) for call in waiting] == [ee.EnvClosed] * 4


def test_close_waits_for_a_loop_whose_start_has_not_yet_returned(in_thread, monkeypatch):
    """A loop that never blocks can keep the thread that started it from going on."""
    has_begun, has_ended, has_closed = (threading.Event() for _ in range(3))
    start = threading.Thread.start

    def start_and_stall(thread):
        start(thread)
        if thread.name.startswith("external-env"):
            has_closed.wait(0.1)

    class Busy(ee.ExternalEnv):
        def run(self):
            has_begun.set()
            has_closed.wait(0.2)
            has_ended.set()

    monkeypatch.setattr(threading.Thread, "start", start_and_stall)
    env = Busy(spaces.Discrete(2), NUMBER)
    starting = in_thread(start_loop, env)
    assert has_begun.wait(LONG_WAIT_S)
    env.close()
    went_on = not has_ended.is_set()
    has_closed.set()
    starting.result(LONG_WAIT_S)
    assert not went_on


@pytest.mark.parametrize("call", CALLS)
def test_a_closed_env_takes_no_calls(call):
    env = passive_env()
    env.start_episode("e")
    env.close()
    env.close()
    with pytest.raises(ee.EnvClosed, match=rf"^{call}\(episode 'e'\): the env was closed"):
        CALLS[call](env, "e")
    with pytest.raises(ee.EnvClosed):
        env.start_episode()


def test_a_bad_call_fails_at_once_even_when_the_backlog_is_full():
    env = passive_env(max_backlog=1)
    env.log_action(env.start_episode(), [0], 0)
    with pytest.raises(ee.UnknownEpisode):
        env.log_action("nobody", [0], 0)


def test_an_env_caught_in_a_closure_says_how_to_register_it():
    with pytest.raises(TypeError, match="Build it inside the env creator"):
        copy.deepcopy(passive_env())


def test_a_subclass_may_use_any_attribute_name():
    class Plant(ee.ExternalEnv):
        def __init__(self):
            super().__init__(spaces.Discrete(2), NUMBER)
            self._broker = self._episodes = self._thread = self._lock = self._intake = "mine"

    assert Plant().start_episode("e") == "e"
