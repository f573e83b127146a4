"""An agent's skills: which one a request gets, and how the rest are offered to the model."""

import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .._bounds.context import LoopContext
from .._data.errors import ConfigError, ToolError, suggest
from .._data.log import logger
from .._data.messages import Message
from .._data.result import Result
from .._data.text import one_line
from .._data.tool_names import TOOL_NAME, name_for_skill
from .._run.wording import last_request
from .._tool.signature import Signature
from .._tool.subagent import SubAgentTool, TaskTool, observation_of
from .._tool.tool import Tool
from .file_tools import file_tools
from .folder_note import with_folder
from .routing import Router
from .skill import HandlerTool, Skill

READER_NAME = "read_skill_file"
# Providers take 128 tools at most, so more skills than this share one tool.
MOST_SKILL_TOOLS = 64
_LISTED_FILES = 100

Evaluate = Callable[[str, str], Awaitable[Result[Any]]]


class LoadedSkill(NamedTuple):
    """A skill with the tools that exist for it alone."""

    skill: Skill
    handler: Tool | None
    own_tools: tuple[Tool, ...]
    # What it adds to the system text.
    instructions: str
    # How the model calls it, which its own run has no use for.
    as_tool: Tool | None = None


class SkillSet:
    def __init__(self, skills: Iterable[Skill]) -> None:
        self.loaded: dict[str, LoadedSkill] = {}
        for skill in skills:
            if twin := self.loaded.get(skill.name):
                _pass_over(skill, twin.skill)
                continue
            handler = HandlerTool(skill.name, skill.handler) if skill.handler else None
            tools = _own_tools(skill)
            instructions = skill.instructions
            if skill.folder is not None and tools:
                instructions = with_folder(instructions, skill.folder)
            self.loaded[skill.name] = LoadedSkill(skill, handler, tools, instructions)
        self.skills = [loaded.skill for loaded in self.loaded.values()]
        self._router = Router(self.skills)

    def choose(
        self, name: str | None, text: str | None, history: Sequence[Message] = ()
    ) -> LoadedSkill | None:
        """The skill that is forced, or else the one that the request's words trigger."""
        if name:
            if name not in self.loaded:
                raise ConfigError(f"no skill is named {name[:80]!r}{suggest(name, self.loaded)}")
            return self.loaded[name]
        if not self.skills:
            return None
        if text is None:
            # Continued work keeps the budget and the tools of the skill that it began under.
            text = last_request(history)
        routed = self._router.route(text)
        return self.loaded[routed.name] if routed else None

    def seems_forced(self, name: str, messages: Sequence[Message]) -> bool:
        """For a result that does not say. A skill that its last request does not trigger was."""
        routed = self.choose(None, None, messages)
        return name in self.loaded and not (routed and routed.skill.name == name)

    def kept(self, forced: str, text: str | None, remedy: str) -> str | None:
        """The skill for the next request of a conversation in which one was forced.

        A skill may forbid tools, so no word in a later request can lift it.
        """
        if forced not in self.loaded:
            raise ConfigError(
                f"the history was saved under the skill {forced[:80]!r}, which this agent does "
                f"not have; restore it, {remedy}"
            )
        # A fixed answer belongs to one question, and would be the reply to every later one.
        return None if text is not None and self.loaded[forced].skill.answer else forced

    def as_tools(self, evaluate: Evaluate, taken: Collection[str]) -> list[Tool]:
        """Tools that run the skills without triggers as sub-agents."""
        offered = [skill for skill in self.skills if skill.offered and not skill.triggers]
        if len(offered) > MOST_SKILL_TOOLS:
            return [_AnySkillTool(offered, evaluate)]

        tools: list[Tool] = []
        for skill in offered:
            name, description = skill.name, skill.description
            if name in taken or not TOOL_NAME.fullmatch(name):
                name = name_for_skill(name)
                description = f"{skill.name}: {description}"
            tools.append(TaskTool(name, description, partial(evaluate, skill.name)))
            self.loaded[skill.name] = self.loaded[skill.name]._replace(as_tool=tools[-1])
        return tools

    def check_names_of_tools(self, known: Collection[str]) -> None:
        from difflib import get_close_matches

        for skill in self.skills:
            for name in set(skill.disallowed_tools).difference(known):
                if close := get_close_matches(name[:80].lower(), known, n=1, cutoff=0.85):
                    raise ConfigError(
                        f"skill {skill.name}: no tool is named {name[:80]!r}, so forbidding it "
                        f"does nothing; did you mean {close[0]!r}?"
                    )
            listed = skill.allowed_tools or ()
            if unknown := [name for name in listed if name not in known and name != READER_NAME]:
                logger.warning(
                    "skill %s: allowed-tools has names that match no tool here: %s",
                    skill.name,
                    one_line(", ".join(unknown)),
                )


def _use_skill(name: str, task: str) -> None:
    """The parameters of `_AnySkillTool`."""


class _AnySkillTool(SubAgentTool):
    """One tool for many skills, which takes the skill's name as an argument."""

    def __init__(self, skills: list[Skill], evaluate: Evaluate) -> None:
        self._signature = Signature(_use_skill, "use_skill")
        catalogue = "\n".join(f"- {skill.name}: {skill.description}" for skill in skills)
        description = f"Hand a task to one of these skills:\n{catalogue}"
        super().__init__("use_skill", description, self._signature.parameters)
        self._names = [skill.name for skill in skills]
        self._evaluate = evaluate

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._signature.bind(arguments)

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> str:
        if (name := bound["name"]) not in self._names:
            raise ToolError(f"no skill is named {one_line(name, 80)!r}{suggest(name, self._names)}")
        return observation_of(await self._evaluate(name, bound["task"]))


def _pass_over(skill: Skill, first: Skill) -> None:
    """Collections of skills overlap, but two of one name in a program are a mistake."""
    if not (skill.folder and first.folder):
        where = f", in {folder}" if (folder := skill.folder or first.folder) else ""
        raise ConfigError(f"two skills are named {skill.name}{where}")
    logger.warning(
        "two skills are named %s: the one in %s is used, and not the one in %s",
        skill.name,
        first.folder,
        skill.folder,
    )


def _own_tools(skill: Skill) -> tuple[Tool, ...]:
    """A reader of the skill's folder, if that holds more than the skill itself."""
    if skill.folder is None:
        return ()
    files = list(islice(_files_in(skill.folder), _LISTED_FILES))
    if not files:
        return ()
    reader = file_tools(skill.folder)[0].renamed(READER_NAME)
    reader.description = f"Read one of this skill's files: {one_line(', '.join(files), 4000)}"
    return (reader,)


def _files_in(folder: str) -> Iterable[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        for name in sorted(names):
            path = Path(parent, name).relative_to(folder).as_posix()
            if not name.startswith(".") and path.lower() != "skill.md":
                yield path
