"""Exports a checkpoint's policy, and verifies the file before it is written."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.distributions import NumpyNoise
from external_env._inference.preprocessing import Normalize
from external_env._messages import brief
from external_env._spaces.layout import Batch, join
from external_env._spaces.sampling import is_mask, random_value
from external_env._spaces.spaces import ONLY_AGENT, Agent, Layouts, Spaces
from external_env.errors import CannotExport, ConfigurationError
from external_env.policy._sources import InRllib
from external_env.policy.onnx_file import DISTRIBUTION, OnnxFile, leaf_names, metadata
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from external_env.rllib.checkpoints.onnx_graph import to_model

_EPISODES, _STEPS = 16, 4


def export(path: Path, spaces: Spaces, file: Path, only_agent: Agent) -> None:
    checkpoint = Checkpoint.read(path)
    reference, policy = InRllib(checkpoint, spaces), checkpoint.export(spaces)
    agents = {key: "any" if spaces.takes_any_agent else key for key in spaces.layouts}
    if only_agent is not None:
        keys = [key for key in spaces.layouts if str(key) == str(only_agent)]
        if not keys:
            raise ConfigurationError(f"There is no agent {only_agent!r} in {list(spaces.layouts)}.")
        actor = policy.actors[policy.actor_of_agent[list(spaces.layouts).index(keys[0])]]
        policy, spaces = (
            ExportedPolicy(policy.version, [actor], [0]),
            Spaces.single(*spaces.pairs[keys[0]]),
        )
        agents = {ONLY_AGENT: keys[0]}
    graph = to_model(spaces, policy)
    written = OnnxFile(graph, json.loads(metadata(spaces, policy)))
    for key, agent in agents.items():
        number = written.actor_of_agent[key]
        _verify(written, number, policy.actors[number], spaces.layouts[key], reference, agent)
    partial = file.with_name(f".{file.name}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(graph)
        partial.replace(file)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise ConfigurationError(f"Cannot write {file}: {error.strerror}.") from error


def _verify(
    written: OnnxFile,
    number: int,
    actor: ExportedActor,
    layouts: Layouts,
    reference: InRllib,
    agent: Agent,
) -> None:
    """Plays a few steps of several episodes: one at a time in RLlib, and as a batch in the file."""
    noise, state, memories = NumpyNoise(0), None, [None] * _EPISODES
    for _ in range(_STEPS):
        rows = [sample_observation(layouts, actor, noise.rng) for _ in memories]
        names = [DISTRIBUTION, *leaf_names(layouts.action)]
        (outputs, *actions), state = written.run(number, layouts, join(rows), state, names)
        for i, row in enumerate(rows):
            expected, memories[i] = reference.step(agent, layouts, row, memories[i], False, noise)
            for leaf, ours, theirs in zip(
                layouts.action.leaves, actions, expected.actions, strict=True
            ):
                width = np.nan_to_num(leaf.high.astype(float) - leaf.low, posinf=1.0)
                is_close = np.allclose(ours[i], theirs[0], 1e-3, 1e-4 * np.minimum(width, 1e6))
                # Two actions that are equally good, to rounding, may be ranked either way.
                is_tied = (
                    not leaf.is_continuous and np.diff(np.sort(outputs[i])).min(initial=1) < 1e-6
                )
                if not (is_close or is_tied):
                    raise CannotExport(
                        f"The file would give the action {brief(ours[i])} where the checkpoint "
                        f"gives {brief(theirs[0])}, so it was not written."
                    )


def sample_observation(
    layouts: Layouts, actor: ExportedActor | None, rng: np.random.Generator
) -> Batch:
    """Returns one random row. If the policy has learned a scale, the row is on that scale."""
    leaves = layouts.observation.leaves
    row = [random_value(leaf, rng)[None] for leaf in leaves]
    for leaf, values in zip(leaves, row, strict=True):
        if is_mask(leaf):
            values[...] = rng.random(leaf.shape) < 0.5
            values.flat[rng.integers(leaf.size)] = 1
    scale = actor.preprocessing[0] if actor and actor.preprocessing else None
    if isinstance(scale, Normalize) and leaves[0].is_continuous:
        deviation = np.nan_to_num(scale.deviation, posinf=1.0)  # That of an ignored reading.
        row[0][...] = scale.mean + deviation * rng.standard_normal(leaves[0].shape)
    return row
