"""A script's calls in a trace, including one that runs in a worker process."""

import os

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from hercules_trio import Agent, tool
from hercules_trio.otel import Tracing
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import run_script


@tool(isolation="process")
def pid() -> int:
    """The id of the process that runs this."""
    return os.getpid()


async def test_a_process_tool_runs_in_a_worker_and_its_span_is_under_the_scripts():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    model = ScriptedModel([call("run_script", code="await pid()"), "Done."])
    async with Agent(model, [run_script, pid]) as agent:
        result = await agent.handle("Go.", on_event=Tracing(provider))
    assert int(result.messages[2].content) != os.getpid()
    spans = {span.name: span for span in exporter.get_finished_spans()}
    script = spans["execute_tool run_script"]
    assert spans["execute_tool pid"].parent.span_id == script.context.span_id
