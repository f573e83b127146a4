"""The keyword arguments of `handle`, `stream` and `resume`, declared once for all three agents.

The typed dicts give type checkers and editors the names and types. `Arguments` has the defaults,
and carries the checked values through the agent. `takes` puts both into a method's signature and
docstring, for `help` and the reference.

To add an option:

1. Give it a key and a description in one of the typed dicts, usually `StreamOptions`, and a field
   of the same name in `Arguments`. Type hints are not enforced, so check its value in `checked`, or
   in `checked_request` if `resume` does not take it.
2. Read it where it takes effect. That is usually `resolve` in `setup.py`, where you also decide
   whether nested runs inherit it.
3. If a resumed run must remember it, add a field with a default to `Request` in `_run/state.py`,
   and fill that in `AgentRuntime.request_for`. If it changes the answer, compare it in
   `identity.py` too, so that a `run_id` cannot return another request's answer.

`instructions` is an example of all three steps.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar, cast

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import asdict

from .._context.history import NO_HISTORY, History, indexed
from .._history import valid_history
from .._limits.context import CallContext, current_context, is_in_abandoned_call
from .._output import OutputFormat, output_format
from .._run.events import combine_listeners
from .._run.hooks import HookHost
from .._run.records import Blocked, MessageArrived
from .._tool.decorator import tool_from
from .._tool.function import is_async
from .._tool.tool import ExternalTool, Tool, Toolset
from .._types.account import Account, checked_accounts
from .._types.attachment import Attachment, checked_attachments
from .._types.errors import ToolError
from .._types.labels import check_conversation, checked_labels, checked_metadata
from .._types.limits import BoundedExecutionOptions, check_count, check_options
from .._types.messages import Message
from .._types.result import Result
from .._types.view import LastView
from .._util.errors import ConfigError
from .._util.text import encodable
from ..events import Listener

MAX_TEXT_CHARS = 16 * 2**20
_MAX_USER_DATA_BYTES = 4 * 2**20

DepsT = TypeVar("DepsT")
OutputT = TypeVar("OutputT")
# `trio.CancelScope` for the Trio agent, and our own `CancelScope` for the other two.
ScopeT = TypeVar("ScopeT")
MethodT = TypeVar("MethodT", bound=Callable[..., Any])


# The docstrings of these typed dicts are the help text of their keys.


# The options of `handle`, `stream` and `resume` alike.
class _RunOptions(TypedDict, Generic[DepsT, OutputT], total=False):
    """
    deps: Your own object, which tools, the policy and nested runs read as `ctx.deps`.
    on_event: A plain function, or a list of them, that is called with each event, including
        those of nested runs.
    tools: More tools for this request alone. They must not need opening, as MCP servers do.
    accounts: More caps to count against. Where two share a name, the lower applies.
    output_type: A type, or a JSON Schema, that the answer is validated as.
    user_data: Up to 4 MiB of your own JSON data. It is saved if this call begins or continues
        a stored run, and comes back in a watch as a `UserData` event. Nothing else reads it.
    labels: Up to 32 strings by which `store.runs(label=...)` finds the run. They are added if
        this call begins or continues it. They are not inherited, and cannot be read back.
    """

    deps: DepsT | None
    on_event: Listener | Iterable[Listener] | None
    tools: Sequence[Tool | Callable[..., Any]]
    accounts: Iterable[Account]
    output_type: type[OutputT] | dict[str, Any] | None
    user_data: Any
    labels: Iterable[str]


# The options that describe a new request. `handle` and `stream` take them.
class StreamOptions(_RunOptions[DepsT, OutputT], Generic[DepsT, OutputT], total=False):
    """
    history: Earlier messages, such as the `messages` of the last result.
    skill: Forces the skill of that name, here and in the requests that come `after` this
        one. An empty name drops the skill that an earlier request forced.
    instructions: Added to the system prompt, and kept out of the transcript.
    detached: Start an independent request, even during a tool call.
    run_id: The id to store the run under. If the store has it for the same request, that
        run is resumed. If it has it for another request, that is a `ConfigError`.
    after: A result or a run id to take the history from. If that run is paused or
        interrupted, it is first finished as `cancelled`.
    attachments: Pictures, PDFs and text files that go with `text`.
    conversation: Makes the run the next turn of the stored conversation with this id. Only
        its first turn may also have `history` or `after`.
    metadata: Up to 32 pairs of strings, such as the user's id. They are saved, and later
        turns inherit them.
    allowed_tools: The names of the only tools that may be called, at any depth.
    ceiling: Limits that can only lower those of the agent, the skill and `options`.
    max_output_tokens: Lowers the model's cap on the length of each reply in this run.
    check_history: Pass `history` and `instructions` through the hooks too, because they come
        from a client.
    """

    history: Iterable[Message]
    skill: str | None
    instructions: str | None
    detached: bool
    run_id: str | None
    after: Result[Any] | str | None
    attachments: Iterable[Attachment]
    conversation: str | None
    metadata: Mapping[str, str] | None
    allowed_tools: Iterable[str] | None
    ceiling: BoundedExecutionOptions | None
    max_output_tokens: int | None
    check_history: bool


# The options of `handle` and `resume` that make no sense for a stream.
class ResumeOptions(_RunOptions[DepsT, OutputT], Generic[DepsT, OutputT, ScopeT], total=False):
    """
    cancel_scope: A scope that has not been entered. Cancelling it gives a `cancelled` result.
    wait: `False` returns a `queued` result as soon as the run is saved. It then goes on in
        the background, or in the fleet if there is one. This needs a store.
    """

    cancel_scope: ScopeT | None
    wait: bool


# `handle` takes all of the above. Add no keys here, because `takes` would not describe them.
class HandleOptions(
    StreamOptions[DepsT, OutputT],
    ResumeOptions[DepsT, OutputT, ScopeT],
    Generic[DepsT, OutputT, ScopeT],
    total=False,
):
    pass


class Arguments(Struct, kw_only=True):
    """The checked arguments of one call. The options come first, in the order of the signature."""

    history: Sequence[Message] = ()
    skill: str | None = None
    instructions: str | None = None
    deps: Any = None
    on_event: Listener | None = None
    cancel_scope: trio.CancelScope | None = None
    detached: bool = False
    tools: Sequence[Tool] = ()
    run_id: str | None = None
    after: Result[Any] | str | None = None
    accounts: tuple[Account, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    wait: bool = True
    output_type: Any = None
    conversation: str | None = None
    metadata: dict[str, str] | None = None
    allowed_tools: frozenset[str] | None = None
    ceiling: BoundedExecutionOptions | None = None
    max_output_tokens: int | None = None
    check_history: bool = False
    user_data: Any = None
    labels: tuple[str, ...] = ()

    text: str | None = None
    options: BoundedExecutionOptions | None = None
    # The remaining fields are worked out from the others, and from where the call is made.
    output: OutputFormat | None = None
    # The tool call or the `LoopContext` block that the run is nested in.
    parent: CallContext | None = None
    # Whether `history` is that of a stored run, and so has been through the hooks.
    is_history_stored: bool = False
    # The view that the request in `after` ended with.
    last_view: LastView | None = None
    # The skill that the request in `after` triggered, if this call continues that request.
    continued_skill: str | None = None
    # The accounts given to `resume`. They replace those of the same names, and so can raise caps.
    lifted: tuple[Account, ...] = ()
    # The record of the message that was given to `resume`, once it has been through the hooks.
    message: MessageArrived | Blocked | None = None
    # Who has made the decisions that were given to `resume`.
    decided_by: str | None = None
    # Why `on_input` has denied the request. Its text and attachments have then been removed.
    blocked: str | None = None
    # When the request's clock started, if `deps_from` or a hook ran before its run began.
    began_at: float | None = None
    # Whether any option was given that may affect the run's `Setup`.
    has_setup_options: bool = False

    def take_history_from_result(self) -> None:
        """If `after` is a `Result`, check its messages and make them the history.

        This is left until it is needed, because a store usually has those messages already.
        """
        if isinstance(self.after, Result) and not self.history:
            self.history = History(valid_history(self.after.messages or ()))
            self.last_view = self.after.view

    def can_use_cached_setup(self) -> bool:
        """Whether the setup depends on nothing but the limits in `options`."""
        return not (
            self.has_setup_options
            or self.parent
            or self.output
            or (self.history and indexed(self.history).system_texts)
        )


# `resolve` does not need these options. Any other, including a new one, bypasses the cached setup.
_NOT_IN_SETUP = {
    *("history", "deps", "on_event", "cancel_scope", "detached"),
    *("run_id", "after", "attachments", "wait", "conversation", "metadata"),
    *("max_output_tokens", "check_history", "user_data", "labels"),
}


def check_names(method: str, keywords: Mapping[str, object], declared: Any) -> None:
    """Refuse a keyword that the typed dict `declared` lacks, as Python itself would."""
    if keywords and not declared.__optional_keys__.issuperset(keywords):
        unknown = next(name for name in keywords if name not in declared.__optional_keys__)
        raise TypeError(f"{method}() got an unexpected keyword argument {unknown!r}")


def checked(keywords: Mapping[str, Any]) -> Arguments:
    """Check and convert the options that `handle` and `resume` share."""
    arguments = Arguments(**keywords)
    if arguments.on_event is not None:
        arguments.on_event = checked_listener(arguments.on_event)
    arguments.tools = _checked_tools(arguments.tools) if arguments.tools else ()
    arguments.accounts = checked_accounts(arguments.accounts) if arguments.accounts else ()
    if arguments.output_type is not None:
        arguments.output = output_format(arguments.output_type)
    arguments.labels = checked_labels(arguments.labels) if arguments.labels else ()
    if arguments.user_data is not None:
        arguments.user_data = _checked_user_data(arguments.user_data)
    for name in keywords.keys() - _NOT_IN_SETUP:
        arguments.has_setup_options |= getattr(arguments, name) not in (None, ())
    return arguments


def checked_request(
    text: str | None, options: BoundedExecutionOptions | None, keywords: Mapping[str, Any]
) -> Arguments:
    """Check and convert all the arguments of `handle`."""
    arguments = checked(keywords) if keywords else Arguments()
    history, after = arguments.history, arguments.after
    if options is not None:
        check_options(options)
    if after is not None and (history or not isinstance(after, Result | str)):
        raise ConfigError("after must be a Result or a run id, and takes the place of history")
    arguments.history = History(valid_history(history)) if history else NO_HISTORY
    if text is not None:
        text = checked_text(text, "the request")
    elif arguments.attachments:
        raise ConfigError("attachments need a text to go with")
    elif not isinstance(after, str) and arguments.conversation is None:
        arguments.take_history_from_result()
        check_can_continue(arguments.history)
    arguments.text, arguments.options = text, options
    arguments.parent = None if arguments.detached else context_to_join()
    given = arguments.attachments
    arguments.attachments = checked_attachments(given) if given else ()
    if arguments.instructions:
        arguments.instructions = checked_text(arguments.instructions, "instructions")
    if arguments.conversation is not None:
        check_conversation(arguments.conversation)
    if arguments.metadata is not None:
        arguments.metadata = checked_metadata(arguments.metadata) or None
    if arguments.allowed_tools is not None:
        arguments.allowed_tools = checked_tool_names(arguments.allowed_tools, "allowed_tools")
    if arguments.ceiling is not None:
        check_options(arguments.ceiling)
    if arguments.max_output_tokens is not None:
        check_count("max_output_tokens", arguments.max_output_tokens, least=1)
    return arguments


def check_can_continue(history: Sequence[Message]) -> None:
    """A request without a text needs a history to continue."""
    if len(history) == len(indexed(history).system_texts):
        raise ConfigError("there is nothing to continue: give a text, or a history")


def checked_listener(on_event: Listener | Iterable[Listener] | None) -> Listener | None:
    """Return one listener for whatever was given as `on_event`."""
    if on_event is None:
        return None
    is_list = isinstance(on_event, Iterable) and not callable(on_event)
    given: list[Any] = list(cast(Any, on_event)) if is_list else [on_event]
    for listener in given:
        if not callable(listener):
            raise ConfigError("on_event must be a function, or a list of functions")
        if is_async(listener):
            raise ConfigError("on_event must be a plain function; Agent.stream is the async way")
    return combine_listeners(*given) if is_list else cast(Listener, on_event)


def checked_tool_names(given: Iterable[str], what: str) -> frozenset[str]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        names = list(given)
        if all(isinstance(name, str) and name for name in names):
            return frozenset(names)
    raise ConfigError(f"{what} must be a list of the names of tools")


def checked_text(text: str, what: str) -> str:
    if not isinstance(text, str):
        raise ConfigError(f"{what} must be text, not {type(text).__name__}")
    if len(text) > MAX_TEXT_CHARS:
        raise ConfigError(f"{what} has more than {MAX_TEXT_CHARS} characters")
    return encodable(text)


def _checked_tools(given: Iterable[Tool | Callable[..., Any]]) -> list[Tool]:
    """A request's tools cannot include a server, since the agent has already opened its own."""
    items = list(given)
    if server := next((item for item in items if isinstance(item, Toolset)), None):
        raise ConfigError(f"{server!r} cannot be one of a request's tools: give it to the Agent")
    return [tool_from(item) for item in items]


def split_tools(tools: Sequence[Tool]) -> tuple[list[Tool], list[Tool]]:
    """Separate a request's tools that are code from those that are only data, and can be saved."""
    external: list[Tool] = [tool for tool in tools if type(tool) is ExternalTool]
    return [tool for tool in tools if type(tool) is not ExternalTool], external


def _checked_user_data(given: Any) -> Any:
    """Return a copy, as a store would give it back."""
    try:
        encoded = msgspec.json.encode(given)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"user_data must be JSON data: {error}") from None
    if len(encoded) > _MAX_USER_DATA_BYTES:
        raise ConfigError(f"user_data is larger than {_MAX_USER_DATA_BYTES >> 20} MiB")
    return msgspec.json.decode(encoded)


def context_to_join() -> CallContext | None:
    """The tool call or `LoopContext` block that the calling code is in, unless that is a hook."""
    # An abandoned thread has no open context, so its request would escape the policy and budget.
    if is_in_abandoned_call():
        raise ToolError("this call has been stopped, so it can start no more requests")
    context = current_context()
    if context is not None and isinstance(context.host, HookHost):
        return None
    # A thread inherits the context that started it, but cannot share scopes with another Trio run.
    if context is not None and not context.scope.is_in_this_trio_run():
        raise RuntimeError(
            "this trio.run was started inside a request of another: call handle through "
            "trio.from_thread.run to join that request, or pass detached=True"
        )
    return context


def takes(declared: Any, scope_type: type = trio.CancelScope) -> Callable[[MethodT], MethodT]:
    """Show the options in `declared` in place of a method's `**keywords`.

    They are added to its signature, and to the `Args:` section that must end its docstring. The
    method itself is not wrapped. `scope_type` is the class that its `cancel_scope` must have.
    """
    defaults, types = asdict(Arguments()), dict(declared.__annotations__)
    if "cancel_scope" in types:
        types["cancel_scope"] = scope_type | None
    options = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=types[name]
        )
        for name in sorted(types, key=list(defaults).index)
    ]
    groups = (StreamOptions, _RunOptions, ResumeOptions)
    described = [it.__doc__ or "" for it in groups if it.__annotations__.keys() <= types.keys()]
    lines = "\n".join(map(inspect.cleandoc, described)).splitlines()

    def decorate(method: MethodT) -> MethodT:
        signature = inspect.signature(method)
        *own, _keywords = signature.parameters.values()
        method.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
        method.__doc__ = "\n    ".join([inspect.cleandoc(method.__doc__ or ""), *lines])
        return method

    return decorate
