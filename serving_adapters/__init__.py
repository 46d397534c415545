"""Serving envs that drive any gymnasium env. Each file is short enough to copy as a template."""

from serving_adapters.multi import MultiServing
from serving_adapters.off_policy import SimpleOffPolicyServing
from serving_adapters.part_off_policy import PartOffPolicyServing
from serving_adapters.simple import SimpleServing

__all__ = ["MultiServing", "PartOffPolicyServing", "SimpleOffPolicyServing", "SimpleServing"]
