"""Envs and policies whose behaviour is known exactly, for tests.

The policies need Ray and torch, so they are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mock_envs.counting import CountingEnv, Ledger, Transition
from mock_envs.counting_agents import CountingAgentsEnv, Life
from mock_envs.faulty import CrashingEnv, NaNRewardEnv, SlowEnv, WithheldRewards, WrongShapeEnv
from mock_envs.known_answer import BanditEnv, MockEnv

if TYPE_CHECKING:
    from mock_envs.policies import BadPolicy, MockPolicy, ScriptedPolicy
    from mock_envs.rl_modules import BadRLModule, MockRLModule, ScriptedRLModule

__all__ = [
    "BadPolicy",
    "BadRLModule",
    "BanditEnv",
    "CountingAgentsEnv",
    "CountingEnv",
    "CrashingEnv",
    "Ledger",
    "Life",
    "MockEnv",
    "MockPolicy",
    "MockRLModule",
    "NaNRewardEnv",
    "ScriptedPolicy",
    "ScriptedRLModule",
    "SlowEnv",
    "Transition",
    "WithheldRewards",
    "WrongShapeEnv",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "policies" if name.endswith("Policy") else "rl_modules"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
