"""Reads the saved result that `run --history` continues, and decides which skill stays in force.

The file is what `--save` or `--json` wrote, or a bare list of messages. It may come from an older
release, so it is decoded leniently. `chat --continue` uses the same rule for the skill.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from .._history import MAX_SAVED_BYTES, load_history
from .._skills import SkillSet
from .._types.messages import Message
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.files import open_locked, read_text
from ._console import say


class _Skills(msgspec.Struct, frozen=True):
    """The skill fields of a saved result. Older results have no `forced_skill`."""

    skill: str | None = None
    forced_skill: str | UnsetType | None = UNSET


class _Header(msgspec.Struct, frozen=True):
    """The fields of a saved result that decide how the rest of it is read."""

    run_id: str | None = None
    stop_reason: str = ""
    view: object = None


class Conversation(NamedTuple):
    """The earlier messages and skill that a new request continues from."""

    messages: Sequence[Message] = ()
    saved: _Skills = _Skills()
    # The whole result, if it has a `view`, which records how its context was compacted.
    result: Result[Any] | None = None
    # The stored run that a file was saved from.
    run_id: str | None = None

    @classmethod
    def of_run(cls, result: Result[Any], notes: dict[str, Any]) -> "Conversation":
        """Continue from a stored run.

        An older run does not record whether its skill was forced, but if a command started it, the
        `skill` note does.
        """
        forced = result.forced_skill or notes.get("skill", UNSET)
        return cls(result.messages, _Skills(result.skill, forced))

    def as_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `Agent.handle`.

        Only `after` reuses an earlier summary. The run id is removed, or else `after` would
        also finish that stored run.
        """
        if self.result is None:
            return {"history": self.messages}
        return {"after": replace(self.result, messages=self.messages, run_id=None, skill=None)}

    def skill_in_force(self, prompt: str | None, skills: SkillSet) -> str | None:
        """Return the skill that was forced earlier. Raise `ConfigError` if it is now missing."""
        skill, forced = self.saved.skill, self.saved.forced_skill
        if forced is UNSET and skill is not None:
            forced = skill if skills.seems_forced(skill, self.messages) else None
            if skill not in skills.loaded:
                say(f"note: the history's skill {skill[:80]!r} is not in this configuration")
        remedy = "name another with --skill, or pass --drop-skill"
        return skills.kept(forced, prompt, remedy) if forced else None


def read_conversation(path: Path) -> Conversation:
    text = read_text(path, MAX_SAVED_BYTES)
    try:
        messages = load_history(text)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    try:
        if (header := msgspec.json.decode(text, type=_Header)).stop_reason == "paused":
            say(f"note: the run {header.run_id!r} is open to approval until it is cancelled")
        skills = msgspec.json.decode(text, type=_Skills)
    except msgspec.ValidationError:
        return Conversation(messages)  # A bare list of messages names no skill.
    with suppress(msgspec.ValidationError):
        if header.view is not None:
            return Conversation(
                messages, skills, msgspec.json.decode(text, type=Result), header.run_id
            )
    return Conversation(messages, skills, run_id=header.run_id)


@contextmanager
def sole_writer(history: str | None, target: str | None) -> Iterator[None]:
    """Lock a file that is given to both `--history` and `--save`, or raise `ConfigError`.

    Two such runs would read the same transcript, and the later save would drop the other's turn.
    The operating system holds the lock on the file itself, so a killed run leaves nothing behind.
    """
    if sys.platform == "win32" or not (history and target and _is_same_file(history, target)):
        yield
        return
    if (file := open_locked(target, lambda: _opened(target))) is None:
        raise ConfigError(
            f"another run is going on from {target} and will save over it, or some other "
            "program has locked it; wait for that to end, or --save to another file"
        )
    with file:
        yield


def _opened(target: str) -> BinaryIO:
    try:
        return open(target, "ab")
    except OSError as error:
        raise ConfigError(f"cannot save to {target}: {error.strerror}") from None


def _is_same_file(one: str, other: str) -> bool:
    return os.path.isfile(one) and os.path.realpath(one) == os.path.realpath(other)
