"""Tells the model where a skill's files are.

Skills name them as `scripts/fill.py`, but the shell starts where the user's own files are.
"""

import os
import re

from .._data.text import encodable

_START = "This skill's folder is "
_END = (
    ". The paths of its own files are relative to that folder, so give their full paths in "
    "commands."
)
_NOTE = re.compile(f"(?:\n\n)?{re.escape(_START)}(.*?){re.escape(_END)}")
# How skills that were written for other agents name their own folder.
_PLACEHOLDER = re.compile(r"\$\{CLAUDE_SKILL_DIR\}|\$CLAUDE_SKILL_DIR\b|\{baseDir\}")


def with_folder(instructions: str, folder: str) -> str:
    path = encodable(os.path.abspath(folder))
    return f"{_PLACEHOLDER.sub(lambda _: path, instructions)}\n\n{_START}{path}{_END}".lstrip()


def without_folder(system: str) -> str:
    """A system text that is the same wherever the skill is installed."""
    if not (found := _NOTE.search(system)):
        return system
    return _NOTE.sub("", system).replace(found[1], "{baseDir}").lstrip("\n")
