"""For every route: without a key, or with another caller's ids, nothing is learnt or changed."""

import re

import pytest
from starlette.exceptions import HTTPException

from hercules_trio import Agent, ConfigError, Hooks, Store, http
from hercules_trio.testing import ScriptedModel, call
from tests.support.http_server import Shop, by_name, wait_until

MASKING = Hooks(on_input=lambda text, ctx: re.sub(r"\d", "*", text))

WEATHER = {"type": "function", "name": "weather"}
USER = {"role": "user", "content": "Hi"}


def script(request):
    if request.messages[-1].content != "A private matter.":
        return " | ".join(message.content for message in request.messages)
    return [call("refund", order=7, euros=60), call("weather")]


def requests_about(run_id, approval_id, call_id):
    """Each way of naming a run, a call or the conversation `c`, as a method, a path and a body."""
    approval = {
        "type": "mcp_approval_response",
        "approval_request_id": approval_id,
        "approve": True,
    }
    output = {"type": "function_call_output", "call_id": call_id, "output": "rain"}
    wanted = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "rain"}
    waiting = {"role": "assistant", "content": f"The run {run_id} waits for an operator."}
    thread = {"threadId": "c", "runId": run_id, "messages": [USER | {"id": "1"}]}
    resume = [{"interruptId": approval_id, "status": "resolved", "payload": {"approved": True}}]
    return [
        ("GET", f"/v1/responses/{run_id}", None),
        ("GET", f"/v1/responses/{run_id}-1", None),
        ("GET", f"/v1/responses/{run_id}?stream=true", None),
        ("DELETE", f"/v1/responses/{run_id}", None),
        ("POST", f"/v1/responses/{run_id}/cancel", None),
        ("DELETE", "/v1/conversations/c", None),
        ("POST", "/v1/responses", {"input": "Hi", "previous_response_id": run_id}),
        ("POST", "/v1/responses", {"input": [approval], "previous_response_id": run_id}),
        ("POST", "/v1/responses", {"input": [approval]}),
        ("POST", "/v1/responses", {"input": [output], "conversation": "c"}),
        ("POST", "/ag-ui", thread | {"resume": resume}),
        (
            "POST",
            "/v1/chat/completions",
            {"messages": [{"role": "assistant", "tool_calls": [wanted]}, result]},
        ),
        # These are taken as the start of a run of the caller's own.
        ("POST", "/v1/chat/completions", {"messages": [waiting, USER]}),
        ("POST", "/ag-ui", thread),
        ("POST", "/v1/responses", {"input": "Hi", "conversation": "c"}),
        ("POST", "/v1/conversations", {}),
        ("GET", "/v1/models", None),
        ("GET", "/v1/models/agent", None),
    ]


@pytest.fixture
def paused(shop):
    """A server on which Ann's run waits for her, and the requests that name that run."""
    server = shop([script])
    given = {"input": "A private matter.", "conversation": "c", "tools": [WEATHER]}
    response = server.openai().responses.create(**given)
    approval, wanted = response.output
    # The count of watchers is saved after the reply is sent.
    wait_until(lambda: not server.runs()[0].watchers)
    return server, requests_about(response.id, approval.id, wanted.call_id)


@pytest.mark.parametrize("key", [None, "wrong"])
def test_every_route_but_health_needs_a_key(paused, key):
    server, requests = paused
    before, client = server.runs(), server.raw(key)
    for method, path, body in [*requests, ("GET", "/", None), ("PUT", "/v1/responses", {})]:
        reply = client.request(method, path, json=body)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path
        assert (reply.json().get("type") == "RUN_ERROR") == (path == "/ag-ui")
    assert client.get("/health").json() == {"status": "ok"}
    assert server.runs() == before


def test_another_callers_ids_are_like_ids_that_do_not_exist(paused):
    server, requests = paused
    [before], client = server.runs(), server.raw("bob")
    unknown = requests_about("resp_" + "0" * 40, "mcpr_1-000000_" + "0" * 40, "call_0_" + "0" * 40)
    for (method, path, body), (_, no_path, no_body) in zip(requests[:12], unknown, strict=False):
        reply, other = (
            client.request(method, p, json=b) for p, b in ((path, body), (no_path, no_body))
        )
        assert (reply.status_code, reply.text) == (404, other.text), path
    for method, path, body in requests[12:]:
        reply = client.request(method, path, json=body)
        assert reply.status_code == 200 and "private" not in reply.text, path
    assert (server.runs()[-1], server.effects) == (before, [])


def test_runs_of_other_agents_on_the_store_are_only_for_operators(shop):
    first = shop(["Hello."], agent={"name": "first"}).openai().responses.create(input="Hi")
    second = shop(["unused"], agent={"name": "second"})
    assert second.raw().get(f"/v1/responses/{first.id}").status_code == 404
    assert second.openai("oncall").responses.retrieve(first.id).output_text == "Hello."


def test_the_applications_own_failures_go_to_the_log_alone(shop, caplog):
    def load(metadata):
        raise KeyError("the customers' table")

    def authenticate(request):
        key = request.headers["authorization"].removeprefix("Bearer ")
        if key == "banned":
            raise HTTPException(403, "This account is closed.")
        if key == "broken":
            raise ConfigError("the customers' table")
        return True if key == "truthy" else http.Caller(key)

    server = shop(["unused"], agent={"deps_from": load}, authenticate=authenticate)
    for key, status in (("ann", 500), ("broken", 500), ("truthy", 500), ("banned", 403)):
        reply = server.raw(key).post("/v1/responses", json={"input": "Hi"})
        assert (reply.status_code, "table" in reply.text) == (status, False)
    assert "the customers' table" in caplog.text and server.runs() == []


@pytest.mark.parametrize("given", [{"name": ""}, {"name": None}, {"name": "a", "operator": "no"}])
def test_a_caller_is_checked(given):
    with pytest.raises(ConfigError, match="a caller's"):
        http.Caller(**given)


@pytest.mark.parametrize("origin", ["shop.example", "https://*.example", "https://a.example/chat"])
def test_an_origin_that_could_never_match_is_refused(shop, origin):
    with pytest.raises(ConfigError, match="origins takes"):
        shop(["unused"], origins=[origin])


def test_only_listed_origins_may_call_from_a_browser(shop):
    def preflight(server, origin):
        asked = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        reply = server.raw(None).options("/ag-ui", headers={"origin": origin, **asked})
        return reply.headers.get("access-control-allow-origin")

    own, server = "https://shop.example", shop(["Hi."], origins=["https://Shop.example:443/"])
    assert (preflight(server, own), preflight(server, "https://other.example")) == (own, None)
    assert preflight(shop(["Hi."]), own) is None
    refused = server.raw(None).post("/ag-ui", headers={"origin": own})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, own)


def test_an_operator_erases_a_conversation_by_its_name_in_the_store(paused):
    server, _ = paused
    path = f"/v1/conversations/{server.runs()[0].conversation}"
    assert [server.raw(key).delete(path).status_code for key in ("bob", "ann")] == [404, 404]
    assert (server.raw("oncall").delete(path).status_code, server.runs()) == (200, [])


@pytest.mark.parametrize("secret", [None, "short"])
def test_an_agent_with_hooks_needs_a_secret(tmp_path, secret):
    agent = Agent(ScriptedModel(["Hi."]), hooks=MASKING, store=Store(tmp_path / "runs.db"))
    with pytest.raises(ConfigError, match="needs `secret`"):
        http.app(agent, authenticate=by_name, secret=secret)


def test_no_stored_digest_can_confirm_a_guess_at_masked_text(tmp_path):
    def digests(name, secret, card):
        """The digests that a store has after a question and its answer, in two protocols."""
        steps = [call("ask_user", question="Sure?"), "Done."]
        with Shop(steps, tmp_path / name, agent={"hooks": MASKING}, secret=secret).open() as server:
            client, said = server.raw(), {"role": "user", "content": card}
            history = [said | {"role": "system"}, said]
            for messages in (history, [*history, {"role": "assistant", "content": "Sure?"}, said]):
                client.post("/v1/chat/completions", json={"messages": messages})
            client.post(
                "/ag-ui", json={"threadId": "t", "runId": "r", "messages": [said | {"id": "m"}]}
            )
            assert [it.status for it in server.runs()] == ["paused", "finished"]
        stored = b"".join(it.read_bytes() for it in tmp_path.glob(f"{name}*") if it.is_file())
        return set(re.findall(rb'"([0-9a-f]{40})"', stored))

    real = digests("real", "the server's own secret", "4111")
    assert len(real & digests("insider", "the server's own secret", "4111")) > 5
    right, wrong = (digests(it, "some other secret", it) for it in ("4111", "4222"))
    assert real & right == real & wrong
