"""The entropy that SAC aims at with discrete actions.

RLlib's old API stack aims at almost random play, so the temperature grows until the entropy
outweighs the rewards. The new one aims at a negative entropy, so the policy stops exploring.
"""

import math
from typing import Any

from gymnasium import spaces


def discrete_target_entropy(config: Any, action_space: Any) -> float | None:
    """Returns ``None`` where RLlib's own target holds."""
    share, is_free = config.get("target_entropy_share"), config["target_entropy"] in (None, "auto")
    if share is None or not (is_free and isinstance(action_space, spaces.Discrete)):
        return None
    return float(share * math.log(action_space.n))
