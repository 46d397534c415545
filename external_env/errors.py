"""Every error that the package raises, split by whose fault it is.

Each class has a ``code`` that never changes, for logs and for other languages.
"""

import queue
from collections.abc import Hashable
from typing import ClassVar


class ExternalEnvError(Exception):
    """The base of all our errors.

    Attributes:
        code: A name for the kind of error, which never changes.
        episode_id: The episode that the error is about, or ``None``.
    """

    code: ClassVar[str] = "external_env_error"
    episode_id: Hashable = None


class ExternalEnvWarning(UserWarning):
    """A call was accepted, but probably does not do what its author meant."""


# The caller's fault.


class InvalidCall(ExternalEnvError, ValueError):
    """A call was refused. It changed nothing, and the episode can go on."""

    code = "invalid_call"


class UnknownEpisode(InvalidCall):
    """No open episode has this id."""

    code = "unknown_episode"


class EpisodeEnded(UnknownEpisode):
    """The episode with this id has recently ended or timed out."""

    code = "episode_ended"


class DuplicateEpisode(InvalidCall):
    """An open episode already has this id."""

    code = "duplicate_episode"


class EpisodeBusy(InvalidCall):
    """Another thread is waiting for an action in this episode."""

    code = "episode_busy"


class TooManyEpisodes(InvalidCall):
    """``max_concurrent`` episodes are open already."""

    code = "too_many_episodes"


class InvalidObservation(InvalidCall):
    """The observation does not fit the observation space."""

    code = "invalid_observation"


class InvalidAction(InvalidCall):
    """The logged action does not fit the action space, or its log-probability is impossible."""

    code = "invalid_action"


class InvalidReward(InvalidCall):
    """The reward is not one finite number."""

    code = "invalid_reward"


class StepGone(InvalidReward):
    """A late reward is for a step that has left the ``reward_window``."""

    code = "step_gone"


class UnknownAgent(InvalidCall):
    """The env has no such agent."""

    code = "unknown_agent"


class InvalidInfo(InvalidCall):
    """The info is not a dict that can be copied."""

    code = "invalid_info"


class BadRequest(InvalidCall):
    """The server cannot read a message, or it is past one of the server's limits."""

    code = "bad_request"


# The fault of whoever set things up.


class ConfigurationError(ExternalEnvError, ValueError):
    """An env or a runner was given settings that cannot work."""

    code = "configuration"


class Unauthorized(ConfigurationError):
    """The server needs a token, and this is not it."""

    code = "unauthorized"


class CannotExport(ConfigurationError):
    """The server's policy cannot run in a client. Use ``inference_mode="remote"``."""

    code = "cannot_export"


class RecordingFailed(ExternalEnvError, OSError):
    """Steps cannot be written, as on a full disk. The call changed nothing, and they are kept."""

    code = "recording_failed"


# The trainer's fault.


class ActionTimeout(ExternalEnvError, queue.Empty):
    """No action came within ``action_timeout_s``. The episode is as it was before the call."""

    code = "action_timeout"


class PolicyFailed(ExternalEnvError, RuntimeError):
    """The policy or one of its connectors raised; ``__cause__`` is its exception."""

    code = "policy_failed"


# The serving loop's fault.


class ServingFailed(ExternalEnvError, RuntimeError):
    """``run()`` raised; ``__cause__`` is its exception."""

    code = "serving_failed"


class ProgramFailed(ExternalEnvError, RuntimeError):
    """A ``ProgramEnv``'s program crashed, hung or never connected. The message has its output."""

    code = "program_failed"


# The network's fault.


class ServerUnreachable(ExternalEnvError, ConnectionError):
    """No server answered within ``retry_timeout_s``. The episodes of the call have ended."""

    code = "server_unreachable"


# Nobody's fault: one side has stopped, and the other is told so.


class EnvClosed(ExternalEnvError, RuntimeError):
    """The env takes no more calls. Let this propagate out of ``run()``."""

    code = "env_closed"


class ServingFinished(ExternalEnvError, RuntimeError):
    """``run()`` returned or the env was closed, and every step has been handed over."""

    code = "serving_finished"
