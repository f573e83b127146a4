"""With `[temporal]`, the server saves each run and follows it, and a worker does the running."""

import json
import signal
import socket
import threading

import openai
import pytest

from tests.support.http_command import (
    KEY_TABLES,
    KEYS,
    TOOLS,
    UNFINISHED,
    WEATHER,
    approve,
    command_after,
    obedient,
    open_stream,
)
from tests.support.http_server import wait_until
from tests.support.provider import delta, sse

pytestmark = pytest.mark.servers

RETRY = {"x-stainless-retry-count": "1"}


@pytest.fixture
def configure(project, provider, temporal, postgres_url):
    def configure(*script, address=temporal.address):
        tables = f"""
            [agent]
            tools = ["own:whoami", "own:refund", "shell"]
            [store]
            url = "{postgres_url}"
            [temporal]
            address = "{address}"
            task_queue = "http-{project.folder.name}"
            {KEY_TABLES}
            approves = true
            metadata = {{ tenant = "north" }}
            max_total_tokens = 100_000
        """
        project.store = postgres_url
        project.configure(model := provider(*script), tables, tools=TOOLS)
        return model

    return configure


def start_worker(project):
    (worker := project.start("worker")).says("ready")
    return worker


def test_a_worker_does_the_running(project, configure):
    model = configure(obedient)
    server = project.serve()
    client, request = server.openai(), {"input": "whoami", "background": True}
    queued = client.responses.create(**request)
    assert client.responses.create(**request, extra_headers=RETRY).id == queued.id
    assert ([run.status for run in project.runs()], model.bodies) == (["queued"], [])
    worker = start_worker(project)
    events = list(client.responses.retrieve(queued.id, stream=True))
    assert events[-1].response.output_text == "the tenant is north"
    assert client.responses.create(**request, extra_headers=RETRY).id == queued.id
    assert len(model.bodies) == 2
    [account] = map(json.loads, project.do("accounts", "--json").stdout.splitlines())
    assert (account["name"], account["total_tokens"]) == ("key:shop", 30)

    asked = client.responses.create(input="weather", tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": asked.output[0].call_id, "output": "rain"}
    answer = client.responses.create(input=[result], previous_response_id=asked.id)
    assert answer.output_text == "rain"

    paused = client.responses.create(input="refund")
    assert project.lines("refunds") == []
    approved = approve(client, paused)
    repeated = approve(client.with_options(default_headers=RETRY), paused)
    assert (approved.output_text, repeated.id) == ("refunded", approved.id)
    assert project.lines("refunds") == ["one"]

    shell = client.responses.create(input='shell {"command": "echo ${FOR_SHOP-unset}"}')
    assert "unset" in shell.output_text
    for process in (server, worker):
        process.stop(signal.SIGTERM)
        assert "Traceback" not in process.output() and KEYS["shop"] not in process.output()


def test_a_stream_is_live_and_its_run_outlasts_the_server(project, configure):
    gate = threading.Event()

    def gradual(body):
        yield sse(delta(content="All "))
        gate.wait(60)
        yield sse(delta("stop", content="done."), "[DONE]")

    model = configure(gradual)
    start_worker(project)
    events = open_stream(old := project.serve(), background=True)
    assert old.stop(signal.SIGTERM) == 130
    with pytest.raises(openai.APIError, match="shutting down"):
        list(events)
    gate.set()
    again = project.serve().openai().responses.retrieve(project.runs()[0].run_id, stream=True)
    assert (list(again)[-1].response.output_text, len(model.bodies)) == ("All done.", 1)


def test_cancelling_and_leaving_stop_the_workers_run(project, configure):
    model = configure(UNFINISHED)
    server = project.serve()
    responses = server.openai().responses
    queued = responses.create(input="Never begun.", background=True)
    assert responses.cancel(queued.id).status == "cancelled"

    start_worker(project)
    events = open_stream(server, background=True)
    assert responses.cancel(project.runs()[0].run_id).status == "cancelled"
    assert list(events)[-1].response.status == "cancelled"
    assert model.hung_up.wait(30)

    open_stream(server).close()
    wait_until(lambda: project.runs()[0].status == "finished")
    assert [run.stop_reason for run in project.runs()] == ["cancelled"] * 3
    assert len(model.bodies) == 2


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "k"}], ids=["marked", "key"])
def test_a_retry_hands_over_a_run_that_a_dead_server_had_only_saved(project, configure, headers):
    configure(obedient)
    command = command_after(
        "import os; from hercules_trio._fleet.fleet import FleetConnection\n"
        "FleetConnection.submit = lambda *a, **k: os._exit(9)"
    )
    dying = project.start("serve", "--http", "0", command=command)
    with pytest.raises(openai.APIConnectionError):
        dying.listening().openai().responses.create(input="Hello", extra_headers=headers)
    start_worker(project)
    again = project.serve().openai().responses.create(input="Hello", extra_headers=headers | RETRY)
    assert (again.output_text, len(project.runs())) == ("Hi.", 1)


def test_when_temporal_is_down_a_client_is_told_to_retry_and_not_where_it_is(project, configure):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        configure(obedient, address=(address := f"127.0.0.1:{closed.getsockname()[1]}"))
        server = project.serve()
        reply = server.raw().post("/v1/responses", json={"input": "Hello"})
    assert (reply.status_code, reply.headers["x-should-retry"]) == (503, "true")
    assert address not in reply.text and server.says(address)
    assert project.runs() == []
