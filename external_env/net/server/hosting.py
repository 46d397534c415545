"""A server for programs that this process starts, which it tells apart by their tokens."""

from typing import Any, cast

from external_env.env import state_of
from external_env.net._wire import protocol as wire
from external_env.net.server import PolicyServer
from external_env.net.server._endpoint import Endpoint
from external_env.net.server._guests import Guest, GuestEndpoint, GuestHandler, GuestHandshake
from external_env.net.server._watching import WatchedHandler

__all__ = ["Guest", "HostServer", "handler_of"]


class HostServer(PolicyServer):
    """Admits only the guests that have been invited through ``handler_of``."""

    def _make_endpoint(self, welcome: wire.Welcome, token: str | None, *place: Any) -> Endpoint:
        state = state_of(self)
        handler = (
            GuestHandler(state.collector, welcome)
            if state.hook is None
            else WatchedHandler(state.collector, welcome, state.hook)
        )
        return GuestEndpoint(GuestHandshake(handler, welcome, None), *place)


def handler_of(server: HostServer) -> GuestHandler:
    return cast(GuestHandler, cast(Endpoint, state_of(server).server).handshake.handler)
