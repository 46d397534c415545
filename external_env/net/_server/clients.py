"""What the server remembers of each client."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from external_env._core.collector import Collector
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
    reply: wire.Reply | None = None
    waiting: list[Callable[[], object]] = field(default_factory=list)


@dataclass
class Client:
    last_seen: float
    users: int = 0
    """Its open binary connections, and its requests in progress."""
    info_bytes: dict[Key, int] = field(default_factory=dict)
    """For each of its open episodes, the size of the infos since the last action."""
    latest: dict[int, Exchange] = field(default_factory=dict)
    """By channel."""


class Clients:
    def __init__(self, collector: Collector, most: int) -> None:
        self._collector, self._most = collector, most
        self._by_name: dict[str, Client] = {}

    def __len__(self) -> int:
        return len(self._by_name)

    def enter(self, name: str) -> Client:
        """Keeps a client from being taken for gone, until ``leave``."""
        if (client := self._by_name.get(name)) is None:
            if len(self._by_name) >= self._most:
                raise BadRequest(f"The server has its limit of {self._most} clients.")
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

    def forget_episode(self, key: Key) -> None:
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
