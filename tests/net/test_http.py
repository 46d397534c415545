"""The protocol as ``curl`` sees it, and what a wrong or hostile client gets."""

import pickle
import socket
import ssl
import subprocess
import tracemalloc

import jsonschema
import msgspec
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import external_env as ee
from external_env.net._wire import protocol
from tests.helpers import LONG_WAIT_S, NUMBER, play, transitions


def start(served, **headers):
    return served.http("/v1/start_episode", **headers)[1]["result"]


def test_an_episode_in_plain_json_fits_the_openapi_description(serve):
    served = serve()
    description, episode = served.http("/v1/openapi.json", method="GET")[1], start(served)
    for name, fields in [
        ("get_action", {"observation": [0]}),
        ("log_returns", {"reward": 1, "info": {"x": 1}}),
        ("log_action", {"observation": [1], "action": 2, "action_logp": -1}),
        ("end_episode", {"observation": [2], "truncated": True}),
    ]:
        body, operation = (
            fields | {"episode_id": episode},
            description["paths"][f"/v1/{name}"]["post"],
        )
        status, reply = served.http(f"/v1/{name}", body)
        assert status == 200
        for value, part in (body, operation["requestBody"]), (reply, operation["responses"]["200"]):
            jsonschema.validate(value, description | part["content"]["application/json"]["schema"])
    assert (
        'external_env_calls_total{call="log_action"} 1' in served.http("/metrics", None, "GET")[1]
    )
    steps = served.steps()
    assert (transitions(steps), steps[0].info) == ([(0, 1, 1), (1, 0, 2)], {"x": 1})


def test_a_call_that_is_sent_again_counts_once(serve):
    served = serve()
    episode = {"episode_id": start(served, X_Client="me")}
    served.http("/v1/log_action", episode | {"observation": [0], "action": 0}, X_Client="me")
    statuses = [
        served.http("/v1/log_returns", episode | {"reward": 1}, X_Client="me", X_Seq=seq)[0]
        for seq in ("1", "1", "2", "1")
    ]
    served.http("/v1/end_episode", episode | {"observation": [1]}, X_Client="me")
    assert statuses == [200, 200, 200, 400]
    assert transitions(served.steps()) == [(0, 2, 1)]


def nested(depth):
    return b"[" * depth + b"]" * depth


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("get_action", b'{%s, "observation": [1, 2]}', 400, "list of length 2"),
        ("get_action", b'{%s, "observation": ["1"]}', 400, "not numbers"),
        ("get_action", b'{%s, "observation": [1e999]}', 400, "out of range"),
        ("get_action", b"{%s}", 400, "missing required field `observation`"),
        ("get_action", b'{%s, "observation": ' + nested(10**5) + b"}", 400, "cannot be read"),
        ("get_action", b'{"episode_id": "theirs", "observation": [0]}', 404, "no open episode"),
        ("log_action", b'{%s, "observation": [0], "action": 4}', 400, "outside Discrete(4)"),
        ("log_returns", b'{%s, "reward": 1e30}', 400, "beyond the limit"),
        ("log_returns", b'{%s, "reward": 1, "info": {"x": ' + nested(40) + b"}}", 400, "nested"),
        ("end_episode", b'{%s, "observation": [0], "trunc": true}', 400, "unknown field `trunc`"),
        ("start_episode", b'{"episode_id": "theirs"}', 400, "name your client"),
        ("get_action", b"\x00garbage", 400, "malformed"),
        ("get_action", pickle.dumps({"command": "GET_ACTION"}), 400, "import PolicyClient"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_one_client_alone_gets_an_error_that_names_the_cause(serve, path, body, status, message):
    served = serve()
    other, mine = served.client(), f'"episode_id": "{start(served)}"'.encode()
    other.get_action(other.start_episode("theirs"), [0])
    answer = served.http(f"/v1/{path}", body.replace(b"%s", mine))
    assert answer[0] == status
    assert message in answer[1]["error"]["message"]
    other.end_episode("theirs", [1])
    assert transitions(served.steps()) == [(0, 0, 1)]


def test_no_file_is_served_and_no_pickle_is_read(serve, tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    served = serve()
    assert [served.http(p, None, "GET")[0] for p in ("/", "/README.md", "/v1/../x")] == [404] * 3
    status, reply = served.http("/", pickle.dumps(Planted()))
    assert (status, "PolicyClient" in reply["error"]["message"]) == (404, True)
    assert list(tmp_path.iterdir()) == []
    assert served.http("/v1/start_episode", Origin="http://a.example")[0] == 401


def binary(served, *messages, hello=True):
    """Returns each reply until the server hangs up."""
    with socket.create_connection(("127.0.0.1", served.server.port), LONG_WAIT_S) as sock:
        opening = protocol.MAGIC + (protocol.frame(protocol.Hello("raw")) if hello else b"")
        sock.sendall(opening + b"".join(messages))
        sock.shutdown(socket.SHUT_WR)
        stream, replies = sock.makefile("rb"), []
        while length := stream.read(4):
            replies.append(msgspec.msgpack.decode(stream.read(int.from_bytes(length, "big"))))
        return replies[hello:]


def test_a_message_past_the_limit_is_refused_unread(serve):
    served = serve(limits={"message_bytes": 1000})
    served.http("/healthz", None, "GET")
    tracemalloc.start()
    try:
        (reply,) = binary(served, protocol.LENGTH.pack(2**31))
        status, answer = served.http("/v1/calls", b"{", Content_Length=str(2**31))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert "the limit is 1,000" in reply["error"]["message"]
    assert (status, "1,000 bytes" in answer["error"]["message"]) == (413, True)


def test_connections_and_episodes_are_limited(serve):
    served = serve(limits={"connections": 2, "episodes_per_client": 1})
    first, second = served.client(), served.client()
    first.start_episode("same id")
    second.start_episode("same id")
    with pytest.raises(ee.TooManyEpisodes, match="the server's limit"):
        first.start_episode()
    with pytest.raises(ee.ServerUnreachable):
        served.client(retry_timeout_s=0).start_episode()
    second.close()
    play(served.client(), [1])
    assert len(served.steps()) == 1


scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
anything = st.recursive(
    scalars | st.binary(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)
likely = st.sampled_from([0, 1, [0], [0.5], {"a": [0]}, {"a": 1}, {"a": True}, b"\0\0\0\0"])


@st.composite
def calls(draw):
    kind = draw(st.sampled_from(protocol.AnyCall.__args__))
    call = {"call": kind.__struct_config__.tag}
    for each in msgspec.structs.fields(kind):
        if each.required or draw(st.integers(0, 3)) == 0:
            usual = {"episode_id": st.just("e"), "episode_ids": st.just(["e"])}.get(
                each.name, likely
            )
            call[each.name] = draw(usual if draw(st.integers(0, 4)) else anything)
    return call


@pytest.mark.slow
@pytest.mark.parametrize("agents", [None, ["a"]])
def test_no_message_harms_the_server_or_the_learner(serve, agents):
    """``make fuzz`` runs this for longer."""
    served, opening = (
        serve(agents=agents, limits={"magnitude": 1e6}),
        [{"call": "start_episode", "episode_id": "e"}],
    )

    @settings(max_examples=10 * settings().max_examples, suppress_health_check=list(HealthCheck))
    @given(st.lists(calls(), max_size=6), st.integers(0, 200), st.binary(max_size=3))
    def send(messages, place, noise):
        for call in opening + messages:
            body = msgspec.msgpack.encode({"calls": [call]})
            body = body[:place] + noise + body[place + len(noise) :] if place < len(body) else body
            (reply,) = binary(served, protocol.LENGTH.pack(len(body)) + body)
            status, answer = served.http(
                "/v1/calls", msgspec.json.encode({"client": "raw", "calls": [call]})
            )
            assert status in (200, 400)
            for outcome in reply, answer, *reply.get("outcomes", ()), *answer.get("outcomes", ()):
                assert outcome.get("error", {}).get("code") not in (
                    "external_env_error",
                    "policy_failed",
                )

    send()
    steps = served.steps()
    assert all(step.action in range(4) and abs(step.reward) < 1e9 for step in steps)
    assert all(abs(step.action_logp) < 1e9 for step in steps)


def test_beyond_loopback_a_token_is_required():
    with pytest.raises(ee.ConfigurationError, match="needs a token"):
        ee.PolicyServer(spaces.Discrete(2), NUMBER, host="0.0.0.0")


def test_only_health_answers_without_the_token(serve):
    served = serve(token="sésame")
    for token in None, "wrong":
        with pytest.raises(ee.Unauthorized):
            served.client(token=token).start_episode()
    statuses = [served.http(path, None, "GET")[0] for path in ("/healthz", "/metrics", "/v1/hello")]
    assert statuses == [200, 401, 401]
    assert served.http("/v1/start_episode", Authorization="Bearer sésame".encode())[0] == 200
    play(served.client(token="sésame"), [1])


def test_tls(serve, tmp_path):
    pem = tmp_path / "both.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command = ["openssl", "req", *options.split(), "subjectAltName=IP:127.0.0.1"]
    made = subprocess.run([*command, "-keyout", "-"], check=True, capture_output=True)
    pem.write_bytes(made.stdout)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    served = serve(tls=context)
    with pytest.raises(ee.ConfigurationError, match="not trusted"):
        served.client().start_episode()
    play(served.client(tls=ssl.create_default_context(cafile=pem)), [1])
    assert len(served.steps()) == 1
