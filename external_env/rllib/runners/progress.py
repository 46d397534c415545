"""What a runner has handed to the learner, in the figures that a run shows."""

import logging
from collections import deque
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from external_env._core.records import Fragment
from external_env._diagnosis.measurement import Measurement

RETURN_WINDOW = 100
MOST_INFO_KEYS = 1000

_log = logging.getLogger(__name__)


@dataclass
class Progress:
    """RLlib's own mean return changes its window between releases."""

    steps: int = 0
    episodes: int = 0
    recent_returns: deque[float] = field(default_factory=lambda: deque(maxlen=RETURN_WINDOW))
    lost_steps: int = 0
    """The steps that a remote runner held when its process died."""
    measurements: list[Measurement] = field(default_factory=list)
    info_sums: dict[str, list[float]] = field(default_factory=dict)
    """For each number in the infos, its sum and its count."""
    left_out_info: str | None = None
    """The first key for which there was no room."""

    def add_infos(self, fragment: Fragment) -> None:
        for t, info in fragment.infos.items():
            for key, value in info.items() if t >= fragment.start else ():
                is_number = isinstance(value, int | float | np.number | np.bool_)
                if is_number and abs(cast(float, value)) < 1e300:
                    self._add_info(str(key), float(value), 1)

    def add(self, other: "Progress") -> None:
        had_room = self.left_out_info is None
        self.steps += other.steps
        self.episodes += other.episodes
        self.lost_steps += other.lost_steps
        self.recent_returns.extend(other.recent_returns)
        self.measurements += other.measurements
        for key, sums in other.info_sums.items():
            self._add_info(key, *sums)
        self.left_out_info = self.left_out_info or other.left_out_info
        if had_room and self.left_out_info is not None:
            _log.warning(
                "The infos hold more than %s numbers, so TensorBoard lacks %r and the later ones.",
                f"{MOST_INFO_KEYS:,}",
                self.left_out_info,
            )

    @property
    def mean_return(self) -> float | None:
        return float(np.mean(self.recent_returns)) if self.recent_returns else None

    def _add_info(self, key: str, total: float, count: float) -> None:
        if key in self.info_sums or len(self.info_sums) < MOST_INFO_KEYS:
            sums = self.info_sums.setdefault(key, [0.0, 0])
            sums[0], sums[1] = sums[0] + total, sums[1] + count
        else:
            self.left_out_info = self.left_out_info or key
