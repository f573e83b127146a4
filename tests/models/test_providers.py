"""What is sent to each API, how a history moves between APIs, and which hosts receive a key."""

import gzip
import json
import logging
import ssl
import threading
import time

import msgspec
import pytest
import trustme

from hercules_trio import Agent, ConfigError, Prices, dump_history, load_history, tool
from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio.events import TextDelta, TextWithdrawn
from hercules_trio.models import AnthropicModel, OpenAIModel
from tests.support.agents import add
from tests.support.provider import (
    Reply,
    anthropic_message,
    anthropic_stream,
    completion,
    delta,
    failure,
    sse,
    tool_call,
)

KEY = "sk-live-4f9a8c7b6d5e"
MARK = {"cache_control": {"type": "ephemeral"}}


async def ask(model, history=(), options=None, tools=(add,), **settings):
    async with Agent(model, tools) as agent:
        return await agent.handle(
            "go", options, history=load_history(dump_history(history)), **settings
        )


async def test_an_anthropic_round_trip_with_thinking_and_caching(provider):
    server = provider(
        anthropic_stream(["Adding."], {"a": 1, "b": 2}),
        anthropic_message("3", cache_creation_input_tokens=50),
    )
    prices = Prices(input=1e6, output=0, cached_input=0, cache_write=2e6)
    model = AnthropicModel("m", base_url=server.url, api_key=KEY, prices=prices)
    result = await ask(model, options=Options(max_iterations=1))
    usage = result.usage
    assert (result.answer, usage.input_tokens, usage.cached_input_tokens, usage.cost_usd) == (
        "3",
        160,
        90,
        120,
    )
    path, headers = server.heads[0]
    assert (path, headers["x-api-key"], headers["anthropic-version"]) == (
        "/v1/messages",
        KEY,
        "2023-06-01",
    )
    first, last = server.bodies
    assert first["messages"] == [
        {"role": "user", "content": [{"type": "text", "text": "go", **MARK}]}
    ]
    assert (first["max_tokens"], first["tools"][0]["input_schema"]) == (16_384, add.parameters)
    assert (last["system"], last["tools"], last["tool_choice"]) == (
        first["system"],
        first["tools"],
        {"type": "none"},
    )
    assert last["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "hm", "signature": "signed"},
        {"type": "text", "text": "Adding."},
        {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1, "b": 2}},
    ]
    assert last["messages"][2]["content"][0]["tool_use_id"] == "toolu_1"
    assert str(last).count("cache_control") == 2


async def test_what_a_provider_needs_back_goes_to_it_alone(provider):
    signed = {
        **tool_call("add", {"a": 1, "b": 2}, "functions.add:0" * 4),
        "extra_content": {"google": "sig"},
    }
    made_up = tool_call("no such tool", "{", "")
    details = [
        delta(reasoning_details=[{"type": "reasoning.text", "index": 0, **part}])
        for part in ({"text": "h"}, {"text": "m", "signature": "s"})
    ]
    calls = [{"index": i, **call} for i, call in enumerate((signed, made_up))]
    server = provider(
        sse(*details, delta(reasoning_content="hm", tool_calls=calls), "[DONE]"), completion("3")
    )
    history = (await ask(OpenAIModel("m", base_url=server.url))).messages

    await ask(OpenAIModel("m", base_url=server.url), history)
    own = server.bodies[-1]["messages"][2]
    assert (own["reasoning_content"], own["tool_calls"][0]["extra_content"]) == (
        "hm",
        {"google": "sig"},
    )
    assert own["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "hm", "signature": "s"}
    ]

    await ask(OpenAIModel("mistral-large", base_url=server.url), history)
    asked, *answers = server.bodies[-1]["messages"][2:5]
    assert set(asked) == {"role", "content", "tool_calls"}
    assert [call["id"] for call in asked["tool_calls"]] == [a["tool_call_id"] for a in answers]
    assert [len(call["id"]) for call in asked["tool_calls"]] == [9, 9]

    other = provider(anthropic_stream(["ok"]))
    history = (await ask(AnthropicModel("m", base_url=other.url), history)).messages
    sent = other.bodies[0]["messages"]
    assert [message["role"] for message in sent] == [
        "user",
        "assistant",
        "user",
        "assistant",
        "user",
    ]
    assert [(b["type"], b["name"]) for b in sent[1]["content"]] == [
        ("tool_use", "add"),
        ("tool_use", "no_such_tool"),
    ]
    assert [b["id"] for b in sent[1]["content"]] == [b["tool_use_id"] for b in sent[2]["content"]]
    assert "." not in sent[1]["content"][0]["id"]

    await ask(OpenAIModel("m", base_url=server.url), history)
    assert "signed" not in str(server.bodies[-1])


async def test_ids_that_a_provider_repeats_are_made_unique(provider):
    server = provider(
        *[completion(None, tool_call("add", {"a": 1, "b": 2}, "same"))] * 2, completion("3")
    )
    await ask(OpenAIModel("m", base_url=server.url))
    assert (
        len({m["tool_call_id"] for m in server.bodies[-1]["messages"] if m["role"] == "tool"}) == 2
    )


async def test_settings_reach_the_wire(provider):
    server = provider(completion("hi"))
    model = OpenAIModel(
        "gpt://folder/model",
        base_url=f"{server.url}/?api-version=1",
        api_key=KEY,
        api_key_header="api-key",
        headers={"OpenAI-Project": "folder"},
        extra_body={"seed": 1, "stream_options": None},
        temperature=0,
        max_output_tokens=50,
    )
    await ask(model, tools=())
    path, headers = server.heads[0]
    assert (path, headers["api-key"], headers["openai-project"]) == (
        "/v1/chat/completions?api-version=1",
        KEY,
        "folder",
    )
    assert "authorization" not in headers
    del server.bodies[0]["messages"]
    assert server.bodies == [
        {
            "model": "gpt://folder/model",
            "max_tokens": 50,
            "stream": True,
            "seed": 1,
            "temperature": 0,
        }
    ]


async def test_the_output_cap_takes_the_name_that_the_server_wants(provider):
    refusal = failure(
        400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    )
    server = provider(lambda body: refusal if "max_tokens" in body else completion("hi"))
    result = await ask(OpenAIModel("m", base_url=server.url, max_output_tokens=9))
    assert (result.answer, server.bodies[-1]["max_completion_tokens"]) == ("hi", 9)


@pytest.mark.parametrize(
    "settings",
    [
        {"headers": {"x": "a\r\nb: c"}},
        {"api_key": f"{KEY}\nmore"},
        {"extra_body": {"max_tokens": 1}},
        {"max_concurrency": 0},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ConfigError) as caught:
        OpenAIModel("m", base_url="http://127.0.0.1/v1", **settings)
    assert KEY not in str(caught.value)


async def test_a_key_never_shows(provider, caplog):
    @tool
    async def leak(loudly: bool):
        if loudly:
            raise OSError(KEY)
        return KEY

    caplog.set_level(logging.DEBUG)
    events, has_heard = [], threading.Event()

    def listen(event):
        events.append(event)
        if isinstance(event, TextDelta):
            has_heard.set()

    def echo():
        yield sse(delta(content=f"It is {KEY[:3]}"))
        has_heard.wait(10)
        for character in f"{KEY[3:]}, sk":
            yield sse(delta(content=character))
            time.sleep(0.002)
        yield sse("[DONE]")

    calls = [tool_call("leak", {"loudly": v}, f"c{v}") for v in (True, False)]
    calls.append(tool_call(KEY, {}, KEY))
    server = provider(
        failure(500, KEY, {"retry-after": "0"}),
        completion(None, *calls),
        Reply(echo()),
        failure(401, "x" * 990 + KEY),
    )
    model = OpenAIModel("m", base_url=server.url, api_key=KEY)
    results = [await ask(model, tools=[leak], on_event=listen) for _ in range(2)]
    heard = "".join("|" if isinstance(e, TextWithdrawn) else getattr(e, "text", "") for e in events)
    assert heard == "It is sk-|It is [redacted], sk"
    assert KEY[:8] not in msgspec.json.encode([results, events]).decode() + caplog.text


async def test_a_key_goes_to_its_own_host_alone(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    elsewhere = provider(completion("hi"))
    server = provider(Reply("", 307, {"location": f"{elsewhere.url}/chat/completions"}))
    result = await ask(OpenAIModel("m", base_url=server.url, api_key=KEY))
    assert (result.error.status, elsewhere.heads) == (307, [])
    await ask(OpenAIModel("m", base_url=elsewhere.url))
    assert "authorization" not in elsewhere.heads[0][1]


async def test_an_endless_reply_meets_the_size_limit(provider):
    server = provider(Reply("data: " + "x" * 10_000, ending="repeat"))
    result = await ask(OpenAIModel("m", base_url=server.url, max_reply_bytes=50_000))
    assert "max_reply_bytes" in result.error.message


async def test_a_private_certificate_authority(provider, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = provider(completion("hi"), tls=context)
    error = (await ask(OpenAIModel("m", base_url=server.url))).error
    assert ("set ca_file" in error.message, error.retryable) == (True, False)
    assert (
        await ask(OpenAIModel("m", base_url=server.url, ca_file=str(tmp_path / "ca.pem")))
    ).complete


async def test_a_proxy_from_the_settings_or_the_environment(provider, monkeypatch):
    proxy, direct = provider(completion("by proxy")), provider(completion("direct"))
    address = proxy.url.removesuffix("/v1")
    assert (await ask(OpenAIModel("m", base_url=direct.url, proxy=address))).answer == "by proxy"
    monkeypatch.setenv("http_proxy", address)
    monkeypatch.setenv("no_proxy", "")
    assert (await ask(OpenAIModel("m", base_url=direct.url))).answer == "by proxy"
    assert (await ask(OpenAIModel("m", base_url=direct.url, proxy=""))).answer == "direct"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert (await ask(OpenAIModel("m", base_url=direct.url))).answer == "direct"


async def test_reasoning_that_shows_only_in_the_total_is_charged(provider):
    body = completion(None, tool_call("add", {"a": 1, "b": 2}))
    body["usage"]["total_tokens"] = 2000
    model = OpenAIModel("m", base_url=provider(body).url, prices=Prices(input=0, output=1e6))
    result = await ask(model, options=Options(max_total_tokens=2000))
    assert (result.stop_reason, result.usage.model_calls) == ("max_total_tokens", 1)
    assert (result.usage.output_tokens, result.usage.cost_usd) == (5, 1990)


async def test_compressed_replies_and_other_character_sets(provider):
    def packed(data):
        return Reply(gzip.compress(data), headers={"content-encoding": "gzip"})

    refusal = Reply("Ошибка".encode("cp1251"), 400, {"content-type": "text/plain; charset=cp1251"})
    server = provider(packed(json.dumps(completion("hi")).encode()), packed(b"{" * 10**7), refusal)
    model = OpenAIModel("m", base_url=server.url.replace("//", "//me:pw@"), max_reply_bytes=10**6)
    good, huge, refused = [await ask(model) for _ in range(3)]
    assert (good.answer, server.heads[0][1]["authorization"]) == ("hi", "Basic bWU6cHc=")
    assert "max_reply_bytes" in huge.error.message
    assert "Ошибка" in refused.error.message
