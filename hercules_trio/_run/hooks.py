"""Passes text through the user's hooks, before anything else sees it.

A hook is not a step, and leaves no record: a record of its input would store the very text that it
is there to remove. For the same reason, a request that a hook makes, such as to a model that judges
the text, is a request of its own and shares only the deadline.

The callers are the places where text enters a run: `_agent/inputs.py` for requests, sent messages
and answers, `user_code.py` for tool results, and `model_step.py` for replies.
"""

import inspect
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, get_args

import msgspec

from .._limits.context import CallContext, LoopContext, RootHost, current_context
from .._limits.scope import BlockScope, Scope
from .._tool.tool import Deny, Hook, Hooks
from .._types.messages import HookName
from .._util.errors import ConfigError, is_failure, leaves
from .._util.log import logger
from .._util.secrets import redact
from .._util.text import encodable, one_line

_MAX_REASON_CHARS = 2000
# A string between JSON's punctuation. The JSON may be in other text, such as a code fence.
_JSON_STRING = re.compile(r'([\[{,:]\s*+)("(?:[^"\\]++|\\.)*+")(?=\s*+[,:\]}])', re.DOTALL)


class HookHost(RootHost, eq=False, kw_only=True):
    """What the `LoopContext` of a hook knows of its request. `deps_from` runs in one too."""

    known_metadata: dict[str, str]
    known_run_id: str | None
    on_abandon: Callable[[str, threading.Event], None] | None = None
    # The functions that are being called, here and in the hooks that led to this request.
    active: tuple[object, ...] = ()

    def metadata(self) -> dict[str, str]:
        return self.known_metadata.copy()

    def run_id(self) -> str | None:
        return self.known_run_id

    def abandon(self, name: str, finished: threading.Event) -> None:
        if self.on_abandon is not None:
            self.on_abandon(name, finished)


def hooks_named(name: HookName, all_hooks: Sequence[Hooks]) -> list[Hook]:
    """The distinct functions for `name`, so that a hook which two agents share runs once."""
    found: list[Hook] = []
    for hooks in all_hooks:
        if (hook := getattr(hooks, name)) is not None and hook not in found:
            found.append(hook)
    return found


def names_of(all_hooks: Sequence[Hooks]) -> tuple[HookName, ...]:
    if not all_hooks:
        return ()
    return tuple(name for name in get_args(HookName) if hooks_named(name, all_hooks))


def context_for(
    host: HookHost, scope: Scope, *, deadline: float | None = None, call_id: str | None = None
) -> CallContext:
    """A context with the limits of `scope`, for one call of a hook.

    It is not registered under `scope`, because a hook may have to check a tool's last output after
    `scope` has stopped. The caller's task must therefore be one that the request can cancel.
    """
    block = BlockScope(
        parent=None,
        stop=scope.stop,
        now=scope.now,
        timeout=scope.timeout,
        start=scope.start,
        deadline=scope.deadline if deadline is None else deadline,
        depth=scope.depth,
        max_depth=scope.max_depth,
    )
    return CallContext(block, host, call_id=call_id)


async def call_in(context: CallContext, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a plain or async function in `context`. Raises `TimeoutError` if that stops it."""
    host, outer = context.host, current_context()
    assert isinstance(host, HookHost)
    earlier = outer.host.active if outer and isinstance(outer.host, HookHost) else ()
    if function in earlier:
        raise ConfigError("it made a request of its own agent, which would never end")
    host.active = (*earlier, function)
    with context:
        value = function(*arguments)
        return await value if inspect.isawaitable(value) else value
    raise TimeoutError


async def passed(
    text: str, name: HookName, all_hooks: Sequence[Hooks], new_context: Callable[[], CallContext]
) -> str | Deny:
    """Give `text` to each hook called `name` in turn, the outermost agent's first.

    A cancellation is raised again. The caller must then discard `text`.

    In JSON, a line break is a backslash and the letter n, which a hook's pattern would take for the
    start of the next word. So hooks see the strings of JSON with their real characters.
    """
    hooks = hooks_named(name, all_hooks)
    if not hooks or "\\" not in text:
        return await _through(hooks, text, name, new_context)
    shown = encodable(_with_json_strings(text, _unescaped))
    outcome = await _through(hooks, shown, name, new_context)
    if isinstance(outcome, Deny) or shown == text:
        return outcome
    return text if outcome == shown else _with_json_strings(outcome, _escaped)


def _with_json_strings(text: str, write: Callable[[str], str]) -> str:
    """Write each string of any JSON in `text` anew, and those of JSON inside such a string."""
    # msgspec does not read strings that have line breaks.
    import json

    def rewritten(found: re.Match[str]) -> str:
        before, string = found.groups()
        if "\\" not in string and string.isprintable():
            return found[0]
        try:
            value: str = json.loads(string, strict=False)
        except ValueError:
            return found[0]
        is_json = value.lstrip().startswith(("{", "["))
        return before + write(_with_json_strings(value, write) if is_json else value)

    return _JSON_STRING.sub(rewritten, text)


def _unescaped(value: str) -> str:
    """Quotes and backslashes stay escaped, so that the string still ends where it did."""
    return '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))


def _escaped(value: str) -> str:
    return msgspec.json.encode(encodable(value)).decode()


async def _through(
    hooks: list[Hook], text: str, name: HookName, new_context: Callable[[], CallContext]
) -> str | Deny:
    for hook in hooks:
        context = new_context()
        try:
            outcome = await call_in(context, hook, text, LoopContext(context))
            if not isinstance(outcome, str | Deny):
                raise TypeError(f"a hook returns text or a Deny, not {type(outcome).__name__}")
        except BaseException as error:
            if not all(is_failure(it) or isinstance(it, SystemExit) for it in leaves(error)):
                raise
            if isinstance(error, TimeoutError) and context.scope.remaining_seconds() == 0:
                return Deny(f"the hook {name} did not return in time")
            logger.error(
                "the hook %s raised an exception, and so denies",
                name,
                exc_info=error,
                extra={"may_quote_unchecked_text": True},
            )
            # The message is left out, because it may quote the text.
            return Deny(f"the hook {name} failed with {type(leaves(error)[0]).__name__}")
        if isinstance(outcome, Deny):
            return Deny(one_line(encodable(redact(str(outcome.reason))), _MAX_REASON_CHARS))
        text = encodable(str.__str__(outcome))
    return text
