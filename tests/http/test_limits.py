"""Limits on bodies, streams and runs. A slow or silent client holds up nobody."""

import json
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import pytest
import trio

from hercules_trio import Hooks, ModelReply
from hercules_trio.cli import _serve_http
from hercules_trio.http import _app, _connection, _places
from hercules_trio.testing import call
from tests.support.http_server import Shop, wait_until

BODIES = {
    "/v1/responses": {"input": "Go.", "stream": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Go."}], "stream": True},
    "/ag-ui": {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "1", "role": "user", "content": "Go."}],
    },
}
for_every_protocol = pytest.mark.parametrize("path", BODIES)
BACKGROUND = {"input": "Go.", "background": True}
HEALTH = b"GET /health HTTP/1.1\r\nhost: shop\r\n\r\n"


def code_in(body, path):
    """The code of an error, which must be in the form of its protocol."""
    if path == "/ag-ui":
        assert body["type"] == "RUN_ERROR" and body["message"]
        return body["code"]
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]["code"]


def refusal(reply):
    return reply.status_code, code_in(reply.json(), reply.url.path), reply.headers["x-should-retry"]


def head(length, path="/v1/responses", key="ann"):
    lines = f"POST {path} HTTP/1.1", "host: shop", f"authorization: Bearer {key}"
    return "\r\n".join([*lines, f"content-length: {length}", "", ""]).encode()


def whole(body):
    return head(len(encoded := json.dumps(body).encode())) + encoded


def read(client, until=None):
    """Read up to these bytes, or else until the server closes the connection."""
    received = b""
    with suppress(ConnectionResetError):
        while (until is None or until not in received) and (more := client.recv(2**16)):
            received += more
    assert until is None or until in received, received
    return received


@pytest.fixture
def connect():
    """Open a plain socket to a server, and send some bytes."""
    with ExitStack() as stack:

        def connect(server, sent=b""):
            client = stack.enter_context(socket.socket())
            client.settimeout(30)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
            client.connect(("127.0.0.1", httpx2.URL(server.url).port))
            client.sendall(sent)
            return client

        yield connect


@for_every_protocol
def test_a_body_may_have_the_limit_and_no_more(shop, path):
    server = shop(["Hello."], max_body_bytes=1000)
    client, body = server.raw(), json.dumps(BODIES[path]).encode().ljust(1000)
    for content in (body + b" ", iter([body, b" "])):
        assert refusal(client.post(path, content=content)) == (413, "request_too_large", "false")
    assert server.runs() == []
    for content in (body, iter([body[:9], body[9:]])):
        assert "Hello." in client.post(path, content=content).text


def test_a_declared_size_is_refused_before_the_body_is_sent(shop, connect):
    assert b" 413 " in read(connect(shop(["unused"]), head(2**40)), b"request_too_large")


@pytest.mark.parametrize(("key", "status"), [("ann", 413), ("wrong", 401)])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_client_that_sends_everything_first_can_read_its_refusal(shop, key, status, is_chunked):
    server, pieces = shop(["unused"], max_body_bytes=1000), [b" " * 2**20] * 24
    body, headers = pieces if is_chunked else b"".join(pieces), {"authorization": f"Bearer {key}"}
    with pytest.raises(urllib.error.HTTPError) as caught:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(urllib.request.Request(f"{server.url}/v1/responses", body, headers), timeout=30)
    with caught.value as reply:
        assert (reply.status, bool(json.load(reply)["error"]["message"])) == (status, True)


@for_every_protocol
def test_large_bodies_share_a_budget_that_small_ones_do_not_need(shop, connect, monkeypatch, path):
    monkeypatch.setattr(_connection, "_SMALL_BODY_BYTES", 1000)
    server = shop(["Hello."], max_body_bytes=4000)
    client, small = server.raw(), json.dumps(BODIES[path]).encode()
    uploads = [connect(server, head(4000) + b" " * 3999) for _ in range(8)]
    wait_until(lambda: server.app._connections._buffered_bytes == 8 * 3999)
    assert refusal(client.post(path, content=small.ljust(2000))) == (429, "too_busy", "true")
    assert "Hello." in client.post(path, content=small).text
    uploads[0].close()
    wait_until(lambda: "Hello." in client.post(path, content=small.ljust(2000)).text)
    for upload in uploads:
        upload.close()


@for_every_protocol
def test_a_body_that_stalls_is_refused(shop, connect, monkeypatch, path):
    monkeypatch.setattr(_connection, "SILENCE_SECONDS", 0.2)
    status, _, body = read(connect(shop(["unused"]), head(9, path) + b"{")).partition(b"\r\n\r\n")
    assert (status.split()[1], code_in(json.loads(body), path)) == (b"408", "request_timeout")


def test_a_body_that_trickles_for_too_long_is_refused(shop, connect, monkeypatch):
    monkeypatch.setattr(_connection, "BODY_SECONDS", 0.2)
    client = connect(shop(["unused"]), head(10**6))
    with pytest.raises(ConnectionError):
        wait_until(lambda: client.sendall(b" "), 20)


@for_every_protocol
def test_open_streams_are_limited_and_a_closed_one_frees_its_place(shop, connect, path):
    server = shop([call("slow"), "Done."], max_streams=1)
    client, first = server.raw(), connect(server, whole(BACKGROUND | {"stream": True}))
    read(first, b"response.created")
    assert refusal(client.post(path, json=BODIES[path])) == (429, "too_busy", "true")
    [run] = server.runs()
    assert client.get(f"/v1/responses/{run.run_id}").json()["status"] == "in_progress"
    first.close()
    wait_until(lambda: not server.runs()[0].watchers)
    server.gate.set()
    wait_until(lambda: "Done." in client.post(path, json=BODIES[path]).text)


@for_every_protocol
def test_runs_are_limited_and_a_finished_one_frees_its_place(shop, path):
    server = shop([call("slow"), "Done."], max_in_flight=1)
    client = server.raw()
    client.post("/v1/responses", json=BACKGROUND)
    assert refusal(client.post(path, json=BODIES[path])) == (429, "too_busy", "true")
    server.gate.set()
    wait_until(lambda: not server.agent.requests_in_flight)
    assert "Done." in client.post(path, json=BODIES[path]).text


@pytest.mark.parametrize("earlier", [0, 7])
def test_a_burst_fills_the_places_exactly(shop, monkeypatch, earlier):
    async def linger(text, ctx):
        await trio.sleep(0.1)
        return text

    monkeypatch.setattr(_places, "_DOUBT_SECONDS", 30)
    hooks = Hooks(on_input=linger)
    server = shop([call("slow"), "Done."], max_in_flight=8, agent={"hooks": hooks})
    client = server.raw()

    def burst(size):
        with ThreadPoolExecutor(32) as pool:
            replies = pool.map(lambda _: client.post("/v1/responses", json=BACKGROUND), range(size))
            return sorted(reply.status_code for reply in replies)

    assert burst(earlier) == [200] * earlier
    assert burst(32) == [200] * (8 - earlier) + [429] * (24 + earlier)
    assert len(server.runs()) == server.agent.requests_in_flight == 8


def test_a_replica_takes_up_only_the_runs_that_it_has_places_for(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(_app, "TAKE_UP_SECONDS", 0.05)
    with Shop(lambda it: [it.held("All", " done.")], tmp_path / "runs.db").open() as old:
        for _ in range(5):
            old.raw().post("/v1/responses", json=BACKGROUND)
        old.drain()
    counts = []

    def script(it):
        async def step(request):
            counts.append(it.agent.requests_in_flight)
            await trio.sleep(0.2)
            return ModelReply("Done.")

        return [step]

    new = shop(script, max_in_flight=2)
    wait_until(lambda: {run.stop_reason for run in new.runs()} == {"answered"})
    assert (len(counts), max(counts) <= 2) == (5, True)


def test_a_client_that_never_reads_holds_up_nobody_and_is_dropped(shop, connect, monkeypatch):
    def script(it):
        async def step(request):
            if request.messages[-1].content == "Go.":
                # This is more than the buffers of the sockets hold.
                for _ in range(8):
                    request.on_text("word " * 200_000)
                    await trio.sleep(0.05)
                await it.opened()
            return ModelReply("Done.")

        return [step]

    monkeypatch.setattr(_connection, "KEEP_ALIVE_SECONDS", 0.1)
    monkeypatch.setattr(_connection, "SILENCE_SECONDS", 1.0)
    server = shop(script, max_streams=2)
    silent = connect(server, whole(BACKGROUND | {"stream": True}))
    wait_until(lambda: server.model.requests)
    assert server.openai().responses.create(input="Hello").output_text == "Done."
    wait_until(lambda: not server.app._connections._following)
    silent.close()
    assert server.runs()[-1].status == "running"
    server.gate.set()
    wait_until(lambda: server.runs()[-1].stop_reason == "answered")


@for_every_protocol
def test_a_quiet_stream_gets_comments_and_is_not_dropped(shop, monkeypatch, path):
    monkeypatch.setattr(_connection, "KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(_connection, "SILENCE_SECONDS", 1.0)
    server, lines = shop([call("slow"), "Done."]), []
    with server.raw().stream("POST", path, json=BODIES[path]) as reply:
        for line in reply.iter_lines():
            lines.append(line)
            if lines.count(": keep-alive") == 25:
                server.gate.set()
    assert server.gate.is_set() and "Done." in "".join(lines)


# The limits on a request's head, which only the command has.

PATIENCE = 1.0


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    monkeypatch.setattr(_serve_http, "_HEAD_SECONDS", PATIENCE)
    monkeypatch.setattr(_serve_http, "_IDLE_SECONDS", 2 * PATIENCE)
    server = Shop([call("slow"), "Done."], tmp_path / "runs.db")
    with server.open(http=_serve_http._Protocol, timeout_keep_alive=60):
        yield server


def test_connections_that_never_finish_a_head_are_closed(guarded, connect):
    silent, unfinished = connect(guarded), connect(guarded, HEALTH[:-2])
    used = connect(guarded, HEALTH)
    read(used, b'"ok"}')
    used.sendall(HEALTH[:-2] + b"x-padding: ")
    assert guarded.raw().get("/health").status_code == 200
    with pytest.raises(ConnectionError):
        wait_until(lambda: used.sendall(b"x"))
    assert read(silent) == read(unfinished) == b""


@pytest.mark.parametrize("place", ["first", "after a refusal", "trailer"])
def test_a_huge_head_is_refused(guarded, connect, monkeypatch, place):
    monkeypatch.setattr(_serve_http, "_HEAD_SECONDS", 60)
    client, start = connect(guarded), HEALTH[:-2]
    if place == "after a refusal":
        client.sendall(head(2, key="wrong"))
        read(client, b"invalid_api_key")
        client.sendall(b"{}" + start)
        start = b""
        # The server must have seen the end of the body before the rest comes.
        assert guarded.raw().get("/health").status_code == 200
    elif place == "trailer":
        start = head(0).replace(b"content-length: 0", b"transfer-encoding: chunked") + b"0\r\n"
    with pytest.raises(ConnectionError):
        client.sendall(start + b"x-padding: ")
        for _ in range(1000):
            client.sendall(b"x" * 2**16)
    assert b"The head of a request may have 65536 bytes." in read(client)


def test_slow_uploads_long_streams_and_reused_connections_are_not_cut_off(guarded, connect):
    body = json.dumps({"input": "Go.", "stream": True}).encode().ljust(2**22)
    cookie = b"\r\ncookie: " + b"x" * 60_000 + b"\r\n\r\n"
    upload = connect(guarded, head(len(body)).replace(b"\r\n\r\n", cookie) + body[:9])
    # The start of a second request comes with the end of a large body, and waits for the stream.
    stream = connect(guarded, head(len(body)) + body + HEALTH[:9])
    read(stream, b"response.created")
    reused = connect(guarded, HEALTH)
    for _ in range(3):
        read(reused, b'"ok"}')
        time.sleep(1.2 * PATIENCE)
        reused.sendall(HEALTH)
    upload.sendall(body[9:])
    guarded.gate.set()
    assert b"response.completed" in read(stream, b"[DONE]")
    stream.sendall(HEALTH[9:])
    read(stream, b'"ok"}')
    assert b"response.completed" in read(upload, b"[DONE]")
