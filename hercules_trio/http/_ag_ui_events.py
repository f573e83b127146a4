"""Writes a response as the events of AG-UI 1.0.

A client builds its list of messages from the events, and an event only ever adds to that list. The
renderer therefore keeps a copy of the list. To take anything back, it sends the copy as a snapshot.
"""

from collections.abc import Mapping
from typing import Any

from ..events import ApprovalDecided
from ._access import Refusal
from ._following import (
    WAITS_FOR_OPERATOR,
    FinishedCall,
    Outcome,
    Renderer,
    ShownCall,
    Tokens,
    as_json,
)
from ._stored import Response
from ._turn import digest_of

# `editedArgs` is how the protocol tells a client that it may offer to correct the arguments.
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}


def error_body(refusal: Refusal) -> dict[str, object]:
    return {"type": "RUN_ERROR", "message": refusal.message, "code": refusal.code}


def wait_id_of(call_id: str) -> str:
    """The id of a call that waits for a webhook is a secret, so its interrupt has another."""
    return f"wait_{digest_of(call_id)}"


class EventRenderer(Renderer):
    """The ids of a response's messages begin with its own id, so a replay can find them.

    Args:
        messages: The client's messages, as it has sent them.
    """

    def __init__(self, thread_id: str, run_id: str, messages: list[dict[str, Any]]) -> None:
        super().__init__(is_streamed=True)
        self._decided: dict[str, ApprovalDecided] = {}
        self._ids = {"threadId": thread_id, "runId": run_id}
        self._messages = messages
        # The number of the next message, and its text if it is open.
        self._count = 0
        self._writing: list[str] | None = None

    def begin(self, response: Response) -> None:
        self._run_id, self._prefix = response.run_id, f"{response.id}:"
        self._send("RUN_STARTED", **self._ids, protocolVersion="1.0")
        # A client that reconnects has some of this response, and is about to get all of it again.
        given = self._messages
        self._messages = [it for it in given if not it["id"].startswith(self._prefix)]
        if len(self._messages) < len(given):
            self._send("MESSAGES_SNAPSHOT", messages=self._messages)
        # The calls that the client has from earlier responses, which must not be sent again.
        self._known = {
            str(call.get("id")): call.get("function")
            for message in self._messages
            for call in message.get("toolCalls") or ()
        }
        answered = {it.get("toolCallId") for it in self._messages if it["role"] == "tool"}
        # Those of them that have asked for approval, and still need a result.
        self._approvals = [
            it for it in self._known if it.startswith("mcpr_") and it not in answered
        ]

    def add_text(self, text: str) -> None:
        if self._writing is None:
            self._close_approvals()
            self._writing = []
            self._send("TEXT_MESSAGE_START", messageId=self._id(), role="assistant")
        self._writing.append(text)
        self._send("TEXT_MESSAGE_CONTENT", messageId=self._id(), delta=text)

    def withdraw_text(self) -> None:
        if self._writing is not None:
            self._end_message()
            self._send("MESSAGES_SNAPSHOT", messages=self._messages)

    def end_text(self, *, has_failed: bool) -> None:
        if self._writing is not None:
            content = "".join(self._writing)
            self._messages.append({"id": self._id(), "role": "assistant", "content": content})
            self._end_message()

    def add_call(self, call: FinishedCall) -> None:
        if call_id := next((it for it in self._approvals if self._has_asked(it, call)), None):
            self._approvals.remove(call_id)
        else:
            call_id = f"{self._id()}:call"
            self._send_calls({call_id: call})
        self._send_result(call_id, call.output)

    def add_decision(self, call_id: str, decided: ApprovalDecided) -> None:
        self._decided[call_id] = decided

    def end(self, outcome: Outcome) -> dict[str, Any]:
        if outcome.failure is not None:
            self.withdraw_text()
            self._approvals = [it for it in self._approvals if it in self._decided]
            self._close_approvals()
            self.send_event(error_body(outcome.failure) | {"usage": _usage(outcome.tokens)})
            return {}
        self.end_text(has_failed=False)
        if outcome.text:
            self.add_text(outcome.text)
            self.end_text(has_failed=False)
        pending = {call.id: call for call in outcome.calls if call.kind in ("function", "approval")}
        self._approvals = [it for it in self._approvals if it not in pending]
        self._close_approvals()
        self._send_calls({name: call for name, call in pending.items() if name not in self._known})

        about = {"run": self._run_id, "stopReason": outcome.reason}
        about |= {"detail": outcome.detail} if outcome.detail else {}
        fields = {"outcome": self._ending(outcome), "usage": _usage(outcome.tokens)}
        typed = {} if outcome.output is None else {"result": outcome.output}
        self._send("RUN_FINISHED", **self._ids, **fields, **typed, metadata=about)
        return {}

    def fail(self, refusal: Refusal) -> None:
        self.withdraw_text()
        self.send_event(error_body(refusal))

    def _ending(self, outcome: Outcome) -> dict[str, Any]:
        # The protocol counts a run that a limit has stopped as cancelled, and not as failed.
        if outcome.status in ("cancelled", "incomplete"):
            return {"type": "cancelled"}
        if interrupts := [self._interrupt(it) for it in outcome.calls if it.kind != "function"]:
            return {"type": "interrupt", "interrupts": interrupts}
        if outcome.calls:
            return {"type": "success", "pendingToolCallIds": [it.id for it in outcome.calls]}
        return {"type": "success"}

    def _interrupt(self, call: ShownCall) -> dict[str, Any]:
        message = call.reason if call.may_decide else WAITS_FOR_OPERATOR.format(self._run_id)
        found: dict[str, Any] = {"id": call.id, "message": message}
        if call.kind == "approval":
            found |= {"reason": "tool_call", "toolCallId": call.id}
            found |= {"metadata": {"script": call.script}} if call.script else {}
            return found | {"responseSchema": _APPROVAL_SCHEMA} if call.may_decide else found
        if call.may_decide:
            return found | {"reason": "input_required", "responseSchema": {"type": "string"}}
        return found | {"id": wait_id_of(call.id), "reason": "hercules-trio:operator"}

    def _has_asked(self, call_id: str, call: FinishedCall) -> bool:
        """Whether a finished call is the one that this approval was for."""
        asked, decided = self._known[call_id], self._decided.get(call_id)
        if decided is None or decided.verdict != "approved":
            return False
        if not isinstance(asked, dict) or asked.get("name") != call.name:
            return False
        if decided.arguments is None:
            return asked.get("arguments") == as_json(call.arguments)
        return decided.arguments == call.arguments

    def _close_approvals(self) -> None:
        """Give a result to each approved or denied call whose own output is not shown."""
        for call_id in self._approvals:
            decided = self._decided.get(call_id)
            self._send_result(call_id, decided.verdict if decided else "no longer waiting")
        self._approvals = []

    def _end_message(self) -> None:
        self._send("TEXT_MESSAGE_END", messageId=self._id())
        self._writing = None
        self._count += 1

    def _send_calls(self, calls: Mapping[str, ShownCall | FinishedCall]) -> None:
        """Send calls, which are given under their ids, in one message of their own."""
        listed = []
        for call_id, call in calls.items():
            function = {"name": call.name, "arguments": as_json(call.arguments)}
            start = {"toolCallName": call.name, "parentMessageId": self._id()}
            self._send("TOOL_CALL_START", toolCallId=call_id, **start)
            self._send("TOOL_CALL_ARGS", toolCallId=call_id, delta=function["arguments"])
            self._send("TOOL_CALL_END", toolCallId=call_id)
            listed.append({"id": call_id, "type": "function", "function": function})
        if listed:
            self._messages.append({"id": self._id(), "role": "assistant", "toolCalls": listed})
            self._count += 1

    def _send_result(self, call_id: str, content: str) -> None:
        fields = {"toolCallId": call_id, "content": content, "role": "tool"}
        self._send("TOOL_CALL_RESULT", messageId=self._id(), **fields)
        self._messages.append({"id": self._id(), **fields})
        self._count += 1

    def _id(self) -> str:
        return f"{self._prefix}{self._count}"

    def _send(self, kind: str, **fields: Any) -> None:
        self.send_event({"type": kind, **fields})


def _usage(tokens: Tokens) -> list[dict[str, int]]:
    """A zero would claim that the provider has reported that part, so it is left out."""
    parts = {
        "cachedInputTokens": tokens.cached,
        "cacheWriteInputTokens": tokens.cache_writes,
        "reasoningTokens": tokens.reasoning,
    }
    totals = {"inputTokens": tokens.input, "outputTokens": tokens.output}
    totals["totalTokens"] = tokens.input + tokens.output
    return [totals | {name: count for name, count in parts.items() if count}]
