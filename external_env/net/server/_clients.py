"""What the server remembers of each client."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from external_env._core.collector import Collector
from external_env._core.records import Observations
from external_env.errors import BadRequest
from external_env.net._wire import protocol as wire


class Key(NamedTuple):
    """An episode's id inside the server. Messages and recordings show only the client's part."""

    client: str
    id: str | int

    def __repr__(self) -> str:
        return repr(self.id)

    def __str__(self) -> str:
        return str(self.id)


@dataclass(slots=True)
class Exchange:
    """A channel's latest request. If that is sent again, it gets the same reply."""

    seq: int
    outcomes: list[wire.Outcome] = field(default_factory=list)
    """The outcomes of the calls made so far. If the caller hung up, a retry makes the rest."""
    is_running: bool = False
    waiting: list[Callable[[], object]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Link:
    """What a request knows of the connection that it came on."""

    is_binary: bool = False
    has_hung_up: bool = False
    """Only for JSON. A binary client may shut its side of the connection and still read."""
    on_hang_up: Callable[[], object] | None = None
    guest: object = None
    """The program that it belongs to, if the server has started that."""

    def hang_up(self) -> None:
        self.has_hung_up = not self.is_binary
        if self.has_hung_up and self.on_hang_up is not None:
            self.on_hang_up()


@dataclass
class Client:
    last_seen: float
    users: int = 0
    """Its open connections, and its requests in progress."""
    info_bytes: dict[Key, int] = field(default_factory=dict)
    """For each of its open episodes, the size of the infos since the last action."""
    latest: dict[int, Exchange] = field(default_factory=dict)
    """The latest request on each of its channels."""
    provisional: dict[Key, list[Observations]] = field(default_factory=dict)
    """The actions that it has been sent and has not confirmed."""

    @property
    def is_active(self) -> bool:
        """If not, it is remembered only in case it sends its last request again."""
        return bool(self.users or self.info_bytes)


class Clients:
    def __init__(self, collector: Collector, most: int) -> None:
        self._collector, self._most = collector, most
        self._by_name: dict[str, Client] = {}

    def __len__(self) -> int:
        return sum(client.is_active for client in list(self._by_name.values()))

    def enter(self, name: str) -> Client:
        """Keeps a client from being taken for gone, until ``leave``."""
        if (client := self._by_name.get(name)) is None:
            if len(self._by_name) >= self._most:
                self._make_room()
            client = self._by_name[name] = Client(time.monotonic())
        client.users += 1
        return client

    def leave(self, name: str) -> None:
        client = self._by_name[name]
        client.users -= 1
        client.last_seen = time.monotonic()
        if not (client.users or client.info_bytes or client.latest):
            del self._by_name[name]

    def key(self, name: str, episode_id: str | int) -> Key:
        """Without a name, each episode is a client of its own, whose secret is the id."""
        key = Key(name or f"nameless {episode_id}", episode_id)
        if not name and key.client in self._by_name:
            self._by_name[key.client].last_seen = time.monotonic()
        return key

    def info_bytes(self, key: Key) -> dict[Key, int]:
        """Returns the dict that holds this episode's count, or a spare one if it is not open."""
        client = self._by_name.get(key.client)
        return client.info_bytes if client is not None and key in client.info_bytes else {}

    def provisional(self, key: Key) -> dict[Key, list[Observations]]:
        """Returns the dict that holds this episode's unconfirmed actions, or a spare one."""
        client = self._by_name.get(key.client)
        return {} if client is None else client.provisional

    def note_action(self, key: Key) -> None:
        if (client := self._by_name.get(key.client)) is not None and key in client.info_bytes:
            client.info_bytes[key] = 0
            client.provisional.pop(key, None)

    def _make_room(self) -> None:
        idle = {name: c.last_seen for name, c in self._by_name.items() if not c.is_active}
        if not idle:
            raise BadRequest(
                f"The server has its limit of {self._most} clients. Close one, or raise "
                "limits={'clients': ...}."
            )
        del self._by_name[min(idle, key=idle.__getitem__)]

    def forget_episode(self, key: Key) -> None:
        self.provisional(key).pop(key, None)
        if self.info_bytes(key).pop(key, None) is not None:
            self.enter(key.client)
            self.leave(key.client)

    def drop_silent(self, timeout_s: float) -> None:
        for name, client in list(self._by_name.items()):
            if not client.users and time.monotonic() - client.last_seen > timeout_s:
                how = f"was truncated after client_timeout_s={timeout_s:g} without its client"
                for key in client.info_bytes:
                    self._collector.abandon(key, how)
                # An episode stays open while an action is awaited in it.
                if not any(key in self._collector.episodes.open for key in client.info_bytes):
                    del self._by_name[name]
