"""Skills: instructions, tools and limits for one kind of request.

An agent keeps its skills in a `SkillSet`. A request gets a skill in one of three ways:

1. The caller forces a skill by naming it.
2. `Router` finds the skill's triggers in the text of the request, without a model call.
3. The model calls the skill as a tool, which starts a nested run. Only skills without triggers are
   offered in this way.

`config/_skills.py` reads skills from `SKILL.md` files, and `_agent/setup.py` applies one to a run.
"""

import inspect
import os
import re
import unicodedata
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from ._file_tools import file_reader
from ._limits.context import LoopContext
from ._tool.function import DEFAULT_THREADS, Signature, is_async
from ._tool.observation import render
from ._tool.threads import Threads
from ._tool.tool import TOOL_NAME, SubAgentTool, TaskTool, Tool, name_for_skill, observation_of
from ._types.errors import ToolError
from ._types.limits import BoundedExecutionOptions
from ._types.messages import Message, last_request
from ._types.result import Result
from ._util.errors import ConfigError, suggest
from ._util.log import logger
from ._util.secrets import redact
from ._util.text import encodable, one_line

Handler = Callable[[str, LoopContext], Any | Awaitable[Any]]
# `Agent.evaluate_skill`, which takes the name of a skill and a task.
Evaluate = Callable[[str, str], Awaitable[Result[Any]]]

READER_NAME = "read_skill_file"
# Providers accept at most 128 tools, so if there are more skills than this, they share one tool.
MAX_SKILL_TOOLS = 64
_MAX_LISTED_FILES = 100

# The sentence that `_with_folder` adds to a skill's instructions.
_NOTE_START = "This skill's folder is "
_NOTE_END = (
    ". The paths of its own files are relative to that folder, so give their full paths in "
    "commands."
)
_FOLDER_NOTE = re.compile(f"(?:\n\n)?{re.escape(_NOTE_START)}(.*?){re.escape(_NOTE_END)}")
# The ways in which skills that were written for other agents refer to their own folder.
_FOLDER_PLACEHOLDER = re.compile(r"\$\{CLAUDE_SKILL_DIR\}|\$CLAUDE_SKILL_DIR\b|\{baseDir\}")

# Routing reads this much of a request, so that a huge one cannot hold up the event loop.
ROUTED_CHARS = 20_000
_MAX_FOLDED_CHARS = ROUTED_CHARS * 3 // 2
_ASCII_WORD = re.compile(r"[a-z0-9_]+|\S")
# Unicode normalization takes quadratic time to sort a run of combining marks, so a space is
# inserted into long runs. `\W` matches every such mark except for two in half-width kana.
_LONG_NON_WORD_RUN = re.compile(r"[\W\uff9e\uff9f]{64}")
_APOSTROPHES = str.maketrans("\u2019\u02bc", "''")
# Scripts written without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED_SCRIPTS = (
    ("\u0e00", "\u109f"),
    ("\u1780", "\u17ff"),
    ("\u3005", "\u30ff"),
    ("\u3400", "\u9fff"),
    ("\U00020000", "\U0003ffff"),
)


class Skill(Struct, frozen=True):
    """Instructions, tools and limits for one kind of request.

    Attributes:
        name: The name by which `Agent.handle` can force the skill.
        description: Tells the model when to choose the skill, if it has no triggers.
        instructions: Text that is added to the system prompt.
        triggers: Words and phrases that route a request to the skill, without a model call.
        options: Limits that override those of the agent.
        allowed_tools: The only tools that the skill may use, at any depth. `None` allows all.
        answer: A fixed answer, which is returned without a model call.
        handler: A function of `(text, ctx)` that computes the answer, or returns `None` to pass
            the request on to the model. At a deadline, an async handler is cancelled, and the
            thread of a plain handler is left running.
        folder: A folder whose files the model may read.
        offered: `False` keeps the model from choosing the skill.
        disallowed_tools: Tools that the skill may not use, at any depth.
    """

    name: str
    description: str = ""
    instructions: str = ""
    triggers: Sequence[str] = ()
    options: BoundedExecutionOptions | None = None
    allowed_tools: Sequence[str] | None = None
    answer: str | None = None
    handler: Handler | None = None
    folder: str | None = None
    offered: bool = True
    disallowed_tools: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise ConfigError("a skill needs a name")
        for field in ("triggers", "allowed_tools", "disallowed_tools"):
            if isinstance(getattr(self, field), str):
                raise ConfigError(f"skill {self.name}: {field} must be a list, not one string")
        if self.answer is not None and not self.answer.strip():
            raise ConfigError(f"skill {self.name}: its answer is empty")
        if self.handler is not None:
            try:
                inspect.signature(self.handler).bind("", None)
            except TypeError:
                raise ConfigError(f"skill {self.name}: its handler must take (text, ctx)") from None


class LoadedSkill(NamedTuple):
    """A skill, with the tools and the text that an agent has prepared for it."""

    skill: Skill
    handler: Tool | None
    # Tools that only a run under this skill gets.
    own_tools: tuple[Tool, ...]
    # The text to add to the system prompt, including the note about the skill's folder.
    instructions: str
    # The tool with which the model starts this skill. A run under the skill is not offered it.
    as_tool: Tool | None = None


class SkillSet:
    """The skills of one agent. `loaded` has them by name."""

    def __init__(self, skills: Iterable[Skill]) -> None:
        self.loaded: dict[str, LoadedSkill] = {}
        for skill in skills:
            if first := self.loaded.get(skill.name):
                _report_duplicate(skill, first.skill)
                continue
            handler = _HandlerTool(skill.name, skill.handler) if skill.handler else None
            tools = _file_reader_for(skill)
            instructions = skill.instructions
            if skill.folder is not None and tools:
                instructions = _with_folder(instructions, skill.folder)
            self.loaded[skill.name] = LoadedSkill(skill, handler, tools, instructions)
        self.skills = [loaded.skill for loaded in self.loaded.values()]
        self._router = Router(self.skills)

    def choose(
        self, name: str | None, text: str | None, history: Sequence[Message] = ()
    ) -> LoadedSkill | None:
        """Return the skill called `name`, or without a name, the skill that `text` triggers."""
        if name:
            if name not in self.loaded:
                raise ConfigError(f"no skill is named {name[:80]!r}{suggest(name, self.loaded)}")
            return self.loaded[name]
        if not self.skills:
            return None
        if text is None:
            # A continued request keeps the limits and tools of the skill that it began under.
            text = last_request(history)
        routed = self._router.route(text)
        return self.loaded[routed.name] if routed else None

    def seems_forced(self, name: str, messages: Sequence[Message]) -> bool:
        """Infer whether the skill `name` was forced, for a saved result that does not record it.

        It must have been, if the last request in `messages` does not trigger it.
        """
        routed = self.choose(None, None, messages)
        return name in self.loaded and not (routed and routed.skill.name == name)

    def kept(self, forced: str, text: str | None, remedy: str) -> str | None:
        """Return the skill to force on the next request of a conversation that had one forced.

        A forced skill carries over because it may forbid tools, and the wording of a later request
        must not be able to lift that. If the agent no longer has the skill, this raises
        `ConfigError`, whose message ends with `remedy`.
        """
        if forced not in self.loaded:
            raise ConfigError(
                f"the history was saved under the skill {forced[:80]!r}, which this agent does "
                f"not have; restore it, {remedy}"
            )
        # A fixed answer does not carry over, since it would be the reply to every later question.
        return None if text is not None and self.loaded[forced].skill.answer else forced

    def as_tools(self, evaluate: Evaluate, taken: Collection[str]) -> list[Tool]:
        """Make the tools with which the model starts skills. `taken` has the names in use."""
        offered = [skill for skill in self.skills if skill.offered and not skill.triggers]
        if len(offered) > MAX_SKILL_TOOLS:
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

    def check_tool_names(self, known: Collection[str]) -> None:
        """Check the tools that the skills name against the `known` tools of the agent.

        A likely typo in `disallowed_tools` raises `ConfigError`, because the tool that was meant
        would stay allowed. An unknown name in `allowed_tools` allows nothing, so it only warns.
        """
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


def _report_duplicate(skill: Skill, first: Skill) -> None:
    """Warn about a duplicate name, or raise `ConfigError` unless both skills are from folders.

    Collections of skills often overlap, but a duplicate in Python code is a mistake.
    """
    if not (skill.folder and first.folder):
        where = f", in {folder}" if (folder := skill.folder or first.folder) else ""
        raise ConfigError(f"two skills are named {skill.name}{where}")
    logger.warning(
        "two skills are named %s: the one in %s is used, and not the one in %s",
        skill.name,
        first.folder,
        skill.folder,
    )


class _HandlerTool(Tool):
    """Wraps a skill's handler so that it runs like a tool. The model never sees this tool."""

    def __init__(self, skill: str, handler: Handler) -> None:
        super().__init__("handler", "", {})
        self._handler = handler
        self._threads = None if is_async(handler) else Threads(skill, DEFAULT_THREADS)

    def bind(self, arguments: dict[str, Any]) -> Any:
        return arguments

    async def invoke(self, bound: str, ctx: LoopContext) -> str | None:
        if self._threads:
            value = await self._threads.run(lambda: self._handler(bound, ctx))
        else:
            value = self._handler(bound, ctx)
        if inspect.isawaitable(value):
            value = await value
        text = "" if value is None else redact(render(value))
        return text if text.strip() else None


class _AnySkillTool(SubAgentTool):
    """One tool for many skills, which takes the name of a skill as an argument."""

    def __init__(self, skills: list[Skill], evaluate: Evaluate) -> None:
        self._signature = Signature(_use_skill_signature, "use_skill")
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


def _use_skill_signature(name: str, task: str) -> None:
    """Never called. `_AnySkillTool` takes its parameters from this function."""


# A skill's folder.


def _file_reader_for(skill: Skill) -> tuple[Tool, ...]:
    """Return a tool that reads the skill's folder, if it has any files besides `SKILL.md`."""
    if skill.folder is None:
        return ()
    files = list(islice(_files_in(skill.folder), _MAX_LISTED_FILES))
    if not files:
        return ()
    reader = file_reader(skill.folder).renamed(READER_NAME)
    reader.description = f"Read one of this skill's files: {one_line(', '.join(files), 4000)}"
    return (reader,)


def _files_in(folder: str) -> Iterable[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        for name in sorted(names):
            path = Path(parent, name).relative_to(folder).as_posix()
            if not name.startswith(".") and path.lower() != "skill.md":
                yield path


def _with_folder(instructions: str, folder: str) -> str:
    """Add the path of a skill's folder to its instructions.

    A skill refers to its files by relative paths, such as `scripts/fill.py`, but the shell starts
    in the user's folder.
    """
    path = encodable(os.path.abspath(folder))
    instructions = _FOLDER_PLACEHOLDER.sub(lambda _: path, instructions)
    return f"{instructions}\n\n{_NOTE_START}{path}{_NOTE_END}".lstrip()


def without_folder(system: str) -> str:
    """Undo `_with_folder`, so that a cassette matches wherever the skill is installed."""
    if not (found := _FOLDER_NOTE.search(system)):
        return system
    return _FOLDER_NOTE.sub("", system).replace(found[1], "{baseDir}").lstrip("\n")


# Routing by triggers.


class Router:
    """Finds the skill that a request's text triggers.

    The triggers are kept in a trie of words, so the cost depends on the length of the request and
    not on the number of skills.
    """

    def __init__(self, skills: Iterable[Skill]) -> None:
        self._root = _TrieNode()
        for skill in skills:
            for trigger in skill.triggers:
                node = self._root
                for word in words(trigger):
                    node = node.next.get(word) or node.next.setdefault(word, _TrieNode())
                if node is self._root:
                    raise ConfigError(f"skill {skill.name}: a trigger is empty")
                if not node.skills or node.skills[-1] is not skill:
                    node.skills.append(skill)

    def route(self, text: str) -> Skill | None:
        """Return the skill with the most triggers in `text`, if any has one.

        A tie goes to the skill whose triggers matched the most words, and then to the first name.
        """
        if not self._root.next:
            return None
        found = words(text[:ROUTED_CHARS])
        # The node of each trigger that occurs in the text, with its length in words.
        matched: dict[_TrieNode, int] = {}
        for start, word in enumerate(found):
            node, end = self._root.next.get(word), start + 1
            while node is not None:
                if node.skills:
                    matched[node] = end - start
                node, end = node.next.get(found[end]) if end < len(found) else None, end + 1
        # The counts of triggers and words are negated, so that the best skill sorts first.
        ranks: dict[str, tuple[int, int, str, Skill]] = {}
        for node, length in matched.items():
            for skill in node.skills:
                rank = ranks.get(skill.name, (0, 0))
                ranks[skill.name] = rank[0] - 1, rank[1] - length, skill.name, skill
        return min(ranks.values())[3] if ranks else None


class _TrieNode:
    def __init__(self) -> None:
        self.next: dict[str, _TrieNode] = {}
        # The skills that have a trigger which ends at this node.
        self.skills: list[Skill] = []


def words(text: str) -> list[str]:
    """Split text into normalized, lower-case words, for matching triggers.

    Each punctuation mark or symbol is a word. So is each letter of a script that has no spaces,
    which lets a trigger in such a script match anywhere.
    """
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    # Normalization can turn one character into eighteen, so the length is limited again.
    folded = unicodedata.normalize("NFKC", _LONG_NON_WORD_RUN.sub(r"\g<0> ", text))[
        :_MAX_FOLDED_CHARS
    ]
    folded = unicodedata.normalize("NFKC", folded.casefold())
    # Turkish has a dotted and a dotless i, which changing case confuses, so both match "i".
    folded = folded.replace("i\u0307", "i").replace("\u0131", "i").translate(_APOSTROPHES)
    found: list[str] = []
    in_word = False
    for char in folded:
        role = _role_of(char)
        if (role == "mark" and found) or (role == "letter" and in_word):
            found[-1] += char
        elif role != "invisible":
            in_word = role == "letter"
            if role != "space":
                found.append(char)
    return found


@lru_cache(maxsize=8192)
def _role_of(char: str) -> Literal["letter", "mark", "space", "invisible", "alone"]:
    """Classify a character for `words`. An "alone" character is a word by itself."""
    kind = unicodedata.category(char)
    if kind == "Cf" or "\ufe00" <= char <= "\ufe0f":
        return "invisible"
    if kind[0] == "M":
        return "mark"
    if (kind[0] in "LN" or char == "_") and not any(a <= char <= z for a, z in _UNSPACED_SCRIPTS):
        return "letter"
    return "space" if char.isspace() else "alone"
