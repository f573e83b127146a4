"""Detects that a run is being resumed in a different folder from the one where it began.

Two projects may share a store and have tools of the same names, and a relative path means a
different file in a different working folder. A call that was approved in one folder must not run in
another. Each stored run therefore saves its folders in `Request.notes`. `_agent/stored.py` compares
them on resuming, and `approval.py` asks for a new approval if the difference matters to a call.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .._util.text import encodable

# The key in the notes for the working folder of a program that built its agent in code.
PROGRAM_FOLDER = "program_folder"
# A longer string is taken to be the content of a file, and not a path or a command.
_LONGEST_PATH = 4096


class Relocation(NamedTuple):
    """The folders that differ. Each pair is the folder where the run began, and the current one."""

    projects: tuple[str, str] | None = None
    working_folders: tuple[str, str] | None = None

    def location_suffix(self, values: dict[str, Any]) -> str:
        """Text to add to `Tool.runs_as` if a call with these values would now act elsewhere.

        A different project matters to every call. A different working folder matters only if the
        values include a relative path that exists in either folder.
        """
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


def relocation(began_with: dict[str, Any] | None, now: dict[str, Any] | None) -> Relocation:
    """Compare the notes that a run began with and the notes of the agent that resumes it."""
    notes = began_with or {}, now or {}
    return Relocation(
        projects=_if_different(*map(_project_in, notes)),
        working_folders=_if_different(*map(_working_folder_in, notes)),
    )


def other_origin(
    began_with: dict[str, Any] | None, now: dict[str, Any] | None, *, is_named: bool
) -> str | None:
    """Describe what began a run, unless that is also what has built this agent.

    An agent that was built in code has no file to compare, so a name of its own has to do.
    """
    notes = began_with or {}, now or {}
    first, this = map(_configuration_in, notes)
    if first and this:
        return None if first == this else f"the configuration {first}"
    if is_named or (not (first or this) and _if_different(*map(_working_folder_in, notes)) is None):
        return None
    return f"the configuration {first}" if first else "another program"


def _configuration_in(notes: dict[str, Any]) -> str | None:
    if "folder" not in notes:
        return None
    return os.path.realpath(notes.get("config") or os.path.join(notes["folder"], "hercules.toml"))


def notes_of_program() -> dict[str, Any] | None:
    """The notes for an agent that was built in code.

    The `resume` command looks for a configuration file in the folder that they name.
    """
    return _with_working_folder(PROGRAM_FOLDER, {})


def notes_of_configuration(path: "os.PathLike[str] | None") -> dict[str, Any] | None:
    """The notes for an agent that was built from a configuration, whose file is `path`, if any."""
    return _with_working_folder("folder", {"config": os.path.abspath(path)} if path else {})


def _with_working_folder(key: str, notes: dict[str, str]) -> dict[str, Any] | None:
    """Paths that cannot be encoded are left out. There are no notes if the folder was deleted."""
    with suppress(OSError):
        notes = {key: os.getcwd()} | notes
        return {name: path for name, path in notes.items() if encodable(path) == path}
    return None


def _possible_paths(value: Any) -> Iterator[str]:
    """Yield each string in `value`, and each of its words, since the string may be a command."""
    if isinstance(value, str) and len(value) <= _LONGEST_PATH:
        yield from (value, *value.split())
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _possible_paths(item)


def _if_different(first: str | None, this: str | None) -> tuple[str, str] | None:
    """Return both folders if both exist and they are not the same.

    A folder that is missing may have been moved here, or may be another machine's path for this
    one.
    """
    with suppress(OSError):
        if first and this and not os.path.samefile(first, this):
            return first, this
    return None


def _project_in(notes: dict[str, Any]) -> str | None:
    return os.path.dirname(notes["config"]) if "config" in notes else notes.get("folder")


def _working_folder_in(notes: dict[str, Any]) -> str | None:
    return notes.get("folder") or notes.get(PROGRAM_FOLDER)
