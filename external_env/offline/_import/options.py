"""The options of one import."""

import csv
from dataclasses import dataclass
from typing import Any

from external_env.errors import ConfigurationError


@dataclass(frozen=True)
class Options:
    """What ``import_logs`` was given, with each option's columns as a list."""

    obs: list[str]
    action: list[str]
    reward: list[str]
    episode: list[str]
    time: list[str]
    prob: list[str]
    terminated: list[str]
    truncated: list[str]
    next_obs: list[str]
    labels: list[str]
    episode_steps: int | None
    decimal: str | None
    time_format: str | None
    max_gap: float | None
    across_files: str | None
    ends_are_terminal: bool

    def __post_init__(self) -> None:
        if any([*self.columns, *self.labels]) and not (self.obs and self.action and self.reward):
            raise ConfigurationError("A table needs all of --obs, --action and --reward.")
        rules = {
            f"--{role} takes one column": len(getattr(self, role)) < 2
            for role in ("reward", "prob", "terminated", "truncated")
        } | {
            "--decimal must be . or ,": self.decimal in (None, ".", ","),
            "--across-files must be join or separate": self.across_files
            in (None, "join", "separate"),
            "--episode-steps must be 1 or more": self.episode_steps is None
            or self.episode_steps > 0,
            "--max-gap must be above 0": self.max_gap is None or self.max_gap > 0,
            "--max-gap and --time-format need --time": self.time
            or not (self.max_gap or self.time_format),
        }
        for rule, is_kept in rules.items():
            if not is_kept:
                raise ConfigurationError(f"{rule}.")

    @property
    def columns(self) -> list[str]:
        names = [*self.obs, *self.action, *self.reward, *self.episode, *self.time, *self.prob]
        return list(dict.fromkeys([*names, *self.terminated, *self.truncated, *self.next_obs]))


def listed(names: Any) -> list[str]:
    names = next(csv.reader([names], skipinitialspace=True)) if isinstance(names, str) else names
    return [each.strip() for each in names or () if each.strip()]
