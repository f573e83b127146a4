"""Stale and lost connections, proxies, and compressed bodies."""

import gzip
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import textwrap
import threading

import pytest
import trio
import trustme

from hercules_trio import Agent, BoundedExecutionOptions, ModelError, ModelRequest
from hercules_trio._util.proxies import proxy_for
from hercules_trio.models import OpenAIModel
from tests.support.provider import HANG, Reply, completion, delta, sse

OK, HUNG_UP = completion("ok"), Reply(None, ending="cut")


async def ask(url, times=1, **settings):
    async with Agent(OpenAIModel("m", base_url=url, max_retries=0, **settings)) as agent:
        return [await agent.handle("go") for _ in range(times)]


async def test_a_reused_connection_that_closes_is_no_failure_and_costs_nothing(provider):
    server = provider(OK, *[HUNG_UP, OK] * 3)
    results = await ask(server.url, 4)
    assert {(r.answer, r.usage.model_calls, r.usage.input_tokens) for r in results} == {
        ("ok", 1, 10)
    }
    assert server.connections == 4


@pytest.mark.parametrize(
    ("script", "sent"), [([HUNG_UP, HUNG_UP], 3), ([Reply(sse(delta()), ending="cut")], 2)]
)
async def test_it_is_sent_again_only_once_and_only_before_any_reply(provider, script, sent):
    server = provider(OK, *script, OK)
    _, second = await ask(server.url, 2)
    assert (second.error.kind, len(server.bodies)) == ("connection", sent)


@pytest.mark.parametrize(
    "reply", [HANG, HUNG_UP, Reply(sse(delta()), ending="cut"), sse(delta()), '{"choices": [']
)
async def test_a_call_that_was_sent_and_lost_is_charged_its_input(provider, reply):
    server = provider(reply)
    [result] = await ask(server.url, stall_timeout_seconds=0.3)
    assert (result.stop_reason, len(server.bodies)) == ("model_error", 1)
    assert result.usage.input_tokens > 0


async def test_a_call_that_was_never_sent_is_not_charged():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        [result] = await ask(f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
    assert (result.error.kind, result.usage.input_tokens) == ("connection", 0)


async def test_a_gzip_body_of_several_members_is_read_whole(provider):
    data = json.dumps(OK).encode()
    body = b"".join(map(gzip.compress, (data[:9], b"", data[9:]))) + b"\0\0"
    [result] = await ask(provider(Reply(body, headers={"content-encoding": "gzip"})).url)
    assert result.answer == "ok"


@pytest.mark.parametrize(
    ("entries", "host", "is_direct"),
    [
        ("10.0.0.0/8", "10.1.2.3:8000", True),
        ("example.test, 10.1.2.1/24", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("10.0.0.0/8", "example.test", False),
        ("localhost,::1", "[::1]:8000", True),
        ("[::1]", "[::1]", True),
        ("fd00::/8", "[fd00::5]", True),
        ("::1", "[::2]", False),
        (".example.test", "me:pw@api.example.test", True),
        ("http://example.test", "example.test", True),
        ("*", "example.test", True),
    ],
)
def test_no_proxy_takes_names_addresses_and_ranges(monkeypatch, entries, host, is_direct):
    monkeypatch.setenv("http_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", entries)
    assert proxy_for(f"http://{host}/v1") == (None if is_direct else "http://proxy.test:3128")


async def test_a_large_request_is_sent_without_waiting_for_permission(provider):
    server = provider(OK)
    async with Agent(OpenAIModel("m", base_url=server.url)) as agent:
        assert (await agent.handle("word " * 1_000_000)).answer == "ok"
    assert "expect" not in server.heads[0][1]
    assert len(server.bodies[0]["messages"][-1]["content"]) > 4_000_000


def run_program(source, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=50,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a C compiler")
def test_a_name_lookup_that_hangs_delays_neither_the_result_nor_the_exit(tmp_path):
    (tmp_path / "hang.c").write_text("int pause(void); int getaddrinfo() { for (;;) pause(); }")
    subprocess.run(["cc", "-shared", "-fPIC", "hang.c", "-o", "hang.so"], cwd=tmp_path, check=True)
    program = """
        import logging
        from hercules_trio import AgentConfig, sync
        from hercules_trio.models import OpenAIModel

        logging.disable()
        model = OpenAIModel("m", base_url="http://model.test/v1", proxy="")
        with sync.Agent(model, config=AgentConfig(max_wall_clock_timeout_seconds=0.3)) as agent:
            print(agent.handle("go").stop_reason)
    """
    assert run_program(program, LD_PRELOAD=str(tmp_path / "hang.so")) == ["timeout"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_that_exits_leaves_the_connections_of_its_parent_alone(provider, tmp_path):
    tls, ca_file = private_tls(tmp_path)
    server = provider(OK, tls=tls)
    program = """
        import gc, os, sys, warnings
        from hercules_trio import sync
        from hercules_trio.models import OpenAIModel

        def opened():
            model = OpenAIModel("m", base_url=sys.argv[1], ca_file=sys.argv[2], max_retries=0)
            return sync.Agent(model).__enter__()

        warnings.simplefilter("ignore", DeprecationWarning)
        agent = opened()
        agent.handle("go")
        if os.fork() == 0:
            agent = opened()
            print(agent.handle("go").answer)
            agent.__exit__(None, None, None)
            gc.collect()
            sys.exit()
        print(os.wait()[1], agent.handle("go").answer)
        agent.__exit__(None, None, None)
    """
    url = server.url.replace("127.0.0.1", "localhost")
    assert run_program(program, url, ca_file) == ["ok", "0", "ok"]
    assert server.connections == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on open files")
def test_running_out_of_file_descriptors_is_explained(provider):
    program = """
        import contextlib, os, resource, sys
        from hercules_trio import sync
        from hercules_trio.models import OpenAIModel

        with sync.Agent(OpenAIModel("m", base_url=sys.argv[1], max_retries=0)) as agent:
            agent.handle("go")
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
            print(agent.handle("go").error.message)
    """
    server = provider(Reply(OK, headers={"connection": "close"}))
    assert "limit on open files" in " ".join(run_program(program, server.url))


@pytest.mark.parametrize("cap", [None, 100_000])
async def test_a_resend_avoids_the_other_idle_connections(provider, cap):
    all_have_arrived, seen = threading.Barrier(5), set()

    def drop_if_reused(body):
        # The server has a thread for each connection.
        if (connection := threading.current_thread()) in seen:
            return HUNG_UP
        seen.add(connection)
        if len(seen) <= 5:
            all_have_arrived.wait(10)
        return OK

    server = provider(drop_if_reused)
    async with Agent(OpenAIModel("m", base_url=server.url, max_retries=0)) as agent:
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(agent.handle, "go")
        result = await agent.handle("go", BoundedExecutionOptions(max_total_tokens=cap))
    assert (result.answer, len(server.bodies), server.connections) == ("ok", 7, 6)


async def ask_of_a_server_that_sends(data, *, host="127.0.0.1", tls=None, **settings):
    """The server drops its connection after `data`, without ending any TLS session."""

    def serve():
        connection = listener.accept()[0]
        with tls.wrap_socket(connection, server_side=True) if tls else connection as connection:
            request = b""
            while not request.endswith(b"}"):
                request += connection.recv(2**16)
            connection.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"http{'s' if tls else ''}://{host}:{listener.getsockname()[1]}/v1"
        [result] = await ask(url, **settings)
    return result


def private_tls(folder):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost", "127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return tls, str(folder / "ca.pem")


WHOLE = json.dumps(OK).encode()
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(WHOLE), WHOLE)


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + WHOLE,
        b"HTTP/1.1 103 Early Hints\r\ncontent-encoding: gzip\r\n\r\n" + CHUNKED + b"0\r\n\r\n",
        CHUNKED + b"0\r\ncontent-encoding: gzip\r\n\r\n",
    ],
)
async def test_a_reply_with_no_length_or_with_extra_headers_is_read(tmp_path, data):
    tls, ca_file = private_tls(tmp_path)
    assert (await ask_of_a_server_that_sends(data, tls=tls, ca_file=ca_file)).answer == "ok"


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 200 OK\r\ncontent-ty",
        b"HTTP/1.1 400 Bad\r\ncontent-type: text/plain\r\n",
        b"HTTP/1.0 200 OK\r\ncontent-encoding: gzip\r\n\r\n" + gzip.compress(WHOLE, mtime=0)[:12],
        CHUNKED,
    ],
)
async def test_a_reply_that_is_cut_anywhere_is_charged_and_may_be_retried(data):
    result = await ask_of_a_server_that_sends(data, host="localhost")
    assert (result.error.kind, result.error.retryable) == ("connection", True)
    assert result.usage.input_tokens > 0
    assert "refused" not in result.error.message


async def test_a_new_model_reads_a_replaced_ca_file(provider, tmp_path):
    old, ca_file = private_tls(tmp_path)
    server = provider(OK, tls=old)
    async with Agent(OpenAIModel("m", base_url=server.url, ca_file=ca_file)) as agent:
        assert (await agent.handle("go")).answer == "ok"
        private_tls(tmp_path)
        os.utime(ca_file, (0, 0))
        [result] = await ask(server.url, ca_file=ca_file)
    assert "set ca_file" in result.error.message


async def test_closing_a_model_ends_its_calls(provider):
    server, errors = provider(HANG), []
    model = OpenAIModel("m", base_url=server.url)

    async def call():
        with pytest.raises(ModelError, match="the model was closed") as caught:
            await model.complete(ModelRequest("", (), (), True, None, None, 0, 1e18, print, {}))
        errors.append(caught.value)

    async with trio.open_nursery() as nursery, model:
        nursery.start_soon(call)
        await trio.to_thread.run_sync(server.asked.wait, 10)
    assert len(errors) == 1
