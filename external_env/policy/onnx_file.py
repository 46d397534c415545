"""The exported file: its names, its metadata, and running it with ONNX Runtime."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.networks import Onnx, session_of
from external_env._messages import describe
from external_env._spaces import json_format
from external_env._spaces.layout import Batch, Layout
from external_env._spaces.spaces import Spaces
from external_env._storage.files import require_version
from external_env.errors import ConfigurationError
from external_env.policy.loaded import LoadedPolicy
from external_env.policy.networks import Forward, NetworkPolicy

FORMAT_VERSION = 2
METADATA_KEY = "external_env"
DISTRIBUTION = "distribution"

_OF_AN_ACTOR = ("head", "action_forms", "normalize_actions", "clip_actions", "epsilon")
# The file's digest is part of the file, and is that of the file with this in its place.
_NO_DIGEST = "x" * 64


def prefix(number: int, count: int) -> str:
    """Sets apart the inputs and outputs of each policy, in a file with several."""
    return f"policy_{number}/" if count > 1 else ""


def leaf_names(layout: Layout) -> list[str]:
    """Returns names such as ``observation`` or ``observation.temps``."""
    return [".".join(map(str, (layout.name, *leaf.path))) for leaf in layout.leaves]


def metadata(spaces: Spaces, policy: ExportedPolicy) -> str:
    """Describes what is not in the graph, and is needed to draw actions and to check values."""
    policies = [
        {name: getattr(actor, name) for name in _OF_AN_ACTOR}
        | {"initial_state": [state[0].tolist() for state in actor.initial_state]}
        for actor in policy.actors
    ]
    return json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "sha256": _NO_DIGEST,
            "spaces": json_format.to_json(spaces),
            "policy_of_agent": policy.actor_of_agent,
            "policies": policies,
        }
    )


def with_digest(graph: bytes) -> bytes:
    return _with_digest(graph, _NO_DIGEST, hashlib.sha256(graph).hexdigest())


def _with_digest(graph: bytes, old: str, new: str) -> bytes:
    return graph.replace(f'"sha256": "{old}"'.encode(), f'"sha256": "{new}"'.encode(), 1)


class FilePolicy(NetworkPolicy):
    """Its graph holds the preprocessing too, and so takes each leaf of an observation as it is."""

    def __init__(self, graph: bytes, origin: object = "The file") -> None:
        self._graph, (self._session, _) = graph, session_of(graph)
        described = json.loads(self._session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        require_version(origin, described["format_version"], FORMAT_VERSION)
        is_vouched_for = described["format_version"] > 1 or "sha256" in described
        if is_vouched_for and graph != with_digest(
            _with_digest(graph, described["sha256"], _NO_DIGEST)
        ):
            raise ConfigurationError(
                f"{origin} is damaged: it differs from what was exported. Copy or export it again."
            )
        spaces = json_format.from_json(described["spaces"])
        numbers = described["policy_of_agent"]
        self._layouts = dict(zip(numbers, spaces.layouts.values(), strict=True))
        actors = list(map(_actor, described["policies"]))
        # ONNX Runtime wants every input, also those of the policies that are not asked.
        self._idle: dict[str, np.ndarray] = {}
        for number, layouts in self._layouts.items():
            leaves = layouts.observation.leaves
            row = [np.clip(np.zeros((1, *f.shape), f.dtype), f.low, f.high) for f in leaves]
            self._idle |= self._inputs(number, row, actors[number].initial_state)
        super().__init__(spaces, ExportedPolicy(0, actors, numbers))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._graph,)

    export = LoadedPolicy.export

    def run(self, number: int, names: list[str], values: Batch, state: Batch) -> Batch:
        """Returns these outputs of one policy, followed by its next state."""
        wanted = [*names, *(f"state_out_{i}" for i in range(len(state)))]
        results: Batch = self._session.run(
            [prefix(number, len(self._layouts)) + name for name in wanted],
            self._idle | self._inputs(number, values, state),
        )
        return results

    def _forward_of(self, number: int, actor: ExportedActor) -> Forward:
        return functools.partial(self._forward, number)

    def _forward(self, number: int, values: Batch, state: Batch) -> tuple[np.ndarray, Batch]:
        outputs, *state = self.run(number, [DISTRIBUTION], values, state)
        return outputs, state

    def _inputs(self, number: int, values: Batch, state: Batch) -> dict[str, np.ndarray]:
        layout = self._layouts[number].observation
        # An env's spaces may have other types than those that the policy was trained on.
        named = {
            name: rows.astype(leaf.dtype, copy=False)
            for name, leaf, rows in zip(leaf_names(layout), layout.leaves, values, strict=True)
        }
        named |= {f"state_in_{i}": each for i, each in enumerate(state)}
        return {prefix(number, len(self._layouts)) + name: each for name, each in named.items()}


def _actor(described: dict[str, Any]) -> ExportedActor:
    network = Onnx(b"", {}, [np.array([each], np.float32) for each in described["initial_state"]])
    own = {name: described[name] for name in _OF_AN_ACTOR}
    return ExportedActor([], network, **own, explore=False, version=0)


def read(path: Path) -> FilePolicy:
    try:
        policy = FilePolicy(graph := path.read_bytes(), path)
    except ConfigurationError:
        raise
    except Exception as error:  # ONNX Runtime has error classes of its own.
        raise ConfigurationError(
            f"{path} is damaged, or is not a file from `external-env export` ({describe(error)})."
        ) from error
    policy.name = f"{path}, sha256 {hashlib.sha256(graph).hexdigest()[:12]}"
    return policy
