"""Reading a recording step by step."""

import os
from collections.abc import Iterator
from typing import Any

from external_env._recording.reader import RecordingFiles


class Recording:
    """The steps that an env with ``record_to`` has written. Reading them needs no Ray.

    Args:
        path: A recording's folder, or one of its files.

    Attributes:
        action_space: With many agents that have spaces of their own, a dict by agent.
        observation_space: Likewise.
        has_many_agents: Whether an ``ExternalMultiAgentEnv`` was recorded.
        agents: The agents that were listed, or ``None``.
        episodes_left_out: How many episodes the last ``episodes()`` has passed over so far.

    Raises:
        ConfigurationError: There is no recording at ``path``.

    Example:
        >>> total = sum(step["rewards"] for step in Recording("steps"))  # doctest: +SKIP
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._files = RecordingFiles.open(path)
        spaces = self._files.spaces
        self.action_space, self.observation_space = spaces.as_declared()
        self.has_many_agents = spaces.is_multi_agent
        is_listed = spaces.is_multi_agent and not spaces.takes_any_agent
        self.episodes_left_out = 0
        self.agents = list(spaces.pairs) if is_listed else None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields each step as a dict by column, with values of the spaces' own types."""
        return self._files.rows()

    def episodes(self) -> Iterator[list[dict[str, Any]]]:
        """Yields each episode's steps in the order that they were taken, by whichever agent.

        An episode is left out if a file with some of its earlier steps is missing.
        """
        self.episodes_left_out = 0
        for rows, has_every_step in self._files.rows_by_episode():
            self.episodes_left_out += not has_every_step
            if has_every_step:
                yield rows
