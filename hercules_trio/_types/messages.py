"""The messages of a transcript, in a form that is the same for every provider.

The codecs in `models/` translate these to and from each API, and `_history.py` saves and loads
them. The functions at the end find things in a transcript.
"""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from .attachment import Attachment

# The versions of the saved format. Version 2 adds attachments and system messages.
FORMAT_VERSIONS = (1, 2)
# The notes that releases without `is_note` wrote. The last entry is only the start of its note.
_OLD_NOTES = (
    "[Continue.]",
    "[Your reply was empty. Answer the request, using the tools' results.]",
    "[That reply could not be used: ",
)

# What the model reads as the result of a call that has no result from its tool.
NOT_RUN = "not run"
INTERRUPTED = "interrupted, outcome unknown"
# The runtime recognises such a call by this status, and never by the text.
CallStatus = Literal["not_run", "interrupted"]
# The three ways in which text enters a transcript, as the fields of `Hooks` name them.
HookName = Literal["on_input", "on_observation", "on_reply"]
# The built-in tool that calls the others from a script.
RUN_SCRIPT = "run_script"


class ToolCall(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A model's request for a tool.

    If the model's arguments could not be read, `arguments` is empty and `error` says why, so
    that broken text is never sent back to a provider.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    error: str | None = None


class _Message(
    Struct, frozen=True, tag_field="role", omit_defaults=True, forbid_unknown_fields=True
):
    content: str


class UserMessage(_Message, frozen=True, tag="user"):
    """What the user said, with any files.

    Attributes:
        is_note: Whether the runtime wrote this message in the user's place, as with `[Continue.]`.
    """

    role: ClassVar[str] = "user"
    attachments: tuple[Attachment, ...] = ()
    is_note: bool = False


class SystemMessage(UserMessage, frozen=True, tag="system"):
    """Instructions that came with a history. The model gets them as part of the system text."""

    role: ClassVar[str] = "system"


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """A model's turn. `provider_state` is opaque data that its provider needs to be sent back."""

    role: ClassVar[str] = "assistant"
    attachments: ClassVar[tuple[Attachment, ...]] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    provider_state: dict[str, Any] | None = None


class ToolMessage(_Message, frozen=True, tag="tool"):
    """The result of a tool call.

    Attributes:
        note: In the last result of a round, tells the model how much of its budget remains.
        status: `"not_run"` or `"interrupted"` if the runtime wrote `content` because the call never
            started, or was cut off with its outcome unknown. Otherwise it is `None`.
    """

    role: ClassVar[str] = "tool"
    call_id: str
    name: str
    is_error: bool = False
    note: str = ""
    attachments: tuple[Attachment, ...] = ()
    status: CallStatus | None = None

    @property
    def text(self) -> str:
        """The content and the note, as a model should read them."""
        return f"{self.content}\n\n{self.note}" if self.note else self.content


Message = UserMessage | AssistantMessage | ToolMessage | SystemMessage
"""One entry of a transcript. Each kind has `role`, `content` and `attachments`."""


def version_for(messages: Iterable[Message]) -> int:
    """The oldest format version that can hold `messages`."""
    for message in messages:
        if message.attachments or type(message) is SystemMessage:
            return 2
    return 1


def with_notes_marked(messages: Iterable[Message]) -> list[Message]:
    """Set `is_note` in messages from JSON that an older release, or another program, may have kept.

    Without this, continuing such a history would take a note for the user's request, and so lose
    the skill that the real request triggered.
    """
    return [replace(it, is_note=True) if _reads_as_a_note(it) else it for it in messages]


def _reads_as_a_note(message: Message) -> bool:
    text = message.content
    return is_request(message) and (text in _OLD_NOTES[:2] or text.startswith(_OLD_NOTES[2]))


def without_marks(message: Message) -> Message:
    """Drop `is_note` and `status`, to compare or hash a message as older releases did."""
    if isinstance(message, ToolMessage):
        return replace(message, status=None)
    return replace(message, is_note=False) if isinstance(message, UserMessage) else message


def system_texts(messages: Iterable[Message]) -> list[str]:
    return [message.content for message in messages if type(message) is SystemMessage]


def is_request(message: Message) -> bool:
    """Whether the user wrote this message, as opposed to a system message or a runtime note."""
    return type(message) is UserMessage and not message.is_note


def index_of_last_request(messages: Sequence[Message]) -> int | None:
    for index in reversed(range(len(messages))):
        if is_request(messages[index]):
            return index
    return None


def last_request(messages: Sequence[Message]) -> str:
    """The text of the last message that the user wrote."""
    index = index_of_last_request(messages)
    return "" if index is None else messages[index].content


def unanswered(messages: Sequence[Message], stop: int) -> list[int]:
    """The indexes, before `stop`, of the user and tool messages that the model never replied to.

    The user wrote again before the model did, so the provider may never have accepted these
    messages. They are the first suspects when a content filter refuses a prompt.
    """
    found: list[int] = []
    user_wrote_next = True
    for index in reversed(range(stop)):
        message = messages[index]
        if isinstance(message, AssistantMessage):
            user_wrote_next = False
        elif user_wrote_next and (isinstance(message, ToolMessage) or is_request(message)):
            found.append(index)
        elif is_request(message):
            user_wrote_next = True
    return found[::-1]
