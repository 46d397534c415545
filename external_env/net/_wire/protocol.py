"""The messages of protocol version 1, as JSON over HTTP or MessagePack over a binary connection."""

import struct
import typing
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from external_env import errors

VERSION = 1
# A binary connection opens with these bytes. No HTTP request or TLS record begins as they do.
MAGIC = b"\xeeEXTENV1"
# Each binary message comes after its length.
LENGTH = struct.Struct(">I")

# What version 1 has gained since its first release. Servers announce it, and clients require it.
FEATURES = ["local_inference_2", "provisional_actions"]
POLICY_FORMAT = 2

MAX_CALLS = 1024
MAX_CHANNELS = 256
MAX_NESTING = 32
MAX_HANDSHAKE_BYTES = 4096

Name = Annotated[str, Meta(max_length=200)]
Count = Annotated[int, Meta(ge=0, lt=2**53)]
EpisodeId = Name | Annotated[int, Meta(gt=-(2**53), lt=2**53)]


@dataclass(frozen=True)
class Limits:
    """What a ``PolicyServer`` lets its clients do. Past a limit, a call is refused."""

    message_bytes: int = 4 * 2**20
    info_bytes: int = 2**16
    """The greatest size of all the infos of one step."""
    magnitude: float = 1e16
    """The greatest reward, or number where a space has no bound. Unix microseconds fit."""
    connections: int = 1024
    clients: int = 4096
    episodes_per_client: int = 1000


class CallMessage(Struct, tag_field="call", omit_defaults=True, forbid_unknown_fields=True):
    """Observations, actions and rewards are left as they come, to be read against the spaces."""


class StartEpisode(CallMessage, tag="start_episode"):
    """Opens an episode. The result is its id."""

    episode_id: EpisodeId | None = None
    training_enabled: bool = True


class GetAction(CallMessage, tag="get_action"):
    """The result is the policy's action. A provisional one counts only once it is confirmed."""

    episode_id: EpisodeId
    observation: Any
    provisional: bool = False


class GetActions(CallMessage, tag="get_actions"):
    """One forward pass for several episodes. The result lists their actions, in order."""

    episode_ids: list[EpisodeId]
    observations: list[Any]
    provisional: bool = False


class ConfirmAction(CallMessage, tag="confirm_action"):
    """Says that the episode's latest provisional action has arrived, and was taken."""

    episode_id: EpisodeId


class LogAction(CallMessage, tag="log_action"):
    """Records an action that the client chose: by itself, or with weights of that version."""

    episode_id: EpisodeId
    observation: Any
    action: Any
    action_logp: float | dict[Name, float | None] | None = None
    weights_version: Count | None = None
    unclipped: Any = None
    distribution: Any = None


class LogSteps(CallMessage, tag="log_steps"):
    """Records consecutive steps of one agent that the client chose with weights of that version."""

    episode_id: EpisodeId
    weights_version: Count
    observations: list[bytes]
    actions: list[bytes]
    action_logps: list[float | None]
    rewards: Annotated[list[float], Meta(min_length=1, max_length=MAX_CALLS)]
    unclipped: list[bytes] = []
    distributions: bytes = b""


class LogReturns(CallMessage, tag="log_returns"):
    """Adds a reward to the latest action, or to that of an earlier step."""

    episode_id: EpisodeId
    reward: float | dict[Name, float]
    info: Any = None
    step: Count | None = None
    multiagent_done_dict: dict[Name, bool] | None = None
    truncated_dict: dict[Name, bool] | None = None


class EndEpisode(CallMessage, tag="end_episode"):
    """Ends an episode with its last observation."""

    episode_id: EpisodeId
    observation: Any
    truncated: bool = False


class AbandonEpisode(CallMessage, tag="abandon_episode"):
    """Ends an episode as truncated and without its last action, if it is open."""

    episode_id: EpisodeId


class GetPolicy(CallMessage, tag="get_policy"):
    """The result is the policy, for local inference. Ask for format 2."""

    format: Count = 1


AnyCall = (
    StartEpisode
    | GetAction
    | GetActions
    | ConfirmAction
    | LogAction
    | LogSteps
    | LogReturns
    | EndEpisode
    | AbandonEpisode
    | GetPolicy
)
CALLS: dict[str, type] = {kind.__struct_config__.tag: kind for kind in typing.get_args(AnyCall)}


class Request(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Calls that are made in order. Each succeeds or fails by itself."""

    calls: Annotated[list[AnyCall], Meta(max_length=MAX_CALLS)]
    client: Name = ""
    """A secret of the client's own choosing. Its episodes are apart from everyone else's."""
    channel: Annotated[int, Meta(ge=0, lt=MAX_CHANNELS)] = 0
    seq: Count | None = None
    """Rises on each channel. The latest may be sent again, and gets the same reply."""


class Failure(Struct, omit_defaults=True):
    code: str
    message: str
    episode_id: EpisodeId | None = None

    def as_exception(self) -> errors.ExternalEnvError:
        return _ERRORS.get(self.code, errors.ExternalEnvError)(self.message)


class Outcome(Struct, omit_defaults=True):
    result: Any = None
    error: Failure | None = None
    warning: str | None = None


class Reply(Struct, omit_defaults=True):
    outcomes: list[Outcome] = []
    error: Failure | None = None
    """Why no call was made."""
    weights_version: int = 0


class Hello(Struct, omit_defaults=True):
    """The first message on a binary connection."""

    client: Name = ""
    token: str = ""
    is_placed: bool = False
    """The client has its server, and must not be sent on to another."""


class Welcome(Struct):
    """What a client needs to know of a server."""

    protocol: int
    spaces: dict[str, Any]
    strict: bool
    reward_window: int
    max_policy_lag: int
    limits: Limits
    use_instead: tuple[str, int] | None = None
    """Another runner's host and port. An empty host stands for this one."""
    features: list[str] = []
    is_direct: bool = False
    """The hello's ``Connection: direct`` has arrived, so no HTTP proxy is in the way."""


_ERRORS = {
    cls.code: cls
    for cls in vars(errors).values()
    if isinstance(cls, type) and issubclass(cls, errors.ExternalEnvError)
}


def decode(data: bytes | bytearray, kind: Any, *, binary: bool) -> Any:
    """Raises ``BadRequest`` and nothing else."""
    try:
        return (msgspec.msgpack if binary else msgspec.json).decode(data, type=kind)
    except (msgspec.MsgspecError, RecursionError, ValueError, OverflowError, TypeError) as error:
        if data.startswith(b"\x80") and not binary:
            raise errors.BadRequest(NO_PICKLE) from None
        problem = str(error)[:300]
        if "got `null`" in problem:
            problem += ". JSON libraries write NaN and infinity as null."
        raise errors.BadRequest(f"The message cannot be read: {problem}") from None


def frame(message: Any, *, binary: bool = True) -> bytes:
    body = (msgspec.msgpack if binary else msgspec.json).encode(message)
    return LENGTH.pack(len(body)) + body


NO_PICKLE = (
    "This server speaks JSON under /v1, and never reads a pickle. In place of RLlib's client, "
    "use `from external_env import PolicyClient`."
)
