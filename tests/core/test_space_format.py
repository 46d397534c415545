import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

from external_env import ConfigurationError
from external_env._spaces.json_format import from_json, read_file, to_json
from external_env._spaces.spaces import Spaces
from external_env.testing import strategies

BIT = {"type": "Discrete", "n": 2}


def observing(space, **more):
    return {"observation_space": space, "action_space": BIT, **more}


@given(strategies.spaces(), strategies.spaces())
def test_spaces_come_back_from_strict_json(first, second):
    for described in (
        Spaces.single(first, second),
        Spaces.multi(first, spaces.Tuple([second]), None),
        Spaces.multi({"a": first, 1: second}, second, None),
    ):
        assert from_json(json.loads(json.dumps(to_json(described), allow_nan=False))) == described


@pytest.mark.parametrize(
    ("written", "space"),
    [
        ({"type": "box", "shape": [2]}, spaces.Box(-np.inf, np.inf, (2,))),
        (
            {"type": "Box", "low": [0, None], "high": "inf"},
            spaces.Box(np.float32([0, -np.inf]), np.inf),
        ),
        (
            {"type": "Box", "low": 0, "high": 255, "dtype": "uint8"},
            spaces.Box(0, 255, (1,), np.uint8),
        ),
        ({"type": "Box", "low": 0, "high": [1, 2]}, spaces.Box(0, np.float32([1, 2]))),
        (
            {"type": "Box", "low": 0, "dtype": "int32", "shape": 2.0},
            spaces.Box(0, np.inf, (2,), np.int32),
        ),
        ({"type": "MultiDiscrete", "nvec": [2, 3]}, spaces.MultiDiscrete([2, 3])),
        (
            {"type": "Dict", "spaces": {"b": {"type": "MultiBinary", "n": 2}}},
            spaces.Dict(b=spaces.MultiBinary(2)),
        ),
    ],
)
def test_a_space_may_be_written_briefly(written, space):
    assert from_json(observing(written)).as_declared() == (spaces.Discrete(2), space)


def test_agents_may_share_the_spaces():
    by_agent = dict.fromkeys(["a", 1], spaces.Discrete(2))
    assert from_json(observing(BIT, agents=["a", 1])).as_declared() == (by_agent, by_agent)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "not a JSON object"),
        ({"action_space": BIT}, 'observation_space is None. It needs a "type"'),
        (observing({"type": "Tuple", "spaces": [{"type": "Text"}]}), r"observation_space\[0\] is"),
        (observing({"type": "Discrete", "size": 2}), r"has \['size'\], but takes \['n', 'start'\]"),
        (observing({"type": "Box", "low": 1, "high": 0}), "observation_space is no Box"),
        (observing(BIT, agents="all"), "agents is 'all'"),
        ({"agents": [observing(BIT)]}, "Name them by strings or integers"),
    ],
)
def test_a_mistake_is_named_with_its_place(document, message):
    with pytest.raises(ConfigurationError, match=message):
        from_json(document)


def test_keys_that_json_cannot_hold_are_refused():
    with pytest.raises(ConfigurationError, match="must be strings"):
        to_json(Spaces.single(spaces.Discrete(2), spaces.Dict({1: spaces.Discrete(2)})))


def test_a_space_is_written_as_briefly_as_released_clients_can_read_it():
    parts = [
        spaces.Discrete(2),
        spaces.Discrete(2, start=1, dtype=np.int8),
        spaces.MultiDiscrete([2]),
        spaces.Box(np.float32([0, -np.inf]), np.float32([1, 1])),
    ]
    written = to_json(Spaces.single(spaces.Tuple(parts), parts[0]))["action_space"]["spaces"]
    assert written == [
        {"type": "Discrete", "n": 2, "start": 0},
        {"type": "Discrete", "n": 2, "start": 1, "dtype": "int8"},
        {"type": "MultiDiscrete", "nvec": [2], "start": [0], "dtype": "int64"},
        {"type": "Box", "low": [0, None], "high": 1, "shape": [2], "dtype": "float32"},
    ]


def test_a_large_whole_bound_is_not_rounded():
    written = {"type": "Box", "low": 0, "high": 2**53 + 1, "dtype": "int64"}
    assert from_json(observing(written)).as_declared()[1].high.tolist() == [2**53 + 1]


def test_a_file_is_read_unless_it_is_missing_or_repeats_a_key(tmp_path):
    file = tmp_path / "spaces.json"
    with pytest.raises(ConfigurationError, match=r"^Cannot read .*spaces\.json as JSON: .*No such"):
        read_file(file)
    file.write_text(json.dumps(observing(BIT)), "utf-8-sig")
    assert read_file(file) == from_json(observing(BIT))
    file.write_text('{"action_space": {"n": 2, "n": 3}}')
    with pytest.raises(ConfigurationError, match=r": the key 'n' appears 2 times in one object\.$"):
        read_file(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"type": "Box", "low": 0, "high": 1, "shape": [30_000] * 2}), "the limit is"),
        ('{"type": "Tuple", "spaces": [' * 100 + "]}" * 100, "more than 64 deep"),
        ('{"type": "Tuple", "spaces": [' * 5000 + "]}" * 5000, "Cannot read"),
    ],
    ids=["large", "deep", "deeper"],
)
def test_a_file_past_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "spaces.json").write_text(json.dumps(observing(0)).replace("0", text, 1))
    with pytest.raises(ConfigurationError, match=message):
        read_file(tmp_path / "spaces.json")
