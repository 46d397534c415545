"""A trained policy, from a run, a checkpoint or an exported file."""

from external_env.policy._policy import Policy

__all__ = ["Policy"]
