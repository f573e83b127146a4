"""Runs the user's code that has to come before a run: `deps_from`, and the hooks for what is sent.

A request's text is in its run's first record, and a sent message or an answer goes to the store
straight away. Their hooks therefore cannot run in the loop. They run here, under a placeholder for
the run's scope, so that they count against its deadline and stop when it is cancelled.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._context.history import NO_HISTORY, indexed
from .._limits.budget import Budget
from .._limits.scope import NEVER, RunScope
from .._run.context import Setup, run_of
from .._run.hooks import HookHost, call_in, context_for, hooks_named, names_of, passed
from .._run.journal import Journal
from .._run.loop import Run
from .._run.state import Request, RunState, metadata_of
from .._tool.tool import Deny, Hooks
from .._types.labels import inherited_metadata
from .._types.messages import HookName
from .._util.errors import ConfigError
from .._util.secrets import redact
from .._util.text import one_line
from .._util.trio_helpers import open_plain_nursery
from .arguments import Arguments, checked_text
from .runtime import AgentRuntime

T = TypeVar("T")

# A caller's `cancel_scope` can be entered only once, and the run needs it. So here it is polled.
_POLL_SECONDS = 0.02

_HOOK_FOR: dict[str, HookName] = {
    "user": "on_input",
    "system": "on_input",
    "assistant": "on_reply",
    "tool": "on_observation",
}
_BLOCKED = "[This message was blocked.]"


class StoppedEarly(ConfigError):
    """The time ran out, or the call was cancelled, while `deps_from` or a hook was running."""


class Callbacks(Struct, eq=False):
    """Calls the user's functions for one request. Each method may raise `StoppedEarly`."""

    runtime: AgentRuntime
    scope: RunScope
    metadata: dict[str, str]
    run_id: str | None
    deps: Any = None

    async def load_deps(self) -> None:
        """Set `deps` from the metadata, unless it was given or the agent has no `deps_from`."""
        if self.deps is not None or (function := self.runtime.deps_from) is None:
            return
        context = context_for(self._host(), self.scope)
        try:
            self.deps = await self._run(partial(call_in, context, function, self.metadata.copy()))
        except StoppedEarly:
            raise
        except Exception as error:
            cause = one_line(redact(f"{type(error).__name__}: {error}"), 500)
            raise ConfigError(f"deps_from raised {cause}") from error

    async def through_hooks(self, name: HookName, hooks: Sequence[Hooks], text: str) -> str | Deny:
        new_context = partial(context_for, self._host(), self.scope)
        return await self._run(partial(passed, text, name, hooks, new_context))

    def _host(self) -> HookHost:
        budget = Budget.under(None, self.runtime.preview().limits)
        return HookHost(budget, self.deps, known_metadata=self.metadata, known_run_id=self.run_id)

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        scope, outcome = self.scope, list[T]()

        async def cancel_if_asked() -> None:
            while not scope.is_cancelled_on_purpose():  # noqa: ASYNC110
                await trio.sleep(_POLL_SECONDS)
            scope.cancel(scope.now())

        try:
            with trio.move_on_at(scope.deadline) as timer:
                scope.use_cancel_scope(timer)
                async with open_plain_nursery() as nursery:
                    nursery.start_soon(cancel_if_asked)
                    try:
                        outcome.append(await work())
                    finally:
                        nursery.cancel_scope.cancel()
        finally:
            scope.close()
        if not outcome or scope.interruption() or scope.stopped_at != NEVER:
            raise StoppedEarly("it was stopped, or ran out of time, in deps_from or in a hook")
        return outcome[0]


def has_text_for_hooks(arguments: Arguments, setup: Setup) -> bool:
    """Whether `prepared` may change what the caller has sent."""
    return bool(setup.hooks) and (arguments.check_history or setup.has_hook("on_input"))


async def prepared(
    runtime: AgentRuntime,
    arguments: Arguments,
    setup: Setup,
    scope: RunScope,
    run_id: str | None,
    *,
    is_resumed: bool = False,
) -> Arguments:
    """Return a request's arguments with its `deps` made, and its text passed through `on_input`."""
    outer, metadata = run_of(arguments.parent), arguments.metadata or {}
    if outer is not None:
        metadata = inherited_metadata(metadata_of(outer.state), metadata)
    callbacks = Callbacks(runtime, scope, metadata, run_id, arguments.deps)
    if arguments.deps is None and runtime.deps_from is not None and not arguments.metadata:
        # A run that the agent nests in its own, as `delegate` does, must act for the same user.
        own = outer
        while own is not None and own.setup.agent is not setup.agent:
            own = own.outer
        callbacks.deps = own.deps if own else None
    await callbacks.load_deps()
    arguments = replace(arguments, deps=callbacks.deps, began_at=scope.start)
    if callbacks.deps is None and outer is not None:
        callbacks.deps = outer.deps
    if arguments.check_history and setup.hooks and not is_resumed:
        arguments = await _with_checked_history(callbacks, arguments, setup.hooks)
    if is_resumed or arguments.text is None or not setup.has_hook("on_input"):
        return arguments
    text = await callbacks.through_hooks("on_input", setup.hooks, arguments.text)
    if isinstance(text, Deny):
        return without_input(arguments, text.reason)
    return replace(arguments, text=checked_text(text, "the text from on_input"))


async def _with_checked_history(
    callbacks: Callbacks, arguments: Arguments, hooks: Sequence[Hooks]
) -> Arguments:
    """Pass the instructions and each message of the history through the hook for its kind.

    A client sends a denied message again with each later turn, so such a message is replaced and
    does not stop the request.
    """
    history, instructions = [], arguments.instructions
    for message in () if arguments.is_history_stored else arguments.history:
        if message.content:
            # The client has written all of it, and could otherwise avoid `on_input` by its role.
            name = (
                _HOOK_FOR[message.role]
                if hooks_named(_HOOK_FOR[message.role], hooks)
                else "on_input"
            )
            text = await callbacks.through_hooks(name, hooks, message.content)
            if isinstance(text, Deny):
                message = replace(message, attachments=()) if message.attachments else message
            message = replace(message, content=_BLOCKED if isinstance(text, Deny) else text)
        history.append(message)
    checked = indexed(history) if history else arguments.history
    arguments = replace(arguments, history=checked, check_history=False)
    if not instructions:
        return arguments
    text = await callbacks.through_hooks("on_input", hooks, instructions)
    if isinstance(text, Deny):
        return without_input(replace(arguments, instructions=None), text.reason)
    return replace(arguments, instructions=text)


async def start_after_callbacks(
    runtime: AgentRuntime,
    arguments: Arguments,
    setup: Setup,
    journal: Journal,
    earlier: RunState | None,
) -> Run:
    """`AgentRuntime.start` for a run that is nested or not stored, with `prepared` before it."""
    run_id, text = journal.writer.run_id if journal.writer else None, arguments.text
    checks_history = arguments.check_history
    with runtime.placeholder_scope(arguments, setup) as scope:
        try:
            arguments = await prepared(
                runtime, arguments, setup, scope, run_id, is_resumed=earlier is not None
            )
        except StoppedEarly as stop:
            arguments = replace(without_input(arguments, str(stop)), began_at=scope.start)
    # The text may have triggered a skill, and the instructions are part of the setup.
    if earlier is None and (arguments.text != text or checks_history):
        setup = runtime.setup_for(arguments)
    run = runtime.start(arguments, setup, journal, earlier)
    if scope.stopped_at != NEVER:
        run.context.scope.cancel(scope.stopped_at)
    return run


def without_input(arguments: Arguments, reason: str) -> Arguments:
    """The arguments of a run that stops at once, and keeps nothing of what the user sent."""
    if arguments.check_history:
        arguments = replace(arguments, history=NO_HISTORY, instructions=None)
    return replace(arguments, text=None, attachments=(), blocked=reason)


def check_has_hooks(run_id: str, request: Request, setup: Setup) -> None:
    """Refuse to add to a run without the hooks that it has, which would let any text through."""
    if lacking := [name for name in request.hooks if name not in names_of(setup.hooks)]:
        raise ConfigError(
            f"the run {run_id!r} has the hook {lacking[0]}, so only an agent that has one can go "
            "on with it or send to it"
        )
