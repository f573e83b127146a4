"""`serve --http` as a process: its keys, its mistakes, its signals, and the commands around it."""

import json
import signal
import socket

import openai
import pytest

from tests.support.http_command import (
    KEY_TABLES,
    KEYS,
    OWN_TOOLS,
    TOOLS,
    UNFINISHED,
    WEATHER,
    approve,
    command_after,
    obedient,
    open_stream,
)
from tests.support.http_server import wait_until
from tests.support.provider import completion

for_both_signals = pytest.mark.parametrize("number", ["SIGTERM", "SIGINT"])


def stored_bytes(project):
    return b"".join(path.read_bytes() for path in project.store.parent.iterdir())


def test_with_no_key_it_prints_an_operators_once_and_uses_the_default_store(project, provider):
    project.configure(
        provider(obedient), '[agent]\ntools = ["shell"]\nneeds_approval = ["shell"]\n'
    )
    server = project.serve("--verbose")
    key = server.says(r"key: (\S+)")[1]
    assert server.url.startswith("http://127.0.0.1:")
    assert server.raw("hk_other").get("/v1/models").status_code == 401
    client = server.openai(key)
    assert client.responses.create(input=f"My key is {key}").output_text == "Hi."
    response = run_shell(client, "env")
    assert "PATH=" in response.output_text and "hk_" not in response.output_text
    assert "[redacted]" not in response.output_text
    assert server.stop(signal.SIGTERM) == 130
    assert (server.output().count(key), key.encode() in stored_bytes(project)) == (1, False)
    assert len(project.runs()) == 2


def run_shell(client, command):
    return approve(
        client, client.responses.create(input=f"shell {json.dumps({'command': command})}")
    )


def test_each_key_has_its_own_rights_metadata_and_account(project, provider):
    tables = f"""{OWN_TOOLS}
        [http]
        origins = ["https://shop.example"]
        max_body_bytes = 5000
        {KEY_TABLES}
        metadata = {{ tenant = "north" }}
        max_total_tokens = 50_000
        period = "day"
        [http.keys.trusted]
        key_env = "FOR_TRUSTED"
        approves = true
        [http.keys.spent]
        key_env = "FOR_SPENT"
        max_total_tokens = 1
    """
    project.configure(provider(obedient), tables, tools=TOOLS)
    project.environment |= {"FOR_TRUSTED": " trusted-8c1d55e0\n", "FOR_SPENT": "spent"}
    server = project.serve()
    assert "key: " not in server.output()
    assert server.output().count("warning") == server.output().count("[http.keys.spent] is") == 1
    shop, oncall, trusted = map(server.openai, ("shop", "oncall", "trusted-8c1d55e0"))

    asked = shop.responses.create(input="whoami", metadata={"tenant": "south"})
    assert (asked.output_text, len(asked.output)) == ("the tenant is north", 1)
    refused = server.openai("spent").responses.create(input="Hello")
    assert refused.incomplete_details.reason == "account_exhausted"
    accounts = map(json.loads, project.do("accounts", "--json").stdout.splitlines())
    assert {it["name"]: it["total_tokens"] for it in accounts}["key:shop"] == 30

    paused = shop.responses.create(input="refund")
    with pytest.raises(openai.PermissionDeniedError):
        approve(shop, paused)
    with pytest.raises(openai.NotFoundError):
        approve(trusted, paused)
    assert approve(oncall, paused).output_text == "refunded"
    assert approve(trusted, trusted.responses.create(input="refund")).output_text == "refunded"
    assert len(project.lines("refunds")) == 2

    raw = server.raw()
    for origin, allowed in (("https://shop.example",) * 2, ("https://other.example", None)):
        reply = raw.get("/v1/models", headers={"origin": origin})
        assert reply.headers.get("access-control-allow-origin") == allowed
    assert raw.post("/v1/responses", content=b" " * 5001).status_code == 413
    for scheme, status in (("bearer", 200), ("Basic", 401)):
        reply = raw.get("/v1/models", headers={"authorization": f"{scheme} {KEYS['shop']}"})
        assert reply.status_code == status


def test_keys_reach_no_tool_output_or_store_under_any_command(project, provider):
    model = provider(obedient)
    project.configure(
        model, f'[agent]\ntools = ["shell"]\nneeds_approval = ["shell"]\n{KEY_TABLES}'
    )
    (project.folder / "keys.txt").write_text(" and ".join(KEYS.values()))
    command = "cat keys.txt; echo; echo ${FOR_SHOP-unset} ${FOR_ONCALL-unset}"
    server = project.serve("--verbose")
    texts = [run_shell(server.openai("oncall"), command).output_text]
    server.openai().responses.create(input=f"My key is {KEYS['shop']}")
    server.stop(signal.SIGTERM)

    prompt = f"shell {json.dumps({'command': command})}"
    paused = project.do("run", prompt, "--run-id", "a")
    resumed = project.do("resume", "a", "--approve", "all")
    project.configure(model, f'[agent]\ntools = ["shell"]\n{KEY_TABLES}')
    done = project.do("run", prompt)
    texts += resumed.stdout, done.stdout
    for text in texts:
        assert "[redacted] and [redacted]" in text and "unset unset" in text
    results = [it for body in model.bodies for it in body["messages"] if it["role"] == "tool"]
    everything = f"{server.output()}{paused}{resumed}{done}{results}".encode() + stored_bytes(
        project
    )
    assert not [key for key in KEYS.values() if key.encode() in everything]


MISTAKES = {
    "no port": (["localhost"], "--http takes a port or HOST:PORT"),
    "a URL": (["http://127.0.0.1:8000"], "--http takes a port or HOST:PORT"),
    "a port too high": (["65536"], "--http takes a port or HOST:PORT"),
    "a bad host": (["é" * 70 + ":0"], "cannot listen on é"),
    "mcp": (["0", "--mcp"], "--mcp is for standard input"),
    "lines": (["0", "--max-line-bytes", "9"], "--max-line-bytes is for standard input"),
    "description": (["0", "--description", "x"], "--description goes with --mcp"),
    "schema": (["0", "--schema"], "--schema is for standard input"),
    "no places": (["0", "--max-in-flight", "0"], "--max-in-flight"),
}
BAD_TABLES = {
    "unset": ('[http.keys.a]\nkey_env = "UNSET"', "[http.keys.a]: the environment variable UNSET"),
    "pasted": (f'[http.keys.a]\nkey_env = "{KEYS["shop"]}"', "variable, not a key"),
    "no variable": ("[http.keys.a]", '[http.keys.a] needs key_env = "VARIABLE"'),
    "dotted": ('[http.keys.a.com]\nkey_env = "FOR_SHOP"', 'needs quotes: [http.keys."a.com"]'),
    "twice": (f'{KEY_TABLES}[http.keys.a]\nkey_env = "FOR_SHOP"', "same key as [http.keys.shop]"),
    "no prices": (f"{KEY_TABLES}max_cost_usd = 1", "a cap on cost needs prices"),
    "no cap": (f'{KEY_TABLES}period = "day"', "needs max_cost_usd or max_total_tokens"),
    "origin": ('[http]\norigins = ["shop.example"]', "origins takes"),
}


def assert_refused(done, message):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert message in done.stderr and KEYS["shop"] not in done.stderr


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_flags_is_one_line(project, provider, mistake):
    flags, message = MISTAKES[mistake]
    project.configure(provider(obedient))
    assert_refused(project.do("serve", "--http", *flags), message)
    assert not project.store.exists()


@pytest.mark.parametrize("mistake", BAD_TABLES)
def test_check_finds_each_mistake_that_would_stop_the_server(project, provider, mistake):
    tables, message = BAD_TABLES[mistake]
    project.configure(provider(obedient), tables)
    assert_refused(project.do("serve", "--http", "0"), message)
    assert_refused(project.do("check"), message)


def test_check_describes_the_table(project, provider):
    tables = f"""[http]
        origins = ["https://shop.example/"]
        max_streams = 2000
        {KEY_TABLES}
        approves = true
        metadata = {{ tenant = "north" }}
        max_total_tokens = 5000
        period = "day"
    """
    project.configure(provider(obedient), tables)
    done = project.do("check")
    assert [line for line in done.stdout.splitlines() if line.startswith("HTTP")] == [
        "HTTP origins: https://shop.example",
        "HTTP shows tools to: operators",
        "HTTP max_streams: 2,000",
        "HTTP key oncall: from FOR_ONCALL; an operator; no cap",
        "HTTP key shop: from FOR_SHOP; approves its own calls; metadata tenant; "
        "account key:shop: 5,000 tokens each day, in UTC",
    ]
    assert (done.returncode, done.stderr, project.store.parent.exists()) == (0, "", False)
    project.configure(provider(obedient), "")
    assert "HTTP" not in project.do("check").stdout


def test_a_port_that_is_in_use(project, provider):
    project.configure(provider(obedient))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = project.do("serve", "--http", port)
    assert_refused(done, f"cannot listen on 127.0.0.1:{port}: Address already in use")


def test_without_the_extra_only_serving_is_refused(project, provider):
    project.configure(provider(obedient))
    command = command_after("import sys; sys.modules['starlette'] = None")
    for words, status in ((["serve", "--http", "0"], 2), (["check"], 0)):
        process = project.start(*words, command=command)
        assert process.popen.wait(60) == status
        assert 'needs the extra `http`: in a clone, pip install ".[http]"' in process.output()


SLOW_STARTS = {
    "importing": 'import time\nprint("starting", flush=True)\ntime.sleep(600)',
    "opening": """
import contextlib, trio
from hercules_trio import Agent
from hercules_trio.testing import ScriptedModel

class Slow(ScriptedModel, contextlib.AbstractAsyncContextManager):
    async def __aenter__(self):
        print("starting", flush=True)
        await trio.sleep_forever()

    async def __aexit__(self, *error):
        pass

helper = Agent(Slow(["unused"]), name="helper")
""",
}


@for_both_signals
@pytest.mark.parametrize("stage", SLOW_STARTS)
def test_a_signal_before_it_listens(project, provider, number, stage):
    tables = f'[agent]\ntools = ["own:helper"]\n{KEY_TABLES}'
    project.configure(provider(obedient), tables, tools=SLOW_STARTS[stage])
    # A shell starts a background job with Ctrl-C ignored, and SIGTERM must work there too.
    handler = "SIG_IGN" if number == "SIGTERM" else "default_int_handler"
    command = command_after(f"import signal; signal.signal(signal.SIGINT, signal.{handler})")
    server = project.start("serve", "--http", "0", command=command)
    server.says("starting")
    assert server.stop(signal.Signals[number]) == 130
    assert server.output() == "starting\ninterrupted\n"


@for_both_signals
def test_a_signal_while_idle(project, provider, number):
    project.configure(provider(obedient))
    server = project.serve("--drain-seconds", "600")
    assert server.raw().get("/health").status_code == 200
    assert server.stop(signal.Signals[number]) == 130
    assert server.output() == f"the console is at {server.url}/console\nlistening on {server.url}\n"


@for_both_signals
def test_a_signal_ends_open_streams_and_leaves_their_runs_resumable(project, provider, number):
    project.configure(provider(UNFINISHED, UNFINISHED, completion("All done.")))
    server = project.serve("--drain-seconds", "0.1")
    streams = [open_stream(server), open_stream(server, background=True)]
    with socket.create_connection(("127.0.0.1", server.url.rpartition(":")[2])) as stalled:
        head = f"POST /ag-ui HTTP/1.1\r\nauthorization: Bearer {KEYS['shop']}\r\ncontent-length: 9"
        stalled.sendall(f"{head}\r\n\r\n".encode())
        assert server.stop(signal.Signals[number]) == 130
    for events in streams:
        with pytest.raises(openai.APIError) as caught:
            list(events)
        assert caught.value.code in ("shutting_down", "interrupted")
    assert all(
        it.startswith(("the console", "listening", "warning: draining"))
        for it in server.output().splitlines()
    )
    background, foreground = project.runs()
    assert (background.status, foreground.status) == ("interrupted", "interrupted")
    project.serve()
    wait_until(lambda: project.runs()[0].stop_reason == "answered")
    assert project.do("resume", foreground.run_id).stdout == "All done.\n"


def test_only_a_second_ctrl_c_cuts_the_drain_short(project, provider):
    project.configure(provider(UNFINISHED))
    server = project.serve("--drain-seconds", "600")
    open_stream(server)
    server.popen.terminate()
    wait_until(lambda: server.raw().get("/health").status_code == 503)
    server.popen.terminate()
    refused = server.raw().post("/v1/responses", json={"input": "Go."})
    assert (refused.status_code, refused.headers["x-should-retry"]) == (503, "true")
    wait_until(lambda: server.popen.send_signal(signal.SIGINT) or server.popen.poll())
    assert (server.popen.returncode, "Traceback" in server.output()) == (130, False)
    assert [run.status for run in project.runs()] == ["interrupted"]


def test_runs_are_traced(project, provider):
    project.configure(provider(obedient), OWN_TOOLS + KEY_TABLES, tools=TOOLS)
    project.environment["OTEL_TRACES_EXPORTER"] = "console"
    server = project.serve()
    server.openai().responses.create(input="whoami")
    server.stop(signal.SIGTERM)
    spans = [json.loads(line) for line in server.output().splitlines() if line.startswith("{")]
    names = sorted(span["name"] for span in spans)
    assert names == ["chat m", "chat m", "execute_tool whoami", "invoke_agent agent"]
    assert len({span["context"]["trace_id"] for span in spans}) == 1


def test_the_other_commands_work_on_its_runs(project, provider):
    project.configure(provider(obedient), OWN_TOOLS + KEY_TABLES, tools=TOOLS)
    client = project.serve().openai()
    refund = client.responses.create(input="refund", tools=[WEATHER])
    weather = client.responses.create(input="weather", tools=[WEATHER])
    listed = project.do("runs").stdout
    assert refund.id in listed and weather.id in listed
    assert "weather" in project.do("show", "--run-id", weather.id).stdout
    assert project.do("watch", weather.id).returncode == 4

    assert project.do("resume", refund.id, "--approve", "all").stdout == "refunded\n"
    [pending] = project.runs()[0].pending
    assert project.do("resume", weather.id, "--answer", f"{pending.id}=rain").stdout == "rain\n"
    assert project.do("watch", weather.id).stdout == "rain\n"
    assert client.responses.retrieve(refund.id).output_text == "refunded"
    assert client.responses.retrieve(weather.id).output_text == "rain"
