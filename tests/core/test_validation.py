import re
from collections import OrderedDict
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given
from hypothesis import strategies as st

from external_env import ConfigurationError
from external_env._messages import brief, nearest
from external_env._spaces.layout import Layout, ValidationError, join
from external_env._spaces.validation import Validator
from external_env.testing import strategies

UNIT = Box(0, 1, (2,), np.float32)
NEST = Dict(temps=UNIT, parts=Tuple([Discrete(3), MultiBinary(2)]))


def reader(space, name, largest=None):
    layout = Layout(space, name)
    return lambda *arguments: layout.value(Validator(layout, largest).check(*arguments))


def read(space, value):
    out_of_bounds = []
    return reader(space, "x")(value, out_of_bounds), out_of_bounds


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (UNIT, [0, 1]),
        (UNIT, (0.25, 0.5)),
        (UNIT, np.array([0.25, 1.0], np.float64)),
        (Box(0, 0.1, (1,), np.float32), [0.1]),
        (Box(-1, 1, (), np.float32), 0.5),
        (Box(0, 255, (1, 2), np.uint8), [[0.0, 255.0]]),
        (Box(0, 1, (2,), np.bool_), [0, 1]),
        (Discrete(3), 0),
        (Discrete(3), 2.0),
        (Discrete(3), True),
        (Discrete(3), np.int8(1)),
        (Discrete(3), np.array(2)),
        (Discrete(3, start=-1), -1),
        (MultiDiscrete([2, 3]), [1, 2]),
        (MultiDiscrete([2, 3], start=[5, -3]), [6, -3]),
        (MultiBinary((2, 1)), [[True], [False]]),
    ],
)
def test_ordinary_input_becomes_a_member_of_the_space(space, value):
    copy, out_of_bounds = read(space, value)
    assert space.contains(copy)
    assert copy.dtype == space.dtype
    np.testing.assert_allclose(copy, value)
    assert out_of_bounds == []


def test_a_discrete_value_is_a_scalar_that_can_index_a_dict_and_a_box_value_an_array():
    assert isinstance(read(Box(0, 1, ()), 0.5)[0], np.ndarray)
    assert {2: "found"}[read(Discrete(3), np.array(2))[0]] == "found"


@pytest.mark.parametrize("parts", [(1, [0, 1]), [1, [0, 1]]])
def test_a_nest_is_rebuilt_from_copies(parts):
    value = {"temps": np.array([0.5, 1], np.float32), "parts": parts}
    copy, _ = read(NEST, value)
    value["temps"][:] = 0
    np.testing.assert_equal(copy, {"temps": [0.5, 1], "parts": (1, [0, 1])})
    assert isinstance(copy["parts"], tuple)


def test_an_array_can_stand_for_a_tuple():
    assert read(Tuple([Discrete(3), Discrete(3)]), np.array([2, 0]))[0] == (2, 0)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (UNIT, [0, 0, 0], "x has shape (3,), but the space is Box(0.0, 1.0, (2,), float32)"),
        (UNIT, 0.5, "x has shape ()"),
        (UNIT, [0, np.nan], "x holds NaN"),
        (UNIT, [0, -np.inf], "x holds infinity"),
        (UNIT, [0, 1e300], "x holds 1e+300, which float32 cannot represent"),
        (UNIT, [0, [1]], "x cannot be read as an array"),
        (UNIT, ["0", "1"], "x is ['0', '1'], which is not numeric"),
        (UNIT, [0, 1j], "which is not numeric"),
        (UNIT, None, "x is None, which is not numeric"),
        (Discrete(3), [1], "x has shape (1,)"),
        (Discrete(3), 1.5, "x holds 1.5, which int64 cannot represent"),
        (Box(0, 255, (2,), np.uint8), [1, 256], "x holds 256, which uint8 cannot represent"),
        (Box(0, 255, (1,), np.uint8), [-1], "x holds -1, which uint8 cannot represent"),
        (NEST, [1], "x is [1], but the space is a Dict of ['"),
        (NEST, {"temps": [0, 0]}, "x has the keys ['temps'], but the space has ['"),
        (Dict(a=UNIT), {"a": [0, 0], "b": 1}, "x has the keys ['a', 'b']"),
        (
            NEST,
            {"temps": [0, 0], "parts": (1,)},
            "x['parts'] is (1,), but the space is a Tuple of 2",
        ),
        (NEST, {"temps": [0, 0], "parts": "ab"}, "x['parts'] is 'ab'"),
        (NEST, {"temps": [0, 0], "parts": np.array(1)}, "x['parts'] is array(1)"),
        (NEST, {"temps": [0, 0], "parts": (1, [0])}, "x['parts'][1] has shape (1,)"),
    ],
)
def test_a_malformed_value_is_refused_with_the_path_to_it(space, value, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        read(space, value)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (UNIT, [0.5, 1.5], "x[1] is 1.5, outside Box(0.0, 1.0, (2,), float32)"),
        (UNIT, [-0.5, 1.5], "x[0] is -0.5, outside"),
        (Discrete(2), 2, "x is 2, outside Discrete(2)"),
        (Discrete(2, start=1), 0, "x is 0, outside"),
        (MultiDiscrete([2, 3]), [1, 3], "x[1] is 3, outside"),
        (MultiDiscrete([2], start=[4]), [3], "x[0] is 3, outside"),
        (MultiBinary(2), [0, 2], "x[1] is 2, outside"),
        (MultiBinary(2), [-1, 0], "x[0] is -1, outside"),
        (Dict(a=Tuple([Discrete(2)])), {"a": (7,)}, "x['a'][0] is 7, outside"),
    ],
)
def test_a_value_out_of_bounds_is_kept_and_reported(space, value, message):
    copy, (report,) = read(space, value)
    np.testing.assert_equal(copy, value)
    assert report.startswith(message)


def test_an_unsupported_space_is_named():
    with pytest.raises(ConfigurationError, match=r"x\['note'\] is Text.*Use gymnasium's Discrete"):
        reader(Dict(note=Text(5)), "x")


def test_a_layout_keeps_the_declared_order_of_keys_and_knows_rllibs():
    layout = Layout(Dict([("b", Tuple([Discrete(3), MultiBinary(2)])), ("a", UNIT)]), "x")
    assert [leaf.path for leaf in layout.leaves] == [("b", 0), ("b", 1), ("a",)]
    assert layout.sorted_order() == [2, 0, 1]
    assert layout.split({"a": 1, "b": [2, 3]}) == [2, 3, 1]
    assert layout.nest([2, 3, 1]) == {"b": (2, 3), "a": 1}


def test_a_value_that_is_handed_out_shares_no_array_with_the_batch():
    layout = Layout(NEST, "x")
    batch = layout.batch({"temps": [0, 0], "parts": (1, [0, 0])})
    for value in layout.value(batch), *layout.values(batch):
        value["temps"][:] = value["parts"][1][:] = 1
    np.testing.assert_equal(layout.value(batch), {"temps": [0, 0], "parts": (1, [0, 0])})


@given(data=st.data(), space=strategies.spaces())
def test_many_values_at_once_are_copied_as_each_alone_would_be(data, space):
    values = data.draw(st.lists(strategies.values(space), min_size=1, max_size=3))
    validator = Validator(Layout(space, "x"))
    batch = validator.stack(values)
    np.testing.assert_equal(batch, join([validator.check(value, []) for value in values]))
    assert [(a.dtype, a.shape) for a in batch] == [
        (a.dtype, a.shape) for a in validator.layout.allocate(len(values))
    ]
    assert validator.holds(batch)
    np.testing.assert_equal(validator.layout.values(batch), values)


@pytest.mark.parametrize("bad", [[0, 2], [-1, 0], [0, np.nan], [0], "ab", None])
@pytest.mark.parametrize("repeats", [1, 50])
def test_one_unusual_value_sends_them_all_to_be_checked_one_by_one(bad, repeats):
    validator = Validator(Layout(Box(0, 1, (2 * repeats,)), "x"))
    assert validator.stack([[0, 1] * repeats]) is not None
    assert validator.stack([[0, 1] * repeats, bad and bad * repeats]) is None


def test_a_value_is_cut_to_one_short_line_in_a_message():
    assert brief(np.eye(2, dtype=int)) == "array([[1, 0], [0, 1]])"
    assert brief("a" * 78) == repr("a" * 78)
    assert brief("a" * 79) == "'" + "a" * 76 + "..."


@pytest.mark.parametrize("number", [-11.0, 11.0])
def test_a_limit_holds_only_where_the_space_has_no_bound(number):
    read = reader(Box(np.float32([-np.inf, -50]), np.float32([np.inf, 50])), "x", 10)
    for value in [number / 1.1, number], np.float32([number / 1.1, number]):
        assert read(value, [])[1] == number
    with pytest.raises(ValidationError, match=r"^x holds a number beyond the limit of 10$"):
        read(np.float32([number, 0]), [])


@pytest.mark.parametrize("size", [2, 100])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_array_of_the_spaces_own_type_is_checked_and_copied_too(size, bad):
    read = reader(Box(-np.inf, np.inf, (size,)), "x")
    given = np.zeros(size, np.float32)
    own = read(given, [])
    given[-1] = bad
    assert not own.any()
    with pytest.raises(ValidationError, match="holds"):
        read(given, [])


def test_a_limit_reaches_into_nests():
    read = reader(Dict(a=Tuple([Box(-np.inf, np.inf, (1,))])), "x", 10)
    with pytest.raises(ValidationError, match=r"^x\['a'\]\[0\] holds a number beyond the limit"):
        read({"a": ([11],)}, [])


@pytest.mark.parametrize(
    ("space", "number", "kept"),
    [
        (Box(0, 1, (1,)), 0.3 - 0.1 - 0.2, 0),
        (Box(0, 1, (1,)), -1e-7, 0),
        (Box(0, 1, (1,)), -2e-7, -2e-7),
        (Box(0, 50, (1,)), -2e-7, -2e-7),
        (Box(-1, 0, (1,)), 1e-7, 0),
        (Box(0, 1e-3, (1,)), -1e-9, -1e-9),
        (Box(0, 1000, (1,), np.float64), 1000.0001, 1000),
        (Box(0, 1000, (1,), np.float64), 1000.001, 1000.001),
        (Box(-3e38, 3e38, (1,)), 3.1e38, 3.1e38),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_rounding_error_is_moved_onto_the_bound_and_anything_more_is_reported(
    space, number, kept
):
    copy, reports = read(space, [number])
    assert (copy[0], len(reports)) == (space.dtype.type(kept), number == kept)


def test_exact_numbers_from_a_database_are_numbers():
    copy, _ = read(Box(0, 9, (4,)), [Decimal("0.5"), Fraction(1, 4), 2, np.float32(3)])
    assert copy.tolist() == [0.5, 0.25, 2, 3]
    for value in [Decimal("0.5"), "1"], np.array([0.5, 1], object):
        with pytest.raises(ValidationError, match="which is not numeric"):
            read(UNIT, value)


def test_any_mapping_can_stand_for_a_dict_at_any_depth():
    layout = Layout(Tuple([Dict(a=Tuple([Dict(b=UNIT)]))]), "x")
    batch = layout.batch([MappingProxyType({"a": [{"b": [0, 1]}]})])
    assert batch[0].dtype == np.float32
    assert layout.nest([7], OrderedDict, list) == [OrderedDict(a=[OrderedDict(b=7)])]
    assert type(layout.value(batch, 0, OrderedDict)[0]["a"][0]) is OrderedDict


def test_each_row_is_within_bounds_or_not_by_itself():
    (leaf,) = Layout(Box(0, 1, (2, 3)), "x").leaves
    rows = np.zeros((3, 2, 3))
    rows[1, 1, 2], rows[2] = 2, 1
    assert leaf.contains(rows).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("word", "hint"),
    [("gama", " Did you mean 'Gamma'?"), ("GAMMA", " Did you mean 'Gamma'?"), ("lr", "")],
)
def test_a_misspelt_name_gets_the_nearest_right_one(word, hint):
    assert nearest(word, ["game_over", "Gamma", 7]) == hint


def test_many_plain_values_at_once_get_the_spaces_own_type():
    (rows,) = Validator(Layout(UNIT, "x")).stack([[0, 1], [0.5, 0.25]])
    assert (rows.dtype, rows.tolist()) == (np.float32, [[0, 1], [0.5, 0.25]])


def test_a_discrete_part_of_a_nest_is_a_scalar():
    assert {2: "found"}[read(Dict(a=Discrete(3)), {"a": 2})[0]["a"]] == "found"


@pytest.mark.parametrize("value", [[0, 10, 60], [50, 1, 2], [0, -1, 9]])
def test_a_value_on_its_bound_or_the_limit_is_not_blamed_for_another(value):
    read, reports = reader(Box(0, np.float32([50, 1, 60])), "x", 10), []
    read(value, reports)
    assert [each[:4] for each in reports] == ["x[1]"] * (value[1] != 1)


@pytest.mark.filterwarnings("error")
def test_numpy_does_not_warn_of_a_value_that_is_refused_anyway():
    with pytest.raises(ValidationError, match="cannot represent"):
        read(UNIT, [0, 1e300])


@pytest.mark.parametrize("size", [2, 100])
def test_an_array_of_the_spaces_own_type_must_have_its_shape(size):
    with pytest.raises(ValidationError, match="has shape"):
        read(Box(0, 1, (size,)), np.zeros(size + 1, np.float32))


@pytest.mark.parametrize("shape", [(2, 2), (100,)])
def test_each_number_of_an_array_is_held_to_its_own_bounds(shape):
    high = np.full(shape, 9, np.float32)
    high.flat[-1] = 1
    space = Box(high - 9, high)
    assert len(read(space, np.full(shape, 5, np.float32))[1]) == 1
    assert read(space, np.full(shape, 0.5, np.float32))[1] == []


def test_a_plain_integer_gets_the_spaces_own_type_and_is_no_vector():
    space = Discrete(3, dtype=np.int32)
    assert read(space, 2)[0].dtype == Layout(space, "x").leaves[0].low.dtype == np.int32
    with pytest.raises(ValidationError, match="has shape"):
        read(MultiBinary(1), 1)


def test_an_empty_dict_is_a_nest_without_leaves():
    assert read(Dict(), {}) == ({}, [])


def test_rllibs_own_space_for_lists_gets_the_advice_on_padding():
    with pytest.raises(ConfigurationError, match="pad it into a Box"):
        Layout(type("Repeated", (), {})(), "x")
