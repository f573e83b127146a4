"""Makes any model's reply fit to join a transcript."""

import msgspec

from .._contracts.model import ModelError, ModelReply
from .._data.messages import ToolCall
from .._data.secrets import redact
from .._data.text import encodable
from .._data.text_calls import leaked_calls
from .setup import Setup

# Saving, sending and validating all recurse, and must not run out of stack on a model's whim.
MAX_ARGUMENT_DEPTH = 64

_encode = msgspec.json.Encoder().encode


def cleaned(reply: ModelReply, setup: Setup) -> ModelReply:
    """`reply`, encodable, without secrets, and with calls written as text read as calls."""
    if not isinstance(reply, ModelReply):
        raise TypeError(f"complete() must return a ModelReply, not {type(reply).__name__}")
    text, calls = reply.text and redact(encodable(reply.text)), reply.tool_calls
    if calls:
        calls = tuple(map(_storable, calls))
    elif (leaked := leaked_calls(text, setup.tools)) and not _is_typed_answer(text, setup):
        text, calls = "", tuple(map(_storable, leaked))
    elif not reply.truncated and (not text or text.isspace()):
        raise ModelError("the model's reply was empty", kind="empty_reply", retryable=True)
    if text is reply.text and calls is reply.tool_calls:
        return reply
    return ModelReply(text, calls, reply.usage, reply.truncated, reply.provider_state)


def _is_typed_answer(text: str, setup: Setup) -> bool:
    """An answer's type may look just like a call."""
    if setup.output is None:
        return False
    try:
        setup.output.read(text)
    except ValueError:
        return False
    return True


def _storable(call: ToolCall) -> ToolCall:
    try:
        encoded = _encode(call).decode()
        if (masked := redact(encoded)) != encoded:
            call = msgspec.json.decode(masked, type=ToolCall)
        if len(encoded) < 2 * MAX_ARGUMENT_DEPTH or _depth(call.arguments) <= MAX_ARGUMENT_DEPTH:
            return call
        problem = f"they nest more than {MAX_ARGUMENT_DEPTH} deep"
    except (TypeError, ValueError, RecursionError) as error:
        problem = str(error)
    return ToolCall(encodable(call.id), encodable(call.name), {}, f"bad arguments: {problem}")


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        depth += 1
        level = [
            child for node in level for child in (node.values() if isinstance(node, dict) else node)
        ]
    return depth
