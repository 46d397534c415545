"""Vanilla policy gradient with a critic as its baseline, on both API stacks."""

from external_env.rllib.pg.algorithm import PG, PGConfig

__all__ = ["PG", "PGConfig"]
