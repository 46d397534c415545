"""Every released name, argument, flag and route is still there, and takes what it took."""

import importlib
import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.compat import surface

SNAPSHOTS = sorted((Path(__file__).parents[1] / "samples").glob("surface-*.json"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# CHANGELOG.md has these.
WITH_AN_UPGRADE_STEP = [
    "external_env.rllib:recipe: algo has another default",
    "external_env.testing:assert_learns: algo has another default",
]


@pytest.fixture(params=SNAPSHOTS, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def breaks(before, now):
    """The ways in which a call that fitted the parameters `before` could fail `now`."""
    by_name = {name: (kind, default) for name, kind, default in now}
    places = [name for name, kind, _ in now if kind in POSITIONAL]
    for place, (name, kind, default) in enumerate(before):
        if kind.startswith("VAR"):
            if kind not in [kind for _, kind, _ in now]:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif kind in POSITIONAL and places[place : place + 1] != [name]:
            yield f"{name} has moved"
        elif default is not None and by_name[name][1] != default:
            yield f"{name} has another default"
    known = {name for name, _, _ in before}
    for name, kind, default in now:
        if name not in known and default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        (lambda a, b=1, *, c=2, d=3: None, None),
        (lambda a, b=1: None, "c is gone"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, b=5, *, c=2: None, "b has another default"),
        (lambda a, b=1, *, c=2, d: None, "d is new and required"),
    ],
)
def test_each_way_to_break_a_call_is_noticed(now, problem):
    before = surface.parameters(lambda a, b=1, *, c=2: None)
    assert next(breaks(before, surface.parameters(now)), None) == problem


def test_names_and_arguments(released):
    current, problems = surface.names(), []
    for name, before in released["names"].items():
        now = current[name]
        if "parameters" in before:
            problems += [f"{name}: {p}" for p in breaks(before["parameters"], now["parameters"])]
            continue
        problems += [f"{name} is no {base}" for base in set(before["bases"]) - set(now["bases"])]
        for member, parameters in before["members"].items():
            if member not in now["members"]:  # RLlib's base class may have it.
                problems += [f"{name}.{member} is gone"] * (not hasattr(resolve_name(name), member))
            elif parameters is not None:
                found = breaks(parameters, now["members"][member])
                problems += [f"{name}.{member}: {problem}" for problem in found]
    assert problems == WITH_AN_UPGRADE_STEP


def test_classes_are_importable_from_the_modules_that_pickles_name(released):
    for name, before in released["names"].items():
        package, _, attribute = name.partition(":")
        if "module" in before:
            exported = getattr(importlib.import_module(package), attribute)
            assert getattr(importlib.import_module(before["module"]), attribute) is exported


def test_flags(released):
    current = surface.flags()
    for command, flags in released["flags"].items():
        for flag, before in flags.items():
            now = current[command][flag]
            assert now["takes_a_value"] == before["takes_a_value"], (command, flag)
            assert not now["choices"] or set(before["choices"]) <= set(now["choices"])
        required = {flag for flag, now in current[command].items() if now["is_required"]}
        assert required <= {flag for flag, before in flags.items() if before["is_required"]}


def test_routes_and_messages(released):
    current = surface.routes()
    for path, methods in released["routes"]["paths"].items():
        assert set(methods) <= set(current["paths"][path]), path
    for name, before in released["routes"]["messages"].items():
        now = current["messages"][name]
        assert set(before["fields"]) <= set(now["fields"]), name
        assert set(now["required"]) == set(before["required"]), name
