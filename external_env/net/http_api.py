"""The HTTP side of the server: the routes, and their OpenAPI description."""

import asyncio
import typing
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec
from aiohttp import web

from external_env import errors
from external_env.net import protocol as wire
from external_env.net.reception import Reception

_CALLS = {call.__struct_config__.tag: call for call in typing.get_args(wire.AnyCall)}
_HEADERS = {"client": "X-Client", "channel": "X-Channel", "seq": "X-Seq"}
_BODY_TIMEOUT_S = 30.0
# By the first class that fits.
_STATUSES = {
    errors.Unauthorized: 401,
    errors.UnknownEpisode: 404,
    errors.DuplicateEpisode: 409,
    errors.EpisodeBusy: 409,
    errors.TooManyEpisodes: 429,
    errors.InvalidCall: 400,
    errors.CannotExport: 501,
    errors.EnvClosed: 503,
    errors.ActionTimeout: 504,
    errors.ExternalEnvError: 500,
}


def application(reception: Reception) -> web.Application:
    dispatcher = reception.dispatcher

    @web.middleware
    async def guard(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        try:
            if "Origin" in request.headers:  # Any web page could otherwise reach loopback.
                raise errors.Unauthorized("The server takes no requests from web pages.")
            if request.match_info.http_exception is None and request.path != "/healthz":
                token = request.headers.get("Authorization", "").removeprefix("Bearer ")
                reception.admit(token, request.transport)
            return await handler(request)
        except errors.ExternalEnvError as error:
            dispatcher.failures[error.code] += 1
            return _failure(wire.Failure.of(error))
        except web.HTTPException as error:
            message = wire.NO_PICKLE if request.method == "POST" else "See /v1/openapi.json."
            if error.status == web.HTTPRequestEntityTooLarge.status_code:
                message = f"The limit is {dispatcher.limits.message_bytes:,} bytes."
            response = _failure(
                wire.Failure("bad_request", f"{error.reason}. {message}"), error.status
            )
            response.force_close()
            return response

    async def body_of(request: web.Request) -> bytes:
        if (size := request.content_length or 0) > dispatcher.limits.message_bytes:
            raise web.HTTPRequestEntityTooLarge(dispatcher.limits.message_bytes, size)
        try:
            return await asyncio.wait_for(request.read(), _BODY_TIMEOUT_S)
        except (asyncio.TimeoutError, OSError, web.RequestPayloadError):
            raise web.HTTPRequestTimeout from None

    async def many_calls(request: web.Request) -> web.Response:
        message = wire.decode(await body_of(request), wire.Request, binary=False)
        return _json(await dispatcher.handle(message, binary=False))

    async def one_call(request: web.Request) -> web.Response:
        kind = _CALLS[request.path.removeprefix("/v1/")]
        call = wire.decode(await body_of(request) or b"{}", kind, binary=False)
        given = {key: request.headers[h] for key, h in _HEADERS.items() if h in request.headers}
        try:
            message = msgspec.convert(given | {"calls": []}, wire.Request, strict=False)
        except (msgspec.MsgspecError, ValueError) as error:
            raise errors.BadRequest(f"A header is wrong: {error}") from None
        message.calls = [call]
        outcome = (await dispatcher.handle(message, binary=False)).outcomes[0]
        return _failure(outcome.error) if outcome.error else _json(outcome)

    async def hello(request: web.Request) -> web.Response:
        return _json(await reception.welcome(is_placed=request.method != "POST"))

    async def health(request: web.Request) -> web.Response:
        if dispatcher.broker.is_closed:
            return _json({"status": "closed"}, 503)
        return _json({"status": "ok" if dispatcher.broker.is_sampled else "starting"})

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(text="".join(_metrics(reception)))

    async def description(request: web.Request) -> web.Response:
        return _json(openapi())

    app = web.Application(middlewares=[guard], client_max_size=dispatcher.limits.message_bytes)
    app.add_routes(web.post(f"/v1/{name}", one_call) for name in _CALLS)
    app.add_routes([web.post("/v1/calls", many_calls), web.get("/v1/openapi.json", description)])
    app.add_routes([web.get("/v1/hello", hello), web.post("/v1/hello", hello)])
    app.add_routes([web.get("/healthz", health), web.get("/metrics", metrics)])
    return app


def _json(message: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(message), status=status, content_type="application/json"
    )


def _failure(failure: wire.Failure, status: int | None = None) -> web.Response:
    error = failure.as_exception()
    status = status or next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    return _json(wire.Outcome(error=failure), status)


def _metrics(reception: Reception) -> Iterator[str]:
    """In Prometheus's text format. No label holds a client's text."""
    dispatcher = reception.dispatcher
    gauges = {
        "connections": len(reception.connections),
        "clients": dispatcher.num_clients,
        "open_episodes": len(dispatcher.broker.open_episodes),
        "backlog": dispatcher.broker.backlog,
    }
    if (runner := dispatcher.runner) is not None:
        gauges |= {"weights_version": runner.weights_version, "policy_lag": runner.policy_lag}
    for name, value in gauges.items():
        yield f"# TYPE external_env_{name} gauge\nexternal_env_{name} {value}\n"
    for name, label, counts in (
        ("calls", "call", dispatcher.calls),
        ("errors", "code", dispatcher.failures),
    ):
        yield f"# TYPE external_env_{name}_total counter\n"
        for key, count in sorted(counts.items()):
            yield f'external_env_{name}_total{{{label}="{key}"}} {count}\n'


def openapi() -> dict[str, Any]:
    kinds = [wire.Request, wire.Reply, wire.Outcome, wire.Welcome, *_CALLS.values()]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    reference = dict(zip(kinds, references, strict=True))
    for call in _CALLS.values():  # On its own route, a call need not say which it is.
        schemas[call.__name__]["required"].remove("call")

    def content(kind: Any, description: str) -> dict[str, Any]:
        return {
            "description": description,
            "content": {"application/json": {"schema": reference[kind]}},
        }

    def operation(summary: str, answer: Any, body: Any = None) -> dict[str, Any]:
        responses = {"200": content(answer, "Done"), "default": content(wire.Outcome, "An error")}
        taken = {} if body is None else {"requestBody": content(body, "JSON")}
        return {"summary": summary, "responses": responses, **taken}

    headers = [
        {"name": name, "in": "header", "schema": {"type": "string"}} for name in _HEADERS.values()
    ]
    paths: dict[str, Any] = {
        f"/v1/{name}": {
            "post": operation(call.__doc__, wire.Outcome, call) | {"parameters": headers}
        }
        for name, call in _CALLS.items()
    }
    paths["/v1/calls"] = {"post": operation("Several calls at once.", wire.Reply, wire.Request)}
    paths["/v1/hello"] = {
        "get": operation("The spaces and the limits.", wire.Welcome),
        "post": operation("The same, and which runner a new client should use.", wire.Welcome),
    }
    for path, summary in ("/healthz", "Needs no token."), ("/metrics", "For Prometheus."):
        paths[path] = {"get": {"summary": summary, "responses": {"200": {"description": "Up"}}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "external-env policy server", "version": str(wire.VERSION)},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
