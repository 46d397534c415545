"""Tells a user whose config is RLlib's own what our class would mend."""

import logging
import warnings
from typing import Any

from ray.rllib.algorithms import appo, impala, ppo, sac

from external_env.errors import ExternalEnvWarning
from external_env.rllib.algorithms.configs import ScalingConfig
from external_env.rllib.runners.formats import Networks

_LOGGED = "it takes logged actions for its own"
_VTRACE = f"its V-trace does not bootstrap where an episode or a fragment is cut, and {_LOGGED}"
# APPO's config is one of IMPALA's too, so it comes first.
_FAULTS = {
    appo.APPOConfig: _VTRACE,
    impala.IMPALAConfig: _VTRACE,
    ppo.PPOConfig: f"its critic learns nothing from errors that vf_clip_param clips, and {_LOGGED}",
    sac.SACConfig: (
        "on the new API stack its greedy action lacks the tanh that it was trained with, and a "
        "restore loses a part of what it has learned"
    ),
}

_log = logging.getLogger(__name__)


def warn_of_faults(config: Any, networks: Networks) -> None:
    """Is called once for each algorithm that is built."""
    if isinstance(config, ScalingConfig):
        if (config.normalize or config.scale_rewards) and not networks.can_scale:
            _log.warning(
                "normalize and scale_rewards are layers of our default torch networks, which this "
                "config does not use. Scale the values yourself, and pass normalize=False and "
                "scale_rewards=False."
            )
        return
    for kind, fault in _FAULTS.items():
        if isinstance(config, kind):
            name = kind.__name__
            warnings.warn(
                f"RLlib's own {name} can learn a wrong policy: {fault}. Use "
                f"external_env.rllib.{name}, which takes the same settings.",
                ExternalEnvWarning,
                stacklevel=2,
            )
            return
