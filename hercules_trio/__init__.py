"""A runtime for LLM agents on Trio: every request ends on time, within budget, with a result.

Start with `Agent`, give it tools made with `tool`, and call `Agent.handle` to get a `Result`. The
models are in `hercules_trio.models` and the built-in tools in `hercules_trio.tools`. Programs that
do not use Trio have their own `Agent` in `hercules_trio.aio` and `hercules_trio.sync`.
"""

# This decides where the imports below may be found, so it has to come first.
from ._util import import_path as _import_path  # noqa: F401

# isort: split
from typing import TYPE_CHECKING

from ._agent.agent import Agent
from ._agent.stream import EventStream
from ._history import dump_history, load_history
from ._limits.context import LoopContext
from ._model import Model, ModelError, ModelReply, ModelRequest, ToolSpec
from ._skills import Skill
from ._tool.decorator import tool
from ._tool.tool import Answer, Deny, Hooks, Pause, Policy, Tool, Toolset, Wait
from ._types.account import Account
from ._types.attachment import Attachment
from ._types.errors import FleetError, RunInUse, StoreError, ToolError
from ._types.limits import AgentConfig, BoundedExecutionOptions, Limits, StopReason
from ._types.messages import (
    AssistantMessage,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from ._types.prices import Prices
from ._types.result import ErrorInfo, PendingCall, Result, Step, TokenUsage, Usage
from ._util.errors import ConfigError
from .events import Event

if TYPE_CHECKING:
    from ._fleet.fleet import Fleet
    from ._store.store import Store
    from ._types.details import PausedCall, RunDetails, RunInfo
else:

    def __getattr__(name: str) -> object:
        """Import the store and the fleet on first use, so that other programs start faster."""
        if name == "Fleet":
            from ._fleet.fleet import Fleet

            return Fleet
        if name == "Store":
            from ._store.store import Store

            return Store
        if name not in ("PausedCall", "RunDetails", "RunInfo"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._types import details

        return getattr(details, name)


__all__ = [
    "Account",
    "Agent",
    "AgentConfig",
    "Answer",
    "AssistantMessage",
    "Attachment",
    "BoundedExecutionOptions",
    "ConfigError",
    "Deny",
    "ErrorInfo",
    "Event",
    "EventStream",
    "Fleet",
    "FleetError",
    "Hooks",
    "Limits",
    "LoopContext",
    "Message",
    "Model",
    "ModelError",
    "ModelReply",
    "ModelRequest",
    "Pause",
    "PausedCall",
    "PendingCall",
    "Policy",
    "Prices",
    "Result",
    "RunDetails",
    "RunInUse",
    "RunInfo",
    "Skill",
    "Step",
    "StopReason",
    "Store",
    "StoreError",
    "SystemMessage",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolMessage",
    "ToolSpec",
    "Toolset",
    "Usage",
    "UserMessage",
    "Wait",
    "dump_history",
    "load_history",
    "tool",
]
