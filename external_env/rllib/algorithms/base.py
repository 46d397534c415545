"""What all our algorithms share."""

from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm


class ServedAlgorithm(Algorithm):
    def setup(self, config: Any) -> None:
        """Nobody can stop an algorithm that failed to build, and its servers would listen on."""
        try:
            super().setup(config)
        except BaseException:
            for name in "env_runner_group", "eval_env_runner_group":
                if (group := getattr(self, name, None)) is not None:
                    group.stop()
            raise
