"""Policies that act outside training: networks, exported files, rules and random play.

Each is a ``LoadedPolicy``, and ``loading.load_policy`` makes one of whatever a user names.
"""

from external_env.policy._policy import Policy

__all__ = ["Policy"]
