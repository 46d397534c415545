"""The exported file's names and metadata, and running it with ONNX Runtime."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.networks import Mlp, session_of
from external_env._spaces import json_format
from external_env._spaces.layout import Batch, Layout
from external_env._spaces.spaces import Layouts, Spaces
from external_env.errors import ConfigurationError
from external_env.policy._sources import Networks

FORMAT_VERSION = 1
METADATA_KEY = "external_env"
DISTRIBUTION = "distribution"


def prefix(number: int, count: int) -> str:
    """Sets apart the inputs and outputs of each policy, in a file with several."""
    return f"policy_{number}/" if count > 1 else ""


def leaf_names(layout: Layout) -> list[str]:
    """Returns names such as ``observation`` or ``observation.temps``."""
    return [".".join(map(str, (layout.name, *leaf.path))) for leaf in layout.leaves]


def metadata(spaces: Spaces, policy: ExportedPolicy) -> str:
    """Describes all that is not in the graph.

    It is needed only to draw actions, and to check values.
    """
    described = {
        "format_version": FORMAT_VERSION,
        "spaces": json_format.to_json(spaces),
        "policy_of_agent": policy.actor_of_agent,
        "policies": [
            {
                "head": actor.head,
                "action_forms": actor.action_forms,
                "normalize_actions": actor.normalize_actions,
                "clip_actions": actor.clip_actions,
                "epsilon": actor.epsilon,
                "initial_state": [state[0].tolist() for state in actor.initial_state],
            }
            for actor in policy.actors
        ],
    }
    return json.dumps(described)


class OnnxFile(Networks):
    def __init__(self, graph: bytes, described: dict[str, Any]) -> None:
        own = described["policies"]
        actors = [
            ExportedActor(
                [], Mlp([]), each["head"], each["action_forms"], each["normalize_actions"],
                each["clip_actions"], explore=False, epsilon=each["epsilon"], version=0,
            )
            for each in own
        ]  # fmt: skip
        spaces = json_format.from_json(described["spaces"])
        super().__init__(spaces, actors, described["policy_of_agent"])
        self._graph = graph
        self._initial_states = [
            [np.array([s], np.float32) for s in each["initial_state"]] for each in own
        ]
        # ONNX Runtime wants every input, also those of the policies that are not asked.
        self._idle: dict[str, np.ndarray] = {}
        for agent, number in self.actor_of_agent.items():
            layouts = spaces.layouts[agent]
            leaves = layouts.observation.leaves
            row = [np.clip(np.zeros((1, *f.shape), f.dtype), f.low, f.high) for f in leaves]
            self._idle |= self._inputs(number, layouts, row, None)

    def outputs(
        self, number: int, layouts: Layouts, rows: Batch, state: Any
    ) -> tuple[np.ndarray, Batch]:
        (outputs,), state = self.run(number, layouts, rows, state, [DISTRIBUTION])
        return outputs, state

    def run(
        self, number: int, layouts: Layouts, rows: Batch, state: Any, names: list[str]
    ) -> tuple[Batch, Batch]:
        """Returns these outputs of one policy, and its next state."""
        states = [f"state_out_{i}" for i in range(len(self._initial_states[number]))]
        wanted = [prefix(number, len(self.actors)) + name for name in (*names, *states)]
        given = self._idle | self._inputs(number, layouts, rows, state)
        results = session_of(self._graph)[0].run(wanted, given)
        return results[: len(names)], results[len(names) :]

    def _inputs(
        self, number: int, layouts: Layouts, rows: Batch, state: Any
    ) -> dict[str, np.ndarray]:
        if state is None:
            state = [each.repeat(len(rows[0]), 0) for each in self._initial_states[number]]
        named = dict(zip(leaf_names(layouts.observation), rows, strict=True))
        named |= {f"state_in_{i}": each for i, each in enumerate(state)}
        return {prefix(number, len(self.actors)) + name: each for name, each in named.items()}


def read(path: Path) -> OnnxFile:
    try:
        graph = path.read_bytes()
        described = json.loads(
            session_of(graph)[0].get_modelmeta().custom_metadata_map[METADATA_KEY]
        )
        if described["format_version"] <= FORMAT_VERSION:
            return OnnxFile(graph, described)
    except ConfigurationError:
        raise
    except Exception as error:  # ONNX Runtime has error classes of its own.
        raise ConfigurationError(
            f"{path} is not a file from `external-env export` ({type(error).__name__}: {error})."
        ) from error
    raise ConfigurationError(
        f"{path} has format version {described['format_version']}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade external-env."
    )
