"""Makes a policy of whatever a user names as one."""

import os
import pkgutil
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from external_env._importing import load
from external_env._messages import brief, nearest
from external_env._spaces.sampling import MASK, require_mask
from external_env._spaces.spaces import Agent, Layouts, Spaces
from external_env.errors import ConfigurationError
from external_env.policy import onnx_file
from external_env.policy.loaded import LoadedPolicy, RandomPolicy, RulePolicy

# The light client lacks this package, so it is looked up by name.
_CHECKPOINT = "external_env.rllib.checkpoints.checkpoint:Checkpoint"
_EXPORT = "external_env.rllib.checkpoints.export:export"


@runtime_checkable
class PolicySource(Protocol):
    """What holds a policy, as a checkpoint and the public ``Policy`` do."""

    def _external_env_policy(self, spaces: Spaces | None) -> LoadedPolicy:
        """The spaces are those of the env, for a source that does not know its own."""


def load_policy(given: Any, spaces: Spaces | None = None, *, mask: str = MASK) -> LoadedPolicy:
    """Takes a path, ``"random"``, ``"module:function"``, a function, or what ``read_policy`` gave.

    Args:
        spaces: The policy must fit these.
        mask: The key of the observation that random actions obey.
    """
    source = read_policy(given, mask=mask)
    policy = source if isinstance(source, LoadedPolicy) else source._external_env_policy(spaces)
    if spaces is not None:
        require_mask(spaces, mask)
        require_fit(policy.spaces or spaces, spaces)
    return policy


def read_policy(given: Any, *, mask: str = MASK) -> LoadedPolicy | PolicySource:
    """The half of ``load_policy`` that needs this machine's files. The result can be pickled."""
    if isinstance(given, LoadedPolicy | PolicySource):
        return given
    if callable(given):
        return RulePolicy(given)
    if not isinstance(given, str | os.PathLike):
        raise ConfigurationError(f"{brief(given)} is neither a policy, a path nor a function.")
    text, path = os.fspath(given), Path(given)
    if text == "random":
        return RandomPolicy(mask)
    if path.is_file():
        return onnx_file.read(path)
    if path.is_dir():
        checkpoint: PolicySource = _from_rllib(_CHECKPOINT).read(path)
        return checkpoint
    if isinstance(given, str) and ":" in text and not path.drive:
        return RulePolicy(load(text))
    others = map(str, path.parent.glob("*") if path.parent.is_dir() else ())
    raise ConfigurationError(
        f"There is no checkpoint, run or exported file at {path}.{nearest(path, others)}"
    )


def export_policy(source: LoadedPolicy | PolicySource, file: Path, agent: Agent) -> None:
    if isinstance(source, LoadedPolicy):
        raise ConfigurationError("Only the policy of a run or a checkpoint can be exported.")
    _from_rllib(_EXPORT)(source, file, agent)


def _from_rllib(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except ImportError as error:
        raise ConfigurationError(
            f"A checkpoint needs Ray and torch ({error}). Turn it into a file with `external-env "
            "export`, where they are installed."
        ) from error


def require_fit(own: Spaces, spaces: Spaces, *, is_exact: bool = False) -> None:
    """The bounds of an observation may differ, since a network takes any number.

    Unless ``is_exact`` is set, the env may also allow more actions than the policy knows.
    """

    def fits(trained: Layouts, layouts: Layouts) -> bool:
        forms = [
            [(f.path, f.shape, f.is_categorical and f.space) for f in each.observation.leaves]
            + [(f.path, f.shape, f.is_continuous) for f in each.action.leaves]
            for each in (trained, layouts)
        ]
        pairs = list(zip(trained.action.leaves, layouts.action.leaves, strict=False))
        at_most = np.equal if is_exact else np.less_equal
        return forms[0] == forms[1] and all(
            at_most(b.low, a.low).all() and at_most(a.high, b.high).all() for a, b in pairs
        )

    for agent, layouts in spaces.layouts.items():
        trained = own.layouts.get(own.key(agent))
        if own.is_multi_agent != spaces.is_multi_agent or not (trained and fits(trained, layouts)):
            given, stored = (
                "actions in {} and observations in {}".format(*each.as_declared())
                for each in (spaces, own)
            )
            raise ConfigurationError(
                f"The policy cannot be restored for the spaces here, which have {given}. It was "
                f"trained with {stored}. If it comes from a log, import that with --spaces."
            )
