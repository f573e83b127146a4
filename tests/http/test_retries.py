"""Retries, clients that leave, and servers that stop. None of them repeats a side effect."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
import trio

from hercules_trio import Agent, Hooks, ModelError, Store
from hercules_trio.http import _connection, _runs
from hercules_trio.testing import ScriptedModel, call
from tests.support.http_server import wait_until

RETRY = {"x-stainless-retry-count": "1"}
ASKING = {
    "responses": {"input": "Go."},
    "chat/completions": {"messages": [{"role": "user", "content": "Go."}]},
}
for_both_apis = pytest.mark.parametrize("route", ASKING)


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(_runs, "GRACE_SECONDS", 1.5)


def post(server, route, headers=(), key="ann", **more):
    return server.raw(key).post(f"/v1/{route}", json=ASKING[route] | more, headers=headers)


def failing(request):
    raise ModelError("the provider's secret trouble", kind="server", retryable=True)


def leave(server, until, **body):
    """Make a streamed request, and hang up once `until` is true."""
    with server.raw().stream("POST", "/v1/responses", json={"input": "Go.", "stream": True} | body):
        wait_until(until)


@for_both_apis
def test_a_key_gives_one_run_to_requests_at_once_on_two_replicas(shop, route):
    script, key = [call("lookup", order=7), "Done."], {"idempotency-key": "k"}
    servers = [shop(script), shop(script)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda server: post(server, route, key), servers * 4))
    assert {(it.status_code, it.json()["id"], "Done." in it.text) for it in replies} == {
        (200, servers[0].runs()[0].run_id, True)
    }
    assert len(servers[0].effects + servers[1].effects) == 1
    other = post(servers[0], route, key, user="someone")
    assert (other.status_code, other.json()["error"]["code"]) == (409, "idempotency_key_reused")
    assert post(servers[0], route, key, key="bob").json()["id"] != replies[0].json()["id"]


@for_both_apis
def test_a_marked_retry_attaches_unless_several_runs_fit(shop, route):
    server = shop([call("lookup", order=7), "Done."])
    first = post(server, route, RETRY).json()["id"]
    assert (post(server, route, RETRY).json()["id"], len(server.effects)) == (first, 1)
    assert post(server, route, RETRY, key="bob").json()["id"] != first
    assert post(server, route).json()["id"] != first
    several = post(server, route, RETRY)
    assert (several.status_code, several.headers["x-should-retry"]) == (409, "false")
    assert len(server.effects) == 3


def test_the_clients_own_retry_after_a_timeout_keeps_the_run(shop):
    server = shop([call("slow"), "Done."])
    tries = []

    def note(request):
        tries.append(request)
        if len(tries) == 3:
            server.gate.set()

    http_client = httpx2.Client(event_hooks={"request": [note]})
    client = server.openai(max_retries=8, timeout=1, http_client=http_client)
    assert client.responses.create(input="Go.").output_text == "Done."
    assert (server.effects, len(server.runs())) == ([("slow",)], 1)


def test_a_retry_on_another_replica_keeps_the_run_past_the_grace(shop):
    first, second = shop([call("slow"), "Done."]), shop(["unused"])
    leave(first, lambda: first.effects)
    with ThreadPoolExecutor(1) as pool:
        retry = pool.submit(post, second, "responses", RETRY, stream=True)
        with pytest.raises(TimeoutError):
            retry.result(timeout=2 * _runs.GRACE_SECONDS)
        first.gate.set()
        assert "response.completed" in retry.result().text


def test_only_a_foreground_run_is_cancelled_when_its_client_has_gone(shop):
    server = shop([call("slow"), "Done."])
    leave(server, lambda: len(server.effects) == 1, background=True)
    leave(server, lambda: len(server.effects) == 2)
    wait_until(lambda: server.runs()[0].stop_reason == "cancelled")
    assert [run.status for run in server.runs()] == ["finished", "running"]


def test_a_request_whose_client_leaves_before_it_is_saved_does_nothing(shop):
    seen = []

    async def slow_hook(text, ctx):
        seen.append("began")
        try:
            await trio.sleep_forever()
        finally:
            seen.append("stopped")

    server = shop([call("lookup", order=7)], agent={"hooks": Hooks(on_input=slow_hook)})
    with pytest.raises(openai.APITimeoutError):
        server.openai(timeout=1).responses.create(input="Go.")
    wait_until(lambda: "stopped" in seen)
    assert server.runs() == []


@for_both_apis
def test_a_failure_invites_a_retry_only_before_any_tool(shop, route):
    """Vercel's AI SDK reads only the status, and retries after any of 500 or more."""
    late = [call("lookup", order=7), failing]
    for script, expected in (([failing], (502, "true")), (late, (424, "false"))):
        reply = post(shop(script), route)
        assert (reply.status_code, reply.headers["x-should-retry"]) == expected
        assert "secret" not in reply.text
    assert "secret trouble" in post(shop([failing]), route, key="oncall").text


@for_both_apis
def test_a_retry_after_a_failure_goes_on_from_where_the_run_stopped(shop, route):
    broken = shop([call("lookup", order=7), failing])
    assert post(broken, route).status_code == 424
    mended = shop([call("lookup", order=7), "Done."])
    assert "Done." in post(mended, route, RETRY).text
    assert (len(broken.effects), mended.effects, len(mended.runs())) == (1, [], 1)


def test_the_retry_of_a_refused_request_does_not_get_an_equal_requests_run(shop):
    server = shop([call("slow"), "Done."], max_in_flight=1)
    first = post(server, "responses", background=True).json()["id"]
    refused = post(server, "responses", {"x-stainless-retry-count": "0"}, background=True)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    server.gate.set()
    wait_until(lambda: not server.agent.requests_in_flight)
    assert post(server, "responses", RETRY, background=True).json()["id"] != first


def test_after_a_deploy_another_replica_takes_up_only_background_runs(shop):
    def script(it):
        return [call("lookup", order=7), it.held("All", " done.")]

    old = shop(script)
    background = post(old, "responses", background=True).json()["id"]
    with ThreadPoolExecutor(3) as pool:
        waiting = pool.submit(post, old, "responses", {"x-stainless-retry-count": "0"})
        unmarked = pool.submit(post, old, "chat/completions")
        stream = pool.submit(old.raw().get, f"/v1/responses/{background}?stream=true")
        wait_until(
            lambda: len(old.model.requests) == 6 and sum(it.watchers for it in old.runs()) == 3
        )
        old.drain()
        for reply, expected in ((waiting, (503, "true")), (unmarked, (424, "false"))):
            assert (
                reply.result().status_code,
                reply.result().headers["x-should-retry"],
            ) == expected
        assert '"code":"shutting_down"' in stream.result().text.splitlines()[-2]
    assert old.raw(None).get("/health").status_code == post(old, "responses").status_code == 503

    async def begin_elsewhere():
        async with Agent(ScriptedModel([call("none")]), store=Store(old.path)) as agent:
            await agent.drain(0)
            await agent.handle("From a script.", run_id="mine")

    trio.run(begin_elsewhere)
    new = shop(script)
    new.gate.set()
    wait_until(lambda: [it for it in new.runs() if it.status == "finished"])
    assert [it.run_id for it in new.runs() if it.status != "interrupted"] == [background]
    assert new.openai().responses.retrieve(background).output_text == "All done."
    assert "All done." in post(new, "responses", RETRY).text
    assert (len(old.effects), new.effects) == (3, [])


@pytest.mark.parametrize("background", [False, True])
def test_a_stream_goes_on_when_the_other_replica_that_had_its_run_stops(
    shop, monkeypatch, background
):
    monkeypatch.setattr(_connection, "KEEP_ALIVE_SECONDS", 0.2)
    old = shop(lambda it: [call("lookup", order=7), it.held("All", " done.")])
    new = shop([call("lookup", order=7), "All done."])
    asked = {"input": "Go.", "stream": True, "background": background}
    with old.openai().responses.create(**asked) as first:
        events = new.openai().responses.retrieve(next(first).response.id, stream=True)
        next(event for event in events if event.type == "response.output_text.delta")
        old.drain()
        assert list(events)[-1].response.output_text == "All done."
    assert (len(old.effects), new.effects) == (1, [])


def test_a_retry_in_a_conversation_is_not_taken_for_an_earlier_equal_turn(shop):
    server = shop([call("lookup", order=7), "Done."])
    first = post(server, "responses", conversation="c").json()["id"]
    assert post(server, "responses", RETRY, conversation="c").json()["id"] == first
    post(server, "responses", conversation="c", input="And now?")
    assert post(server, "responses", RETRY, conversation="c").json()["id"] != first
    assert len(server.runs()) == 3


def test_the_key_of_an_answer_is_kept_as_any_other(shop):
    server, key = shop([call("ask_user", question="Size?"), "Done."]), {"idempotency-key": "k"}
    post(server, "responses", conversation="c")
    answered = post(server, "responses", key, conversation="c", input="L").json()["id"]
    post(server, "responses", conversation="c", input="Thanks.")
    assert post(server, "responses", key, conversation="c", input="L").json()["id"] == answered
    assert post(server, "responses", key).json()["error"]["code"] == "idempotency_key_reused"
    assert len(server.runs()) == 2


@pytest.mark.parametrize(("key", "background"), [("ann", True), ("oncall", False)])
def test_a_run_that_was_continued_without_its_client_is_taken_up(shop, key, background):
    def script(it):
        return [call("refund", order=7, euros=60), it.held("All", " done.")]

    old = shop(script)
    first = post(old, "responses").json()
    decision = {"type": "mcp_approval_response", "approve": True}
    decision["approval_request_id"] = first["output"][0]["id"]
    asked = {"input": [decision], "previous_response_id": first["id"], "background": background}
    with old.openai(key).responses.create(**asked, stream=True) as events:
        next(event for event in events if event.type == "response.output_text.delta")
        old.drain()
    new = shop(script)
    new.gate.set()
    wait_until(lambda: new.runs()[0].stop_reason == "answered")
    assert (old.effects, new.effects) == ([("refund", 7, 60)], [])
