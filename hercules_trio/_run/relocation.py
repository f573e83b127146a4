"""Tells whether an approved call would act on other files than it would have where it paused.

Two projects may share a store and the names of their tools, and a relative path names another file
in another working folder. In either case the approver is asked again.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

# A longer text is a file's content, and no path or command.
_LONGEST_PATH = 4096


class Relocation(NamedTuple):
    """Each pair is where a run began and where it goes on, or `None` if those are the same."""

    projects: tuple[str, str] | None = None
    working_folders: tuple[str, str] | None = None

    def words_for(self, values: dict[str, Any]) -> str:
        """Says where a call with these values would now act, if that matters to it."""
        if self.projects:
            return f" of the project {self.projects[1]}"
        if (folders := self.working_folders) and any(
            os.path.lexists(os.path.join(folder, path))
            for path in set(_possible_paths(values))
            if path and not os.path.isabs(path)
            for folder in folders
        ):
            return f" in {folders[1]}"
        return ""


def _possible_paths(value: Any) -> Iterator[str]:
    """Each text, and each of its words, since it may be a command."""
    if isinstance(value, str) and len(value) <= _LONGEST_PATH:
        yield from (value, *value.split())
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _possible_paths(item)
