"""The OpenTelemetry spans that `Tracing` records, and their export by the commands."""

import itertools
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trio
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from hercules_trio import Agent, ModelReply, Store, TokenUsage
from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio.cli._tracing import tracing_from_environment
from hercules_trio.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel
from hercules_trio.otel import Tracing
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import add, agent_of, using
from tests.support.commands import command_line
from tests.support.interruptions import AtStep
from tests.support.provider import anthropic_message, completion, tool_call


@pytest.fixture
def traces():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.spans = exporter.get_finished_spans
    return provider


def paths(spans):
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return sorted(map(path, spans))


async def test_spans_nest_as_the_work_did_under_each_callers_span(traces, autojump_clock):
    helper = agent_of([call("nap", seconds=99)])
    agent = agent_of([using(7, 3, call("helper", task="private"))], helper.as_tool("helper"))
    tracing = Tracing(traces)

    async def ask(name):
        with traces.get_tracer("app").start_as_current_span(name):
            await agent.handle("private", Options(timeout_seconds=1), on_event=tracing)

    async with trio.open_nursery() as nursery:
        for name in "AB":
            nursery.start_soon(ask, name)
    below = " > invoke_agent agent > execute_tool helper"
    assert paths(traces.spans()) == [
        name + tail
        for name in "AB"
        for tail in (
            "",
            " > invoke_agent agent",
            " > invoke_agent agent > chat scripted",
            below,
            f"{below} > invoke_agent agent",
            f"{below} > invoke_agent agent > chat scripted",
            f"{below} > invoke_agent agent > execute_tool nap",
        )
    ]
    chat = traces.spans()[0].attributes
    assert (chat["gen_ai.operation.name"], chat["gen_ai.usage.input_tokens"]) == ("chat", 7)
    naps = [span for span in traces.spans() if span.name == "execute_tool nap"]
    assert [span.attributes["error.type"] for span in naps] == ["timeout"] * 2
    assert "private" not in "".join(span.to_json() for span in traces.spans())


async def test_cache_writes_have_the_current_name_and_the_earlier_one(traces):
    reply = ModelReply("ok", usage=TokenUsage(9, 1, cache_write_tokens=5))
    await agent_of([reply]).handle("go", on_event=Tracing(traces))
    chat = traces.spans()[0].attributes
    assert [chat[f"gen_ai.usage.cache_{n}.input_tokens"] for n in ("write", "creation")] == [5, 5]


async def test_content_is_recorded_when_asked_for(traces):
    agent = agent_of([call("add", a=1, b=2), "It is 3."])
    await agent.handle("1 + 2?", on_event=Tracing(traces, capture_content=True))
    _, tool, chat, run = (span.attributes for span in traces.spans())
    assert (tool["gen_ai.tool.call.arguments"], tool["gen_ai.tool.call.result"]) == (
        '{"a":1,"b":2}',
        "3",
    )
    roles = [message["role"] for message in json.loads(chat["gen_ai.input.messages"])]
    assert roles == ["user", "assistant", "tool"]
    assert json.loads(run["gen_ai.output.messages"])[0]["parts"][0]["content"] == "It is 3."


def desk(store, needs_approval=()):
    helper = Agent(ScriptedModel([call("add", a=1, b=2), "3"]), [add], name="helper")
    model = ScriptedModel([call("helper", task="1 + 2?"), "It is 3."])
    return Agent(model, [helper.as_tool()], store=store, needs_approval=needs_approval)


async def test_every_life_of_a_run_carries_its_id_and_a_pause_is_no_error(traces):
    store = Store(":memory:")
    async with desk(store, ["add"]) as agent:
        paused = await agent.handle("go", run_id="r", on_event=Tracing(traces))
    first = traces.spans()
    async with desk(store) as agent:
        tracing = Tracing(traces, capture_content=True)
        await agent.resume("r", {paused.pending[0].id: True}, on_event=tracing)
    second = traces.spans()[len(first) :]
    assert {span.attributes["hercules.run_id"] for span in traces.spans()} == {"r"}
    assert all(s.status.is_ok and "error.type" not in s.attributes for s in traces.spans())
    call_of_helper, root = (span.attributes for span in first[-2:])
    assert call_of_helper["hercules.outcome"] == root["hercules.stop_reason"] == "paused"
    below = "invoke_agent agent > execute_tool helper > invoke_agent helper > execute_tool add"
    assert below in paths(second)
    assert "gen_ai.input.messages" not in second[-1].attributes


async def test_a_run_is_traced_whole_wherever_it_is_resumed(traces, caplog):
    for step in itertools.count(1):
        tracing = Tracing(traces, capture_content=True)
        async with desk(Store(":memory:")) as agent:
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := AtStep(step, scope.cancel))
                await agent.handle("go", run_id="r", on_event=tracing)
            trio.lowlevel.remove_instrument(instrument)
            result = await agent.handle("go", run_id="r", on_event=tracing)
        assert result.answer == "It is 3."
        assert traces.spans()[-1].attributes["hercules.stop_reason"] == "answered"
        if not scope.cancelled_caught:
            break
    assert step > 5 and "listener failed" not in caplog.text


async def test_a_store_that_fails_is_an_error(traces):
    reply = ModelReply("ok", provider_state={"cannot be saved": "\ud800"})
    async with Agent(ScriptedModel([reply]), store=Store(":memory:")) as agent:
        await agent.handle("go", run_id="r", on_event=Tracing(traces))
    root = traces.spans()[-1]
    assert (root.status.is_ok, root.attributes["error.type"]) == (False, "store_error")
    assert root.attributes["hercules.run_id"] == "r"


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *ignored):
            pass

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def traced(command, provider, port, folder, **variables):
    server = provider(
        completion(None, tool_call("calculator", {"expression": "6*7"})), completion("42")
    )
    environment = {
        **os.environ,
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "TRACEPARENT": f"00-{'a' * 32}-{'b' * 16}-01",
        **variables,
    }
    model = "--base-url", server.url, "--model", "m"
    line = '{"id":1,"input":"go"}' if "serve" in command else ""
    return command_line(*command, *model, cwd=folder, env=environment, input=line)


@pytest.mark.parametrize("command", [("run", "go"), ("serve",)])
def test_the_commands_export_when_the_variables_are_set(provider, collector, tmp_path, command):
    done = traced(command, provider, collector.server_port, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    names = [span.name for span in collector.spans]
    assert names == ["chat m", "execute_tool calculator", "chat m", "invoke_agent agent"]
    assert collector.spans[-1].parent_span_id.hex() == "b" * 16


def test_a_collector_that_never_answers_fails_nothing(provider, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = traced(("run", "go"), provider, silent.getsockname()[1], tmp_path)
    assert (done.returncode, done.stdout) == (0, "42\n")
    assert "did not take the last spans" in done.stderr


@pytest.mark.parametrize(
    ("value", "is_exported"),
    [("off", False), ("no", False), ("flase", False), ("EVENT_ONLY", False), ("SPAN_ONLY", True)],
)
def test_content_is_exported_only_on_a_clear_yes(provider, collector, tmp_path, value, is_exported):
    switch = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": value}
    traced(("run", "my private question"), provider, collector.server_port, tmp_path, **switch)
    assert len(collector.spans) == 4
    assert ("my private question" in str(collector.spans)) == is_exported


@pytest.mark.parametrize(
    ("name", "value", "spans"),
    [("SDK_DISABLED", "TRUE", 0), ("SDK_DISABLED", "no", 4), ("TRACES_EXPORTER", "None", 0)],
)
def test_the_switches_for_export(provider, collector, tmp_path, name, value, spans):
    traced(("run", "go"), provider, collector.server_port, tmp_path, **{f"OTEL_{name}": value})
    assert len(collector.spans) == spans


def printed_spans(done):
    return [json.loads(line)["name"] for line in done.stderr.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("command", [("run", "go", "--json"), ("serve",)])
def test_the_console_exporter_writes_to_standard_error(provider, collector, tmp_path, command):
    done = traced(
        command, provider, collector.server_port, tmp_path, OTEL_TRACES_EXPORTER="console"
    )
    assert printed_spans(done) == [
        "chat m",
        "execute_tool calculator",
        "chat m",
        "invoke_agent agent",
    ]
    assert "trace_id" not in done.stdout and list(map(json.loads, done.stdout.splitlines()))
    assert collector.spans == []


@pytest.mark.parametrize(
    ("variables", "sent", "printed", "warning"),
    [
        ({"TRACES_EXPORTER": "OTLP, console,otlp,pigeon,"}, 4, 4, "'pigeon'"),
        ({"TRACES_EXPORTER": "pigeon"}, 4, 0, "'pigeon'"),
        ({"TRACES_EXPORTER": "console,otlp,none"}, 0, 0, ""),
        ({"TRACES_EXPORTER": "console", "EXPORTER_OTLP_ENDPOINT": ""}, 0, 4, ""),
        ({"TRACES_EXPORTER": "otlp,console", "EXPORTER_OTLP_PROTOCOL": "GRPC"}, 0, 4, "install"),
        ({"EXPORTER_OTLP_PROTOCOL": "pigeon"}, 4, 0, "'pigeon'"),
        ({"SDK_DISABLED": "1"}, 4, 0, "OTEL_SDK_DISABLED"),
        ({"TRACES_SAMPLER": "pigeon"}, 4, 0, "pigeon"),
        ({"PROPAGATORS": "pigeon"}, 4, 0, "pigeon"),
        ({"EXPORTER_OTLP_HEADERS": "Authorization: s3cr3t"}, 4, 0, "NAME=VALUE"),
    ],
)
def test_lists_and_unknown_values(provider, collector, tmp_path, variables, sent, printed, warning):
    variables = {f"OTEL_{name}": value for name, value in variables.items()}
    done = traced(("run", "go"), provider, collector.server_port, tmp_path, **variables)
    assert (done.stdout, len(collector.spans), len(printed_spans(done))) == ("42\n", sent, printed)
    assert warning in done.stderr and done.stderr.count("warning: ") == bool(warning)
    assert "s3cr3t" not in done.stderr


def test_otlp_is_turned_on_by_its_name_alone(monkeypatch):
    """The exporter is replaced, since the real one would send to its default address."""

    def refuse():
        made.append("otlp")
        raise OSError

    made = []
    module = "opentelemetry.exporter.otlp.proto.http.trace_exporter"
    monkeypatch.setattr(f"{module}.OTLPSpanExporter", refuse)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    with tracing_from_environment() as listener:
        assert (made, listener) == (["otlp"], None)


@pytest.mark.parametrize(
    ("kind", "reply", "reason"),
    [
        (OpenAIModel, completion("ok"), "stop"),
        (OpenAIModel, completion("", finish="content_filter"), "content_filter"),
        (AnthropicModel, anthropic_message("ok"), "end_turn"),
        (
            OpenAIResponsesModel,
            {"status": "completed", "output": [{"type": "message", "content": "ok"}]},
            "completed",
        ),
    ],
)
@pytest.mark.parametrize("tool_calls", ["native", "text"])
async def test_a_span_has_what_the_provider_said_of_its_reply(
    traces, provider, kind, reply, reason, tool_calls
):
    server = provider({**reply, "id": "r-7", "model": "m-2027"})
    async with Agent(kind("m", base_url=server.url, tool_calls=tool_calls)) as agent:
        await agent.handle("go", on_event=Tracing(traces))
    told = traces.spans()[0].attributes
    found = [told[f"gen_ai.response.{name}"] for name in ("id", "model", "finish_reasons")]
    assert found == ["r-7", "m-2027", (reason,)]


async def test_a_runs_span_has_its_conversation_and_metadata(traces):
    heard = []
    async with Agent(ScriptedModel(["ok"]), store=Store(":memory:")) as agent:
        listeners = [Tracing(traces), heard.append]
        await agent.handle("Hi.", conversation="c", metadata={"user": "u"}, on_event=listeners)
    attributes = traces.spans()[-1].attributes
    assert (attributes["gen_ai.conversation.id"], attributes["hercules.metadata.user"]) == (
        "c",
        "u",
    )
    assert heard
