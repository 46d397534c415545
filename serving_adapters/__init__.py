"""Serving envs that drive any gymnasium or PettingZoo env. Each file doubles as a template."""

from serving_adapters.multi import MultiServing
from serving_adapters.multi_agent import MultiAgentServing
from serving_adapters.off_policy import SimpleOffPolicyServing
from serving_adapters.part_off_policy import PartOffPolicyServing
from serving_adapters.replay import ReplayServing
from serving_adapters.simple import SimpleServing

__all__ = [
    "MultiAgentServing",
    "MultiServing",
    "PartOffPolicyServing",
    "ReplayServing",
    "SimpleOffPolicyServing",
    "SimpleServing",
]
