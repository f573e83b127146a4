"""The hook that sees each tool call before it runs."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from .._bounds.context import LoopContext
from .._data.messages import ToolCall


class Deny(Struct, frozen=True):
    """A refusal, by a policy or a person. The model reads `reason`."""

    reason: str


class Pause(Struct, frozen=True):
    """A policy returns this to hold a call for a person's decision. They read `reason`."""

    reason: str


# `None` and `True` allow the call, and a `Pause` holds it. Anything else denies it, and so does an
# exception.
Verdict = Deny | Pause | bool | None
Policy = Callable[[ToolCall, LoopContext], Verdict | Awaitable[Verdict]]
"""A function, plain or async, that is given each tool call and its context before the call runs.

It returns `None` or `True` to allow the call, a `Pause` to hold it, or a `Deny`. Any other value
denies it, and so does an exception. Its time counts against the request's deadline.
"""

# What `Agent.resume` takes for a pending call. A dict approves it with those arguments.
Decision = bool | Deny | dict[str, Any]
