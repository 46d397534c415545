"""Exports a checkpoint's policy, and verifies the file before it is written."""

from pathlib import Path

import numpy as np

from external_env._core.records import Observations
from external_env._inference.actor import ExportedActor, ExportedPolicy
from external_env._inference.distributions import Distribution, NumpyNoise
from external_env._inference.preprocessing import Normalize
from external_env._messages import brief
from external_env._spaces.layout import Batch, join
from external_env._spaces.sampling import is_mask, random_value
from external_env._spaces.spaces import ONLY_AGENT, Agent, Layouts, Spaces
from external_env._storage.files import atomic_write
from external_env.errors import CannotExport, ConfigurationError
from external_env.policy.onnx_file import DISTRIBUTION, FilePolicy, leaf_names
from external_env.policy.player import Player
from external_env.rllib.checkpoints.checkpoint import Checkpoint
from external_env.rllib.checkpoints.onnx_graph import to_model

_EPISODES, _STEPS = 16, 4
# Two actions whose log-probabilities, or values, are closer than this may be ranked either way.
_TIE = 1e-5


def export(checkpoint: Checkpoint, file: Path, only_agent: Agent) -> None:
    reference = checkpoint.in_pipeline()
    spaces, policy = reference.spaces, reference.export()
    agents = {key: "any" if spaces.takes_any_agent else key for key in spaces.layouts}
    if only_agent is not None:
        keys = [key for key in spaces.layouts if str(key) == str(only_agent)]
        if not keys:
            raise ConfigurationError(f"There is no agent {only_agent!r} in {list(spaces.layouts)}.")
        actor = policy.actors[policy.actor_of_agent[list(spaces.layouts).index(keys[0])]]
        policy = ExportedPolicy(policy.version, [actor], [0])
        spaces, agents = Spaces.single(*spaces.pairs[keys[0]]), {ONLY_AGENT: keys[0]}
    written = FilePolicy(graph := to_model(spaces, policy))
    for agent, number in zip(agents.values(), policy.actor_of_agent, strict=True):
        layouts = reference.spaces.layouts[reference.spaces.key(agent)]
        _verify(written, number, policy.actors[number], layouts, Player(reference), agent)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as opened:
            opened.write(graph)
    except OSError as error:
        raise ConfigurationError(f"Cannot write {file}: {error.strerror}.") from error


def _verify(
    written: FilePolicy,
    number: int,
    actor: ExportedActor,
    layouts: Layouts,
    reference: Player,
    agent: Agent,
) -> None:
    """Plays a few steps of several episodes: one at a time in RLlib, and as a batch in the file."""
    noise, names = NumpyNoise(0), [DISTRIBUTION, *leaf_names(layouts.action)]
    scale = actor.build(layouts.action, noise).scale
    ranking = Distribution(scale, "default")
    state = [each.repeat(_EPISODES, 0) for each in actor.initial_state]
    for _ in range(_STEPS):
        rows = [sample_observation(layouts, actor, noise.rng) for _ in range(_EPISODES)]
        outputs, *results = written.run(number, names, join(rows), state)
        actions, state = results[: len(names) - 1], results[len(names) - 1 :]
        requests = [Observations((), layouts, row, agent) for row in rows]
        expected = join([reference.act(i, [each])[0].actions for i, each in enumerate(requests)])
        best = ranking.logp(outputs, scale.to_policy(actions))
        for i, leaf in enumerate(layouts.action.leaves):
            ours, theirs = actions[i], expected[i]
            width = np.nan_to_num(leaf.high.astype(float) - leaf.low, posinf=1.0)
            margin = 1e-4 * np.minimum(width, 1e6) + 1e-3 * abs(theirs) if leaf.is_continuous else 0
            agrees = (abs(ours.astype(float) - theirs) <= margin).reshape(_EPISODES, -1).all(axis=1)
            if not leaf.is_continuous:
                swapped = scale.to_policy([*actions[:i], theirs, *actions[i + 1 :]])
                agrees |= np.isclose(best, ranking.logp(outputs, swapped), _TIE, _TIE)
            for row in np.flatnonzero(~agrees):
                raise CannotExport(
                    f"The file would give the action {brief(ours[row])} where the checkpoint "
                    f"gives {brief(theirs[row])}, so it was not written."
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
