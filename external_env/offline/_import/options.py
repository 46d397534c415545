"""The options of one import, as ``import_logs`` describes them."""

from dataclasses import dataclass

from external_env.errors import ConfigurationError


@dataclass(frozen=True)
class Options:
    columns: dict[str, list[str]]
    """The names for each role, such as ``obs``. RLlib's logs have none."""
    labels: list[str]
    episode_steps: int | None
    decimal: str | None
    time_format: str | None
    encoding: str
    max_gap: float | None
    across_files: str | None
    ends_are_terminal: bool
    normalize_actions: bool | None

    def __post_init__(self) -> None:
        names, sizes = self.columns, (self.episode_steps, self.max_gap)
        is_table = any([*names.values(), self.labels, self.decimal])
        if is_table and not (names["obs"] and names["action"] and names["reward"]):
            raise ConfigurationError("A table needs all of --obs, --action and --reward.")
        if is_table and self.normalize_actions is not None:
            raise ConfigurationError("--normalize-actions applies only to RLlib's own logs.")
        for role in "reward", "prob", "terminated", "truncated":
            if len(names[role]) > 1:
                raise ConfigurationError(f"--{role} takes one column, not {names[role]}.")
        if len({each.casefold() for each in self.labels}) < len(self.labels):
            raise ConfigurationError(f"--labels has a word twice: {self.labels}.")
        if self.decimal not in (None, ".", ","):
            raise ConfigurationError("--decimal must be a point or a comma.")
        if self.across_files not in (None, "join", "separate"):
            raise ConfigurationError("--across-files must be join or separate.")
        if any(each is not None and not each > 0 for each in sizes):
            raise ConfigurationError("--episode-steps and --max-gap must be above 0.")
        if (self.max_gap or self.time_format) and not names["time"]:
            raise ConfigurationError("--max-gap and --time-format need --time.")
