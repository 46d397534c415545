"""The HTTP side of the server: the routes, and their OpenAPI description."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from external_env import errors
from external_env.net._wire import protocol as wire
from external_env.net.server import _monitoring, _tasks
from external_env.net.server._handshake import Handshake

_HEADERS = {"client": "X-Client", "channel": "X-Channel", "seq": "X-Seq"}
_BODY_TIMEOUT_S = 30.0
_OPEN_ROUTES = ("/healthz", "/readyz")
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
    errors.ServerUnreachable: 503,
    errors.ActionTimeout: 504,
    errors.ExternalEnvError: 500,
}


def application(handshake: Handshake) -> web.Application:
    requests = handshake.handler

    @web.middleware
    async def guard(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        try:
            if "Origin" in request.headers:  # Any web page could otherwise reach loopback.
                raise errors.Unauthorized("The server takes no requests from web pages.")
            if request.match_info.http_exception is None and request.path not in _OPEN_ROUTES:
                handshake.admit(_token(request), request.transport)
            return await handler(request)
        except errors.ExternalEnvError as error:
            response = _failure(requests.count_failure(error))
            if isinstance(error, errors.Unauthorized):
                response.headers["WWW-Authenticate"] = "Bearer"
            elif isinstance(error, errors.ServerUnreachable):
                response.force_close()
            return response
        except web.HTTPException as error:
            message = wire.NO_PICKLE if request.method == "POST" else "See /v1/openapi.json."
            if error.status == web.HTTPRequestEntityTooLarge.status_code:
                message = (
                    f"The limit is {requests.limits.message_bytes:,} bytes, which the server sets "
                    "in limits={'message_bytes': ...}."
                )
            response = _failure(
                wire.Failure("bad_request", f"{error.reason}. {message}"), error.status
            )
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            response.force_close()
            return response

    async def respond(request: web.Request, message: wire.Request) -> wire.Reply:
        link = handshake.link_of(request.transport, message.client)
        reply = await _tasks.result_of(requests.handle(message, link))
        if link.has_hung_up:
            raise web.HTTPRequestTimeout
        return reply

    async def body_of(request: web.Request) -> bytes:
        if (size := request.content_length or 0) > requests.limits.message_bytes:
            raise web.HTTPRequestEntityTooLarge(requests.limits.message_bytes, size)
        try:
            return await asyncio.wait_for(request.read(), _BODY_TIMEOUT_S)
        except (asyncio.TimeoutError, OSError, web.RequestPayloadError):
            raise web.HTTPRequestTimeout from None

    async def many_calls(request: web.Request) -> web.Response:
        message = wire.decode(await body_of(request), wire.Request, binary=False)
        reply = await respond(request, message)
        return _failure(reply.error) if reply.error else _json(reply)

    async def one_call(request: web.Request) -> web.Response:
        kind = wire.CALLS[request.path.removeprefix("/v1/")]
        call = wire.decode(await body_of(request) or b"{}", kind, binary=False)
        given = {key: request.headers[h] for key, h in _HEADERS.items() if h in request.headers}
        try:
            message = msgspec.convert(given | {"calls": []}, wire.Request, strict=False)
        except (msgspec.MsgspecError, ValueError) as error:
            raise errors.BadRequest(f"A header is wrong: {error}") from None
        message.calls = [call]
        reply = await respond(request, message)
        failure = reply.error or reply.outcomes[0].error
        return _failure(failure) if failure else _json(reply.outcomes[0])

    async def hello(request: web.Request) -> web.Response:
        welcome = await _tasks.result_of(handshake.welcome(is_placed=request.method != "POST"))
        is_direct = request.headers.get("Connection") == "direct"
        return _json(msgspec.structs.replace(welcome, is_direct=is_direct))

    async def health(request: web.Request) -> web.Response:
        if requests.collector.is_closed:
            return _json({"status": "closed"}, 503)
        return _json({"status": "ok" if requests.collector.is_sampled else "starting"})

    async def readiness(request: web.Request) -> web.Response:
        parts = _monitoring.readiness(requests.collector, requests.statistics)
        is_ready = _monitoring.is_ready(parts)
        return _json({"ready": is_ready, **parts}, 200 if is_ready else 503)

    async def metrics(request: web.Request) -> web.Response:
        gauges = {"connections": len(handshake.connections), "clients": len(requests.clients)}
        if (runner := requests.runner) is not None:
            gauges |= {"weights_version": runner.weights_version, "policy_lag": runner.policy_lag}
        counts = requests.calls, requests.failures
        text = _monitoring.metrics(requests.collector, requests.statistics, gauges, *counts)
        return web.Response(body=text, content_type="text/plain", charset="utf-8")

    async def description(request: web.Request) -> web.Response:
        return _json(openapi())

    app = web.Application(middlewares=[guard], client_max_size=requests.limits.message_bytes)
    app.add_routes(web.post(f"/v1/{name}", one_call) for name in wire.CALLS)
    app.add_routes([web.post("/v1/calls", many_calls), web.get("/v1/openapi.json", description)])
    app.add_routes([web.get("/v1/hello", hello), web.post("/v1/hello", hello)])
    app.add_routes([web.get("/healthz", health), web.get("/readyz", readiness)])
    app.add_routes([web.get("/metrics", metrics)])
    return app


def _json(message: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(message), status=status, content_type="application/json"
    )


def _failure(failure: wire.Failure, status: int | None = None) -> web.Response:
    error = failure.as_exception()
    status = status or next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    return _json(wire.Outcome(error=failure), status)


def _token(request: web.Request) -> str:
    given = request.headers.get("Authorization", "")
    scheme, _, token = given.partition(" ")
    return token.lstrip(" ") if scheme.lower() == "bearer" else given


def openapi() -> dict[str, Any]:
    kinds = [wire.Request, wire.Reply, wire.Outcome, wire.Welcome, *wire.CALLS.values()]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    reference = dict(zip(kinds, references, strict=True))
    for call in wire.CALLS.values():  # On its own route, a call need not say which it is.
        schemas[call.__name__]["required"].remove("call")
    schemas["Request"]["properties"]["calls"]["items"] |= {"type": "object", "required": ["call"]}
    schemas["Request"]["dependentRequired"] = {"seq": ["client"]}

    def content(kind: Any, description: str) -> dict[str, Any]:
        return {
            "description": description,
            "content": {"application/json": {"schema": reference[kind]}},
        }

    def operation(summary: str, result: Any, body: Any = None) -> dict[str, Any]:
        responses = {"200": content(result, "Done"), "default": content(wire.Outcome, "An error")}
        taken = {} if body is None else {"requestBody": content(body, "JSON")}
        return {"summary": summary, "responses": responses, **taken}

    fields = schemas["Request"]["properties"]
    headers = [{"name": h, "in": "header", "schema": fields[key]} for key, h in _HEADERS.items()]
    paths: dict[str, Any] = {
        f"/v1/{name}": {
            "post": operation(str(call.__doc__), wire.Outcome, call) | {"parameters": headers}
        }
        for name, call in wire.CALLS.items()
    }
    paths["/v1/calls"] = {"post": operation("Several calls at once.", wire.Reply, wire.Request)}
    paths["/v1/hello"] = {
        "get": operation("The spaces and the limits.", wire.Welcome),
        "post": operation("The same, and which runner a new client should use.", wire.Welcome),
    }
    for path, summary in (
        ("/healthz", "Says whether the server is up. It needs no token."),
        ("/readyz", "Says whether the policy, the learner and the recorder work, without a token."),
        ("/metrics", "Gives the metrics in Prometheus's text format."),
    ):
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
