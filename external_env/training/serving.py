"""What ``external-env serve`` adds to training: a server's spaces, and serving a fixed policy."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from external_env import _loading
from external_env._messages import describe
from external_env._process.garbage import existing_objects_frozen
from external_env._process.signals import interruptible
from external_env._spaces import json_format
from external_env._spaces.spaces import Spaces
from external_env.env import drive, state_of
from external_env.errors import ConfigurationError, RecordingFailed
from external_env.net.trainer import Runner, server_of
from external_env.policy.loading import load_policy
from external_env.training.folder import RunFolder
from external_env.training.launch import OpenRun, open_run
from external_env.training.settings import FIXED, SERVER


def for_a_server(
    given: dict[str, Any], spaces_file: Path | None, agents: Sequence[str]
) -> dict[str, Any]:
    """Returns the settings with the spaces, if a file, an env or the settings themselves say so."""
    if given.get("serving", SERVER) != SERVER or "recording" in given:
        raise ConfigurationError("A serving env or a recording is for `external-env train`.")
    if any(name in ("command", "copies") or name.startswith("program_") for name in given):
        raise ConfigurationError("A server starts no program. Use `external-env train --command`.")
    if "env_config" in given and "env" not in given:
        raise ConfigurationError(
            "A server's clients build their own envs, so --env-config needs --env."
        )
    spaces = None
    if spaces_file is not None:
        spaces = json_format.read_file(spaces_file)
    elif "spaces" in given:
        spaces = json_format.from_users_json(given["spaces"])
    elif "env" in given:
        spaces = _spaces_of_env(given["env"], given.get("env_config"))
    if agents:
        if spaces is None or spaces.is_multi_agent:
            raise ConfigurationError("--agent needs one agent's spaces, from --env or --spaces.")
        spaces = Spaces.listed(agents, [spaces.as_declared()] * len(agents))
    return given | {"serving": SERVER} | ({"spaces": json_format.to_json(spaces)} if spaces else {})


@contextmanager
def open_served_run(
    given: dict[str, Any], out: Path | None, resume: Path | None
) -> Iterator[OpenRun]:
    """Does what ``open_run`` does, and tries the server's options before Ray starts."""
    if "spaces" not in given and not (resume or (out and RunFolder(out).has_checkpoint())):
        own = load_policy(given["init_from"]).spaces if "init_from" in given else None
        given = given | {"spaces": json_format.to_json(_required(own))}
    with open_run(given, out, resume) as opened:
        settings = opened.run.settings
        with closing(_loading.build_server(settings.spaces, settings.server or {})) as probe:
            if not settings.runners:
                probe.address  # noqa: B018  (It binds the port.)
        yield opened


def serve_policy(name: str, given: dict[str, Any], *, explore: bool, mask: str) -> str | None:
    """Serves until a signal comes, without Ray. Returns what went wrong with the recording."""
    for key in given.keys() & FIXED - {"serving", "spaces", "env", "env_config", "seed"}:
        flag = "--set" if key in ("rllib", "policies") else f"--{key.replace('_', '-')}"
        raise ConfigurationError(f"--no-train serves the policy as it is. Leave out {flag}.")
    spaces = json_format.from_json(given["spaces"]) if "spaces" in given else None
    policy = load_policy(name, spaces, mask=mask)
    policy.explore = explore
    policy.reseed(given.get("seed"))
    described = json_format.to_json(_required(spaces or policy.spaces))
    state = state_of(env := _loading.build_server(described, given["server"]))
    with suppress(RecordingFailed), interruptible(state.shut_down), closing(env):
        state.collector.recording.policy_name = policy.name
        if server := server_of(state):
            server.meet_runner(Runner(policy.export))
        with existing_objects_frozen():
            print(f"Listening on {env.address}", file=sys.stderr, flush=True)
            drive(env, policy)
    return state.collector.recording.problem


def _required(spaces: Spaces | None) -> Spaces:
    if spaces is None:
        raise ConfigurationError("Say what the spaces are, with --env or --spaces.")
    return spaces


def _spaces_of_env(env_id: str, env_config: Any) -> Spaces:
    try:
        with closing(_loading.make_gym(env_id, env_config)) as env:
            return Spaces.single(env.action_space, env.observation_space)
    except Exception as error:
        raise ConfigurationError(f"Cannot serve {env_id!r}: {describe(error)}") from error
