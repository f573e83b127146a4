"""Tracing with OpenTelemetry, following its GenAI conventions. It needs the extra `otel`.

`Tracing` turns a request's events into spans, one for each run and one for each step. Reading a
saved result runs nothing, so it creates no spans.
"""

from typing import Any

import msgspec

from ._util.errors import install_advice

try:
    from opentelemetry import context, trace
except ImportError:
    raise ImportError(f"tracing needs the extra `otel`: {install_advice('otel')}") from None

from ._types.messages import AssistantMessage, Message, ToolMessage, UserMessage
from ._util.secrets import redact
from .events import (
    Compacted,
    Event,
    MessageAdded,
    RunFinished,
    RunStarted,
    StepFinished,
    StepStarted,
)

__all__ = ["Tracing"]


class Tracing:
    """A listener for `on_event` that records spans. One instance can serve concurrent requests.

    A request's span is a child of the span that is current where `handle` is called. The spans of
    its steps and nested runs go below it, and each is the current span while its work runs. Give
    the provider a batching span processor, because the simple processor exports on the event loop.

    Args:
        provider: The tracer provider, by default the global one.
        capture_content: Also record prompts, answers, arguments and tool output.
    """

    # Tells `aio.Agent` and `sync.Agent` to call this listener in the task that does the work, which
    # is where a span has to be made current.
    is_inline = True

    def __init__(
        self, provider: trace.TracerProvider | None = None, *, capture_content: bool = False
    ) -> None:
        self._tracer = trace.get_tracer("hercules_trio", tracer_provider=provider)
        self._capture = capture_content
        # The open spans and their context tokens, by run and step. A run's own span has no step.
        self._spans: dict[tuple[int, int | None], tuple[trace.Span, Any]] = {}
        self._runs: dict[int, _TracedRun] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._run_started(event)
        elif isinstance(event, StepStarted):
            self._step_started(event)
        elif isinstance(event, StepFinished):
            self._step_finished(event)
        elif isinstance(event, RunFinished):
            self._run_finished(event)
        elif isinstance(event, Compacted):
            names = "method", "tokens_before", "tokens_after", "context_tokens"
            attributes = {f"hercules.{name}": getattr(event, name) for name in names}
            span, _ = self._spans[event.run, None]
            span.add_event("hercules.compacted", _without_none(attributes))
        elif self._capture and isinstance(event, MessageAdded):
            self._runs[event.run].messages.append(event.message)

    def _run_started(self, event: RunStarted) -> None:
        self._runs[event.run] = _TracedRun(event.run_id)
        limits = msgspec.structs.asdict(event.limits)
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": event.agent,
            "hercules.depth": event.depth,
            "hercules.skill": event.skill,
            "gen_ai.conversation.id": event.conversation,
            **{f"hercules.metadata.{key}": value for key, value in event.metadata.items()},
            **{f"hercules.limit.{name}": value for name, value in limits.items()},
        }
        self._start((event.run, None), f"invoke_agent {event.agent}", attributes)

    def _run_finished(self, event: RunFinished) -> None:
        run, usage = self._runs.pop(event.run), event.usage
        attributes = {
            "gen_ai.provider.name": run.provider,
            "hercules.stop_reason": event.stop_reason,
            # These are not under `gen_ai.usage`, where a backend would add them to the usage of the
            # model calls and count it twice.
            **{f"hercules.usage.{key}": n for key, n in msgspec.structs.asdict(usage).items()},
        }
        if self._capture and run.messages:
            if isinstance(run.messages[0], UserMessage):
                attributes["gen_ai.input.messages"] = _json([_message_data(run.messages[0])])
            if event.stop_reason == "answered":
                attributes["gen_ai.output.messages"] = _output_messages(run.messages[-1].content)
        # A `store_error` is reported by the outermost run, so only that run's span shows it.
        failure = None if event.stop_reason in ("answered", "paused") else event.stop_reason
        self._end((event.run, None), attributes, failure)

    def _step_started(self, event: StepStarted) -> None:
        key, run = (event.run, event.step), self._runs[event.run]
        attributes: dict[str, Any] = {"hercules.depth": event.depth}
        if event.kind == "model":
            run.provider = event.provider or "custom"
            attributes["gen_ai.operation.name"] = "chat"
            attributes["gen_ai.provider.name"] = run.provider
            attributes["gen_ai.request.model"] = event.name
            if event.is_summary:
                attributes["hercules.is_summary"] = True
            elif self._capture:
                attributes["gen_ai.input.messages"] = _json(
                    [_message_data(m) for m in run.messages]
                )
            self._start(key, f"chat {event.name}", attributes, trace.SpanKind.CLIENT)
        elif event.kind == "tool" and event.call:
            attributes["gen_ai.operation.name"] = "execute_tool"
            attributes["gen_ai.tool.name"] = event.name
            attributes["gen_ai.tool.type"] = "function"
            attributes["gen_ai.tool.call.id"] = event.call.id
            if self._capture:
                attributes["gen_ai.tool.call.arguments"] = _json(event.call.arguments)
            self._start(key, f"execute_tool {event.name}", attributes)
        else:
            self._start(key, f"{event.kind} {event.name}", attributes)

    def _step_finished(self, event: StepFinished) -> None:
        attributes: dict[str, Any] = {
            "hercules.cost_usd": event.cost_usd,
            "hercules.outcome": event.outcome,
        }
        if tokens := event.tokens:
            attributes |= {
                "gen_ai.usage.input_tokens": tokens.input_tokens,
                "gen_ai.usage.output_tokens": tokens.output_tokens + tokens.hidden_tokens,
                "gen_ai.usage.cache_read.input_tokens": tokens.cached_input_tokens or None,
                "gen_ai.usage.cache_write.input_tokens": tokens.cache_write_tokens or None,
                # The conventions' earlier name for it, which existing dashboards read.
                "gen_ai.usage.cache_creation.input_tokens": tokens.cache_write_tokens or None,
            }
        if response := event.response:
            attributes |= {
                "gen_ai.response.id": response.id,
                "gen_ai.response.model": response.model,
                "gen_ai.response.finish_reasons": response.finish_reason
                and [response.finish_reason],
            }
        if self._capture and event.kind == "tool":
            attributes["gen_ai.tool.call.result"] = event.output
        elif self._capture and event.kind == "model" and event.outcome == "ok" and event.output:
            attributes["gen_ai.output.messages"] = _output_messages(event.output)
        failure = None if event.outcome in ("ok", "paused") else event.outcome
        self._end((event.run, event.step), attributes, failure)

    def _start(
        self,
        key: tuple[int, int | None],
        name: str,
        attributes: dict[str, Any],
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> None:
        # The conventions have no attribute for a run's id.
        attributes["hercules.run_id"] = self._runs[key[0]].run_id
        # A run or step starts and finishes in one task, so `_end` can detach the context again.
        # Tasks that the work starts inherit the context, which is how their spans nest.
        span = self._tracer.start_span(name, kind=kind, attributes=_without_none(attributes))
        self._spans[key] = span, context.attach(trace.set_span_in_context(span))

    def _end(
        self, key: tuple[int, int | None], attributes: dict[str, Any], failure: str | None
    ) -> None:
        span, token = self._spans.pop(key)
        context.detach(token)
        span.set_attributes(_without_none({**attributes, "error.type": failure}))
        if failure:
            span.set_status(trace.StatusCode.ERROR, failure)
        span.end()


class _TracedRun:
    """What `Tracing` remembers about a run that is in progress."""

    def __init__(self, run_id: str | None) -> None:
        self.run_id = run_id
        # With `capture_content`, the messages that were added since the run started or resumed.
        self.messages: list[Message] = []
        self.provider: str | None = None


def _without_none(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _json(value: object) -> str:
    return redact(msgspec.json.encode(value, enc_hook=str).decode())


def _output_messages(text: str) -> str:
    return _json([{**_message_data(AssistantMessage(text)), "finish_reason": "stop"}])


def _message_data(message: Message) -> dict[str, Any]:
    """Return a message in the form that the GenAI conventions define."""
    if isinstance(message, ToolMessage):
        part = {"type": "tool_call_response", "id": message.call_id, "response": message.content}
        return {"role": "tool", "parts": [part]}
    parts: list[Any] = [{"type": "text", "content": message.content}] if message.content else []
    for call in message.tool_calls if isinstance(message, AssistantMessage) else ():
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        )
    return {"role": message.role, "parts": parts}
