"""A program in any language as an env: it is started, watched and stopped from here."""

from external_env.program._env import ProgramEnv

__all__ = ["ProgramEnv"]
