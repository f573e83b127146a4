"""`Turn`: what a client asks for, whichever protocol it speaks, and the helpers that read it.

All three protocols put their messages into the form of Chat Completions, because the library's
`load_history` reads that. It takes pictures and files only as data, and never fetches a URL.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict

from .. import (
    Answer,
    Attachment,
    BoundedExecutionOptions,
    ConfigError,
    Deny,
    Message,
    ToolMessage,
    load_history,
)
from ..tools import ExternalTool
from ._access import bad_request

T = TypeVar("T")
Decision = bool | Deny | dict[str, Any] | Answer

# How the ids begin that a client's history is given for the calls of the agent's own tools.
OWN_CALL = "own_"
MAX_TOOLS = 128
MAX_ID_CHARS = 200
# Decoding cannot be interrupted, and its time depends on the number of values more than on bytes.
MAX_PUNCTUATION = 1_000_000
# A body that only just decodes could still overflow the stack of whatever handles it next.
MAX_DEPTH = 100
_QUICK_BYTES = 2**15


class Turn(Struct, kw_only=True):
    """One request of a client."""

    # If the server keeps the history, these are only the new messages.
    messages: list[Message]
    # The client's decisions on pending calls, under the ids that it was given for them.
    decisions: dict[str, Decision] = field(default_factory=dict)
    # The response or the conversation that it follows. With neither, the client keeps the history.
    previous: str | None = None
    conversation: str | None = None

    instructions: str | None = None
    tools: Sequence[ExternalTool] = ()
    allows_tools: bool = True
    schema: dict[str, Any] | None = None
    ceiling: BoundedExecutionOptions | None = None
    max_output_tokens: int | None = None
    # The client's name for its own user, which keeps equal histories of two users apart.
    user: str | None = None
    # Whether the run goes on once the client has gone.
    outlasts_client: bool = False
    # What the protocol needs again when the response is read later.
    echo: dict[str, Any] = field(default_factory=dict)

    # A digest of the whole request, and the key under which the client may repeat it.
    digest: str = ""
    key: str | None = None
    # How many times the client says that it has tried before, if it counts its tries.
    retries: int | None = None
    # This goes into every digest of the client's text. Otherwise anyone who has the store could
    # find out what a hook has masked, by guessing until the digest fits.
    secret: str = ""

    def has_own_history(self) -> bool:
        return self.previous is None and self.conversation is None

    def end_of_last_reply(self) -> int:
        """The index after the assistant's last message, or 0 if it has not spoken."""
        end = len(self.messages)
        while end and self.messages[end - 1].role != "assistant":
            end -= 1
        return end

    def new_messages(self) -> list[Message]:
        """What the user has said since the assistant last spoke."""
        return [it for it in self.messages[self.end_of_last_reply() :] if it.role == "user"]

    def all_instructions(self) -> list[str]:
        system = (it.content for it in self.messages if it.role == "system")
        return [text for text in (self.instructions, *system) if text]

    def limits(self) -> dict[str, float]:
        """Each limit that the request sets, by its name."""
        given = asdict(self.ceiling) if self.ceiling else {}
        given["max_output_tokens"] = self.max_output_tokens
        return {name: value for name, value in given.items() if type(value) in (int, float)}


def joined(messages: Iterable[Message]) -> tuple[str, list[Attachment]]:
    """Make one text, and one list of attachments, of several messages."""
    listed = list(messages)
    text = "\n\n".join(message.content for message in listed if message.content)
    return text, [item for message in listed for item in message.attachments]


def digest_of(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:40]


async def parsed(read: Callable[[], T], size: int) -> T:
    """Call `read`, which reads a body of this size. A large one must not hold up the event loop."""
    return read() if size <= _QUICK_BYTES else await anyio.to_thread.run_sync(read)


def read_json(body: bytes) -> dict[str, Any]:
    """Decode a request's body. Keys whose value is `null` count as absent."""
    if len(body) > MAX_PUNCTUATION and sum(map(body.count, (b",", b"[", b"{"))) > MAX_PUNCTUATION:
        raise bad_request(f"the body has more than {MAX_PUNCTUATION:,} commas and brackets")
    try:
        found = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise bad_request(f"the body is not a JSON object in UTF-8: {error}") from None
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH and _is_too_deep(found):
        raise bad_request(f"the body is nested more than {MAX_DEPTH} levels deep")
    return without_nulls(found)


def _is_too_deep(body: dict[str, Any]) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = (value for it in level for value in (it.values() if type(it) is dict else it))
        if not (level := [value for value in inside if type(value) in (dict, list)]):
            return False
    return True


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Many clients write `null` for what is not set. Deeper down, as in a schema, it is data."""
    return {name: value for name, value in fields.items() if value is not None}


def converted(value: Any, kind: type[T], param: str = "") -> T:
    """Validate a part of the body. `param` is where it is, unless it is the whole body."""
    try:
        return msgspec.convert(without_nulls(value) if isinstance(value, dict) else value, kind)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        if field_name := re.search("field `(.*)`", message):
            path = f"{path.rstrip('`')}.{field_name[1]}"
        where = f"{param}{path}".strip("`.")[:200]
        raise bad_request(f"`{where}` is not valid: {message[:500]}", where) from None


def read_messages(
    items: list[dict[str, Any]], param: str, *, has_history: bool
) -> tuple[list[Message], dict[str, Decision]]:
    """Read messages in the form of Chat Completions, and the tools' results that end them.

    Without `has_history` the calls are in the store, so their results are left out of the messages.
    """
    decisions: dict[str, Decision] = {}
    for item in reversed(items):
        if item["role"] == "assistant":
            break
        if item["role"] == "tool":
            decisions[item["tool_call_id"]] = answer_from(item["content"], param)
    if not has_history:
        items = [it for it in items if it["role"] != "tool" and not it.get("tool_calls")]
    return _loaded(items, param), decisions


def answer_from(content: Any, param: str) -> Answer:
    """The result of a client's tool, which is text or a list of text parts."""
    [message] = _loaded([{"role": "user", "content": content or ""}], param)
    if message.attachments:
        raise bad_request("a tool's result can only be text", param)
    return Answer(message.content)


def _loaded(items: list[dict[str, Any]], param: str) -> list[Message]:
    try:
        messages = load_history(msgspec.json.encode(items))
    except ConfigError as error:
        problem = str(error).removeprefix("not a saved transcript: ")
        # A protocol's items do not map one to one onto messages, so an index would mislead.
        problem = re.sub(r"history\[\d+\]", "a message", problem)
        raise bad_request(f"`{param}` is not valid: {problem}", param) from None
    return [it for it in messages if not (isinstance(it, ToolMessage) and it.status)]


class ToolDeclaration(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


def read_tools(declared: Sequence[ToolDeclaration]) -> list[ExternalTool]:
    if len(declared) > MAX_TOOLS:
        raise bad_request(f"a request may have {MAX_TOOLS} tools", "tools")
    no_parameters = {"type": "object", "properties": {}}
    try:
        return [
            ExternalTool(tool.name, tool.description or "", tool.parameters or no_parameters)
            for tool in declared
        ]
    except ConfigError as error:
        raise bad_request(str(error), "tools") from None


def checked_id(value: str, param: str) -> str:
    """Check an id that the client has chosen."""
    if not (value.strip() and len(value) <= MAX_ID_CHARS and value.isprintable()):
        raise bad_request(f"`{param}` is text of 1 to {MAX_ID_CHARS} printable characters", param)
    return value
