"""Describes the public surface of the installed package.

`python tests/compat/surface.py > tests/samples/surface-COMMIT.json` takes a release's snapshot.
"""

import enum
import importlib
import inspect
import json
import typing
import urllib.request
from contextlib import closing

import gymnasium as gym
import typer

from external_env import PolicyServer
from external_env.cli import app

PACKAGES = (
    "external_env",
    "external_env.offline",
    "external_env.rllib",
    "external_env.testing",
    "external_env.testing.strategies",
    "serving_adapters",
    "mock_envs",
)


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in PACKAGES


def parameters(function):
    """Each as its name, its kind and its default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)}
    own = [cls for cls in thing.__mro__ if is_ours(cls)]
    names = {name for cls in own for name in (*vars(cls), *inspect.get_annotations(cls))}
    members = {}
    for name in sorted(name for name in names if name[0] != "_" or name == "__init__"):
        member = inspect.getattr_static(thing, name, None)
        members[name] = parameters(member) if inspect.isfunction(member) else None
    if issubclass(thing, enum.Enum):
        members = dict.fromkeys(thing.__members__)
    exported = {name for package in PACKAGES for name in importlib.import_module(package).__all__}
    bases = [cls.__name__ for cls in thing.__mro__ if not is_ours(cls) or cls.__name__ in exported]
    return {"module": thing.__module__, "bases": bases, "members": members}


def names():
    modules = map(importlib.import_module, PACKAGES)
    return {
        f"{module.__name__}:{name}": describe(getattr(module, name))
        for module in modules
        for name in module.__all__
        if not name.startswith("__")
    }


def choices(command, name):
    annotation = typing.get_type_hints(command.callback).get(name)
    kinds = [annotation, *typing.get_args(annotation)]
    return [each.value for kind in kinds if isinstance(kind, enum.EnumMeta) for each in kind]


def flags():
    return {
        name: {
            spelling: {
                "takes_a_value": not getattr(parameter, "is_flag", False),
                "is_required": parameter.required,
                "choices": choices(command, parameter.name),
            }
            for parameter in command.params
            for spelling in (*parameter.opts, *parameter.secondary_opts)
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def routes():
    """From the description that a running server gives of itself."""
    bit = gym.spaces.Discrete(2)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        closing(PolicyServer(bit, bit, port=0)) as server,
        opener.open(f"{server.address}/v1/openapi.json") as response,
    ):
        document = json.load(response)
    return {
        "paths": {path: sorted(methods) for path, methods in document["paths"].items()},
        "messages": {
            name: {"fields": sorted(schema["properties"]), "required": schema["required"]}
            for name, schema in document["components"]["schemas"].items()
        },
    }


if __name__ == "__main__":
    sections = {"names": names(), "flags": flags(), "routes": routes()}
    print(json.dumps(sections).replace("}, ", "},\n"))
