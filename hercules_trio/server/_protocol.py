"""The messages of the JSON lines protocol, and the JSON Schema that describes them.

These classes are a released format. Their names, tags and fields appear on the wire or in
`serve --schema`, and their docstrings are the schema's descriptions. After changing a docstring,
regenerate `docs/serve.schema.json`.
"""

import inspect
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from .._types.account import MAX_ACCOUNTS, Account
from .._types.attachment import MAX_ATTACHMENTS, Attachment
from .._types.limits import BoundedExecutionOptions, StopReason
from .._types.messages import Message
from .._types.result import Result
from ..events import Event

MAX_ID_CHARS = 1024
MAX_TOOLS = 1024
MAX_ALLOWED_TOOLS = 10_000

Id = int | Annotated[str, Meta(max_length=MAX_ID_CHARS)]
Attachments = Annotated[list[Attachment], Meta(max_length=MAX_ATTACHMENTS)]
ErrorCode = Literal[
    "line_too_long",
    "invalid_utf8",
    "invalid_json",
    "too_complex",
    "invalid_message",
    "duplicate_id",
    "cannot_start",
    "run_in_use",
    "cancelled",
    "internal",
]


class _Strict(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of what a client sends, in which an unknown key is an error."""


class ToolDeclaration(_Strict, frozen=True):
    """A tool that the client runs. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    timeout_seconds: float | None = None
    needs_approval: bool | None = None
    repeatable: bool | None = None


class Start(_Strict, frozen=True, kw_only=True):
    """The fields that `Request` and `Resume` share."""

    id: Id
    output_schema: dict[str, Any] | None = None
    events: bool | None = None
    tools: Annotated[list[ToolDeclaration], Meta(max_length=MAX_TOOLS)] | None = None
    accounts: Annotated[list[Account], Meta(max_length=MAX_ACCOUNTS)] | None = None
    wait: bool | None = None

    def __post_init__(self) -> None:
        # Both would need lines with this id after its `result`.
        if self.wait is False and self.events:
            raise ValueError("a run in the background sends no `events`: send a `watch` for them")
        if self.wait is False and self.tools:
            raise ValueError("a run in the background cannot have the client's `tools`")


class Request(Start, frozen=True, kw_only=True):
    """Starts a request.

    `input` is required unless `after` is given. A null `input` continues `history`, `after` or
    `conversation`. If `wait` is false, the `result` comes as soon as the run is saved.
    """

    input: str | UnsetType | None = UNSET
    type: Literal["request"] | None = None
    options: BoundedExecutionOptions | None = None
    skill: str | None = None
    instructions: str | None = None
    history: list[Message] | None = None
    run_id: str | None = None
    after: str | None = None
    attachments: Attachments | None = None
    conversation: str | None = None
    metadata: dict[str, str] | None = None
    allowed_tools: Annotated[list[str], Meta(max_length=MAX_ALLOWED_TOOLS)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input is UNSET and self.after is None:
            hint = "" if self.run_id is None else '; to go on with a run, add "type": "resume"'
            raise ValueError(f"Object missing required field `input`{hint}")

    @property
    def text(self) -> str | None:
        return None if self.input is UNSET else self.input


class DetailedDecision(_Strict, frozen=True):
    """A decision on a pending call, with exactly one of its three fields.

    `deny` denies the call with a reason for the model. `arguments` approves it with those
    arguments. `answer` is the result of a call that waits for input, and may be any JSON value.
    """

    deny: str | None = None
    arguments: dict[str, Any] | None = None
    answer: Any = UNSET

    def __post_init__(self) -> None:
        given = sum(it is not None for it in (self.deny, self.arguments))
        # A null answer is an answer if it stands alone. Beside another field it counts as absent.
        given += self.answer is not UNSET and (self.answer is not None or not given)
        if given != 1:
            raise ValueError(
                "a decision is true, false, or has either `deny`, `arguments` or `answer`"
            )


class Resume(Start, frozen=True, kw_only=True, tag="resume"):
    """Resumes a stored run. The keys of `decisions` are ids from a result's `pending`."""

    run_id: str
    decisions: dict[str, bool | DetailedDecision] | None = None


class Send(_Strict, frozen=True, tag="send"):
    """Adds a user's message to a stored run, which reads it on its next turn."""

    id: Id
    run_id: str
    input: str


class Watch(_Strict, frozen=True, tag="watch"):
    """Asks for a stored run's events, past and then live, whose `seq` is above `after`."""

    id: Id
    run_id: str
    after: int | None = None


class WaitFor(_Strict, frozen=True, tag="wait_for"):
    """Asks for the `result` of a stored run, once it is no longer running."""

    id: Id
    run_id: str
    output_schema: dict[str, Any] | None = None


class CancelRun(_Strict, frozen=True, tag="cancel_run"):
    """Ends a stored run permanently, whichever process has it."""

    id: Id
    run_id: str


class ListRuns(_Strict, frozen=True, tag="list_runs"):
    """Asks for one page of the stored runs that match all the given filters, newest first.

    `since` is a Unix time, and `before` is the id of the last run of the previous page.
    """

    id: Id
    status: str | None = None
    where: dict[str, str] | None = None
    conversation: str | None = None
    stop_reason: StopReason | None = None
    since: float | None = None
    limit: int | None = None
    before: str | None = None


class Delete(_Strict, frozen=True, tag="delete"):
    """Stops and erases one run, or the runs that match `conversation` and `where`."""

    id: Id
    run_id: str | None = None
    conversation: str | None = None
    where: dict[str, str] | None = None


class Cancel(_Strict, frozen=True, tag="cancel"):
    """Ends a running or queued request permanently, as `cancelled`.

    It also ends a `watch` or a `wait_for`, which leaves the run going. Unknown ids are ignored.
    """

    id: Id


class ToolResult(_Strict, frozen=True, tag="tool_result"):
    """Answers a `tool_call`. It is ignored unless the server is still waiting for that call."""

    id: Id
    call_id: str
    output: Any = None
    is_error: bool | None = None
    attachments: Attachments | None = None


class ResultHead(Struct, frozen=True, tag="result"):
    """The fields that a `result` line has in addition to the fields of `Result`."""

    id: Id
    queued_seconds: float
    dropped_events: int


class EventLine(Struct, frozen=True, tag="event"):
    """An event of a request that set `events` to true, or of a `watch`."""

    id: Id
    event: Event


class ToolCallLine(Struct, frozen=True, tag="tool_call"):
    """Asks the client to run one of its tools, and to answer within `timeout_seconds`."""

    id: Id
    call_id: str
    name: str
    arguments: dict[str, Any]
    timeout_seconds: float
    step: int | None
    idempotency_key: str


class ToolCancelLine(Struct, frozen=True, tag="tool_cancel"):
    """The server has stopped waiting for the result of a `tool_call`."""

    id: Id
    call_id: str


class SentLine(Struct, frozen=True, tag="sent"):
    """Answers a `send`. `accepted` is false if the run has finished, or a hook denied the text."""

    id: Id
    accepted: bool


class WatchEndedLine(Struct, frozen=True, tag="watch_ended"):
    """The last line of a `watch`. A later watch can continue `after` this `seq`."""

    id: Id
    seq: int


class RunCancelledLine(Struct, frozen=True, tag="run_cancelled"):
    """Answers a `cancel_run`."""

    id: Id
    previous_status: str


class RunsLine(Struct, frozen=True, tag="runs"):
    """Answers a `list_runs`."""

    id: Id
    # These are `RunInfo`. Only `json_schema` says so, because importing it loads the store's code.
    runs: list[Any]


class DeletedLine(Struct, frozen=True, tag="deleted"):
    """Answers a `delete` with the number of runs that were erased."""

    id: Id
    count: int


class ErrorLine(Struct, frozen=True, tag="error"):
    """Rejects the input line numbered `line`. If `id` is not null, this ends that request.

    With the code `run_in_use`, `run_id` and `status` describe the run that is in the way.
    """

    id: Id | None
    code: ErrorCode
    message: str
    line: int
    run_id: str | UnsetType = UNSET
    status: str | UnsetType = UNSET


# The lines that act on the store, and start no run.
Operation = Send | Watch | WaitFor | CancelRun | ListRuns | Delete
ClientLine = Request | Resume | Cancel | ToolResult | Operation


def json_schema() -> dict[str, Any]:
    """Return a schema for any line. `ClientLine` and `ServerLine` in `$defs` cover each side."""
    from .._types.details import RunInfo

    fields = (*msgspec.structs.fields(ResultHead), *msgspec.structs.fields(Result[Any]))
    result = msgspec.defstruct(
        "ResultLine",
        [(field.name, field.type) for field in fields],
        tag="result",
        namespace={"__doc__": "The result of a request, and the last line for its id."},
    )
    runs = msgspec.defstruct(
        "RunsLine",
        [("runs", list[RunInfo])],
        bases=(RunsLine,),
        tag="runs",
        namespace={"__doc__": RunsLine.__doc__},
    )
    replies = SentLine, WatchEndedLine, RunCancelledLine, runs, DeletedLine
    sides: dict[str, list[Any]] = {
        "ClientLine": list(get_args(ClientLine)),
        "ServerLine": [result, EventLine, ToolCallLine, ToolCancelLine, ErrorLine, *replies],
    }
    _, definitions = msgspec.json.schema_components([*sides["ClientLine"], *sides["ServerLine"]])
    for definition in definitions.values():
        # Python versions differ in how much of a docstring's indentation they keep.
        if "description" in definition:
            definition["description"] = inspect.cleandoc(definition["description"])
    definitions["Request"]["anyOf"] = [{"required": ["input"]}, {"required": ["after"]}]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A line of hercules-trio serve",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in sides],
        "$defs": {
            name: {"anyOf": [{"$ref": f"#/$defs/{kind.__name__}"} for kind in kinds]}
            for name, kinds in sides.items()
        }
        | dict(sorted(definitions.items())),
    }
