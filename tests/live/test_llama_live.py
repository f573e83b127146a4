"""The default model itself. The first run downloads it."""

import httpx2
import pytest
import trio

from hercules_trio.models._llama import serve

ENDLESS = {
    "messages": [{"role": "user", "content": "Tell a long story."}],
    "stream": True,
    "ignore_eos": True,
    "max_tokens": 8000,
}


@pytest.fixture
async def http():
    async with (
        serve() as endpoint,
        httpx2.AsyncClient(
            base_url=endpoint.base_url.removesuffix("/v1"),
            headers={"Authorization": f"Bearer {endpoint.api_key}"},
            timeout=120,
            trust_env=False,
        ) as client,
    ):
        yield client


async def ask(http, route, country, capital):
    # Left to start its own answer, this model often declines to give one.
    messages = [
        {"role": "user", "content": f"What is the capital of {country}?"},
        {"role": "assistant", "content": f"The capital of {country} is"},
    ]
    body = {"messages": messages, "max_tokens": 16, "temperature": 0}
    assert capital in (await http.post(route, json=body)).text


async def is_generating(http):
    return any(slot["is_processing"] for slot in (await http.get("/slots")).json())


async def test_concurrent_requests_get_their_own_answers(http):
    async with trio.open_nursery() as nursery:
        for route in ("/v1/chat/completions", "/v1/messages"):
            for pair in (("France", "Paris"), ("Japan", "Tokyo"), ("Italy", "Rome")):
                nursery.start_soon(ask, http, route, *pair)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
async def test_a_stream_blocks_nobody_and_closing_it_stops_generation(http, route):
    async with http.stream("POST", route, json=ENDLESS):
        await ask(http, route, "France", "Paris")
        assert await is_generating(http)
    with trio.fail_after(30):
        while await is_generating(http):
            await trio.sleep(0.05)
