"""The interface between the runtime and everything that a model can call.

The runtime calls a `Tool` in two stages. `bind` validates the model's arguments, and then, if the
policies and the budget allow the call, `invoke` does the work. A `Toolset` supplies tools that are
known only after something has been opened, and `Owner` collects what an agent must keep open.

This module also has the tools that run sub-agents, the types of policies, approvals, waits and
hooks, and the rules for the names of tools.
"""

import copy
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import count
from typing import Any, Protocol, Self, TypeVar

from msgspec import Struct

from .._limits.context import LoopContext
from .._model import ModelEntry, ToolSpec
from .._resource import Resource
from .._schema.json_schema import checker_for
from .._schema.json_values import as_json, members_of
from .._types.errors import ToolError
from .._types.limits import AgentConfig, check_amount
from .._types.messages import RUN_SCRIPT, ToolCall
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.text import encodable

ResourceT = TypeVar("ResourceT", bound=Resource)

# Every provider accepts a tool name that matches `TOOL_NAME`.
MAX_NAME_CHARS = 64
TOOL_NAME = re.compile(f"[A-Za-z0-9_-]{{1,{MAX_NAME_CHARS}}}")
_INVALID_CHARACTER = "[^A-Za-z0-9_-]"

# The built-in tool whose `Wait` is a question to the user, and whose `Answer` is their reply.
ASK_USER = "ask_user"
# The built-in tool for whose sake long results are kept.
READ_OUTPUT = "read_output"

_TASK_SCHEMA = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "The task, with all that it needs."}},
    "required": ["task"],
    "additionalProperties": False,
}


class Tool(ABC):
    """Something that a model can call.

    Make one from a function with `@tool`, or subclass this and implement `bind` and `invoke`.
    """

    # A subclass may set these as class attributes, so `__init__` only ever turns them on.
    needs_approval = False
    repeatable = False
    # Whether `invoke` finds its earlier work in the run's records, as a sub-agent does. An
    # unfinished call is then invoked again in its old step, and the work in it is able to pause.
    resumable = False
    # Whether it is known to return `Wait`. The commands give an agent with such a tool a store.
    waits = False

    def __init__(
        self,
        name: str,
        description: str,
        parameters: dict[str, Any],
        *,
        timeout_seconds: float | None = None,
        sequential: bool = False,
        polling: bool = False,
        needs_approval: bool = False,
        repeatable: bool = False,
    ) -> None:
        if not TOOL_NAME.fullmatch(name):
            raise ConfigError(
                f"the tool name {name[:80]!r} must be 1 to 64 ASCII letters, digits, _ or -"
            )
        if timeout_seconds is not None:
            check_amount(f"timeout_seconds of tool {name}", timeout_seconds, above_zero=True)
        if not (isinstance(needs_approval, bool) and isinstance(repeatable, bool)):
            raise ConfigError(
                f"needs_approval and repeatable of tool {name} must be true or false; "
                "to choose call by call, give the agent a policy that returns Pause"
            )
        self.name = name
        self.description = encodable(description)
        self.parameters = parameters
        self.timeout_seconds = timeout_seconds
        self.sequential = sequential
        self.polling = polling
        if needs_approval:
            self.needs_approval = True
        if repeatable:
            self.repeatable = True

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def spec(self) -> ToolSpec:
        """Return the name, description and parameters that are sent to the model."""
        return ToolSpec(self.name, self.description, self.parameters)

    def result_schema(self) -> dict[str, Any] | None:
        """Return the JSON Schema of what `invoke` returns, if it is known.

        It is shown to a model that writes scripts, and is never enforced.
        """
        return None

    def renamed(self, name: str) -> Self:
        """Return a copy of this tool with another name."""
        renamed = copy.copy(self)
        renamed.name = name
        return renamed

    def attach(self, owner: "Owner") -> "Tool":
        """Called by each agent that is given this tool. Return the tool that the agent should use.

        One tool may serve several agents. A tool that needs a resource kept open therefore asks
        `owner` for it, and returns a copy of itself that uses that resource.
        """
        return self

    @abstractmethod
    def bind(self, arguments: dict[str, Any]) -> Any:
        """Validate the model's arguments, and return the value to pass to `invoke`.

        Raising `ToolError` refuses the call, which then does not count against the budget.
        """

    def bound_as_json(self, bound: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the values that the call will run with, as JSON data for policies and approvers.

        `bound` is the result of `bind(arguments)`. By default it is used if it is a dict or a
        struct whose keys are all parameters of the tool. Otherwise `arguments` is used.
        """
        members, names = members_of(bound), self.parameters.get("properties", ())
        has_parameter_keys = members and all(key in names for key in members)
        shown: dict[str, Any] = as_json(members if has_parameter_keys else arguments, arguments)
        return shown

    def runs_as(self) -> str:
        """Tell an approver what kind of tool this is, and where it acts.

        The text is saved when a call is paused. If it is different when the run resumes, the
        approver is asked again.
        """
        # Stored approvals hold this text, so neither it nor any override of it may be reworded.
        return f"a tool of the class {type(self).__name__}"

    @abstractmethod
    async def invoke(self, bound: Any, ctx: LoopContext) -> Any:
        """Do the work and return its value.

        When this is cancelled, it must stop the work or report the work as abandoned.
        """


class SchemaTool(Tool):
    """A tool that runs elsewhere, whose arguments are checked against a given JSON Schema."""

    def __init__(
        self,
        name: str,
        description: str,
        parameters: dict[str, Any],
        **settings: Any,
    ) -> None:
        super().__init__(name, description, parameters, **settings)
        self._check = checker_for(parameters, f"the parameters of tool {name}")

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if problem := self._check(arguments):
            raise ToolError(f"bad arguments: {problem}")
        return arguments


class ExternalTool(SchemaTool):
    """A tool that your own client runs, such as one in a browser. A call pauses the request.

    The pending call has the model's arguments, checked against the JSON Schema `parameters`, and
    takes an `Answer`. The tool is only data, so if it is one of a request's `tools`, it is saved
    with the run. It need not be given to `resume`, and it reaches the workers of a fleet.
    """

    waits = True
    # It has no effect but the pause, so a crash before the pause was saved may simply repeat it.
    repeatable = True

    def __init__(self, name: str, description: str, parameters: dict[str, Any]) -> None:
        super().__init__(name, description, parameters)

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> "Wait":
        return Wait("the client has to run this tool")


class ScriptTool(Tool):
    """What the agent must know of `run_script`, which `tools/_script/` implements."""

    resumable = True

    @abstractmethod
    def spec_among(self, others: Sequence[Tool]) -> ToolSpec:
        """Return its spec for a run in which a script can call `others`."""

    def renamed(self, name: str) -> Self:
        raise ConfigError(f"{RUN_SCRIPT} cannot be renamed")


class Toolset(Resource):
    """A group of tools that are known only once something is open, such as an MCP server.

    An agent opens the toolset and then reads `tools`. If a tool's name clashes with another, the
    agent renames it to `NAME_tool`, where `NAME` is the toolset's `name`. The agent also adds
    `instructions` to its system prompt.
    """

    name: str
    tools: Sequence[Tool] = ()
    instructions = ""
    # Whether some of its tools will need approval. `config/` reads this before the toolset is
    # open, to decide whether the agent needs a store.
    needs_approval = False

    def attach(self, owner: "Owner") -> None:
        """Called by each agent that is given this toolset. It asks the agent to keep it open."""
        owner.hold(self)


def with_toolsets(own: list[Tool], toolsets: list[Toolset]) -> list[Tool]:
    """Add the tools of `toolsets` to an agent's `own`, renaming the added ones that clash."""
    names = Counter(it.name for it in (*own, *(t for toolset in toolsets for t in toolset.tools)))
    taken = set(names)
    tools = list(own)
    for toolset in toolsets:
        for item in toolset.tools:
            if names[item.name] > 1:
                name = name_in_toolset(toolset.name, item.name, taken)
                taken.add(name)
                item = item.renamed(name)
            tools.append(item)
    return tools


class Owner:
    """Collects the resources that one agent must keep open.

    An agent passes its `Owner` to the `attach` method of each tool, toolset, store and fleet.
    """

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self.resources: dict[object, AbstractAsyncContextManager[object]] = {}
        # The resources that are sub-agents, under the same keys.
        self.sub_agents: dict[object, SubAgent] = {}

    def hold(self, resource: AbstractAsyncContextManager[object]) -> None:
        """Keep `resource` open for as long as the agent is open."""
        self.resources[id(resource)] = resource

    def hold_sub_agent(self, agent: Resource, details: "SubAgent") -> None:
        """Keep another agent open. `details` tells this agent about its models and tools."""
        self.hold(agent)
        self.sub_agents[id(agent)] = details

    def shared(self, key: object, make: Callable[[], ResourceT]) -> ResourceT:
        """Return the resource that the agent holds under `key`, calling `make` the first time.

        This is how all the process tools of an agent share one worker pool.
        """
        if key not in self.resources:
            self.resources[key] = make()
        return self.resources[key]  # type: ignore[return-value]


# Sub-agents as tools.


class SubAgent(Protocol):
    """What an agent needs to know about an agent that it uses as a tool. See `AgentRuntime`."""

    needs_opening: bool
    # Its models and fallbacks, including those of its own sub-agents.
    all_models: list[ModelEntry]
    # Whether it, or any sub-agent below it, has tools that are known only once it is open.
    has_toolsets: bool
    has_hooks: bool

    def tool_names(self) -> set[str]: ...

    def gated_names(self) -> set[str]: ...

    def may_need_approval(self) -> bool: ...

    def tool_at(self, route: Sequence[str]) -> "Tool | None": ...

    def hooks_at(self, route: Sequence[str]) -> "tuple[Hooks, ...]": ...


class SubAgentTool(Tool):
    """A tool that does nothing but call `Agent.handle` once.

    Everything that such a call does is in the nested run's records, so an interrupted call can be
    resumed from them.
    """

    resumable = True

    def sub_agent(self) -> SubAgent | None:
        """Return the agent that does the work, or `None` if the calling agent does it itself."""
        return None

    def runs_as(self) -> str:
        return "a sub-agent"

    def result_schema(self) -> dict[str, Any]:
        return {"type": "string"}


class TaskTool(SubAgentTool):
    """A tool whose one argument, `task`, is given to a nested run that ends with the call.

    `Agent.as_tool`, `delegate` and skills all use this class. `sub_agent` holds the two arguments
    of `Owner.hold_sub_agent`, and is `None` if the nested run belongs to the calling agent.
    """

    def __init__(
        self,
        name: str,
        description: str,
        handle: Callable[[str], Awaitable[Result[Any]]],
        *,
        sub_agent: tuple[Resource, SubAgent] | None = None,
        timeout_seconds: float | None = None,
    ) -> None:
        super().__init__(name, description, _TASK_SCHEMA, timeout_seconds=timeout_seconds)
        self._handle = handle
        self._sub_agent = sub_agent

    def sub_agent(self) -> SubAgent | None:
        return self._sub_agent[1] if self._sub_agent else None

    def attach(self, owner: Owner) -> Tool:
        if self._sub_agent is not None:
            owner.hold_sub_agent(*self._sub_agent)
        return self

    def bind(self, arguments: dict[str, Any]) -> str:
        task = arguments.get("task")
        if not isinstance(task, str) or not task.strip() or len(arguments) > 1:
            raise ToolError("bad arguments: give one argument, `task`, as text that is not empty")
        return task

    async def invoke(self, bound: str, ctx: LoopContext) -> str:
        return observation_of(await self._handle(bound))


def observation_of(result: Result[Any]) -> str:
    """Return a nested run's answer. If the run stopped early, raise `ToolError` saying why."""
    if result.stop_reason != "answered":
        raise ToolError(f"stopped with {result.stop_reason}: {result.detail or result.answer}")
    if result.exhausted:
        return f"{result.answer}\n[Answered after running out of: {', '.join(result.exhausted)}]"
    return result.answer


# Policies, approvals, waits and hooks.


class Deny(Struct, frozen=True):
    """A refusal by a policy, a person or a hook. If it is of a call, the model reads `reason`."""

    reason: str


class Pause(Struct, frozen=True):
    """A policy returns this to hold a call until a person decides. The person reads `reason`."""

    reason: str


PolicyResult = Deny | Pause | bool | None
Policy = Callable[[ToolCall, LoopContext], PolicyResult | Awaitable[PolicyResult]]
"""A function, plain or async, that is given each tool call and its context before the call runs.

It returns `None` or `True` to allow the call, a `Pause` to hold it for approval, or a `Deny` to
refuse it. Any other value, or an exception, also refuses the call. The time that a policy takes
counts against the request's deadline.
"""


class Wait(Struct, frozen=True):
    """A tool returns this to pause its request until `resume` brings an `Answer`.

    The tool is not run again. Its `ctx.pending_id` is the id to answer, and whoever lists the
    pending calls reads `reason`.
    """

    reason: str


class Answer(Struct, frozen=True):
    """The outcome of a call that waits. The model reads `value` as if the tool had returned it."""

    value: Any


# What `Agent.resume` takes for a pending call. A dict approves the call with those arguments.
Decision = bool | Deny | dict[str, Any] | Answer

Hook = Callable[[str, LoopContext], str | Deny | Awaitable[str | Deny]]


class Hooks(Struct, frozen=True, kw_only=True):
    """Functions that see text before it is stored, traced, streamed or sent to a model.

    Each takes `(text, ctx)`, is plain or async, and returns the text to use or a `Deny`. One that
    raises, or returns anything else, denies. They apply to sub-agents too, and their time counts
    against the deadline.

    Attributes:
        on_input: For the text of a request, and for each message from `Agent.send`. A denial stops
            the request with `blocked`. It also sees the replies to `ask_user`, as the next does.
        on_observation: For each tool result and each `Answer`. The model reads a denial as an
            error.
        on_reply: For the text of each reply, which is then not streamed until it has passed, and
            for the questions of `ask_user`. A denial stops the request with `blocked`.
    """

    on_input: Hook | None = None
    on_observation: Hook | None = None
    on_reply: Hook | None = None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not ((hook := getattr(self, name)) is None or callable(hook)):
                raise ConfigError(f"the hook {name} must be a function of (text, ctx)")


# Names of tools. Saved transcripts and `allowed-tools` lists hold the names that these functions
# make, and would stop matching if any of the rules changed.


def sanitized_name(name: str) -> str:
    """Replace each character that providers reject with `_`. The name is not shortened."""
    return re.sub(_INVALID_CHARACTER, "_", name)


def name_for_agent(agent: str) -> str:
    """Return the default tool name of an agent. Adjacent invalid characters become one `_`."""
    return re.sub(f"{_INVALID_CHARACTER}+", "_", agent)


def name_for_skill(skill: str) -> str:
    """Name a skill's tool when the skill's name is invalid or taken.

    The checksum keeps apart skills whose names differ only in the parts that are removed.
    """
    stem = re.sub("_+", "_", sanitized_name(skill)).strip("_")[:48]
    return f"skill_{stem}_{zlib.crc32(skill.encode(errors='replace')):08x}"


def name_in_toolset(toolset: str, tool: str, taken: Container[str]) -> str:
    """Return a name that is not `taken`: `toolset_tool`, followed by a number if necessary."""
    name = stem = sanitized_name(f"{toolset}_{tool}")[:MAX_NAME_CHARS]
    numbers = count(2)
    while name in taken:
        name = f"{stem[:58]}_{next(numbers)}"
    return name
