"""A runtime for LLM agents on Trio: every request ends on time, within budget, with a result."""

from ._agent import Agent
from ._context import LoopContext
from ._errors import ConfigError, ToolError
from ._function_tool import tool
from ._history import dump_history, load_history
from ._limits import AgentConfig, BoundedExecutionOptions, Limits, StopReason
from ._messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from ._model import Model, ModelError, ModelReply, ModelRequest, ToolSpec
from ._policy import Deny
from ._prices import Prices
from ._result import ErrorInfo, Result, Step, TokenUsage, Usage
from ._skill import Skill
from ._tool import Tool
from .events import Event

__all__ = [
    "Agent",
    "AgentConfig",
    "AssistantMessage",
    "BoundedExecutionOptions",
    "ConfigError",
    "Deny",
    "ErrorInfo",
    "Event",
    "Limits",
    "LoopContext",
    "Message",
    "Model",
    "ModelError",
    "ModelReply",
    "ModelRequest",
    "Prices",
    "Result",
    "Skill",
    "Step",
    "StopReason",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolMessage",
    "ToolSpec",
    "Usage",
    "UserMessage",
    "dump_history",
    "load_history",
    "tool",
]
